"""A plan with a pipeline: a plan for each stage, and the order in which each rank runs its stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from explorer import deferred
from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.notes import Note
from explorer.pipeline.cuts import cut_name
from explorer.pipeline.footprint import rank_footprints
from explorer.pipeline.options import Pipeline
from explorer.pipeline.schedules import Orders
from explorer.pipeline.sections import StageCost, cost_of
from explorer.pipeline.simulator import PipelineLinks, PipelineSimulation, simulate_pipeline
from explorer.pipeline.zero_bubble import with_late_weight_gradients
from explorer.plan.baseline import Baseline
from explorer.plan.candidate import Candidate
from explorer.plan.plan import Plan, Request
from explorer.plan.recipe import Recipe
from explorer.program.decisions import fold
from explorer.program.footprint import Footprint, cached_bytes
from explorer.program.instructions import Program
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.sharding.layout import Layout

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PipelinePlan(Plan):
    """Its memory figures are the fullest rank's, and `exposed_comm_time` is the ranks' mean.

    Attributes:
        pipeline: As it was chosen, with every default worked out.
        stage_plans: Each on its own graph and its own GPUs. Stage s is on the pipeline's rank s modulo their number.
        positions: How many of the forward's ops come before each cut.
        gap: The largest of the stages' searches. It says nothing of the cuts or the schedule.
    """

    pipeline: Pipeline = Pipeline("")  # noqa: RUF009  (a default hides the property of Plan)
    stage_plans: tuple[Plan, ...] = ()
    positions: tuple[int, ...]
    orders: Orders

    @property
    def program(self) -> Program:
        raise ExplorerError("a pipeline has a program for each stage. Read them from plan.stage_plans.")

    @cached_property
    def costs(self) -> list[StageCost]:
        return [cost_of(stage.graph, stage.program, stage.cluster.shape) for stage in self.stage_plans]

    @cached_property
    def links(self) -> PipelineLinks:
        return PipelineLinks(self.cluster, self.pipeline.axis)

    @cached_property
    def schedule(self) -> PipelineSimulation:
        """The predicted timeline and memory of every rank."""
        return simulate_pipeline(self.orders, self.costs, self.links)

    @property
    def bubble(self) -> float:
        return self.schedule.bubble

    @property
    def compute_time(self) -> float:
        return self.step_time * (1 - self.bubble) - self.exposed_comm_time

    @cached_property
    def footprint(self) -> Footprint:
        cached = [cached_bytes(stage.program, stage.cluster, stage.simulation) for stage in self.stage_plans]
        footprints = rank_footprints(self.cluster, self.programs, cached, self.schedule)
        return max(footprints, key=lambda each: each.total)._replace(reserved=max(each.reserved for each in footprints))

    @property
    def baselines(self) -> tuple[Baseline, ...]:
        return ()

    def _compare_with_baselines(self) -> None:
        """The named recipes have no pipeline."""

    def layout(self, source: int) -> Layout:
        node = self.graph.nodes[source]
        for stage in self.stage_plans:
            if own := next((n for n in stage.graph.nodes if (n.name, n.op) == (node.name, node.op)), None):
                return stage.layout(own.id)
        return Layout.replicated(len(node.shape))

    @property
    def placements(self) -> dict[str, dict[str, str]]:
        found = {name: own for stage in self.stage_plans for name, own in stage.placements.items()}
        return {name: self._in_a_stage(found[name]) for name in self.graph.parameters}

    @property
    def input_placements(self) -> dict[str, dict[str, str]]:
        return {name: self._in_a_stage(own) for name, own in super().input_placements.items()}

    def _in_a_stage(self, placements: dict[str, str]) -> dict[str, str]:
        return {axis: placement for axis, placement in placements.items() if axis != self.pipeline.axis}

    def nodes(self) -> "pd.DataFrame":
        return deferred.by_stage(self, Plan.nodes)

    def collectives(self) -> "pd.DataFrame":
        return deferred.by_stage(self, Plan.collectives)

    def memory(self) -> "pd.DataFrame":
        """The fullest rank's live bytes by kind, at the fullest point of each of its actions."""
        return deferred.rank_memory_table(self)

    def to_torch(self) -> NoReturn:
        raise ExplorerError(
            "to_torch() can't write a pipeline, since torch.distributed.pipelining needs the model's own code to be "
            "split. Train this plan with explorer.parallelize(), or solve without pipeline=."
        )


def stage_plan(cluster: Cluster, settings: StepSettings, request: Request, **own: Any) -> Plan:
    """A stage's plan, from the whole job's first three fields and its `own`. It is compared with no recipe."""
    if request.pipeline is None:
        raise ValueError("it has stages, and no pipeline was asked for")
    cluster, request = cluster.stage(request.pipeline.axis), replace(request, pipeline=None)
    plan = Plan(cluster=cluster, settings=settings, request=request, notes=(), **own)
    object.__setattr__(plan, "known_baselines", ())
    return plan


class Arrangement(NamedTuple):
    """All of a pipeline but what happens inside its stages."""

    graph: Graph
    schedule: str
    orders: Orders
    cuts: tuple[int, ...]


def with_late_weights(stage: Candidate, grad_accum: int) -> Candidate:
    """As zero-bubble runs it."""
    program = with_late_weight_gradients(stage.graph, stage.program, grad_accum)
    return replace(stage, program=program, simulation=simulate(program, grad_accum))


def assembled(
    arrangement: Arrangement,
    stages: Sequence[Candidate],
    cluster: Cluster,
    settings: StepSettings,
    request: Request,
    recipe: Recipe | None = None,
    notes: Sequence[Note] = (),
) -> PipelinePlan:
    assert request.pipeline is not None
    (graph, schedule, orders, cuts), axis = arrangement, request.pipeline.axis
    costs = [cost_of(stage.graph, stage.program, cluster.stage(axis).shape) for stage in stages]
    step, gaps = simulate_pipeline(orders, costs, PipelineLinks(cluster, axis)), [stage.gap for stage in stages]
    names = request.pipeline.cuts or tuple(cut_name(graph, position) for position in cuts)
    plan = PipelinePlan(
        graph=graph,
        cluster=cluster,
        settings=settings,
        request=request,
        programs=tuple(stage.program for stage in stages),
        step_time=step.step_time,
        exposed_comm_time=step.exposed_comm_time,
        peak_memory=max(rank.peak for rank in step.ranks),
        gap=None if None in gaps else max(gap or 0.0 for gap in gaps),
        notes=tuple(notes),
        recipe=recipe,
        pipeline=Pipeline(axis, schedule, len(stages) // len(orders), names),
        stage_plans=tuple(
            stage_plan(
                cluster,
                settings,
                request,
                graph=stage.graph,
                programs=(stage.program,),
                step_time=stage.time,
                exposed_comm_time=stage.simulation.exposed_comm_time,
                peak_memory=stage.peak,
                gap=stage.gap,
                decisions=fold(stage.graph, stage.windows, stage.decisions),
            )
            for stage in stages
        ),
        positions=cuts,
        orders=orders,
    )
    vars(plan).update(schedule=step, costs=costs)
    return plan
