"""What is left of a traced tensor that outlives its trace."""

from collections.abc import Sequence
from typing import Any

import torch

from explorer.errors import ExplorerError

_METADATA = frozenset("shape size dim ndim numel dtype requires_grad __len__ __hash__".split())


def name_of(function: Any) -> str:
    """The name of a torch function or method, or that of the property which it reads."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class Escaped(torch.Tensor):
    """A tensor that a layer or a hook kept while the model was traced. It has a shape, and raises when it is used."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if name_of(func) not in _METADATA:
            raise _used()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _used()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor of shape {list(self.shape)} from inside a traced forward, with no values>"


def _used() -> ExplorerError:
    return ExplorerError(
        "this tensor was stashed by a layer or a hook while the model was traced, and has no values. To train on it, "
        "add it to the loss inside forward() or return it, and capture again. To log it, stash tensor.detach() in an "
        "attribute or a list, during the forward."
    )
