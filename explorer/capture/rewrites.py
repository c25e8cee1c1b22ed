"""ATen ops written in fewer kinds of op, so that few sharding rules cover them all.

A rewrite runs on fake tensors with the recorder active. It gets the op's arguments by name, and may return
`NotImplemented` to have the op recorded as it is. Ops that a GPU runs as one fused kernel stay whole.

A graph records the names of its rewrites, and training traces the model again with just those. So what a name does
never changes: to trace an op in a new way, add a rewrite under a new name, after the old one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch

from explorer.capture.known import evaluate, untraced
from explorer.capture.quantized import dequantize
from explorer.capture.recorder import Recorder, Rewrite
from explorer.errors import ExplorerError
from explorer.graph import ops
from explorer.graph.dtypes import dtype_name

aten = torch.ops.aten
Args = dict[str, Any]
REWRITES: dict[str, dict[Any, Rewrite]] = {}  # by name, and then by the op that each replaces
_NONE, _MEAN = 0, 1  # ATen's codes for a loss's reduction


def rewrite(name: str, *targets: Any) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES[name] = dict.fromkeys(targets, function)
        return function

    return register


@rewrite(
    "torch_decomposition",
    *(
        getattr(aten, name).default
        for name in """
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits soft_margin_loss
    soft_margin_loss_backward log_sigmoid_forward log_sigmoid_backward glu glu_backward _prelu_kernel
    _prelu_kernel_backward stack dot vdot mv addmv addr pixel_shuffle pixel_unshuffle
    channel_shuffle nansum _euclidean_dist
""".split()
    ),
)
def torch_decomposition(recorder: Recorder, func: Any, a: Args) -> Any:
    # A decomposition may name its arguments differently from the schema.
    positional = [a[arg.name] for arg in func._schema.arguments if not arg.kwarg_only]
    keywords = {arg.name: a[arg.name] for arg in func._schema.arguments if arg.kwarg_only}
    return decomposition_table[func](*positional, **keywords)


@rewrite(
    "filled",
    aten.zeros.default,
    aten.ones.default,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.scalar_tensor.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.empty_like.default,
    aten.full_like.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_empty.default,
    aten.new_full.default,
    aten.new_empty_strided.default,
    aten.zero.default,
    aten.fill.Scalar,
    aten._efficientzerotensor.default,
)
def filled(recorder: Recorder, func: Any, a: Args) -> Any:
    """These read only the shape of their input, so they must not keep it alive."""
    with recorder.paused():
        result = func(**a)
    fill = next((a[key] for key in ("fill_value", "value", "s") if key in a), int("ones" in func.__name__))
    return recorder.hold(result, recorder.read(aten.full(result.shape, fill, dtype=result.dtype)))


@rewrite("copy", aten.copy.default, aten.fill.Tensor)
def copy(recorder: Recorder, func: Any, a: Args) -> Any:
    source = a["src"] if "src" in a else a["value"]
    while source.ndim > a["self"].ndim:
        source = source.squeeze(0)
    return to_copy(recorder, func, {"self": source.expand(a["self"].shape), "dtype": a["self"].dtype})


@rewrite("to_copy", aten._to_copy.default)
def to_copy(recorder: Recorder, func: Any, a: Args) -> Any:
    x, dtype = a["self"], a["dtype"] or a["self"].dtype
    if dtype == x.dtype:
        return aten.clone(x, memory_format=a.get("memory_format"))
    with recorder.paused():
        result = aten._to_copy(x, dtype=dtype, memory_format=a.get("memory_format"), device=torch.device("cpu"))
    return recorder.hold(result, recorder.builder.cast(recorder.read(x), dtype_name(dtype)))


@rewrite(
    "split",
    aten.split.Tensor,
    aten.unsafe_split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split_with_sizes.default,
)
def split(recorder: Recorder, func: Any, a: Args) -> Any:
    with recorder.paused():
        sizes = [piece.shape[a["dim"]] for piece in func(**a)]
    return [aten.slice(a["self"], a["dim"], sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@rewrite("unbind", aten.unbind.int)
def unbind(recorder: Recorder, func: Any, a: Args) -> Any:
    return [a["self"].select(a["dim"], i) for i in range(a["self"].shape[a["dim"]])]


@rewrite("cat", aten.cat.default)
def cat(recorder: Recorder, func: Any, a: Args) -> Any:
    """A key-value cache starts by appending to an empty tensor."""
    full = [tensor for tensor in a["tensors"] if tensor.numel()]
    if not full or len(full) == len(a["tensors"]):
        return NotImplemented
    with recorder.paused():
        result = func(**a)
    joined = full[0] if len(full) == 1 else aten.cat(full, a["dim"])
    return recorder.hold(result, recorder.builder.cast(recorder.read(joined), dtype_name(result.dtype)))


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dims from outermost to innermost, if the elements fill their memory exactly once."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    dense = all(shape[d] == 1 or strides[d] == math.prod(shape[e] for e in order[i + 1 :]) for i, d in enumerate(order))
    return order if dense else None


@rewrite("as_strided", aten.as_strided.default, aten.as_strided_.default)
def as_strided(recorder: Recorder, func: Any, a: Args) -> Any:
    """torch's own code uses it to see the same elements in another shape or order, which needs no strides."""
    x, size = a["self"], list(a["size"])
    before, after = _memory_order(x.shape, x.stride()), _memory_order(size, a["stride"])
    if (
        before is None
        or after is None
        or x.numel() != math.prod(size)
        or a["storage_offset"] not in (None, x.storage_offset())
    ):
        return NotImplemented
    if func._schema.is_mutable:
        same = list(x.shape) == size and [d for d in before if size[d] > 1] == [d for d in after if size[d] > 1]
        return x if same else NotImplemented
    return x.permute(before).view([size[dim] for dim in after]).permute([after.index(d) for d in range(len(size))])


@rewrite("mean", aten.mean.default, aten.mean.dim)
def mean(recorder: Recorder, func: Any, a: Args) -> Any:
    """A sum over the global count is right for uneven shards too. float16 would overflow in the sum."""
    x, dtype = a["self"], a["dtype"] or a["self"].dtype
    dims = a.get("dim") or list(range(x.ndim))
    total = aten.sum(x, dims, a.get("keepdim", False), dtype=torch.float32 if dtype == torch.float16 else dtype)
    return (total / math.prod(x.shape[dim] for dim in dims if x.ndim)).to(dtype)


@rewrite("matmul", aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def matmul(recorder: Recorder, func: Any, a: Args) -> Any:
    left, right = [arg for arg in a.values() if isinstance(arg, torch.Tensor)][-2:]
    with recorder.paused():
        result = func(**a)
    if left.dtype != right.dtype:
        raise RuntimeError(f"a matmul's operands must have the same dtype, but got {left.dtype} and {right.dtype}")
    fused = "beta" in a and a["beta"] == a["alpha"] == 1
    equation = "mk,kn->mn" if left.ndim == 2 else "bmk,bkn->bmn"
    operands = recorder.read([left, right, a["self"] if fused else None])
    recorder.hold(result, recorder.builder.matmul(equation, operands[0], operands[1], operands[2], result.shape))
    if "beta" not in a or fused:
        return result
    result = result if a["alpha"] == 1 else result * a["alpha"]
    return aten.add(result, a["self"], alpha=a["beta"]) if a["beta"] else result


@rewrite("grouped_matmul", aten._grouped_mm.default)
def grouped_matmul(recorder: Recorder, func: Any, a: Args) -> Any:
    """A mixture of experts' matmul, in which `offsets` ends each expert's rows; or its weights' gradient."""
    left, right, offsets = a["self"], a["mat2"], a["offs"]
    if left.ndim != 2 or offsets is None or a["bias"] is not None:
        return NotImplemented
    shape = (left.shape[0], right.shape[-1]) if right.ndim == 3 else (len(offsets), left.shape[0], right.shape[1])
    return recorder.call(ops.GROUPED_MATMUL, {"a": left, "b": right, "offsets": offsets}, (shape, left.dtype))[0]


@rewrite("bincount", aten.bincount.default)
def bincount(recorder: Recorder, func: Any, a: Args) -> Any:
    """With `minlength` bins, and no more: a larger entry is then an error, and not a longer result."""
    x = a["self"]
    if not a["minlength"] or a["weights"] is not None or x.is_floating_point():
        return NotImplemented
    ones = torch.ones(x.shape, dtype=torch.int64)
    return torch.zeros(a["minlength"], dtype=torch.int64).scatter_add(0, x.long(), ones)


@rewrite("embedding", aten.embedding.default)
def embedding(recorder: Recorder, func: Any, a: Args) -> Any:
    if a["sparse"]:
        raise ExplorerError("an embedding has sparse=True, and sparse gradients can't be sharded. Pass sparse=False.")
    rows = a["weight"].shape[0]
    with no_dispatch():  # positions are known, and would fail only on the GPUs
        known = evaluate(recorder.builder, recorder.read(a["indices"]), recorder.constants)
        if known is not None and known.numel() and (last := int(known.max())) >= rows:
            raise ExplorerError(f"an embedding of {rows} rows is asked for row {last}. Use a shorter sequence.")
    output = ([*a["indices"].shape, a["weight"].shape[1]], a["weight"].dtype)
    return recorder.call(ops.EMBEDDING, {"weight": a["weight"], "indices": a["indices"]}, output)[0]


@rewrite("embedding_backward", aten.embedding_dense_backward.default)
def embedding_backward(recorder: Recorder, func: Any, a: Args) -> Any:
    if a["scale_grad_by_freq"]:
        return NotImplemented
    grad = a["grad_output"]
    args = {"grad": grad, "indices": a["indices"], "padding_idx": a["padding_idx"]}
    return recorder.call(ops.EMBEDDING_BACKWARD, args, ([a["num_weights"], grad.shape[-1]], grad.dtype))[0]


@rewrite("convolution_backward", aten.convolution_backward.default)
def convolution_backward(recorder: Recorder, func: Any, a: Args) -> Any:
    """The bias's gradient is a plain sum, and shards unlike the other two."""
    if not a["output_mask"][2]:
        return NotImplemented
    mask, grad = [*a["output_mask"][:2], False], a["grad_output"]
    first = func(**a | {"output_mask": mask, "bias_sizes": None})[:2] if any(mask) else (None, None)
    return *first, grad.sum([0, *range(2, grad.ndim)])


def _row_weights(a: Args) -> torch.Tensor:
    """How much each target counts: its class's weight, or nothing where it is ignored."""
    counts = a["target"] != a["ignore_index"]
    if a["weight"] is None:
        return counts.to(torch.promote_types(a["self"].dtype, torch.float32))
    return a["weight"][a["target"] * counts] * counts


@rewrite("nll_loss", aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(recorder: Recorder, func: Any, a: Args) -> Any:
    """The sum and the count are apart, so ranks may hold different numbers of ignored labels."""
    x, weights = a["self"], _row_weights(a)
    args = {"x": x, "index": a["target"], "dim": min(1, x.ndim - 1), "ignore_index": a["ignore_index"]}
    losses = -recorder.call(ops.PICK, args, (a["target"].shape, x.dtype))[0] * weights
    total = weights.sum()
    if a["reduction"] != _NONE:
        losses = losses.sum() / total if a["reduction"] == _MEAN else losses.sum()
    return losses.to(x.dtype), total


@rewrite("nll_loss_backward", aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(recorder: Recorder, func: Any, a: Args) -> Any:
    x = a["self"]
    grad = a["grad_output"] / a["total_weight"] if a["reduction"] == _MEAN else a["grad_output"]
    rows = (-grad * _row_weights(a)).to(x.dtype)
    args = {"grad": rows, "index": a["target"], "dim": min(1, x.ndim - 1), "ignore_index": a["ignore_index"]}
    return recorder.call(ops.PICK_BACKWARD, args, (x.shape, x.dtype))[0]


@rewrite("masked_assignment", aten.index_put.default)
def masked_assignment(recorder: Recorder, func: Any, a: Args) -> Any:
    """`x[mask] = number` keeps its shape whatever the mask holds."""
    x, masks = a["self"], [index for index in a["indices"] if index is not None]
    if len(masks) != 1 or masks[0].dtype != torch.bool or a["values"].numel() != 1 or a["accumulate"]:
        return NotImplemented
    trailing = x.ndim - (len(a["indices"]) - 1) - masks[0].ndim
    mask = masks[0].reshape(*masks[0].shape, *[1] * trailing)
    return torch.where(mask, a["values"].reshape(()).to(x.dtype), x)


def _repeats(recorder: Recorder, x: torch.Tensor, a: Args) -> int:
    """k, if the op's one index is `arange(len(x)).repeat_interleave(k)` by whatever ops. Otherwise 0."""
    index, *others = a["indices"] if "indices" in a else [a["index"]]
    if others or index is None or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return 0
    if not (x.ndim and x.numel() and x.is_floating_point()) or a.get("dim", 0) % x.ndim or len(index) % len(x):
        return 0
    value, repeats = recorder.read(index), len(index) // len(x)
    with untraced():
        known = evaluate(recorder.builder, value, {})
        return repeats if known is not None and known.equal(torch.arange(len(known)) // repeats) else 0


@rewrite("repeated_rows", aten.index.Tensor, aten.index_select.default, aten.index_put.default, aten.index_add.default)
def repeated_rows(recorder: Recorder, func: Any, a: Args) -> Any:
    """An index that only repeats each row, as for a token's experts, and the sum back. Neither needs other rows."""
    x, rows = a["self"], a.get("values", a.get("source"))
    repeats = _repeats(recorder, x, a)
    shape = (len(x) * repeats, *x.shape[1:]) if repeats else ()
    if repeats and rows is None:
        same = x.unsqueeze(1).expand(len(x), repeats, *x.shape[1:]).clone().reshape(shape)
    elif repeats and rows is not None and a.get("accumulate", True) and (rows.shape, rows.dtype) == (shape, x.dtype):
        same = aten.add(x, rows.unflatten(0, (len(x), repeats)).sum(1), alpha=a.get("alpha", 1))
    else:
        return masked_assignment(recorder, func, a) if func is aten.index_put.default else NotImplemented
    with recorder.paused():
        result = func(**a)  # for its strides
    return recorder.hold(result, recorder.read(same))


@rewrite("conjugate_number", aten._conj.default)
def conjugate_number(recorder: Recorder, func: Any, a: Args) -> Any:
    """The backward of `x * 1j` conjugates the Python number."""
    if isinstance(a["self"], torch.Tensor):
        return NotImplemented
    return aten.full((), a["self"].conjugate(), dtype=torch.complex128)


@rewrite("layer_norm_statistics", aten.native_layer_norm.default)
def layer_norm_statistics(recorder: Recorder, func: Any, a: Args) -> Any:
    """A GPU keeps the mean and the deviation in float32, where a CPU keeps them in the input's 16 bits."""
    if a["input"].dtype.itemsize > 2:
        return NotImplemented
    with recorder.paused():
        out, mean, _ = func(**a)
    statistic = mean.shape, torch.float32
    return tuple(recorder.call(str(func), a, (out.shape, out.dtype), statistic, statistic))


@rewrite("dequantize", dequantize._opoverload)
def dequantized(recorder: Recorder, func: Any, a: Args) -> Any:
    with recorder.paused():
        weight = func(**a)
    return recorder.call(ops.DEQUANTIZE, a, (weight.shape, weight.dtype))[0]


@rewrite("assertion", aten._assert_async.default, aten._assert_async.msg, aten._assert_tensor_metadata.default)
def assertion(recorder: Recorder, func: Any, a: Args) -> Any:
    return None
