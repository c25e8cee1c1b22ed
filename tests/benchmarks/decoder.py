"""A decoder of any shape that parallel_runs.csv can state, written as training frameworks write theirs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Latents:
    """The widths of DeepSeek's latent attention. A `q_lora` of 0 means a plain projection."""

    q_lora: int
    kv_lora: int
    qk_nope: int
    qk_rope: int
    v: int


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    gated: bool = True  # and with RMS norms. Otherwise it has GELU and layer norms.
    rotary: bool = True
    qk_norm: bool = False
    tied: bool = False
    window: int = 0  # of every second layer
    scores: bool = False  # whether attention is written out, with dropout
    latents: Latents | None = None
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0
    plain_torch: bool = False  # RMS norms and the router's weights go through float32


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class PlainNorm(nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * self.weight


def norm(shape):
    return (nn.LayerNorm if not shape.gated else PlainNorm if shape.plain_torch else nn.RMSNorm)(shape.hidden)


def rotated(x, angles):
    if angles is None:
        return x
    (cos, sin), (first, second) = angles, x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Core(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.scores = shape.scores

    def forward(self, q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.scores:
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) if x.shape != q.shape else x for x in (k, v))
            y = F.dropout((q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1), 0.1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return y.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.width, self.core = shape.head_dim, Core(shape)
        self.q, self.k, self.v = (linear(shape.hidden, n * self.width) for n in (shape.heads, *[shape.kv_heads] * 2))
        self.q_norm, self.k_norm = (nn.RMSNorm(self.width) if shape.qk_norm else nn.Identity() for _ in range(2))
        self.out = linear(shape.heads * self.width, shape.hidden)

    def forward(self, x, angles, mask):
        q, k, v = (layer(x).unflatten(-1, (-1, self.width)) for layer in (self.q, self.k, self.v))
        return self.out(self.core(rotated(self.q_norm(q), angles), rotated(self.k_norm(k), angles), v, mask))


class LatentAttention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.widths = widths = shape.latents
        self.q_down = linear(shape.hidden, widths.q_lora) if widths.q_lora else nn.Identity()
        self.q_norm = nn.RMSNorm(widths.q_lora) if widths.q_lora else nn.Identity()
        self.q = linear(widths.q_lora or shape.hidden, shape.heads * (widths.qk_nope + widths.qk_rope))
        self.kv_down, self.kv_norm = linear(shape.hidden, widths.kv_lora + widths.qk_rope), nn.RMSNorm(widths.kv_lora)
        self.kv = linear(widths.kv_lora, shape.heads * (widths.qk_nope + widths.v))
        self.core, self.out = Core(shape), linear(shape.heads * widths.v, shape.hidden)

    def forward(self, x, angles, mask):
        plain, turned, width = self.widths.qk_nope, self.widths.qk_rope, self.widths.v
        q = self.q(self.q_norm(self.q_down(x))).unflatten(-1, (-1, plain + turned))
        latent, shared = self.kv_down(x).split([self.widths.kv_lora, turned], -1)
        k, v = self.kv(self.kv_norm(latent)).unflatten(-1, (-1, plain + width)).split([plain, width], -1)
        q = torch.cat([q[..., :plain], rotated(q[..., plain:], angles)], -1)
        k = torch.cat([k, rotated(shared[:, :, None], angles).expand(*k.shape[:3], turned)], -1)
        return self.out(self.core(q, k, v, mask))


class Activation(nn.Module):
    def forward(self, x, gate=None):
        return F.gelu(x) if gate is None else F.silu(gate) * x


class FeedForward(nn.Module):
    def __init__(self, shape, width):
        super().__init__()
        self.inputs = nn.ModuleList(linear(shape.hidden, width) for _ in range(1 + shape.gated))
        self.activation, self.down = Activation(), linear(width, shape.hidden)

    def forward(self, x):
        return self.down(self.activation(*(layer(x) for layer in self.inputs)))


class RoutedExperts(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.router, self.top_k, self.activation = linear(shape.hidden, shape.experts), shape.top_k, Activation()
        self.plain_torch = shape.plain_torch
        sizes = shape.experts, shape.expert_ffn, shape.hidden
        self.inputs = nn.ParameterList(torch.randn(sizes) * shape.hidden**-0.5 for _ in range(1 + shape.gated))
        self.down = nn.Parameter(torch.randn(sizes) * shape.expert_ffn**-0.5)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, ids = self.router(tokens).softmax(-1).topk(self.top_k)
        order = ids.flatten().argsort()
        ends = torch.bincount(ids.flatten(), minlength=len(self.down)).cumsum(0).int()
        rows = tokens[order // self.top_k]
        rows = self.activation(*(torch._grouped_mm(rows, weight.mT, ends) for weight in self.inputs))
        weights = weights.flatten()[order, None]
        if self.plain_torch:
            rows = (torch._grouped_mm(rows, self.down, ends).float() * weights).to(x.dtype)
        else:
            rows = torch._grouped_mm(rows * weights, self.down, ends)
        return torch.zeros_like(tokens).index_add(0, order // self.top_k, rows).view_as(x)


class Block(nn.Module):
    def __init__(self, shape, is_dense):
        super().__init__()
        self.attention_norm, self.ffn_norm = norm(shape), norm(shape)
        self.attention = LatentAttention(shape) if shape.latents else Attention(shape)
        width = shape.ffn if is_dense else shape.shared_ffn
        self.ffn = FeedForward(shape, width) if width else None
        self.experts = None if is_dense else RoutedExperts(shape)

    def forward(self, x, angles, mask):
        x = x + self.attention(self.attention_norm(x), angles, mask)
        normed = self.ffn_norm(x)
        for part in filter(None, (self.ffn, self.experts)):
            x = x + part(normed)
        return x


class Decoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.embedding = shape, nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(
            Block(shape, not shape.experts or index < shape.dense_layers) for index in range(shape.layers)
        )
        self.norm, self.head = norm(shape), linear(shape.hidden, shape.vocab)
        if shape.tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        shape, x, positions = self.shape, self.embedding(ids), torch.arange(ids.shape[1], device=ids.device)
        angles = causal = window = None
        if shape.rotary:
            half = (shape.latents.qk_rope if shape.latents else shape.head_dim) // 2
            turns = positions[:, None, None] * 1e4 ** -(torch.arange(half, device=ids.device).repeat(2) / half)
            angles = turns.cos().to(x.dtype), turns.sin().to(x.dtype)
        if shape.scores:
            causal = positions[:, None] >= positions
        if shape.window:
            window = (positions[:, None] >= positions) & (positions[:, None] - shape.window < positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, angles, window if shape.window and index % 2 == 0 else causal)
        tokens = self.norm(x).flatten(0, 1).clone()  # so that a split sequence is flattened here, and not as logits
        return F.cross_entropy(self.head(tokens).float(), labels.flatten())
