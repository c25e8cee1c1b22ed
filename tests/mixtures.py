"""Small mixtures of experts: transformers' families, and the ways in which people write routing by hand."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.architectures import small_call

_DEEPSEEK = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "mlp_only_layers": [0], "norm_topk_prob": True},
    "deepseek_v3": _DEEPSEEK | _LATENT,
    "gpt_oss": {"output_router_logits": True},
    "llama4_text": {"intermediate_size_mlp": 48, "attention_chunk_size": 8},
}


def family_call(name, batch=4, padded=False, **changes):
    """With weights large enough for the experts to matter, and biases that are not zero."""
    model, args, kwargs = small_call(name, batch, padded, **FAMILIES.get(name, {}) | changes)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "expert" in key or "router" in key or key.endswith("gate.weight"):
                weight.normal_(0, 0.2)
    return model, args, kwargs


def by_histogram(ids, experts):
    return torch.histc(ids.float(), experts, 0, experts).cumsum(0, dtype=torch.int32)


OFFSETS = {
    "histc": by_histogram,
    "bincount": lambda ids, n: torch.bincount(ids.flatten(), minlength=n).cumsum(0).int(),
    "one_hot": lambda ids, n: F.one_hot(ids, n).sum((0, 1)).cumsum(0).int(),
    "comparison": lambda ids, n: (ids.view(-1, 1) == torch.arange(n)).sum(0).int().cumsum(0, dtype=torch.int32),
    "scatter_add": lambda ids, n: (
        torch.zeros(n, dtype=torch.long).scatter_add_(0, ids.flatten(), torch.ones_like(ids).flatten()).cumsum(0).int()
    ),
    "searchsorted": lambda ids, n: torch.searchsorted(
        ids.flatten().sort().values, torch.arange(n), right=True, out_int32=True
    ),
}


def added(layer, x, ids, weights, experts):
    order = ids.flatten().argsort()
    tokens = order // ids.shape[1]
    rows = experts(x[tokens], ids.flatten()[order]) * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, tokens, rows)


def scattered(layer, x, ids, weights, experts):
    """Scores before the experts, and a shared expert's result to add to."""
    owners, order = ids.view(-1).sort(stable=True)
    tokens = torch.div(order, ids.shape[1], rounding_mode="floor").reshape(-1, 1).expand(-1, x.shape[1])
    rows = (torch.gather(x, 0, tokens).float() * weights.view(-1)[order].reshape(-1, 1)).to(x.dtype)
    return layer.shared(x).scatter_add(0, tokens, experts(rows, owners))


def assigned(layer, x, ids, weights, experts):
    owners, order = ids.flatten().sort()
    tokens = torch.arange(len(x)).repeat_interleave(ids.shape[1])[order]
    rows = x.new_zeros(ids.numel(), x.shape[1])
    rows[order] = experts(x.index_select(0, tokens), owners)
    return torch.bmm(weights[:, None], rows.view(*ids.shape, -1)).squeeze(1)


def inverted(layer, x, ids, weights, experts):
    owners, order = ids.flatten().sort()
    rows = experts(x.repeat_interleave(ids.shape[1], 0)[order], owners)[order.argsort()]
    return (rows.view(*ids.shape, -1) * weights[..., None]).sum(1)


def inverted_by_hand(layer, x, ids, weights, experts):
    owners, order = ids.flatten().sort()
    back = torch.empty_like(order)
    back[order] = torch.arange(len(order))
    return (experts(x[order // ids.shape[1]], owners)[back].view(*ids.shape, -1) * weights[..., None]).sum(1)


def repeated_first(layer, x, ids, weights, experts):
    owners, order = ids.flatten().sort()
    tokens = torch.arange(len(x)).unsqueeze(1).expand(ids.shape).reshape(-1)
    rows = experts(x[tokens][order], owners)[order.argsort()]
    return torch.zeros_like(x).index_add(0, tokens, rows * weights.reshape(-1, 1))


FORMS = {form.__name__: form for form in (added, scattered, assigned, inverted, inverted_by_hand, repeated_first)}


class Mixture(nn.Module):
    """One routed layer. Where `ids` are given, they say which experts each token goes to."""

    def __init__(self, form=added, offsets=by_histogram, experts=4, choices=2, inside=None, width=16, hidden=24):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.offsets, self.choices, self.inside = form, offsets, choices, inside
        self.first, self.router, self.shared = (
            nn.Linear(width, width),
            nn.Linear(width, experts),
            nn.Linear(width, width),
        )
        self.gate, self.up = (nn.Parameter(torch.randn(experts, hidden, width) / 4) for _ in range(2))
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / 4)
        self.bias, self.norm = nn.Parameter(torch.randn(experts, hidden)), nn.RMSNorm(hidden)
        self.common, self.scale = nn.Linear(hidden, hidden), nn.Parameter(torch.rand(hidden))

    def forward(self, x, ids=None):
        x = self.first(x).flatten(0, 1)
        scores = self.router(x).softmax(-1)
        ids = scores.topk(self.choices).indices if ids is None else ids.flatten(0, 1)
        offsets = self.offsets(ids, len(self.gate))

        def experts(rows, owners):
            gate, up = (torch._grouped_mm(rows, weight.mT, offsets) for weight in (self.gate, self.up))
            hidden = F.silu(gate + self.bias[owners]) * up
            return torch._grouped_mm(self.inside(self, hidden) if self.inside else hidden, self.down, offsets)

        return (self.form(self, x, ids, scores.gather(1, ids % len(self.gate)), experts) - x).square().mean()


def with_common_weights(layer, hidden):
    hidden = layer.common(layer.norm(hidden)) * layer.scale
    return torch.cat(hidden.chunk(2, -1)[::-1], -1) / hidden.square().sum(-1, keepdim=True).sqrt()


def mixture_call(batch=4, length=6, ids=None, **options):
    model = Mixture(**options)
    return model, (torch.randn(batch, length, model.first.in_features), *([] if ids is None else [ids])), {}
