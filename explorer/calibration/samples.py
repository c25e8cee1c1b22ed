"""Small models made of the ops that training steps spend their time in."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from explorer.capture.trace import capture
from explorer.graph import Graph


class _AttentionModel(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Parameter(torch.empty(shape)) for _ in range(3))

    def forward(self, weights: Tensor) -> Tensor:
        return (F.scaled_dot_product_attention(self.q, self.k, self.v, is_causal=True) * weights).sum()


class _Rows(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(4 * width, width)
        self.layer_norm, self.rms_norm = nn.LayerNorm(width), nn.RMSNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.table(ids)
        x = x + F.dropout(F.gelu(self.layer_norm(x)), 0.1)
        x = x + F.silu(self.rms_norm(x)) * x.sigmoid()
        x = x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt()
        half = x.shape[-1] // 2
        x = x.tanh() + torch.cat([-x[..., half:], x[..., :half]], -1).relu()
        x = x + x.softmax(-1).transpose(0, 1).contiguous().transpose(0, 1)
        return F.cross_entropy(torch.cat([x] * 4, -1).float().flatten(0, 1), ids.flatten())


class _Images(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        wide = 2 * channels
        self.layers = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.Conv2d(channels, wide, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.Conv2d(wide, wide, 3, padding=1, bias=False),
            nn.Conv2d(wide, wide, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).sum()


def _captured(build: Callable[[], nn.Module], dtype: torch.dtype, shape: tuple[int, ...], ids: bool = False) -> Graph:
    with torch.device("meta"):
        model, x = build().to(dtype), torch.zeros(shape, dtype=torch.long if ids else dtype)
    return capture(model, (x,))


def attention(dtype: torch.dtype, batch: int, heads: int, length: int, width: int) -> Graph:
    shape = batch, heads, length, width
    return _captured(lambda: _AttentionModel(shape), dtype, shape)


def rows(dtype: torch.dtype, batch: int, length: int, width: int) -> Graph:
    return _captured(lambda: _Rows(width), dtype, (batch, length), ids=True)


def images(dtype: torch.dtype, batch: int, channels: int, side: int) -> Graph:
    return _captured(lambda: _Images(channels), dtype, (batch, channels, side, side))
