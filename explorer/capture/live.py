"""Tracing a model that is being trained, whose forward must go on having its effects."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from explorer.capture.effects import Effects, stashed
from explorer.capture.places import Place, attribute
from explorer.capture.python_state import Seen
from explorer.capture.recording import Recording
from explorer.errors import ExplorerError
from explorer.graph import Graph

STASH = ":stash."  # how the names of these outputs start


class LiveRecording(Recording):
    """A recording whose graph also returns the tensors that the forward leaves in attributes.

    `carried` has the names of those that the next forward reads.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.carried: set[str] = set()
        self._with_gradients = {name for name, parameter in self.parameters.items() if parameter.grad is not None}
        self._stashes: dict[int, str] = {}
        self._writes: list[Seen] = []

    def declare_updates(self) -> None:
        for name, parameter in self.parameters.items():
            if id(self.fakes[name]) in self.recorder.gradients_read:
                if name in self._with_gradients:
                    raise ExplorerError(
                        f"the forward reads the gradient of {name!r}, which a graph does not have. Read it in your "
                        "loop, and pass what the forward needs as an input."
                    )
                self.state.reads.append((attribute(f"{name}.grad", parameter, "grad"), None))
        super().declare_updates()
        if self.recorder.reseeded or any(id(each) not in self.state.objects for each in self.recorder.generators):
            raise ExplorerError(
                "the forward seeds a torch generator, and a plan draws its own random numbers for each step. "
                "Draw that tensor outside the model, and pass it as an input."
            )
        weights = {id(self.fakes[name]): name for name in (*self.parameters, *self.buffers)}
        for place, tensor, carried in list(stashed(self.state)):
            weight = weights.get(id(tensor))
            is_weight = weight is not None and (weight not in self.replaced or place.name.endswith("._buffers"))
            if not is_weight and self.recorder.holds(tensor):
                self._stash(tensor, carried)
        for tensor in self.recorder.overwritten():
            new = self._stash(tensor.clone(), carried=True)
            self._writes.append((Place("a tensor", tensor.clone, partial(_overwrite, tensor)), new))
        for name, parameter in self.parameters.items():
            if (wanted := self.fakes[name].requires_grad) != parameter.requires_grad:
                self._writes.append((Place(name, bool, parameter.requires_grad_), wanted))

    def _stash(self, tensor: Tensor, carried: bool) -> Tensor:
        if id(tensor) not in self._stashes:
            self._stashes[id(tensor)] = f"{STASH}{len(self._stashes)}"
            self._sink("output", self._stashes[id(tensor)], tensor)
        if carried:
            self.carried.add(self._stashes[id(tensor)])
        return tensor

    def effects(self) -> Effects:
        if changed := [place.name for place, _ in self.state.writes if place.name.endswith("._parameters")]:
            raise ExplorerError(
                f"the forward replaces a parameter of {changed[0].removesuffix('._parameters')}. Change a weight "
                "between steps, or compute the new one into a local variable."
            )
        self.state.writes += self._writes
        return Effects.of(self.state, self._stashes, dict(self._weights()))

    def _weights(self) -> Iterator[tuple[int, Tensor]]:
        for name in (*self.parameters, *self.buffers):
            if id(self.fakes[name]) not in self._stashes:
                yield id(self.fakes[name]), self.real[name]

    def _keep_values(self, graph: Graph) -> None:
        """Each call passes the values that the model has then."""


def _overwrite(tensor: Tensor, new: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(new)
