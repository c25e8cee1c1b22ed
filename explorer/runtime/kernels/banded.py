"""Attention under a mask that is false outside a band: each stretch of queries meets only the keys that it can see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from explorer.graph.bands import Band, blocks
from explorer.runtime.kernels import attention as whole


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, band: Band | None = None, **options: Any
) -> Sequence[Tensor]:
    if band is None:
        return whole.attention(query, key, value, mask, **options)
    batch, heads, rows, _ = query.shape
    out = query.new_empty(batch, rows, heads, value.shape[3]).transpose(1, 2)  # as the fused kernels lay it out
    lse = query.new_empty(batch, heads, rows, dtype=torch.promote_types(query.dtype, torch.float32))
    for q, k in blocks(band, rows, key.shape[2]):
        out[:, :, q], lse[:, :, q] = whole.attention(
            query[:, :, q], key[:, :, k], value[:, :, k], mask[:, :, q, k], **options
        )
    return out, lse


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    out: Tensor,
    lse: Tensor,
    band: Band | None = None,
    **options: Any,
) -> Sequence[Tensor]:
    if band is None:
        return whole.attention_backward(grad, query, key, value, mask, out, lse, **options)
    grad_query = torch.empty_like(query)
    grad_key, grad_value = (torch.zeros_like(x, dtype=lse.dtype) for x in (key, value))
    for q, k in blocks(band, query.shape[2], key.shape[2]):
        inputs = query[:, :, q], key[:, :, k], value[:, :, k], mask[:, :, q, k]
        parts = whole.attention_backward(grad[:, :, q], *inputs, out[:, :, q], lse[:, :, q], **options)
        grad_query[:, :, q] = parts[0]
        grad_key[:, :, k] += parts[1]
        grad_value[:, :, k] += parts[2]
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)
