"""Normalizing ops. Where their dim is split, `share` stacks a small statistic from every rank that has a part of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from explorer.graph.calls import call_torch

aten = torch.ops.aten
Share = Callable[[Tensor], Tensor]
TORCH_NORMS = frozenset(
    f"aten.native_{kind}_norm{way}.default" for kind in ("layer", "group") for way in ("", "_backward")
)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _wanted(grads: Sequence[Tensor], output_mask: Sequence[bool]) -> list[Tensor]:
    return [grad for grad, keep in zip(grads, output_mask, strict=False) if keep]


def split_log_softmax(share: Share, self: Tensor, dim: int, half_to_float: bool) -> list[Tensor]:
    x = _wide(self)
    return [x - share(x.logsumexp(dim, keepdim=True)).logsumexp(0)]


def split_log_softmax_backward(
    share: Share, grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> list[Tensor]:
    total = share(_wide(grad_output).sum(dim, keepdim=True)).sum(0)
    return [_wide(output).exp().mul_(-total).add_(grad_output)]


def torch_norm(op: str, /, **args: Any) -> list[Tensor]:
    """One of `TORCH_NORMS`, with the dtypes that this device's kernel takes.

    Only a CPU takes float32 weights beside a 16-bit input. It wants the statistics in the weights' dtype, and a GPU's
    layer norm wants them in float32.
    """
    x = args["input"]
    dtype = next((args[name].dtype for name in ("weight", "bias") if args.get(name) is not None), x.dtype)
    if x.device.type != "cpu":
        args |= {name: args[name].to(dtype) for name in ("input", "grad_out") if name in args}
        dtype = torch.promote_types(dtype, torch.float32) if "layer" in op else dtype
    return call_torch(op, args | {name: args[name].to(dtype) for name in ("mean", "rstd") if name in args})


def rms_norm(x: Tensor, weight: Tensor | None, bias: None, dims: int, eps: float | None) -> Sequence[Tensor]:
    return aten._fused_rms_norm(x, x.shape[-dims:], weight, eps)


def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: list[Tensor],
    output_mask: list[bool],
    dims: int,
    eps: float | None,
) -> list[Tensor]:
    (rstd,) = statistics
    if x.is_cuda:
        return _wanted(
            aten._fused_rms_norm_backward(grad, x, x.shape[-dims:], rstd.contiguous(), weight, output_mask[:2]),
            output_mask,
        )
    normed, scaled = x * rstd, grad if weight is None else grad * weight
    grad_x = (scaled - normed * (scaled * normed).mean(list(range(-dims, 0)), keepdim=True)) * rstd
    return _wanted([grad_x, (grad * normed).sum_to_size(x.shape[-dims:])], output_mask)


def _per_channel(x: Tensor) -> tuple[list[int], list[int], Tensor]:
    """The dims that a batch norm reduces, the shape that broadcasts over them, and the elements in a channel."""
    count = torch.full(x.shape[1:2], x.numel() // x.shape[1], dtype=_wide(x[:0]).dtype, device=x.device)
    return [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2), count


def _scale(x: Tensor, weight: Tensor | None) -> Tensor:
    """ATen's batch norm keeps its statistics in the dtype of its weight."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_ones(x.shape[1], dtype=dtype) if weight is None else weight.to(dtype).contiguous()


def batch_norm(share: Share | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> list[Tensor]:
    """Returns the output, and the mean and biased variance of the global batch."""
    if share is None:
        weight = _scale(x, weight)
        bias = None if bias is None else bias.to(weight.dtype).contiguous()
        out, mean, invstd = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
        return [out, mean, invstd.pow_(-2).sub_(eps).clamp_(min=0)]
    *_, count = _per_channel(x)
    wide = _wide(x if x.is_cuda else x.contiguous())  # with the channels last, a CPU sums in less precision
    mean, var = torch.batch_norm_update_stats(wide, None, None, 0.0) if x.numel() else (count, count)
    counts, means, variances = share(torch.stack([count, mean, var])).unbind(1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0)
    weight, bias = (None if t is None else t.to(mean.dtype) for t in (weight, bias))
    return [torch.nn.functional.batch_norm(x, mean, var, weight, bias, False, 0.0, eps), mean, var]


def batch_norm_backward(
    share: Share | None,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: list[Tensor],
    output_mask: list[bool],
    eps: float,
) -> list[Tensor]:
    if share is None:
        weight = _scale(x, weight)
        mean, var = (statistic.to(weight.dtype).contiguous() for statistic in statistics)
        grads = aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, (var + eps).rsqrt_(), True, eps, output_mask
        )
        return _wanted(grads, output_mask)
    dims, shape, count = _per_channel(x)
    # A bias before the norm has a gradient of exactly zero, so what is computed for it is all rounding. To keep that
    # small the input is centred again, and a CPU works in float64, as ATen does.
    mean, var = (t if x.is_cuda else t.double() for t in statistics)
    invstd = (var + eps).rsqrt()
    normed = (x - mean.view(shape)).mul_(invstd.view(shape))
    sums = [count.to(mean.dtype), normed.sum(dims), (grad * normed).sum(dims), grad.sum(dims, dtype=mean.dtype)]
    count, drift, grad_weight, grad_bias = share(torch.stack(sums)).sum(0)
    offset = (grad_bias - grad_weight * drift / count) / count
    grad_x = normed.mul_((-grad_weight / count).view(shape)).add_(grad).sub_(offset.view(shape))
    grad_x.mul_((invstd if weight is None else invstd * weight).view(shape))
    return _wanted([grad_x, grad_weight, grad_bias], output_mask)
