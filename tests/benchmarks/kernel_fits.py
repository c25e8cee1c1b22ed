"""The fits to kernels.csv: attention, float8 matmuls, experts and the chunked loss. Times are in microseconds."""

import math
from dataclasses import replace
from functools import cache

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.hardware.attention import AttentionCall
from explorer.hardware.catalogue import A100, CATALOGUE, H100, build, find_gpu
from explorer.hardware.compute import (
    accumulating_time,
    attention_time,
    expert_matmul_time,
    matmul_time,
    streaming_time,
)
from explorer.hardware.compute import streamed_experts_time as streamed
from explorer.hardware.constants import FITTED, AttentionRate, Kernels
from explorer.hardware.fitting import fit
from explorer.hardware.gpu import FP8
from explorer.hardware.work import Work, attention_work
from tests.benchmarks import published

_CAST_LATENCY, _CAST_EACH = 9e-6, 2.3e-12  # vLLM's seconds, and those for an element: alike on all four GPUs
_LIKE = {"A100-PCIe-80GB": A100}
# TensorRT-LLM's kernel stands for the newest FlashAttention on Blackwell.
_KERNELS = {"transformer_engine": "cudnn", "vllm_flash_attn_fa3": "flash3", "vllm_flashinfer_trtllmprefill": "flash3"}


OTHERS = ("fp8", "grouped", "layers", "loss")


def rows_of(*kinds):
    return pd.concat(map(_rows_of, kinds), ignore_index=True)


def _rows_of(kind):
    rows = published.table("kernels")
    queries = {
        "attention": "kernel == 'causal_attention'",
        "fp8": "kernel == 'linear' and dtype == 'fp8'",
        "grouped": "kernel == 'grouped_matmul' and dtype == 'bf16' and groups > 1",
        "layers": "kernel.str.startswith('moe_layer') and dtype == 'bf16'",
        "loss": "kernel == 'linear_cross_entropy' and `pass` == 'forward+backward' and impl != 'unfused torch'",
    }
    rows = rows.query(queries[kind]).rename(columns={"pass": "direction"}).reset_index(drop=True)
    if kind == "layers":  # one row for both passes. Its H100 has NVLink, and is taken to be the SXM part.
        total = rows.groupby(["kernel", "impl"]).time_us.transform("sum")
        rows = rows.assign(time_us=total, gpu=H100).query("direction == 'forward'").reset_index(drop=True)
    names = rows.gpu.map(lambda name: find_gpu(name).name)
    return rows.assign(kind=kind, gpu=names, like=names.map(lambda name: _LIKE.get(name, name)))


def _attention(row, gpu):
    batch, length, width, value_width = map(int, (row.batch, row.seq_len, row.qk_head_dim, row.v_head_dim))
    heads, backward = (batch * int(row.heads), batch * int(row.kv_heads)), row.direction == "backward"
    asked = _KERNELS.get(row.impl, "flash2")
    call = AttentionCall("bfloat16", width, value_width, *heads, length, length, asked=asked)
    nbytes = 2 * length * sum(heads) * (width + value_width) * (1 + backward)
    work = attention_work(call, length * (length + 1) // 2, nbytes, backward)
    return gpu.kernels.launch + attention_time(gpu, work, False)


def _fp8(row, gpu):
    """vLLM's layer first casts its input, with a scale for each row."""
    cast = _CAST_LATENCY + max(_CAST_EACH * row.m * row.k, streaming_time(gpu, 3 * row.m * row.k))
    return cast + matmul_time(gpu, (1, int(row.m), int(row.n), int(row.k)), FP8, False)


def _grouped(row, gpu):
    """Transformer Engine adds a weight's gradient to one in float32."""
    experts, m, n, k = map(int, (row.groups, row.m, row.n, row.k))
    passes = {"forward": (m, n, k), "backward_input": (m, k, n), "backward_weight": (k, n, m)}
    if row.impl == "torch._grouped_mm":
        works = (Work("matmul", 0, 0, "bfloat16", dims=(experts, *dims)) for dims in passes.values())
        return sum(expert_matmul_time(gpu, work, False) for work in works)
    adding = accumulating_time(gpu, experts * n * k, "float32") * (row.direction == "backward_weight")
    return streamed(gpu, (experts, *passes[row.direction]), "bfloat16", False) + adding


def _loss(row, gpu):
    """Liger cuts the tokens into chunks whose logits are as large as the input, and sums the weight's gradients."""
    tokens, classes, width = int(row.m), int(row.n), int(row.k)
    size = 2 ** math.ceil(math.log2(tokens / math.ceil(classes / width)))
    matmuls = ((size, classes, width), (size, width, classes), (classes, width, size))
    time = sum(matmul_time(gpu, (1, *dims), "bfloat16", False, True) for dims in matmuls)
    time += streaming_time(gpu, 6 * size * classes) + streaming_time(gpu, 2 * classes * width)
    return math.ceil(tokens / size) * time / gpu.kernels.chunk_efficiency


class Layer(nn.Module):
    """As Megatron's measured one is taken to be: its experts have no gate."""

    def __init__(self, width, hidden, experts, choices, shared):
        super().__init__()
        self.router, self.choices = nn.Linear(width, experts, bias=False), choices
        self.up, self.down = (nn.Parameter(torch.empty(experts, hidden, width)) for _ in range(2))
        self.shared = shared and nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x):
        x = x.flatten(0, 1)
        weights, ids = self.router(x).softmax(-1).topk(self.choices)
        order, ends = ids.flatten().argsort(), torch.bincount(ids.flatten(), minlength=len(self.up)).cumsum(0).int()
        rows = F.gelu(torch._grouped_mm(x[order // self.choices], self.up.mT, ends)) * weights.flatten()[order, None]
        base = self.shared(x) if self.shared else torch.zeros_like(x)
        return base.index_add(0, order // self.choices, torch._grouped_mm(rows, self.down, ends))


@cache
def _layer_graph(ranks, tokens, width, *sizes):
    with torch.device("meta"):
        x = torch.empty(ranks, tokens, width, dtype=torch.bfloat16, requires_grad=True)
        return explorer.capture(Layer(width, *sizes).bfloat16(), x)


def _layer(row, gpu):
    """A forward and a backward with even routing, and no gradients reduced."""
    graph = _layer_graph(*map(int, (row.ep, row.m, row.k, row.n, row.experts, row.top_k)), "shared" in row.kernel)
    software = explorer.Software(expert_streams=True, fused_dispatch="a2a" not in row.impl)
    recipe, cluster = explorer.Recipe(expert_axis="ep", replicate="ep"), explorer.Cluster(gpu, {"ep": int(row.ep)})
    plan = explorer.solve(graph, cluster, recipe=recipe, expert_imbalance=1, software=software)
    return sum(e.task.time for e in plan.simulation.events if e.section != "optimizer" and not e.background)


_TIMES = {"attention": _attention, "fp8": _fp8, "grouped": _grouped, "layers": _layer, "loss": _loss}


def times(rows, catalogue=CATALOGUE):
    return [1e6 * _TIMES[row.kind](row, catalogue[row.gpu]) for row in rows.itertuples()]


def _with(catalogue, rows, **constants):
    return {
        name: replace(catalogue[name], kernels=replace(catalogue[name].kernels, **constants)) for name in {*rows.gpu}
    }


def attention(rows):
    """A rate for each GPU and kernel. Where no backward or no such head was timed, it is the others' mean."""
    found, catalogue, known = {}, build(FITTED), {}
    for (like, kernel), own in rows.groupby(["like", rows.impl.map(lambda impl: _KERNELS.get(impl, "flash2"))]):
        timed = {
            "backward": (own.direction == "backward").any(),
            "narrow": (own.qk_head_dim < 128).any(),
            "wide": (own.qk_head_dim > 128).any(),
        }
        start = {name: value for name, value in AttentionRate(0.6)._asdict().items() if timed.get(name, True)}

        def predict(values, own=own, kernel=kernel):
            return times(own, _with(catalogue, own, attention=((kernel, AttentionRate(**values)),)))

        found.setdefault(like, {})[kernel] = rate = fit(start, predict, own.time_us, ceilings={"forward": 1})
        for name in timed.keys() & rate.keys():
            known.setdefault(name, []).append((kernel == "flash2", rate[name]))
    for kernel, rate in ((kernel, rate) for rates in found.values() for kernel, rate in rates.items()):
        for name, values in sorted(known.items()):
            alike = [value for is_old, value in values if is_old == (kernel == "flash2")] or [v for _, v in values]
            rate.setdefault(name, round(sum(alike) / len(alike), 4))
    return found


def others(rows):
    """One efficiency for each kind of kernel and GPU. On Hopper, experts were timed only in whole layers."""
    found, catalogue = {}, build(FITTED)
    constants = rows.kind.map({"fp8": "fp8_efficiency", "loss": "chunk_efficiency"}).fillna("streams_efficiency")
    for (like, name), own in rows.groupby(
        ["like", constants.mask(rows.impl == "torch._grouped_mm", "grouped_efficiency")]
    ):

        def predict(values, own=own):
            return times(own, _with(catalogue, own, **values))

        value = fit(
            {name: getattr(Kernels, name)},
            predict,
            own.time_us,
            ceilings={name: 1.2 if name == "fp8_efficiency" else 1},
        )
        found.setdefault("all" if name == "chunk_efficiency" else f"like {like}", {}).update(value)
    if streams := found.get(f"like {H100}", {}).get("streams_efficiency"):
        found.setdefault("like H200-SXM", {}).update(streams_efficiency=streams)
    return found
