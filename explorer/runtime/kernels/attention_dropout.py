"""Attention with dropout on a CPU, which has no fused kernel for it.

The plan keeps no S×S tensor for the backward, so that works out the weights and draws the mask again. Most of the cost
would be the drawing, so one 64-bit draw decides four elements.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

aten = torch.ops.aten
_LEVELS = 2**16


def _dropped(weights: Tensor, dropout_p: float) -> tuple[Tensor, float]:
    """Which weights are dropped, and the scale of the others that keeps their mean."""
    level = min(round(dropout_p * _LEVELS), _LEVELS - 1)
    words = torch.empty(-(-weights.numel() // 4), dtype=torch.int64, device=weights.device).random_(-(2**63), None)
    draws = words.view(torch.int16)[: weights.numel()].view(weights.shape)
    return draws < level - _LEVELS // 2, 0.0 if dropout_p >= 1 else _LEVELS / (_LEVELS - level)


def _widened(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Tensor, float]:
    """In at least float32, with a key and a value for each query head, and the query scaled."""
    dtype, repeats = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    k, v = (x.to(dtype).repeat_interleave(repeats, 1) if repeats > 1 else x.to(dtype) for x in (k, v))
    return q.to(dtype) * scale, k, v, scale


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    scores = q @ k.mT
    if is_causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    if mask is None:
        return scores.softmax(-1)
    scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    return aten._safe_softmax(scores, -1)  # a row may be masked out entirely


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Sequence[Tensor]:
    q, k, v, _ = _widened(query, key, value, scale)
    weights = _weights(q, k, mask, is_causal)
    dropped, gain = _dropped(weights, dropout_p)
    return (weights.masked_fill_(dropped, 0) @ v).mul_(gain).to(query.dtype), q.new_zeros(q.shape[:3])


def backward(
    grad: Tensor,
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    mask_gradient: bool,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Sequence[Tensor]:
    q, k, v, scale = _widened(qkv[0], qkv[1], qkv[2], scale)
    weights = _weights(q, k, mask, is_causal)
    dropped, gain = _dropped(weights, dropout_p)
    grad = grad.to(q.dtype) * gain
    scores = aten._softmax_backward_data((grad @ v.mT).masked_fill_(dropped, 0), weights, -1, q.dtype)
    dk, dv = scores.mT @ q, weights.masked_fill_(dropped, 0).mT @ grad
    if (heads := qkv[1].shape[1]) != q.shape[1]:
        dk, dv = (d.unflatten(1, (heads, -1)).sum(2) for d in (dk, dv))
    grads = [d.to(x.dtype) for d, x in zip(((scores @ k).mul_(scale), dk, dv), qkv, strict=True)]
    return [*grads, scores.sum_to_size(mask.shape).to(mask.dtype)] if mask_gradient and mask is not None else grads
