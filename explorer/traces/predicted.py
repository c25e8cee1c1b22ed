"""A plan's simulated step as a timeline."""

from explorer.errors import ExplorerError
from explorer.graph import Graph, ops
from explorer.plan.plan import Plan
from explorer.program.instructions import Compute, Convert, Store, Update
from explorer.program.simulator import Simulation
from explorer.traces.timeline import Span, Timeline

_MAX_SPANS = 10**7
_KINDS = {
    ops.MATMUL: "matmul",
    ops.GROUPED_MATMUL: "matmul",
    ops.ATTENTION: "attention",
    ops.ATTENTION_BACKWARD: "attention",
} | dict.fromkeys(ops.CONVOLUTIONS, "convolution")


def compute_kind(graph: Graph, instruction: Compute | Convert | Store | Update) -> str:
    """What an instruction's own kernels count as. A conversion's casts and copies are "other"."""
    if isinstance(instruction, Compute):
        return _KINDS.get(graph.nodes[instruction.node].op, "other")
    return "optimizer" if isinstance(instruction, Update) else "other"


def simulated_timeline(plan: Plan, simulation: Simulation, *, unslowed: bool = False) -> Timeline:
    """A whole step. A simulation holds one micro-step, which is repeated here.

    With `unslowed` a kernel takes the time that it would take alone, and what collectives add to it counts as exposed.
    """
    graph, repeats = plan.graph, plan.settings.grad_accum
    if repeats * len(simulation.events) > _MAX_SPANS:
        raise ExplorerError(
            f"a step of {repeats:,} micro-steps has over {_MAX_SPANS:,} kernels, too many to hold against a "
            "measurement. Plan and measure with a smaller grad_accum."
        )
    micro_step = max((event.end for event in simulation.events if event.section != "optimizer"), default=0.0)
    spans = []
    for event in simulation.events:
        task, name = event.task, graph.nodes[event.instruction.node].name
        if task.time:
            kind, nbytes = (task.kind, task.nbytes) if task.link else (compute_kind(graph, event.instruction), 0)
            start, end = event.start, event.start + task.time if unslowed and not task.link else event.end
            for index in [repeats - 1] if event.section == "optimizer" else range(repeats):
                spans.append(Span(name, kind, start + index * micro_step, end + index * micro_step, nbytes))
    return Timeline(tuple(sorted(spans, key=lambda span: span.start)), simulation.step_time)
