"""A plan's own layout, priced on other hardware or with other settings."""

from dataclasses import replace

from explorer.errors import ExplorerError
from explorer.graph.folding import segments_of
from explorer.hardware import Cluster
from explorer.plan.plan import Plan
from explorer.program.arrange import arrange
from explorer.program.decisions import by_node, in_windows
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.program.windows import windows_of
from explorer.solver.baselines import ANY_BUDGET
from explorer.solver.solve import solve_request


def reprice(plan: Plan, cluster: Cluster, settings: StepSettings) -> Plan:
    """`cluster` has the plan's mesh. The result may be over the budget."""
    if plan.pipeline:
        raise ExplorerError("a pipeline's stages suit their own hardware. Solve it again, with the same cuts.")
    graph, settings = plan.graph, settings.for_job(plan.graph, cluster.gpu)
    if plan.recipe:
        request = replace(plan.request, memory_budget=ANY_BUDGET, recipe=plan.recipe, recompute="none")
        return solve_request(graph, cluster, settings, request)
    decided = by_node(plan.decisions)
    windows = windows_of(graph, [segment.nodes for segment in segments_of(graph)])
    decisions = in_windows(windows, [decided[node.id] for node in graph.nodes])
    program = arrange(lower(windows, decisions, Pricer(graph, cluster, settings)), plan.memory_budget)
    simulation = simulate(program, settings.grad_accum)
    return replace(
        plan,
        cluster=cluster,
        settings=settings,
        programs=(program,),
        step_time=simulation.step_time,
        exposed_comm_time=simulation.exposed_comm_time,
        peak_memory=sum(simulation.peak.values()),
    )
