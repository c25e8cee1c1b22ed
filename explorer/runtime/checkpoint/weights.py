"""A model's tensors in a checkpoint, read slice by slice. One checkpoint serves any layout."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer.errors import ExplorerError, nearest
from explorer.graph import Graph
from explorer.graph.dtypes import torch_dtype
from explorer.runtime.checkpoint.formats import Safetensors, TensorStore, open_store
from explorer.runtime.checkpoint.names import AsTransformers, match_keys, model_beside, spellings, whole
from explorer.sharding.layout import Box, Shape, shape_of

Transform = Callable[[Tensor], Tensor]
Transforms = Mapping[str, Transform | Sequence[Transform]]
_MOST_NAMED = 12


class Wanted(NamedTuple):
    """A tensor that the model needs."""

    shape: Shape
    dtype: torch.dtype
    aliases: tuple[str, ...] = ()
    optional: bool = False


def wanted_by(graph: Graph) -> dict[str, Wanted]:
    """A graph does not say which buffers are saved, so none has to be."""
    wanted = {
        name: Wanted(graph.nodes[parameter.node].shape, torch_dtype(parameter.dtype), parameter.aliases)
        for name, parameter in graph.parameters.items()
    }
    buffers = [node for node in graph.nodes if node.op == "buffer"]
    return wanted | {node.name: Wanted(node.shape, torch_dtype(node.dtype), optional=True) for node in buffers}


def matching(option: str, glob: object, wanted: Mapping[str, Wanted]) -> list[str]:
    """The tensors that a glob names, by any of their names."""
    names = [name for name, want in wanted.items() if any(fnmatchcase(n, str(glob)) for n in (name, *want.aliases))]
    if not names:
        raise ExplorerError(
            f"{option} names {glob!r}, which is no parameter or buffer. Nearest: {nearest(glob, wanted)}."
        )
    return names


class Weights:
    """A model's tensors, matched to the keys of one or more checkpoints.

    Args:
        checkpoint: A safetensors file, index or folder, a hub name, or a distributed checkpoint. Of several, the last
            that has a tensor gives it.
        transforms: A glob of names to functions, which are applied in turn to the whole tensor as it was saved.
        model: The transformers model on the meta device, if it is one. It says how its checkpoints are spelled.
    """

    def __init__(
        self, checkpoint: Any, wanted: Mapping[str, Wanted], transforms: Transforms | None = None, model: Any = None
    ) -> None:
        sources = list(checkpoint) if isinstance(checkpoint, list | tuple) else [checkpoint]
        if not sources or not all(isinstance(source, str | os.PathLike) for source in sources):
            raise ExplorerError(f"checkpoint takes a path, a hub name or a list of them, not {checkpoint!r:.60}.")
        self.label = " + ".join(map(os.fspath, sources))
        self.wanted = dict(wanted)
        self.transforms = _by_name(transforms or {}, wanted)
        self.found: dict[str, tuple[TensorStore, str]] = {}
        self.stores: list[TensorStore] = []
        names = {name: spellings([name, *want.aliases]) for name, want in wanted.items()}
        for source in sources:
            store: TensorStore = open_store(source)
            if isinstance(store, Safetensors) and store.files:
                speller, plain = model, match_keys(names, store.shapes)
                if speller is None and any(name not in plain and not want.optional for name, want in wanted.items()):
                    speller = model_beside(next(iter(store.files.values())))
                store = store if speller is None else AsTransformers(store, speller)
            for name, key in match_keys(names, store.shapes).items():
                # An adapter's file has the trained copy of a module under the name of its frozen original.
                if name not in self.found or ".original_module." not in name:
                    self.found[name] = store, key
            self.stores.append(store)

    def __contains__(self, name: str) -> bool:
        return name in self.found

    def require(self, also: Iterable[str] = ()) -> None:
        """Raise an error that names the tensors that are missing or misshapen. `also` are optional ones that aren't."""
        needed = {name for name, want in self.wanted.items() if not want.optional}.union(also, self.transforms)
        unused = {key for store in self.stores for key in store.shapes} - {key for _, key in self.found.values()}
        problems = []
        for name, want in self.wanted.items():
            if name in self.found:
                store, key = self.found[name]
                if store.shapes[key] != want.shape and name not in self.transforms:
                    problems.append(f"{name} is {list(want.shape)}, but was saved as {list(store.shapes[key])}")
            elif name in needed:
                hint = f" (the nearest unused key is {nearest(name, unused, 1)})" if unused and not problems else ""
                problems.append(f"{name} is missing{hint}")
        if problems:
            more = [f"and {len(problems) - _MOST_NAMED} more"] * (len(problems) > _MOST_NAMED)
            fix = "Load this model's own checkpoint. parallelize() also takes `transforms`, and `fresh` for new layers."
            lines = [f"the checkpoint {self.label} does not fit the model:", *problems[:_MOST_NAMED], *more, fix]
            raise ExplorerError("\n  ".join(lines))

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """That part of the tensor, or all of it, on the CPU and in the wanted dtype."""
        (store, key), want = self.found[name], self.wanted[name]
        box = whole(want.shape) if box is None else box
        if name in self.transforms:
            return self._transformed(name)[box].to(want.dtype, copy=True, memory_format=torch.contiguous_format)
        if 0 in shape_of(box):
            return torch.empty(shape_of(box), dtype=want.dtype, device="cpu")
        part = store.read(key, box)
        if want.dtype.is_floating_point and part.dtype.itemsize < 2 and part.dtype != torch.bool and not want.optional:
            raise ExplorerError(f"{name} was saved quantized, as {part.dtype}. Load the unquantized checkpoint.")
        return part.to(want.dtype)

    def _transformed(self, name: str) -> Tensor:
        store, key = self.found[name]
        tensor: Any = store.read(key, whole(store.shapes[key]))
        for transform in self.transforms[name]:
            try:
                tensor = transform(tensor)
            except Exception as error:
                raise ExplorerError(f"a transform of {name} raised {error!r}. It gets the whole tensor.") from error
        if not isinstance(tensor, Tensor) or tensor.shape != self.wanted[name].shape:
            gave = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ExplorerError(
                f"{name} is {list(self.wanted[name].shape)}, but its transforms gave {gave}. Return that shape."
            )
        return tensor.detach()


def _by_name(transforms: Transforms, wanted: Mapping[str, Wanted]) -> dict[str, list[Transform]]:
    usage = "transforms maps a name to a list of functions, as in {'*.proj.weight': [torch.t]}"
    if not isinstance(transforms, Mapping):
        raise ExplorerError(f"{usage}, not {transforms!r:.60}.")
    by_name: dict[str, list[Transform]] = {}
    for glob, given in transforms.items():
        functions: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(callable, functions)):
            raise ExplorerError(f"{usage}; {glob!r} has {given!r:.60}.")
        for name in matching("transforms", glob, wanted):
            by_name.setdefault(name, []).extend(functions)
    return by_name
