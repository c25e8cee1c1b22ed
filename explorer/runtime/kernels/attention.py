"""The graph's one attention op, on the device's fused kernels.

The forward and backward are separate nodes, with the output and each row's log-sum-exp between them. Where no fused
kernel offers that split, or a GPU has dropout, the backward runs the forward again under autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from explorer.runtime.kernels import attention_dropout

aten = torch.ops.aten
_ROW_ALIGNMENT = 32  # of the memory-efficient kernel's log-sum-exp
_BIAS_ALIGNMENT = 16


def pick_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool) -> str:
    """Depends on shapes and dtypes alone, so the forward and the backward agree."""
    if dropout_p:
        return "cpu_dropout" if q.device.type == "cpu" else "autograd"
    if q.device.type == "cpu":
        return "cpu" if q.shape[3] == v.shape[3] else "autograd"
    if torch.version.hip or q.dtype == torch.float64 or q.shape[3] % 8 or v.shape[3] % 8:
        return "autograd"
    ampere = torch.cuda.get_device_capability(q.device)[0] >= 8
    square = q.shape[2] == k.shape[2] or not is_causal
    if ampere and mask is None and square and q.dtype != torch.float32 and q.shape[3] == v.shape[3] <= 192:
        return "flash"
    return "efficient" if ampere or q.dtype != torch.bfloat16 else "autograd"


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]


def _bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The mask as something to add, with rows that start on an aligned address."""
    if mask is None:
        return None
    columns = k.shape[2]
    bias = q.new_zeros(*mask.shape[:3], columns + -columns % _BIAS_ALIGNMENT)[..., :columns]
    bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
    return bias.expand(*q.shape[:3], columns)


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _public(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    # cuDNN is left out: it takes a mask only without its gradient, so the two passes could draw different dropout.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, _repeated(k, q.shape[1]), _repeated(v, q.shape[1]), mask, **options)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Sequence[Tensor]:
    q, k, v = _dense(query, key, value)
    causal, scale = options["is_causal"], options["scale"]
    match pick_kernel(q, k, v, mask, options["dropout_p"], causal):
        case "cpu_dropout":
            return attention_dropout.forward(q, k, v, mask, options["dropout_p"], causal, scale)
        case "cpu":
            return aten._scaled_dot_product_flash_attention_for_cpu(
                q, k, v, 0.0, causal, attn_mask=_bias(mask, q, k), scale=scale
            )
        case "flash":
            return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
        case "efficient":
            k, v = _repeated(k, q.shape[1]), _repeated(v, q.shape[1])
            out, lse, *_ = aten._scaled_dot_product_efficient_attention(
                q, k, v, _bias(mask, q, k), True, 0.0, causal, scale=scale
            )
            return out, lse[:, :, : q.shape[2]]
    # With gradients on, torch picks the kernel that the backward will pick, which draws the same dropout mask.
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        out = _public(q, k, v, mask, **options).detach()
    return out, q.new_zeros(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    mask_gradient: bool,
    **options: Any,
) -> Sequence[Tensor]:
    grad, q, k, v, out = _dense(grad, query, key, value, out)
    causal, scale = options["is_causal"], options["scale"]
    kernel = pick_kernel(q, k, v, mask, options["dropout_p"], causal)
    if kernel == "cpu_dropout":
        return attention_dropout.backward(grad, (q, k, v), mask, mask_gradient, options["dropout_p"], causal, scale)
    if kernel == "autograd" or mask_gradient:
        return _by_autograd(grad, [q, k, v], mask, mask_gradient, options)
    if kernel == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, 0.0, causal, attn_mask=_bias(mask, q, k), scale=scale
        )
    unused = q.new_empty((), dtype=torch.int64)  # the state of a dropout that is off
    if kernel == "flash":
        state = q.new_empty(2, dtype=torch.uint64)
        return aten._scaled_dot_product_flash_attention_backward(
            grad,
            q,
            k,
            v,
            out,
            lse.contiguous(),
            None,
            None,
            q.shape[2],
            k.shape[2],
            0.0,
            causal,
            state,
            unused,
            scale=scale,
        )
    heads = q.shape[1]
    lse = F.pad(lse, (0, -q.shape[2] % _ROW_ALIGNMENT), value=torch.inf).contiguous()
    out = out.transpose(1, 2).contiguous().transpose(1, 2)  # as the forward kernel lays it out
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad,
        q,
        _repeated(k, heads),
        _repeated(v, heads),
        _bias(mask, q, k),
        out,
        lse,
        unused,
        unused,
        0.0,
        [True, True, True, False],
        causal,
        scale=scale,
    )
    return dq, *(d if k.shape[1] == heads else d.unflatten(1, (k.shape[1], -1)).sum(2) for d in (dk, dv))


def _by_autograd(
    grad: Tensor, qkv: list[Tensor], mask: Any, mask_gradient: bool, options: dict[str, Any]
) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_() for x in ([*qkv, mask] if mask_gradient else qkv)]
    with torch.enable_grad():
        out = _public(leaves[0], leaves[1], leaves[2], leaves[3] if mask_gradient else mask, **options)
    return torch.autograd.grad(out, leaves, grad)
