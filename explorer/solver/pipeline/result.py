"""The end of a pipeline's search: a plan with its notes, or the error that nothing fits."""

from explorer.errors import InfeasibleError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.notes import Note
from explorer.pipeline.schedules import in_flight
from explorer.plan.pipelined import PipelinePlan, assembled
from explorer.plan.plan import Request
from explorer.plan.summary.stages import SCHEDULE_NAMES
from explorer.program.settings import StepSettings
from explorer.solver.notes import job_notes, settings_notes
from explorer.solver.pipeline.search import PipelineSearch, Staged
from explorer.units import format_bytes

_LARGE_BUBBLE = 0.25
_UNEVEN = 1.2  # the slowest rank's work over the mean


def pipeline_plan(
    graph: Graph, cluster: Cluster, settings: StepSettings, request: Request, deadline: float
) -> PipelinePlan:
    search = PipelineSearch(graph, cluster, settings, request, deadline)
    if not search.fits(best := search.best()):
        raise _infeasible(search, best)
    stages, recipe = [stage.candidate for stage in best.stages], search.recipe
    notes = [*_overflow_notes(search, best), *_bubble_notes(search, best), *(recipe.notes if recipe else ())]
    notes += job_notes(best.arrangement.graph, cluster, request.memory_budget, stages, search.links.size)
    notes += settings_notes(cluster, settings, recipe is not None)
    return assembled(best.arrangement, stages, cluster, settings, request, recipe.explicit if recipe else None, notes)


def _overflow_text(search: PipelineSearch, staged: Staged) -> str:
    """Empty if every rank fits its GPU."""
    footprint, memory = max(search.footprints(staged), key=lambda each: each.total), search.cluster.gpu.memory
    text = f"It takes a predicted {format_bytes(footprint.total, round_up=True)} of the GPU's {format_bytes(memory)}"
    return f"{text}: {footprint}." * (footprint.total > memory)


def _overflow_notes(search: PipelineSearch, staged: Staged) -> list[Note]:
    text = _overflow_text(search, staged)
    return [Note(f"This plan may run out of memory. {text}", "device_over_gpu")] * bool(text)


def _bubble_notes(search: PipelineSearch, staged: Staged) -> list[Note]:
    if (bubble := staged.simulation.bubble) < _LARGE_BUBBLE:
        return []
    size, count = search.links.size, search.settings.grad_accum
    work = [sum(stage.cost.time for stage in staged.stages[rank::size]) for rank in range(size)]
    sending = max(sum(end - start for _, start, end in rank.sends) for rank in staged.simulation.ranks)
    fixes = ["more and smaller micro-batches"] * (count < 4 * size)
    if (ratio := max(work) * size / (sum(work) or 1)) > _UNEVEN:
        fixes.append(f"other cuts, since rank {work.index(max(work))} has {ratio:.1f} times the mean work")
    fixes += ["a faster link between the stages"] * (sending > bubble * staged.time / 3)
    text = f"The pipeline's ranks idle for {bubble:.0%} of the predicted step. These may help: "
    return [Note(f"{text}{'; '.join([*fixes, 'fewer stages'])}.", "pipeline_bubble")]


def _infeasible(search: PipelineSearch, smallest: Staged) -> InfeasibleError:
    request, size, ranks = search.request, search.links.size, smallest.simulation.ranks
    rank = max(range(size), key=lambda index: ranks[index].peak)
    state = sum(sum(stage.cost.standing.values()) for stage in smallest.stages[rank::size])
    held, need = sum(in_flight(smallest.arrangement.orders)[rank::size]), format_bytes(smallest.peak, round_up=True)
    what = f"the recipe {str(request.recipe)!r} does not fit" if request.recipe else "no plan fits"
    where = f"in {format_bytes(request.memory_budget)} per GPU" if smallest.peak > request.memory_budget else "the GPU"
    lines = [
        f"{what} {where}; the smallest needs {need}",
        f"(on rank {rank} of the pipeline under {SCHEDULE_NAMES[smallest.arrangement.schedule]}: "
        f"{format_bytes(state)} for the weights and their state, and the rest for {held} "
        f"micro-batch{'es' * (held > 1)} in flight).",
    ]
    if smallest.peak <= search.cluster.gpu.memory:
        lines.append(f'{_overflow_text(search, smallest)} Pass memory_budget="{need.replace(" ", "")}".'.strip())
    if smallest.arrangement.schedule != "1f1b":
        lines.append('schedule="1f1b", with one stage on each rank, holds the fewest micro-batches.')
    if smallest.arrangement.graph.training and request.recompute != "auto":
        lines.append('Let it recompute more: pass recompute="auto".')
    lines += ["Leave out cuts, to have them balance the memory."] * bool(search.pipeline.cuts)
    lines.append("Capture a smaller micro-batch, or use more GPUs.")
    return InfeasibleError("\n  ".join(lines), smallest.peak)
