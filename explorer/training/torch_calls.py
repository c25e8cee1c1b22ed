"""One call of a torch function, as a tensor subclass is handed it."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from explorer.capture.arguments import call_text
from explorer.capture.escaped import name_of
from explorer.capture.failures import NoBackwardError
from explorer.capture.recording import Recording
from explorer.errors import ExplorerError, ExplorerWarning

T = TypeVar("T")
TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = (TORCH, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_AUGMENTED = frozenset(f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor".split())
_KEEPS_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_"})


def writes_in_place(name: str, kwargs: Any) -> bool:
    trailing = name[-1:] == "_" and name[-2:] != "__" and name not in _KEEPS_VALUES
    return trailing or name == "__setitem__" or name in _AUGMENTED or bool(kwargs.get("inplace"))


@dataclass(frozen=True)
class TorchCall:
    """A function with its arguments flattened into `leaves`. Call it with other leaves.

    With `on_a_copy`, a write in place goes to a copy of the first leaf, which is returned.
    """

    function: Any
    name: str
    leaves: list[Any]
    structure: TreeSpec
    in_place: bool
    on_a_copy: bool = False

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: Any) -> "TorchCall":
        leaves, structure = tree_flatten((tuple(args), kwargs or {}))
        name = name_of(function)
        return cls(function, name, leaves, structure, writes_in_place(name, kwargs or {}))

    def __call__(self, *leaves: Any) -> Any:
        if self.on_a_copy:
            leaves = (leaves[0].clone(), *leaves[1:])
        args, kwargs = tree_unflatten(list(leaves), self.structure)
        result = self.function(*args, **kwargs)
        return leaves[0] if self.on_a_copy else result

    def numbers(self) -> list[float]:
        """The Python numbers among the arguments."""
        return [float(leaf) for leaf in self.leaves if isinstance(leaf, Real) and not isinstance(leaf, bool)]

    def functional(self) -> "TorchCall":
        return replace(self, in_place=False, on_a_copy=self.in_place)

    def key(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """Equal for calls that have the same graph, given `leaves` on the meta device."""
        forms = [(x.shape, x.dtype, x.requires_grad) if isinstance(x, Tensor) else None for x in leaves]
        others = call_text({str(i): x for i, x in enumerate(leaves) if not isinstance(x, Tensor)})
        casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        return self.function, str(self.structure), *forms, *others.items(), torch.is_grad_enabled(), *casts

    def trace(self, leaves: Sequence[Any]) -> Recording | None:
        """None if no graph describes all that the call does. Its inputs are `args.0` and so on, by leaf."""
        wanted = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in leaves)
        for training in (True, False) if wanted else (False,):  # an argmax has no backward
            try:
                with warnings.catch_warnings(action="ignore"):
                    recording = Recording(_AsModule(replace(self, leaves=[])), None)
                    recording.record(leaves, {}, None, training, False)
                return None if recording.written_inputs else recording
            except NoBackwardError:
                continue
            except ExplorerError:
                break
        return None


class _AsModule(nn.Module):
    def __init__(self, call: TorchCall) -> None:
        super().__init__()
        self.call = call

    def forward(self, *args: Any) -> Any:
        return [self.call(*args)]  # in a list, a scalar is not taken for a loss


def stand_in(shape: Sequence[int], like: Tensor, requires_grad: bool | None = None) -> Tensor:
    wanted = like.requires_grad if requires_grad is None else requires_grad
    with torch.inference_mode(False):
        return torch.empty(tuple(shape), dtype=like.dtype, device="meta", requires_grad=wanted)


def remember(table: dict[Any, T], key: Any, item: T, most: int) -> T:
    """Put `item` last in a table that keeps the latest few."""
    table.pop(key, None)
    table[key] = item
    if len(table) > most:
        del table[next(iter(table))]
    return item


def warn(message: str) -> None:
    """A warning at the line of the user's that led here."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ExplorerWarning, stacklevel=level)
