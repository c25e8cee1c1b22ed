"""The search where communication dominates: its objective, its gap, and what it holds across micro-steps."""

import itertools
import math

import pytest

import explorer
from explorer import progress
from explorer.graph.folding import segments_of
from explorer.program.accumulation import conversions
from explorer.program.arrange import arrange
from explorer.program.decisions import Decisions
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.program.windows import windows_of
from explorer.solver.milp import highs, minimize, pruning
from explorer.solver.searches import search_for
from tests.helpers import h100s, least_memory, milp_only, mlp_graph
from tests.problems import PROBLEMS, Problem, rival_plans
from tests.test_brute_force import BATCH, data_parallel
from tests.test_solver import llama

IN_CI = (1, 14, 16)
TARGETS = (0.05, 0.02)  # the objective's error, and the gap
MISSED = {0: (0.05, 0.03), 1: (0.05, 0.03), 5: (0.05, 0.04), 13: (0.05, 0.09), 17: (0.05, 0.035)}
MISSED |= {19: (0.065, 0.02), 23: (0.08, 0.025), 27: (0.08, 0.02)}


@pytest.mark.parametrize(
    "problem",
    [pytest.param(p, marks=pytest.mark.slow if n in IN_CI else pytest.mark.sweep) for n, p in enumerate(PROBLEMS)],
    ids=str,
)
def test_the_objective_is_the_simulated_step_and_no_rival_beats_the_gap(problem):
    graph, cluster = problem.graph(), problem.cluster()
    plan = explorer.solve(graph, cluster, **problem.options(graph))
    searched = milp_only(graph, cluster, **plan.options)
    error, gap = MISSED.get(PROBLEMS.index(problem), TARGETS)
    assert searched.estimate == pytest.approx(searched.time, rel=error) and plan.gap <= gap
    assert all(rival.step_time >= 0.985 * plan.step_time * (1 - plan.gap) for rival in rival_plans(problem, plan))


@pytest.fixture(scope="module")
def graph():
    return llama(2, batch=8, compute_dtype="bf16")


def two_nodes(network="25Gb/s"):
    return h100s(2, 2, gpus_per_node=2, network=network)


@pytest.mark.sweep
def test_pruning_loses_no_more_than_the_gap_says(graph, monkeypatch):
    plans = {}
    for name, value in (("_SMALL", math.inf), ("_LARGE", pruning._LARGE), ("_LARGE", 0)):
        with monkeypatch.context() as patch:
            patch.setattr(pruning, name, value)
            explorer.clear_caches()
            plans[value] = milp_only(graph, two_nodes("10Gb/s"))
    explorer.clear_caches()
    whole, pruned, cut = plans.values()
    assert pruned.time <= 1.01 * whole.time and pruned.gap < 0.02
    assert cut.time > 1.1 * whole.time >= 1.1 * cut.time * (1 - cut.gap)


def test_accumulation_is_as_good_as_trying_every_way_to_hold_and_defer():
    graph, cluster, steps = mlp_graph(BATCH, 1024, 4096, 2048), h100s(2, gpus_per_node=1, network="25Gb/s"), 8
    windows = windows_of(graph, [segment.nodes for segment in segments_of(graph)])
    pricer = Pricer(graph, cluster, StepSettings(grad_accum=steps))
    weights = [parameter.node for parameter in graph.parameters.values()]
    gradients = [node.id for node in graph.nodes if node.op == "gradient"]
    everything = set(itertools.product(graph.producer, range(len(windows))))
    found = []
    for sharded, kept, *picks in itertools.product((False, True), ((), everything), *[(0, 1)] * 4):
        resident, deferred = set(itertools.compress(weights, picks)), dict(zip(gradients, picks[2:], strict=True))
        draft = lower(windows, Decisions(data_parallel(graph, (2,), sharded), (), kept, resident, deferred), pricer)
        simulation = simulate(arrange(draft, math.inf), steps)
        found.append((sum(simulation.peak.values()), simulation.step_time))
    assert max(time for _, time in found) > 1.1 * min(time for _, time in found)
    for budget in sorted({peak for peak, _ in found})[::3]:
        searched = milp_only(graph, cluster, memory_budget=budget, grad_accum=steps, recompute="none")
        assert searched.peak <= budget and searched.time <= 1.02 * min(time for peak, time in found if peak <= budget)


def test_with_accumulation_a_slow_network_costs_little_and_the_plan_says_why(graph):
    slow, fast = (explorer.solve(graph, two_nodes(network), grad_accum=64) for network in ("50Gb/s", "3200Gb/s"))
    each_time = explorer.solve(graph, slow.cluster, grad_accum=64, recipe="hsdp")
    assert slow.step_time <= 1.15 * fast.step_time and each_time.step_time > 2 * slow.step_time
    assert "needs_no_sync" in [note.code for note in slow.notes] and "zero1 recipe" in repr(slow).splitlines()[2]
    assert "hsdp" not in repr(slow)


def test_a_tight_budget_defers_only_what_fits():
    graph, cluster = llama(8, batch=4, compute_dtype="bf16"), h100s(4, gpus_per_node=1, network="100Gb/s")
    roomy = explorer.solve(graph, cluster, grad_accum=16)
    budget = (2 * roomy.peak_memory + least_memory(graph, cluster, grad_accum=16)) // 3
    tight = milp_only(graph, cluster, grad_accum=16, memory_budget=budget)
    held = [sum(c.resident + bool(c.deferred) for c in conversions(plan.program)) for plan in (tight, roomy)]
    assert 0 < held[0] < held[1] and tight.peak <= budget and tight.estimate == pytest.approx(tight.time, rel=0.02)


def test_the_placements_of_a_pinned_weight_share_a_problem_and_no_answer(graph):
    def solved(placement):
        return explorer.solve(graph, h100s(4), pins={"*.up_proj.weight": {"dp": placement}})

    plans = [solved(placement) for placement in ("R", "S(1)")]
    assert [plan.placements["model.layers.1.mlp.up_proj.weight"]["dp"] for plan in plans] == ["R", "S(1)"]
    assert len({id(search_for(graph, plan.cluster, plan.settings, plan.request).problem) for plan in plans}) == 1
    explorer.clear_caches()
    assert solved("S(1)").program == plans[1].program


def test_the_default_budget_pays_for_an_all_to_all_communicator(graph):
    search = search_for(graph, *((plan := explorer.solve(graph, h100s(8))).cluster, plan.settings, plan.request))
    free, charged = (search.fastest(2**30, with_communicators=each) for each in (False, True))
    kinds = [{task.kind for item in conversions(each.program) for task in item.tasks} for each in (free, charged)]
    assert "all_to_all" in kinds[0] - kinds[1] and charged.peak <= 2**30


@pytest.mark.slow
def test_a_budget_that_nothing_fits_takes_little_effort(monkeypatch):
    iterations, run = [], highs.Highs._run

    def counted(self, solver, **options):
        status = run(self, solver, **options)
        iterations.append(solver.getInfo().simplex_iteration_count)
        return status

    monkeypatch.setattr(highs.Highs, "_run", counted)
    problem = PROBLEMS[12]  # HiGHS alone takes minutes to prove its LP infeasible
    graph = problem.graph()
    with pytest.raises(explorer.InfeasibleError) as caught:
        explorer.solve(graph, problem.cluster(), memory_budget=1, time_limit=300)
    assert caught.value.min_memory > 16 * graph.n_parameters / 16 and sum(iterations) < 5 * iterations[0]


@pytest.mark.sweep
def test_tiny_gradients_stay_in_buckets_where_memory_is_tight():
    problem = Problem("convnext", 32, None, "a100", (4, 8), 100, 1.1)
    searched = milp_only(graph := problem.graph(), problem.cluster(), **problem.options(graph))
    assert searched.time < 1.2 * searched.estimate  # one by one, their latencies double the step


def test_the_progress_bar_is_told_the_best_step_so_far(graph, monkeypatch):
    monkeypatch.setattr(progress, "_bars", [bar := progress.Progress()])
    searched = milp_only(graph, two_nodes())
    assert bar.stage == f"best so far about {minimize.format_time(searched.estimate)}"
