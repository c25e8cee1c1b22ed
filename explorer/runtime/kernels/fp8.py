"""A linear layer's matmuls in float8, with torchao's default numerics: each operand is scaled by its largest entry."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from explorer.graph.fp8 import ALIGNMENT, Role
from explorer.runtime.kernels.attention import platform_at
from explorer.runtime.kernels.norms import Share

_LEAST = 1e-12  # of a largest entry, so that zeros have a scale


class Fp8(NamedTuple):
    """How one matmul runs. Where it is `emulated`, the rounded operands are multiplied in float32."""

    role: Role
    emulated: bool
    is_fnuz: bool = False  # AMD's MI300 has its own two formats

    @classmethod
    def on(cls, device: torch.device, role: Role) -> "Fp8":
        platform = platform_at(device)
        if platform.kind == "rocm":
            architecture = torch.cuda.get_device_properties(device).gcnArchName
            return cls(role, not architecture.startswith(("gfx94", "gfx95")), architecture.startswith("gfx94"))
        return cls(role, platform.capability < (8, 9))

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """A gradient needs range more than precision."""
        precise, wide = torch.float8_e4m3fn, torch.float8_e5m2
        if self.is_fnuz:
            precise, wide = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
        return precise if self.role == "forward" else wide, precise


def matmul(how: Fp8, share: Share | None, a: Tensor, b: Tensor, bias: Tensor | None, equation: str) -> list[Tensor]:
    """A rank scales by its own part of an operand. With `share`, all ranks take the scales that one device would."""
    left, right, out = equation.replace("->", ",").split(",")
    largest = torch.stack([torch.linalg.vector_norm(x, torch.inf) if x.numel() else x.new_zeros(()) for x in (a, b)])
    largest = (share(largest.float()).amax(0) if share else largest).double().clamp(min=_LEAST)
    scales = [(torch.finfo(dtype).max / top).float() for dtype, top in zip(how.dtypes, largest, strict=True)]
    summed = [letter for letter in left if letter not in out]
    kept = [[letter for letter in term if letter in out] for term in (left, right)]
    first, second = (
        _as_matrix(_rounded(x, scale, dtype), [term.index(letter) for letter in own + summed], len(own))
        for x, term, own, scale, dtype in zip((a, b), (left, right), kept, scales, how.dtypes, strict=True)
    )
    if how.emulated or not (first.numel() and second.numel()):
        result = ((first.float() / scales[0]) @ (second.float() / scales[1]).T).to(a.dtype)
    else:
        result = _on_tensor_cores(first, second, scales, a.dtype, how.role == "forward")
    sizes, order = dict(zip(left + right, a.shape + b.shape, strict=True)), kept[0] + kept[1]
    result = result.reshape([sizes[letter] for letter in order]).permute([order.index(letter) for letter in out])
    return [result if bias is None else result + bias]


def _rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In one kernel. A scale with dims makes it multiply in float32."""
    return torch.mul(x, scale.view([1] * x.ndim), out=x.new_empty(x.shape, dtype=dtype))


def _as_matrix(x: Tensor, order: list[int], leading: int) -> Tensor:
    moved = x.view(torch.uint8).permute(order).contiguous()
    return moved.view(math.prod(moved.shape[:leading]), math.prod(moved.shape[leading:])).view(x.dtype)


def _on_tensor_cores(a: Tensor, b: Tensor, scales: list[Tensor], dtype: torch.dtype, is_forward: bool) -> Tensor:
    """Of `[m, k]` and `[n, k]`. A shard or a batch may leave n or k unaligned, and zeros then fill them up."""
    rows, columns = len(b), -a.shape[1] % ALIGNMENT
    if columns or rows % ALIGNMENT:
        a = F.pad(a.view(torch.uint8), (0, columns)).view(a.dtype)
        b = F.pad(b.view(torch.uint8), (0, columns, 0, -rows % ALIGNMENT)).view(b.dtype)
    undo_a, undo_b = (scale.reciprocal() for scale in scales)
    return torch._scaled_mm(a, b.T, undo_a, undo_b, out_dtype=dtype, use_fast_accum=is_forward)[:, :rows]
