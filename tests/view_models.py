"""Small graphs at sizes where sharding matters."""

import json
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.traces.predicted import simulated_timeline
from tests.helpers import Step

NASTY = "</script><b id=injected>&amp;'\"%{x}"
BLOCKS, WIDTH, BATCH, LENGTH, VOCABULARY = 4, 1024, 16, 1024, 4096


def _block():
    def forward(m, x):
        h = m.n(x)
        q, k, v = (layer(h).unflatten(-1, (8, -1)).transpose(1, 2) for layer in (m.a, m.b, m.c))
        x = x + m.d(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + m.f(m.e(x).relu())

    square = {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in "abcd"}
    wide = {"e": nn.Linear(WIDTH, 4 * WIDTH, bias=False), "f": nn.Linear(4 * WIDTH, WIDTH, bias=False)}
    return Step(forward, n=nn.LayerNorm(WIDTH), **square, **wide)


@cache
def transformer():
    """Its names give nothing away: a to d are attention, and e and f the MLP."""
    with torch.device("meta"):
        model = Step(
            lambda m, ids: m.last(m.stack(m.first(ids))).sum(),
            first=nn.Embedding(VOCABULARY, WIDTH),
            stack=nn.Sequential(*(_block() for _ in range(BLOCKS))),
            last=nn.Linear(WIDTH, VOCABULARY, bias=False),
        )
        return explorer.capture(model, (torch.zeros(BATCH, LENGTH, dtype=torch.long),))


def nasty_plan():
    """With markup for the name of the graph, a module and an axis."""
    model = Step(lambda m, x: m.parts[NASTY](x).sum(), parts=nn.ModuleDict({NASTY: nn.Linear(512, 512)}))
    graph = explorer.capture(model, (torch.randn(64, 512),))
    graph.name = NASTY
    pins = {f"parts.{NASTY}.weight": {NASTY: "S(0)"}}
    return explorer.solve(graph, explorer.Cluster("h100", {NASTY: 4}), pins=pins)


def tied_graph():
    model = Step(lambda m, ids: m.head(m.embedding(ids)).sum(), embedding=nn.Embedding(64, 8), head=nn.Linear(8, 64))
    model.head.weight = model.embedding.weight
    return explorer.capture(model, (torch.zeros(4, 8, dtype=torch.long),))


def gpu_run_file(plan, mode, path, slower, peak):
    """A made-up result of a replay on H100s: the prediction, slowed."""
    predicted, step = simulated_timeline(plan, plan.simulation), slower * plan.step_time
    spans = [
        {"node": s.node, "kind": s.kind, "start": slower * s.start, "end": slower * s.end, "nbytes": s.nbytes}
        for s in predicted
    ]
    run = {
        "mode": mode,
        "device": "NVIDIA H100 80GB HBM3",
        "tf32": plan.tf32,
        "step_time": step,
        "step_times": [0.99 * step, step, 1.02 * step] if mode == "all_ranks" else [],
        "peak_memory": peak,
        "timeline": {"spans": spans, "duration": slower * predicted.duration},
        "warnings": [],
        "torch_version": "2.13.0+cu130",
        "loss": 8.3 if mode == "all_ranks" else None,
        "max_error": None,
    }
    document = {"format": "explorer-run", "version": 2, "run": run, "plan": json.loads(plan.save(path).read_text())}
    path.write_text(json.dumps(document))
    return path
