"""One node on one rank's tensors."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from explorer.graph import Node, Operand, ops
from explorer.graph.calls import bind, call_torch
from explorer.graph.dtypes import torch_dtype
from explorer.runtime.kernels import banded, norms
from explorer.sharding.layout import shape_of

Box = tuple[slice, ...]
Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Arguments that spell out the output's shape, which here must be the local one.
_SHAPE_ARGS = ("shape", "size", "input_sizes", "input_size")


class Local(NamedTuple):
    """The parts of a node's tensors that this rank holds. `share` is set where the op's normalized dim is split."""

    inputs: Sequence[Box]
    outputs: Sequence[Box]
    share: norms.Share | None = None

    @classmethod
    def whole(cls, node: Node) -> "Local":
        inputs, outputs = (
            [tuple(slice(0, n) for n in v.shape) for v in values] for values in (node.inputs, node.outputs)
        )
        return cls(inputs, outputs)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, equation: str) -> list[Tensor]:
    left, right, out = equation.replace("->", ",").split(",")
    if len(right) == 2 and left[:-1] == out[:-1] and left[-1] != out[-1] and set(right) == {left[-1], out[-1]}:
        if bias is None or bias.ndim == 1:
            return [F.linear(a, b if right[0] == out[-1] else b.t(), bias)]
    # einsum lays its result out with the first operand's dims first.
    if out and out[0] not in left:
        left, right, a, b = right, left, b, a
    result = torch.einsum(f"{left},{right}->{out}", a, b)
    return [result if bias is None else result + bias]


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> list[Tensor]:
    """One matmul for each expert: torch's grouped kernel takes only some dtypes and alignments."""
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
    if b.ndim == 2:
        return [torch.stack([a[:, rows] @ b[rows] for rows in groups])]
    result = a.new_zeros(a.shape[0], b.shape[2])
    for rows, weight in zip(groups, b, strict=True):
        torch.mm(a[rows], weight, out=result[rows])
    return [result]


def _within(index: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Indices relative to this rank's part of a dim, 0 where they are outside it; and where that is."""
    outside = (index < part.start) | (index >= part.stop)
    return (index - part.start).masked_fill_(outside, 0), outside


def embedding(rows: slice | None, weight: Tensor, indices: Tensor) -> list[Tensor]:
    if rows is None:
        return [F.embedding(indices, weight)]
    indices, outside = _within(indices, rows)
    return [F.embedding(indices, weight).masked_fill_(outside.unsqueeze(-1), 0)]


def embedding_backward(rows: slice, grad: Tensor, indices: Tensor, padding_idx: int) -> list[Tensor]:
    local, outside = _within(indices, rows)
    grad = grad.masked_fill((outside | (indices == padding_idx)).unsqueeze(-1), 0)
    return [torch.ops.aten.embedding_dense_backward(grad, local, rows.stop - rows.start, -1, False)]


def pick(classes: slice, x: Tensor, index: Tensor, dim: int, ignore_index: int) -> list[Tensor]:
    local, outside = _within(index.long(), classes)
    return [x.gather(dim, local.unsqueeze(dim)).squeeze(dim).masked_fill_(outside | (index == ignore_index), 0)]


def pick_backward(box: Box, grad: Tensor, index: Tensor, dim: int, ignore_index: int) -> list[Tensor]:
    local, outside = _within(index.long(), box[dim])
    grad = grad.masked_fill(outside | (index == ignore_index), 0)
    return [grad.new_zeros(shape_of(box)).scatter_(dim, local.unsqueeze(dim), grad.unsqueeze(dim))]


def _rows(node: Node, local: Local) -> slice | None:
    rows = local.inputs[0][0]
    return None if rows.stop - rows.start == node.inputs[0].shape[0] else rows


OWN_OPS: dict[str, Callable[[Node, Local], Callable[..., Sequence[Tensor]]]] = {
    ops.MATMUL: lambda node, local: matmul,
    ops.GROUPED_MATMUL: lambda node, local: grouped_matmul,
    ops.ATTENTION: lambda node, local: banded.attention,
    ops.ATTENTION_BACKWARD: lambda node, local: banded.attention_backward,
    "explorer.embedding": lambda node, local: partial(embedding, _rows(node, local)),
    "explorer.embedding_backward": lambda node, local: partial(embedding_backward, local.outputs[0][0]),
    "explorer.pick": lambda node, local: partial(pick, local.inputs[0][node.args["dim"]]),
    "explorer.pick_backward": lambda node, local: partial(pick_backward, local.outputs[0]),
    "explorer.rms_norm": lambda node, local: norms.rms_norm,
    "explorer.rms_norm_backward": lambda node, local: norms.rms_norm_backward,
    "explorer.batch_norm": lambda node, local: partial(norms.batch_norm, local.share),
    "explorer.batch_norm_backward": lambda node, local: partial(norms.batch_norm_backward, local.share),
}
_SPLIT_OPS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "aten._log_softmax.default": norms.split_log_softmax,
    "aten._log_softmax_backward_data.default": norms.split_log_softmax_backward,
}


def kernel_for(node: Node, local: Local, device: torch.device) -> Kernel:
    shapes = [shape_of(box) for box in local.outputs]
    dtypes = [torch_dtype(value.dtype) for value in node.outputs]
    boxes = zip([*local.inputs, *local.outputs], node.inputs + node.outputs, strict=True)
    # A rank with no rows still takes part in an exchange, unless its whole group has no channels.
    exchanges = local.share and ("dim" in node.args or shape_of(local.inputs[0])[1])
    if not exchanges and any(0 in shape_of(box) and value.numel for box, value in boxes):
        return _with_empty_share(node, shapes, dtypes, device)
    args = dict(node.args)
    if node.op.startswith("aten.") and shapes[0] != node.shape:
        args.update({name: shapes[0] for name in _SHAPE_ARGS if isinstance(args.get(name), tuple)})
    if "HxW" in args:  # a group norm
        args["N"] = shape_of(local.inputs[0])[0]
    # These two are a third of a graph's nodes, and a method takes a fraction of the time of a call by keywords.
    if node.op == ops.RESHAPE:
        return lambda tensors: [tensors[0].reshape(shapes[0])]
    if node.op == ops.PERMUTE:
        return lambda tensors: [tensors[0].permute(args["dims"])]
    if node.op == "aten.view_as_complex.default":
        return lambda tensors: [_as_complex(tensors[0])]
    function: Callable[..., Sequence[Tensor]]
    if node.op in OWN_OPS:
        function = OWN_OPS[node.op](node, local)
    elif local.share:
        function = partial(_SPLIT_OPS[node.op], local.share)
    else:
        function = partial(_torch_op, node.op)

    varying = {name: arg for name, arg in args.items() if _has_operand(arg)}
    function = partial(function, **{name: bind(arg, (), device) for name, arg in args.items() if name not in varying})

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        if "HxW" in args:  # these kernels read raw memory
            tensors = [tensor.contiguous() for tensor in tensors]
        results = function(**{name: bind(arg, tensors, device) for name, arg in varying.items()})
        # A device may keep a statistic in another precision than the trace did.
        return [
            r if r.dtype == dtype or _is_statistic(node, i) else r.to(dtype)
            for i, (r, dtype) in enumerate(zip(results, dtypes, strict=True))
        ]

    return run


def _as_complex(pairs: Tensor) -> Tensor:
    """A conversion may leave a pair's halves apart, or at an odd place in a bucket."""
    aligned = pairs.stride(-1) == 1 and not any(n % 2 for n in (pairs.storage_offset(), *pairs.stride()[:-1]))
    return torch.view_as_complex(pairs if aligned else pairs.clone(memory_format=torch.contiguous_format))


def _has_operand(arg: Any) -> bool:
    return isinstance(arg, Operand) or (isinstance(arg, tuple) and any(map(_has_operand, arg)))


def _is_statistic(node: Node, output: int) -> bool:
    return output > 0 and node.op in ("aten.native_layer_norm.default", "aten.native_group_norm.default")


def _torch_op(op: str, /, **kwargs: Any) -> list[Tensor]:
    return call_torch(op, kwargs)


def _with_empty_share(
    node: Node, shapes: list[tuple[int, ...]], dtypes: list[torch.dtype], device: torch.device
) -> Kernel:
    """This rank has none of a split factor. Each output is empty, or a partial sum with only what is added to it."""
    name = "bias" if node.op in ops.CONTRACTIONS else "self" if "index_put" in node.op else ""
    added = node.args.get(name)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True)]
        if added is not None:
            (results[0].movedim(1, -1) if node.op in ops.CONVOLUTIONS else results[0]).add_(tensors[added.index])
        return results

    return run
