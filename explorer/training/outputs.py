"""The DTensors that a parallelized model returns, on which one-device code gives the one-device result.

DTensor's own rules don't promise that: a cross entropy over shards with ignored labels is a mean of means, and a plain
tensor can't be an operand. So an output hands each call to `Operations`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from explorer.errors import ExplorerError
from explorer.sharding.layout import Layout, Shape
from explorer.sharding.storable import in_mesh_order
from explorer.training.dtensors import as_dtensor
from explorer.training.ranks import Ranks
from explorer.training.step import converted

_ABOUT_THE_WHOLE = frozenset("shape size dim ndim ndimension numel nelement stride __len__ __hash__ __dir__".split())
_ABOUT_ANY_PART = frozenset(
    "dtype device layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_quantized "
    "is_mkldnn is_floating_point is_complex is_contiguous element_size itemsize get_device _version "
    "register_hook retain_grad".split()
)
_ON_EACH_PART = frozenset("detach data clone contiguous cpu cuda to float double half bfloat16 long int bool".split())
_LEAVES_TORCH = frozenset("item tolist numpy backward grad __repr__ __format__ __array__ __reduce_ex__".split())


class Part(NamedTuple):
    """This rank's part of a tensor, which autograd follows."""

    tensor: Tensor
    layout: Layout
    shape: Shape


class OutputOps(Protocol):
    """What runs torch calls on outputs. `Operations` is the one that does."""

    ranks: Ranks

    def wrap(self, tensor: Tensor, layout: Layout, shape: Shape) -> Tensor: ...

    def whole(self, part: Part) -> Tensor: ...

    def apply(self, call: Callable[..., Any], leaves: list[Any], key: Any, whole: bool) -> Any: ...


class Output(DTensor):
    """A sharded output, with the meaning of the whole tensor."""

    _own: Part
    _home: OutputOps

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        leaves, structure = tree_flatten((tuple(args), kwargs or {}))
        first = next((leaf for leaf in leaves if isinstance(leaf, Output)), None)
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if first is None or name in _ABOUT_THE_WHOLE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

        def call(*operands: Any) -> Any:
            positional, named = tree_unflatten(list(operands), structure)
            return func(*positional, **named)

        in_place = name == "__setitem__" or (name[-1:] == "_" and name[-2:] != "__") or (kwargs or {}).get("inplace")
        if in_place and isinstance(args[0], Output) and any(args[0]._own.layout.dims):
            raise ExplorerError(f"{name} would change a sharded output in place. Use the op that returns a new tensor.")
        if name in _ABOUT_ANY_PART or name in _ON_EACH_PART:
            result = call(*(leaf._own.tensor if isinstance(leaf, Output) else leaf for leaf in leaves))
            if name in _ABOUT_ANY_PART or first is not args[0]:
                return result
            if result.device == first._home.ranks.device:
                return first._home.wrap(result, *first._own[1:])
            return first._home.apply(call, leaves, None, whole=True)  # off the mesh, it is a whole plain tensor
        whole = bool(in_place) or name in _LEAVES_TORCH
        return first._home.apply(call, leaves, (func, str(structure)), whole=whole)

    def _plain(self) -> DTensor:
        part, layout, shape = self._own
        ranks, target = self._home.ranks, in_mesh_order(layout)
        return as_dtensor(converted(part, ranks, layout, target, shape), target, shape, ranks.mesh)

    def to_local(self, **options: Any) -> Tensor:
        return self._plain().to_local(**options)

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        return self._plain().redistribute(*args, **options)

    def full_tensor(self, **options: Any) -> Tensor:
        return self._plain().full_tensor(**options) if options else self._home.whole(self._own)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DTensor(local_tensor={self._own.tensor}, device_mesh={self.device_mesh}, placements={self.placements})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self._own.tensor, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A replicated output, such as a loss, is saved and copied as a plain tensor."""
        return (self._plain() if any(self._own.layout.dims) else self._own.tensor).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return NotImplemented  # so Python makes `x += y` into `x = x + y`

    __isub__ = __imul__ = __itruediv__ = __iadd__
