"""The MILP against trying every plan. No part of the MILP is used for that, and no recipe stands in for it."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.graph.folding import segments_of
from explorer.program.arrange import arrange
from explorer.program.decisions import Decisions
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.program.track import Track
from explorer.program.windows import windows_of
from explorer.sharding.signature import signature_of
from explorer.sharding.strategy import Split, Strategy, all_strategies, strategy_for
from tests.helpers import Step, h100s, milp_only, mlp_graph, search_and_budget


class BruteForce:
    """Every combination of the nodes' strategies, a set of recomputed nodes, and gathered weights kept or not."""

    def __init__(self, graph, cluster, grad_accum, strategies, recomputed=((),)):
        windows = windows_of(graph, [segment.nodes for segment in segments_of(graph)])
        pricer, self.grad_accum = Pricer(graph, cluster, StepSettings(grad_accum=grad_accum)), grad_accum
        weights = [node.outputs[0].id for node in graph.nodes if node.op == "parameter"]
        every = set(itertools.product(weights, range(len(windows))))
        kept = [(), every] if graph.training and cluster.n_gpus > 1 else [()]
        drafts = [lower(windows, Decisions(*each), pricer) for each in itertools.product(strategies, recomputed, kept)]
        self.drafts = [(Track(draft, 0).peak, draft) for draft in drafts]
        self.least_memory = min(peak for peak, _ in self.drafts)
        self.most_memory = min(self._simulated(draft, math.inf) for _, draft in self.drafts)[1]

    def _simulated(self, draft, budget):
        simulation = simulate(arrange(draft, budget), self.grad_accum)
        return simulation.step_time, sum(simulation.peak.values())

    def fastest(self, budget):
        return min(self._simulated(draft, budget)[0] for peak, draft in self.drafts if peak <= budget)


def with_gradients(graph, picked):
    """A gradient is stored as its weight is."""
    return [s or Strategy(picked[n.args["target"]].outputs, ()) for s, n in zip(picked, graph.nodes, strict=True)]


def every_strategy(graph, mesh):
    choices = []
    for node in graph.nodes:
        strategies = list(all_strategies(node, signature_of(node), mesh))
        if node.op == "input":
            strategies = [s for s in strategies if not any(s.outputs[0].dims[1:])]
        choices.append([None] if node.op == "gradient" else strategies)
    return [with_gradients(graph, picked) for picked in itertools.product(*choices)]


@pytest.mark.parametrize(
    ("batch", "widths", "mesh", "training", "grad_accum"),
    [
        (4096, (1024, 2048), (4,), True, 1),
        (4096, (1024, 2048), (4,), True, 8),
        (8, (4096, 4096), (2,), True, 1),
        (512, (2048, 2048), (2,), True, 3),
        (2048, (512, 4096, 256), (4,), False, 1),
        (1024, (4096, 2048), (2, 2), False, 1),
    ],
)
@pytest.mark.slow
def test_the_optimum_over_all_strategies(batch, widths, mesh, training, grad_accum):
    graph, cluster = mlp_graph(batch, *widths, training=training), h100s(*mesh)
    every = BruteForce(graph, cluster, grad_accum, every_strategy(graph, mesh))
    options = {"exhaustive": True, "recompute": "none", "grad_accum": grad_accum}
    least, most = every.least_memory, every.most_memory
    assert milp_only(graph, cluster, memory_budget=1, **options).peak == pytest.approx(least, rel=1e-6)
    for budget in (least, least * 1.1, (least + most) / 2, most, 2 * most):
        searched = milp_only(graph, cluster, memory_budget=budget, **options)
        lowest = 0.999 if grad_accum == 1 else 0  # only the search may do things once a step
        assert searched.peak <= budget and lowest <= searched.time / every.fastest(budget) <= 1.001


BATCH, BLOCKS = 2**15, 4


def residual_blocks():
    def forward(m, x):
        for up, down in zip(m.ups, m.downs, strict=True):
            x = x + down(F.gelu(up(x)))
        return x.sum()

    with torch.device("meta"):
        ups = nn.ModuleList(nn.Linear(1024, 4096, bias=False) for _ in range(BLOCKS))
        downs = nn.ModuleList(nn.Linear(4096, 1024, bias=False) for _ in range(BLOCKS))
        return explorer.capture(Step(forward, ups=ups, downs=downs), (torch.empty(BATCH, 1024),))


def data_parallel(graph, mesh, weights_sharded):
    picked = []
    for node in graph.nodes:
        signature = signature_of(node)
        factors = [factor for factor, size in signature.sizes.items() if size == BATCH]
        factors = [signature.outputs[0][0]] if node.op == "parameter" and weights_sharded else factors
        choice = Split(factors[0], signature.sizes[factors[0]]) if factors and mesh[0] > 1 else None
        picked.append(None if node.op == "gradient" else strategy_for(node, signature, [choice], mesh))
    return with_gradients(graph, picked)


@pytest.mark.parametrize(("gpus", "grad_accum"), [(1, 1), (2, 4)])
def test_the_optimum_over_all_recomputation_folded_and_not(gpus, grad_accum):
    """Each block recomputes what it likes. On one GPU that is every plan, and on two the data-parallel ones."""
    graph, cluster = residual_blocks(), h100s(gpus)
    assert max(segment.count for segment in segments_of(graph)) == BLOCKS
    wide = [node.id for node in graph.nodes if node.phase == "forward" and node.is_op and node.shape == (BATCH, 4096)]
    subsets = [set(itertools.compress(wide, mask)) for mask in itertools.product((0, 1), repeat=2 * BLOCKS)]
    strategies = [data_parallel(graph, (gpus,), sharded) for sharded in (False, True)[:gpus]]
    every = BruteForce(graph, cluster, grad_accum, strategies, subsets)
    budgets = [every.least_memory + (every.most_memory - every.least_memory) * step // 5 for step in range(6)]
    optima = [every.fastest(budget) for budget in budgets]
    one_block = (optima[0] - optima[-1]) / (BLOCKS - 1)  # the last block gains nothing by recomputing
    assert one_block > 0.03 * optima[-1]
    for budget, best in zip(budgets, optima, strict=True):
        folded = milp_only(graph, cluster, memory_budget=budget, grad_accum=grad_accum)
        # The folded MILP spreads a block's saving over all repeats, so near the least memory it recomputes one more.
        allowed = 1.02 * one_block if budget in budgets[:2] else 0.003 * best
        assert folded.peak <= budget and folded.time <= best + allowed
        if gpus == 1:
            unfolded = milp_only(graph, cluster, memory_budget=budget, exhaustive=True)
            assert best == pytest.approx(unfolded.time, rel=1e-6) and best <= folded.time * (1 + 1e-9)


@pytest.mark.parametrize("grad_accum", [1, 8])
def test_the_milp_itself_counts_the_time_and_memory_of_accumulation(grad_accum):
    """The search repairs a wrong estimate by simulating, which would hide it from the tests above."""
    graph, cluster = mlp_graph(4096, *[2048] * 4), h100s(1)
    every = BruteForce(graph, cluster, grad_accum, [data_parallel(graph, (1,), False)])
    milp = search_and_budget(graph, cluster, grad_accum=grad_accum, recompute="none")[0].milp
    solution = milp.unlimited(math.inf)
    assert solution.objective == pytest.approx(every.fastest(math.inf), rel=1e-3)
    assert milp.peak(solution) == pytest.approx(every.most_memory, rel=1e-3)
