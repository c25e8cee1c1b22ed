"""How much arithmetic and memory traffic a node needs at given local shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from explorer.graph import Node, bands, ops
from explorer.graph.dtypes import itemsize

Shapes = Sequence[tuple[int, ...]]
FLOP_COUNTS: dict[str, Callable[..., float]] = {}  # users' ops: input shapes to FLOPs
QUERY_BLOCK = 128  # the rows of attention that one SM works on
# These read only the elements that they return.
_LOOKUPS = {"embedding", "pick", "index", "index_select", "gather"}
# How many times over an eager kernel moves its tensors, where it reads them twice or first fills its result with zeros.
_PASSES = {
    "log_softmax": 1.5,
    "log_softmax_backward_data": 1.33,
    "native_layer_norm_backward": 1.67,
    "rms_norm_backward": 1.67,
    "native_group_norm": 1.5,
    "native_group_norm_backward": 1.67,
    "batch_norm": 1.5,
    "batch_norm_backward": 1.67,
    "embedding_backward": 1.5,
    "slice_backward": 1.33,
}


class Work(NamedTuple):
    """`kind` says which units do the FLOPs. A "stream" op is bound by memory traffic, so its FLOPs are not counted.

    `dims` is a matmul's batch, m, n and k; or attention's blocks of queries, and the keys that a query sees.
    """

    kind: Literal["matmul", "attention", "convolution", "stream"]
    flops: float
    nbytes: float
    dtype: str
    op: str = ""
    dims: tuple[int, ...] = ()


def work_of(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    name = ops.short_name(node.op)
    read, written = tensor_bytes(node, inputs, outputs)
    nbytes = sum(read) + sum(written)
    if dims := _matmul_dims(node, inputs):
        return Work("matmul", _matmul_flops(node, inputs, dims), nbytes, node.dtype, name, dims)
    if node.op in (ops.ATTENTION, ops.ATTENTION_BACKWARD):
        return _attention(node, inputs, nbytes)
    if node.op in ops.CONVOLUTIONS:
        return Work("convolution", _convolution_flops(node, inputs, outputs), nbytes, node.dtype, name)
    if node.op in FLOP_COUNTS:
        return Work("matmul", FLOP_COUNTS[node.op](*inputs), nbytes, node.dtype, name)
    return Work("stream", 0, nbytes * _PASSES.get(name, 1), node.dtype, name)


def tensor_bytes(node: Node, inputs: Shapes, outputs: Shapes) -> tuple[list[int], list[int]]:
    """What the node reads of each input, and writes of each output."""
    read, written = (
        [math.prod(shape) * itemsize(value.dtype) for shape, value in zip(shapes, values, strict=True)]
        for shapes, values in ((inputs, node.inputs), (outputs, node.outputs))
    )
    if ops.short_name(node.op) in _LOOKUPS:
        read[0] = min(read[0], sum(written))
    return read, written


def _matmul_dims(node: Node, inputs: Shapes) -> tuple[int, ...]:
    if node.op == ops.GROUPED_MATMUL:  # the rows are taken to be spread evenly over the experts
        (rows, k), right, (experts,) = inputs
        if len(right) == 3:
            return experts, -(-rows // max(experts, 1)), right[-1], k
        return experts, rows, right[-1], -(-k // max(experts, 1))
    if node.op != ops.MATMUL:
        return ()
    left, right, out = node.args["equation"].replace("->", ",").split(",")
    sizes = dict(zip(left + right, (*inputs[0], *inputs[1]), strict=True))
    dims = [1, 1, 1, 1]
    for letter, size in sizes.items():
        dims[3 if letter not in out else 2 if letter not in left else 1 if letter not in right else 0] *= size
    return tuple(dims)


def _matmul_flops(node: Node, inputs: Shapes, dims: tuple[int, ...]) -> int:
    return 2 * (math.prod(dims) if node.op == ops.MATMUL else math.prod(inputs[0]) * inputs[1][-1])


def _attention(node: Node, inputs: Shapes, nbytes: int) -> Work:
    query, key, value = (inputs[node.args[name].index] for name in ("query", "key", "value"))
    rows, columns = query[2], key[2]
    pairs = bands.pairs(band, rows, columns) if (band := node.args.get("band")) else rows * columns
    if node.args["is_causal"]:
        side = min(rows, columns)
        pairs = side * (side + 1) // 2 + (rows - side) * columns
    flops: float = 2 * query[0] * query[1] * pairs * (query[3] + value[3])
    if node.op == ops.ATTENTION_BACKWARD:
        # The kernel does five matmuls to the forward's two. With dropout the runtime runs the forward again too.
        flops *= 3.5 if node.args["dropout_p"] or node.args["mask_gradient"] else 2.5
    dims = query[0] * query[1] * -(-rows // QUERY_BLOCK), -(-pairs // max(rows, 1))
    return Work("attention", flops, nbytes, node.dtype, ops.short_name(node.op), dims)


def _convolution_flops(node: Node, inputs: Shapes, outputs: Shapes) -> float:
    backward = "output_mask" in node.args
    x, weight = inputs[node.args["input"].index], inputs[node.args["weight"].index]
    y = inputs[0] if backward else outputs[0]
    positions = x[0] * math.prod((x if node.args["transposed"] else y)[2:])
    return 2 * positions * math.prod(weight) * (len(outputs) if backward else 1)
