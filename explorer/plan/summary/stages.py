"""A plan's stages, as frames and in words."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from explorer.frames import data_frame
from explorer.pipeline.cuts import modules_between
from explorer.pipeline.schedules import in_flight
from explorer.plan.pipelined import PipelinePlan
from explorer.plan.plan import Plan
from explorer.program.instructions import MEMORY_KINDS

if TYPE_CHECKING:
    import pandas as pd

SCHEDULE_NAMES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved_1f1b": "interleaved 1F1B",
    "zero_bubble": "zero-bubble",
}


class StageRow(NamedTuple):
    """`time` is one micro-batch's forward and backward. `peak_memory` is that of the stage's rank."""

    stage: int
    rank: int
    modules: list[str]
    time: float
    peak_memory: int
    in_flight: int
    parameters: int


def stage_rows(plan: Plan) -> list[StageRow]:
    if not isinstance(plan, PipelinePlan):
        updates = sum(event.task.time for event in plan.simulation.events if event.section == "optimizer")
        time, (modules,) = (plan.step_time - updates) / plan.settings.grad_accum, modules_between(plan.graph, ())
        return [StageRow(0, 0, modules, time, plan.peak_memory, 1, plan.graph.n_parameters)]
    ranks, counts = plan.schedule.ranks, in_flight(plan.orders)
    modules_of = modules_between(plan.graph, plan.positions)
    return [
        StageRow(
            stage=index,
            rank=index % len(ranks),
            modules=modules_of[index],
            time=plan.costs[index].time,
            peak_memory=ranks[index % len(ranks)].peak,
            in_flight=counts[index],
            parameters=stage.graph.n_parameters,
        )
        for index, stage in enumerate(plan.stage_plans)
    ]


def stage_table(plan: Plan) -> "pd.DataFrame":
    return data_frame(stage_rows(plan))


def by_stage(plan: Plan, table: Callable[[Plan], "pd.DataFrame"]) -> "pd.DataFrame":
    import pandas as pd

    tables = [table(stage).assign(stage=index) for index, stage in enumerate(plan.stage_plans)]
    return pd.concat([each for each in tables if len(each)] or tables[:1], ignore_index=True)


def rank_memory_table(plan: PipelinePlan) -> "pd.DataFrame":
    """All that does not stay throughout the step counts as activations."""
    ranks = plan.schedule.ranks
    fullest = max(range(len(ranks)), key=lambda rank: ranks[rank].peak)
    standing = {
        kind: sum(cost.standing.get(kind, 0) for cost in plan.costs[fullest :: len(ranks)]) for kind in MEMORY_KINDS
    }
    rows = [
        {"time": time, **standing, "activations": total - sum(standing.values()), "total": total}
        for time, total in ranks[fullest].memory
    ]
    return data_frame(rows)


def modules_text(modules: Sequence[str]) -> str:
    """With numbered siblings as a range: "embed, layers.0–7"."""
    parts = []
    for (parent, is_numbered), group in groupby(
        modules, lambda path: (path.rpartition(".")[0], path.rpartition(".")[2].isdigit())
    ):
        paths = list(group)
        parts += [f"{paths[0]}–{paths[-1].removeprefix(f'{parent}.')}"] if is_numbered and paths[1:] else paths
    return ", ".join(parts)


def pipeline_clause(plan: PipelinePlan) -> str:
    pipeline, count = plan.pipeline, len(plan.stage_plans)
    each = f", {pipeline.stages_per_rank} on each rank," if count > len(plan.orders) else ""
    how = f"the {SCHEDULE_NAMES[pipeline.schedule]} schedule" if plan.graph.training else "one forward after another"
    return f"A pipeline of {count} stages over {pipeline.axis}{each} with {how}."
