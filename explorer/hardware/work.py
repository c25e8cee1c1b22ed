"""How much arithmetic and memory traffic a node needs at given local shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from explorer.graph import Node, bands, ops
from explorer.graph.dtypes import itemsize

Shapes = Sequence[tuple[int, ...]]
Kind = Literal["matmul", "attention", "convolution", "stream"]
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
    """The arithmetic and memory traffic of one kernel.

    `kind` says which units do the FLOPs. A "stream" op is bound by memory traffic, so its FLOPs are not counted.

    `dims` is a matmul's batch, m, n and k; or attention's blocks of queries, and the keys that a query sees.
    """

    kind: Kind
    flops: float
    nbytes: float
    dtype: str
    op: str = ""
    dims: tuple[int, ...] = ()


def work_of(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    """An op of torch's that is not in `WORK` is taken to be bound by its memory traffic."""
    price = WORK.get(node.op) or (_registered if node.op in FLOP_COUNTS else _streamed)
    return price(node, inputs, outputs)


def tensor_bytes(node: Node, inputs: Shapes, outputs: Shapes) -> tuple[list[int], list[int]]:
    """What the node reads of each input, and writes of each output."""
    read, written = (
        [math.prod(shape) * itemsize(value.dtype) for shape, value in zip(shapes, values, strict=True)]
        for shapes, values in ((inputs, node.inputs), (outputs, node.outputs))
    )
    if ops.short_name(node.op) in _LOOKUPS:
        read[0] = min(read[0], sum(written))
    return read, written


def _work(kind: Kind, flops: float, node: Node, inputs: Shapes, outputs: Shapes, dims: tuple[int, ...] = ()) -> Work:
    read, written = tensor_bytes(node, inputs, outputs)
    name = ops.short_name(node.op)
    passes = _PASSES.get(name, 1) if kind == "stream" else 1
    return Work(kind, flops, (sum(read) + sum(written)) * passes, node.dtype, name, dims)


def _streamed(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    return _work("stream", 0, node, inputs, outputs)


def _registered(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    return _work("matmul", FLOP_COUNTS[node.op](*inputs), node, inputs, outputs)


def _matmul(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    left, right, out = node.args["equation"].replace("->", ",").split(",")
    sizes = dict(zip(left + right, (*inputs[0], *inputs[1]), strict=True))
    dims = [1, 1, 1, 1]
    for letter, size in sizes.items():
        dims[3 if letter not in out else 2 if letter not in left else 1 if letter not in right else 0] *= size
    return _work("matmul", 2 * math.prod(dims), node, inputs, outputs, tuple(dims))


def _grouped_matmul(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    """The rows are taken to be spread evenly over the experts."""
    (rows, k), right, (experts,) = inputs
    if len(right) == 3:
        dims = experts, -(-rows // max(experts, 1)), right[-1], k
    else:
        dims = experts, rows, right[-1], -(-k // max(experts, 1))
    return _work("matmul", 2 * rows * k * right[-1], node, inputs, outputs, dims)


def _attention(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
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
    return _work("attention", flops, node, inputs, outputs, dims)


def _convolution(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    backward = "output_mask" in node.args
    x, weight = inputs[node.args["input"].index], inputs[node.args["weight"].index]
    y = inputs[0] if backward else outputs[0]
    positions = x[0] * math.prod((x if node.args["transposed"] else y)[2:])
    flops = 2 * positions * math.prod(weight) * (len(outputs) if backward else 1)
    return _work("convolution", flops, node, inputs, outputs)


WORK: dict[str, Callable[[Node, Shapes, Shapes], Work]] = {
    ops.MATMUL: _matmul,
    ops.GROUPED_MATMUL: _grouped_matmul,
    **dict.fromkeys((ops.ATTENTION, ops.ATTENTION_BACKWARD), _attention),
    **dict.fromkeys(ops.CONVOLUTIONS, _convolution),
    **dict.fromkeys((ops.EMBEDDING, ops.EMBEDDING_BACKWARD, ops.PICK, ops.PICK_BACKWARD), _streamed),
    **dict.fromkeys((ops.RMS_NORM, ops.RMS_NORM_BACKWARD, ops.BATCH_NORM, ops.BATCH_NORM_BACKWARD), _streamed),
}
