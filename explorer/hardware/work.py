"""How much arithmetic and memory traffic a node needs at given local shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from explorer.graph import Node, bands, ops
from explorer.graph.dtypes import itemsize
from explorer.hardware.attention import AttentionCall, platform_of, scratch_bytes
from explorer.hardware.gpu import GPU
from explorer.quantization import has_own_kernel

Shapes = Sequence[tuple[int, ...]]
Kind = Literal["matmul", "attention", "convolution", "stream"]
FLOP_COUNTS: dict[str, Callable[..., float]] = {}  # users' ops: input shapes to FLOPs
WITH_SCRATCH = ops.ATTENTIONS | ops.CHUNKED_LOSSES | {ops.COMBINE}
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
    "route": 10,  # a radix sort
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
    attention: AttentionCall | None = None
    of_weights: bool = False  # whether an expert matmul sums over its rows, for its weights' gradient

    @property
    def widths(self) -> tuple[int, ...]:
        """Of a matmul's operands and result, apart from the number of an expert's rows."""
        return self.dims[1:3] if self.of_weights else self.dims[2:]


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
    elif node.op == ops.DISPATCH:  # a token's choices lie too far apart for a cache to keep its row
        read[1] = written[0]
    elif node.op == ops.COMBINE:
        read[1] += 2 * _unsummed_bytes(node, inputs)
    return read, written


def _unsummed_bytes(combine: Node, inputs: Shapes) -> int:
    """Where a token has several slots, their rows are put in order before they are summed."""
    return math.prod(inputs[1]) * itemsize(combine.dtype) * (combine.inputs[1].numel > combine.outputs[0].numel)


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


def _expert_matmul(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    """A rank's rows are taken to be spread evenly over its experts."""
    (_, rows, k), n = inputs[1], outputs[0][2]
    experts = inputs[2][0] if (by_row := node.outputs[0].is_routed) else outputs[0][0]
    each = -(-rows // max(experts, 1))
    work = _work("matmul", 2 * rows * k * n, node, inputs, outputs)
    return work._replace(dims=(experts, each, n, k) if by_row else (experts, k, n, each), of_weights=not by_row)


def _dequantize(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    """Without a kernel of its own, the weight is written, read again to be scaled, and written."""
    work, format = _streamed(node, inputs, outputs), node.args["format"]
    if has_own_kernel(format, node.shape[1] // node.operand("scale").shape[1]):
        return work
    indices = 0 if format == "int8" else 2 * 4 * math.prod(inputs[0])  # in int32, written and read
    return work._replace(nbytes=work.nbytes + indices + 2 * math.prod(outputs[0]) * itemsize(node.dtype))


def _chunked_loss(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    """The model's own matmuls. `hardware/chunked_loss.py` has the time of all that runs."""
    x, weight = (inputs[node.args[name].index] for name in ("x", "weight"))
    matmuls = sum(node.args["output_mask"][:2]) if node.op == ops.CHUNKED_LOSS_BACKWARD else 1
    dims = matmuls, math.prod(x[:-1]), weight[node.args["transposed"]], x[-1]
    work = _work("matmul", 2 * math.prod(dims), node, inputs, outputs, dims)
    return work._replace(dtype=node.operand("x").dtype, op=ops.short_name(ops.MATMUL))


def attention_call(node: Node, inputs: Shapes, asked: str = "auto") -> AttentionCall:
    query, key, value = (inputs[node.args[name].index] for name in ("query", "key", "value"))
    rows, columns, mask = query[2], key[2], node.args["mask"]
    if mask is not None and (band := node.args.get("band")):
        rows, columns = max(
            ((q.stop - q.start, k.stop - k.start) for q, k in bands.blocks(band, rows, columns)), key=math.prod
        )
    return AttentionCall(
        dtype=node.dtype,
        width=query[3],
        value_width=value[3],
        heads=query[0] * query[1],
        key_heads=key[0] * key[1],
        rows=rows,
        columns=columns,
        mask_planes=0 if mask is None else math.prod(inputs[mask.index][:2]),
        mask_is_row=mask is not None and inputs[mask.index][2] == 1,
        is_causal=node.args["is_causal"],
        dropout=bool(node.args["dropout_p"]),
        mask_gradient=node.args.get("mask_gradient", False),
        varies="documents" in node.args,
        asked=asked,
    )


def scratch_of(gpu: GPU, node: Node, inputs: Shapes, attention: str) -> int:
    """The bytes that the node's kernel allocates beyond its results. The node is attention or a combine."""
    if node.op == ops.COMBINE:
        return _unsummed_bytes(node, inputs)
    backward = node.op == ops.ATTENTION_BACKWARD
    sums = sum(math.prod(inputs[node.args[name].index]) for name in ("key", "value"))  # of the blocks' gradients
    banded = 4 * sums if backward and node.args.get("band") and node.args["mask"] and itemsize(node.dtype) < 4 else 0
    return scratch_bytes(platform_of(gpu), attention_call(node, inputs, attention), backward) + banded


def _attention(node: Node, inputs: Shapes, outputs: Shapes) -> Work:
    call, rows, columns = attention_call(node, inputs), *(inputs[node.args[name].index][2] for name in ("query", "key"))
    if "documents" in node.args:
        whole, rest = divmod(rows, length := node.args["document_length"])
        pairs = whole * _seen(node.args["band"], length) + _seen(node.args["band"], rest)
    elif call.is_causal:
        side = min(rows, columns)
        pairs = side * (side + 1) // 2 + (rows - side) * columns
    else:
        pairs = bands.pairs(band, rows, columns) if (band := node.args.get("band")) else rows * columns
    nbytes = sum(map(sum, tensor_bytes(node, inputs, outputs)))
    return attention_work(call, pairs, nbytes, node.op == ops.ATTENTION_BACKWARD, rows)


def _seen(band: bands.Band, length: int) -> int:
    """The pairs of a query and a key in one document."""
    earlier, later = (max(length - 1 - abs(side), 0) for side in band)  # the diagonals outside the band
    return length**2 - earlier * (earlier + 1) // 2 - later * (later + 1) // 2


def attention_work(call: AttentionCall, pairs: int, nbytes: float, backward: bool, rows: int | None = None) -> Work:
    """`rows` are the queries, where they take several such calls."""
    rows = call.rows if rows is None else rows
    flops: float = 2 * call.heads * pairs * (call.width + call.value_width)
    if backward:
        flops *= backward_flops(call.dropout or call.mask_gradient)
    dims = call.heads * -(-rows // QUERY_BLOCK), -(-pairs // max(rows, 1))
    name = ops.short_name(ops.ATTENTION_BACKWARD if backward else ops.ATTENTION)
    return Work("attention", flops, nbytes, call.dtype, name, dims, call)


def backward_flops(runs_forward: bool) -> float:
    """Of fused attention, over its forward's: it does five matmuls to the forward's two."""
    return 2.5 + runs_forward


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
    ops.EXPERT_MATMUL: _expert_matmul,
    ops.DEQUANTIZE: _dequantize,
    **dict.fromkeys(ops.CHUNKED_LOSSES, _chunked_loss),
    **dict.fromkeys((*ops.ROUTING, ops.EXPERT_LOOKUP, ops.EXPERT_SUM), _streamed),
    **dict.fromkeys(ops.ATTENTIONS, _attention),
    **dict.fromkeys(ops.CONVOLUTIONS, _convolution),
    **dict.fromkeys((ops.EMBEDDING, ops.EMBEDDING_BACKWARD, ops.PICK, ops.PICK_BACKWARD), _streamed),
    **dict.fromkeys((ops.RMS_NORM, ops.RMS_NORM_BACKWARD, ops.BATCH_NORM, ops.BATCH_NORM_BACKWARD), _streamed),
}
