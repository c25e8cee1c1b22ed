"""Plans that hold weights and defer reductions across micro-steps, whatever a search would choose."""

from dataclasses import replace

from explorer.graph.folding import segments_of
from explorer.program.decisions import by_node, in_windows
from explorer.program.settings import StepSettings
from explorer.program.windows import windows_of
from tests.helpers import plan_of, random_decisions


def _with(graph, decisions, is_resident, deferred):
    resident = {parameter.node for parameter in graph.parameters.values() if is_resident()}
    return replace(
        decisions, resident=resident, deferred={node.id: deferred() for node in graph.nodes if node.op == "gradient"}
    )


def once_a_step(plan, resident=True, deferred=9):
    """The plan's layout with Explorer's own schedule, and these decisions for every weight."""
    graph, decided = plan.graph, by_node(plan.decisions)
    windows = windows_of(graph, [segment.nodes for segment in segments_of(graph)])
    decisions = in_windows(windows, [decided[node.id] for node in graph.nodes])
    decisions = _with(graph, decisions, lambda: resident, lambda: deferred)
    return replace(plan_of(graph, plan.cluster, windows, decisions, plan.settings), request=plan.request)


def random_accumulating_plan(graph, cluster, rng, **settings):
    windows, decisions = random_decisions(graph, cluster, rng)
    decisions = _with(graph, decisions, lambda: rng.random() < 0.6, lambda: rng.choice([0, 1, 1, 2, 9]))
    return plan_of(graph, cluster, windows, decisions, StepSettings(**settings))
