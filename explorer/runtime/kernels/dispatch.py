"""Choosing and binding the kernel that runs one node on a rank's local tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer.graph import Node, Operand, ops
from explorer.graph.calls import INTERLEAVED, bind, call_torch
from explorer.graph.dtypes import torch_dtype
from explorer.quantization import dequantize
from explorer.runtime.kernels import banded, chunked_loss, contractions, experts, fp8, norms
from explorer.runtime.kernels.context import ContextAttention, ContextRank
from explorer.sharding.layout import Box, shape_of

Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Arguments that spell out the output's shape, which here must be the local one.
_SHAPE_ARGS = ("shape", "size", "input_sizes", "input_size")
# ATen's kernels that take an input for contiguous, as it is on one device. A redistribution may leave it otherwise.
_IGNORE_STRIDES = frozenset(
    """native_group_norm native_group_norm_backward native_layer_norm_backward weight_norm_interface
    weight_norm_interface_backward adaptive_max_pool3d_backward""".split()
)


class Local(NamedTuple):
    """The parts of a node's tensors that this rank holds. `share` is set where the op's normalized dim is split.

    `real_labels` is false where a replay has made them up, so that one outside the classes is not the user's fault.
    `place` is set where attention's sequence is split, and `needs_lse` where that of its backward is.
    `float8` is set for a matmul that runs so. Its `share`, if it has one, gives all ranks the same scales.
    """

    inputs: Sequence[Box]
    outputs: Sequence[Box]
    share: norms.Share | None = None
    real_labels: bool = True
    place: ContextRank | None = None
    needs_lse: bool = False
    float8: fp8.Fp8 | None = None

    @classmethod
    def whole(cls, node: Node) -> "Local":
        inputs, outputs = (
            [tuple(slice(0, n) for n in v.shape) for v in values] for values in (node.inputs, node.outputs)
        )
        return cls(inputs, outputs)


def _matmul(node: Node, local: Local) -> Callable[..., Sequence[Tensor]]:
    return partial(fp8.matmul, local.float8, local.share) if local.float8 else contractions.matmul


def _pick(node: Node, local: Local) -> Callable[..., Sequence[Tensor]]:
    dim = node.args["dim"]
    return partial(contractions.pick, local.inputs[0][dim], node.inputs[0].shape[dim] if local.real_labels else None)


def _attention(node: Node, local: Local) -> Callable[..., Sequence[Tensor]]:
    is_whole = local.place is None and "documents" not in node.args
    if is_whole and not local.needs_lse:
        return banded.attention if node.op == ops.ATTENTION else banded.attention_backward
    kernels = ContextAttention(node, local.place or ContextRank.alone(node.operand("query").shape[2]))
    if is_whole:
        return kernels.forward_with_lse
    return kernels.forward if node.op == ops.ATTENTION else kernels.backward


def _chunked_loss(node: Node, local: Local) -> Callable[..., Sequence[Tensor]]:
    classes = local.inputs[node.args["weight"].index][node.args["transposed"]]
    if node.op == ops.CHUNKED_LOSS_BACKWARD:
        return partial(chunked_loss.backward, classes)
    return partial(chunked_loss.forward, classes, local.share, local.real_labels)


def _on_experts(kernel: Callable[..., Sequence[Tensor]]) -> Callable[[Node, Local], Callable[..., Sequence[Tensor]]]:
    return lambda node, local: partial(kernel, local.inputs[0][0], node.inputs[0].shape[1])


def _dispatch(node: Node, local: Local) -> Callable[..., Sequence[Tensor]]:
    slots = node.shape[1]
    return partial(experts.dispatch, local.inputs[1][0], slots, slots // node.inputs[1].shape[0])


def _combine(node: Node, local: Local) -> Callable[..., Sequence[Tensor]]:
    return partial(experts.combine, local.inputs[0][1], node.inputs[0].shape[1], shape_of(local.outputs[0])[0])


KERNELS: dict[str, Callable[[Node, Local], Callable[..., Sequence[Tensor]]]] = {
    ops.MATMUL: _matmul,
    ops.GROUPED_MATMUL: lambda node, local: contractions.grouped_matmul,
    ops.ROUTE: lambda node, local: partial(experts.route, local.outputs[0], node.shape),
    ops.DISPATCH: _dispatch,
    ops.COMBINE: _combine,
    ops.EXPERT_MATMUL: _on_experts(experts.matmul),
    ops.EXPERT_LOOKUP: _on_experts(experts.lookup),
    ops.EXPERT_SUM: _on_experts(experts.total),
    **dict.fromkeys(ops.ATTENTIONS, _attention),
    ops.EMBEDDING: lambda node, local: partial(contractions.embedding, local.inputs[0][0], node.inputs[0].shape[0]),
    ops.EMBEDDING_BACKWARD: lambda node, local: partial(contractions.embedding_backward, local.outputs[0][0]),
    **dict.fromkeys(ops.CHUNKED_LOSSES, _chunked_loss),
    ops.DEQUANTIZE: lambda node, local: lambda **args: [dequantize(**args)],
    ops.PICK: _pick,
    ops.PICK_BACKWARD: lambda node, local: partial(contractions.pick_backward, local.outputs[0]),
    ops.RMS_NORM: lambda node, local: norms.rms_norm,
    ops.RMS_NORM_BACKWARD: lambda node, local: norms.rms_norm_backward,
    ops.BATCH_NORM: lambda node, local: partial(norms.batch_norm, local.share),
    ops.BATCH_NORM_BACKWARD: lambda node, local: partial(norms.batch_norm_backward, local.share),
}
_SPLIT_OPS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "aten._log_softmax.default": norms.split_log_softmax,
    "aten._log_softmax_backward_data.default": norms.split_log_softmax_backward,
}


def kernel_for(node: Node, local: Local, device: torch.device) -> Kernel:
    routed = next((index for index, value in enumerate(node.inputs) if value.is_routed), None)
    if routed is None:
        return _kernel(node, local, device, shape_of(local.outputs[0])[1] if node.op == ops.ROUTE else 0)
    # How many rows a rank has is known only once they are here. Most kernels ask only whether there are any.
    for_rows = lru_cache(maxsize=2)(partial(_kernel, node, local, device))
    is_sized = any(name in node.args for name in _SHAPE_ARGS)
    is_sized |= any(0 in shape_of(box) for box in (*local.inputs, *local.outputs))

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        rows = tensors[routed].shape[1]
        return for_rows(rows if is_sized else min(rows, 1))(tensors)

    return run


def _kernel(node: Node, local: Local, device: torch.device, rows: int) -> Kernel:
    """`rows` is how many this rank has of the node's routed tensors."""
    values = node.inputs + node.outputs
    parts = [
        (1, rows, *shape_of(box[2:])) if value.is_routed else shape_of(box)
        for box, value in zip([*local.inputs, *local.outputs], values, strict=True)
    ]
    shapes, dtypes = parts[len(node.inputs) :], [torch_dtype(value.dtype) for value in node.outputs]
    # A rank with no rows still takes part in an exchange, unless its whole group has no channels, samples or heads.
    exchanges = (
        0 not in parts[0][:2] if local.place else local.share and (local.float8 or "dim" in node.args or parts[0][1])
    )
    if not exchanges and any(0 in part and value.numel for part, value in zip(parts, values, strict=True)):
        return _with_empty_share(node, shapes, dtypes, device)
    args = {name: arg for name, arg in node.args.items() if name != INTERLEAVED}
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
    if node.op == "aten.view_as_real.default":  # an input or a gradient may come with its conjugation pending
        return lambda tensors: [torch.view_as_real(tensors[0].resolve_conj())]
    function: Callable[..., Sequence[Tensor]]
    if node.op in KERNELS:
        function = KERNELS[node.op](node, local)
    elif local.share:
        function = partial(_SPLIT_OPS[node.op], local.share)
    else:
        function = partial(norms.torch_norm if node.op in norms.TORCH_NORMS else _torch_op, node.op)

    varying = {name: arg for name, arg in args.items() if _has_operand(arg)}
    function = partial(function, **{name: bind(arg, (), device) for name, arg in args.items() if name not in varying})

    ignores_strides = ops.short_name(node.op) in _IGNORE_STRIDES

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        if ignores_strides:
            tensors = [tensor.contiguous() for tensor in tensors]
        results = function(**{name: bind(arg, tensors, device) for name, arg in varying.items()})
        # A device may keep a statistic in more precision than the trace did.
        return [
            r if r.dtype == dtype or (_is_statistic(node, i) and r.itemsize > dtype.itemsize) else r.to(dtype)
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
    adds_to_self = "index_put" in node.op or ops.short_name(node.op) == "scatter_add"
    added = node.args.get("bias" if node.op in ops.CONTRACTIONS else "self" if adds_to_self else "base")
    added = added if isinstance(added, Operand) and node.op not in ops.CHUNKED_LOSSES else None

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True)]
        if added is not None:
            (results[0].movedim(1, -1) if node.op in ops.CONVOLUTIONS else results[0]).add_(tensors[added.index])
        return results

    return run
