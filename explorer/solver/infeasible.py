"""The error for a budget that nothing fits: what the smallest plan needs, and what might help."""

import numbers

from explorer.errors import InfeasibleError
from explorer.graph import Graph, ops
from explorer.plan.candidate import Candidate
from explorer.plan.plan import Request
from explorer.program.instructions import Compute
from explorer.units import format_bytes

_LONG_SEQUENCE = 2048


def infeasible(
    graph: Graph, request: Request, smallest: Candidate, smallest_unpinned: Candidate, typed_budget: object
) -> InfeasibleError:
    need = format_bytes(smallest.peak, round_up=True)
    parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in smallest.simulation.peak.items() if size)
    what = f"the recipe {str(request.recipe)!r} does not fit" if request.recipe else "no plan fits"
    lines = [f"{what} in {format_bytes(request.memory_budget)} per GPU; the smallest needs {need}", f"({parts})."]
    if isinstance(typed_budget, numbers.Real) and float(typed_budget) <= 1024:
        lines.append(f'A number is bytes: did you mean memory_budget="{float(typed_budget):g}GiB"?')
    if smallest_unpinned.peak < smallest.peak:
        without = format_bytes(smallest_unpinned.peak, round_up=True)
        lines.append(f"Without the pins {', '.join(map(repr, request.pins))}, the smallest needs {without}.")
    fixes = [f'Raise memory_budget to "{need.replace(" ", "")}"', "add GPUs"]
    fixes += ['pass recompute="auto"'] if request.recompute != "auto" and graph.training else []
    lines += [f"{', '.join(fixes)}, or capture a smaller batch.", _unsearched(graph, smallest)]
    return InfeasibleError("\n  ".join(lines), smallest.peak)


def _unsearched(graph: Graph, smallest: Candidate) -> str:
    """Techniques outside the search, so that "no plan fits" does not read as "this can't be trained"."""
    peak = smallest.simulation.peak
    state = sum(peak[kind] for kind in ("weights", "gradients", "optimizer")) / max(smallest.peak, 1)
    longest = max((n.operand("key").shape[2] for n in graph.nodes if n.op == ops.ATTENTION), default=0)
    techniques = [
        f"offloading (weights, gradients and optimizer state are {state:.0%} of the peak)",
        "pipeline stages",
        "ring attention" + (f" (sequences are {longest:,} long)" if longest >= _LONG_SEQUENCE else ""),
        "a chunked loss" + (" (the logits are the largest activation)" if _logits_are_largest(graph, smallest) else ""),
    ]
    listed = ", ".join(techniques if state > 0.5 else techniques[::-1])
    return f"This does not mean that the model can't run here. These were not searched, and may help: {listed}."


def _logits_are_largest(graph: Graph, candidate: Candidate) -> bool:
    buffers = candidate.program.buffers
    sizes = [(buffers[i.outputs[0]].nbytes, i.node) for i in candidate.program.forward if isinstance(i, Compute)]
    largest = max(sizes, default=(0, 0))[0]
    return any(size == largest and "log_softmax" in graph.nodes[node].op for size, node in sizes)
