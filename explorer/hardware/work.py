"""How much arithmetic and memory traffic a node needs at given local shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from explorer.graph import Node, ops
from explorer.graph.dtypes import itemsize

Shapes = Sequence[tuple[int, ...]]
FLOP_COUNTS: dict[str, Callable[..., float]] = {}  # users' ops: input shapes to FLOPs
# These read only the elements that they return.
_LOOKUPS = {"embedding", "pick", "index", "index_select", "gather"}


class Work(NamedTuple):
    """`kind` says which units do the FLOPs. A "stream" op is bound by memory traffic, so its FLOPs are not counted."""

    kind: Literal["matmul", "attention", "convolution", "stream"]
    flops: float
    nbytes: float
    dtype: str


def work_of(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    read = [math.prod(shape) * itemsize(value.dtype) for shape, value in zip(inputs, node.inputs, strict=True)]
    written = sum(math.prod(shape) * itemsize(value.dtype) for shape, value in zip(outputs, node.outputs, strict=True))
    if ops.short_name(node.op) in _LOOKUPS:
        read[0] = min(read[0], written)
    nbytes = sum(read) + written
    if node.op == ops.MATMUL:
        terms = node.args["equation"].split("->")[0].split(",")
        sizes = {
            letter: n for term, shape in zip(terms, inputs, strict=False) for letter, n in zip(term, shape, strict=True)
        }
        return Work("matmul", 2 * math.prod(sizes.values()), nbytes, node.dtype)
    if node.op == ops.GROUPED_MATMUL:
        return Work("matmul", 2 * math.prod(inputs[0]) * inputs[1][-1], nbytes, node.dtype)
    if node.op in (ops.ATTENTION, ops.ATTENTION_BACKWARD):
        return Work("attention", _attention_flops(node, inputs), nbytes, node.dtype)
    if node.op in ops.CONVOLUTIONS:
        return Work("convolution", _convolution_flops(node, inputs, outputs), nbytes, node.dtype)
    if node.op in FLOP_COUNTS:
        return Work("matmul", FLOP_COUNTS[node.op](*inputs), nbytes, node.dtype)
    return Work("stream", 0, nbytes, node.dtype)


def _attention_flops(node: Node, inputs: Shapes) -> float:
    query, key, value = (inputs[node.args[name].index] for name in ("query", "key", "value"))
    rows, columns = query[2], key[2]
    pairs = rows * columns
    if node.args["is_causal"]:
        side = min(rows, columns)
        pairs = side * (side + 1) // 2 + (rows - side) * columns
    forward = 2 * query[0] * query[1] * pairs * (query[3] + value[3])
    if node.op == ops.ATTENTION:
        return forward
    # The backward kernel does five matmuls to the forward's two. With dropout the runtime runs the forward again too.
    return forward * (3.5 if node.args["dropout_p"] or node.args["mask_gradient"] else 2.5)


def _convolution_flops(node: Node, inputs: Shapes, outputs: Shapes) -> float:
    backward = "output_mask" in node.args
    x, weight = inputs[node.args["input"].index], inputs[node.args["weight"].index]
    y = inputs[0] if backward else outputs[0]
    positions = x[0] * math.prod((x if node.args["transposed"] else y)[2:])
    return 2 * positions * math.prod(weight) * (len(outputs) if backward else 1)
