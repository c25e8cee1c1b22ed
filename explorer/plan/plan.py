"""A solved plan: its program, and what is predicted of it."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer import deferred
from explorer.graph import Graph, Node
from explorer.hardware import Cluster
from explorer.hardware.fitted_work import is_like_fitted
from explorer.hardware.published import PublishedRun, runs_like, typical_step_error
from explorer.notes import Note
from explorer.pipeline.options import Pipeline
from explorer.plan.baseline import Baseline
from explorer.plan.recipe import Recipe
from explorer.plan.traits import traits_of
from explorer.program.blocking import without_overlap
from explorer.program.decisions import FoldedDecisions
from explorer.program.footprint import Footprint, footprint_of
from explorer.program.instructions import Convert, Program
from explorer.program.offload import host_memory
from explorer.program.settings import StepSettings
from explorer.program.simulator import Event, Simulation, simulate
from explorer.sharding.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

MAX_GRAD_ACCUM = 10**7


@dataclass(frozen=True)
class Request:
    """The arguments of `solve` that shaped the search, with their defaults filled in."""

    memory_budget: int
    recipe: Recipe | str | None
    recompute: str
    pins: dict[str, dict[str, str]]
    exhaustive: bool
    target: str = "explorer"
    pipeline: Pipeline | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A way to run a graph on a cluster. Each figure is a prediction for one GPU and one step, in seconds or bytes.

    Attributes:
        exposed_comm_time: The time for which the GPU only waits for communication.
        peak_memory: Live tensors, which `memory_budget` bounds. See also `reserved_memory` and `device_memory`.
        gap: The share of the step that the search could not rule out saving. None for a given recipe.
        notes: What was assumed, or may surprise. Each is a string with a `code`.
        recipe: For a plan that stock PyTorch can run, its recipe, with every default worked out for this graph.
        decisions: Each node's strategy, and what is recomputed or kept, folded by block.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> plan = explorer.solve(graph, explorer.Cluster("h100", {"dp": 2}), recipe="fsdp")
        >>> plan.placements
        {'weight': {'dp': 'S(0)'}, 'bias': {'dp': 'S(0)'}}
        >>> plan.peak_memory <= plan.memory_budget and plan.exposed_comm_time < plan.step_time
        True
        >>> plan.peak_memory <= plan.reserved_memory < plan.device_memory <= plan.cluster.gpu.memory
        True
    """

    graph: Graph
    cluster: Cluster
    settings: StepSettings
    request: Request
    programs: tuple[Program, ...]
    step_time: float
    exposed_comm_time: float
    peak_memory: int
    gap: float | None
    notes: tuple[Note, ...]
    recipe: Recipe | None = None
    decisions: FoldedDecisions = ()
    # Not an argument, so that a changed copy of a plan is compared anew.
    known_baselines: tuple[Baseline, ...] | None = field(default=None, init=False)
    # How a recipe's loss depends on the batch. That takes the model to find out, so a file keeps it for `to_torch`.
    known_reduction: tuple[float, str] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "notes", tuple(note if isinstance(note, Note) else Note(note) for note in self.notes))

    @property
    def baselines(self) -> tuple[Baseline, ...]:
        """The named recipes on the same cluster, and for `target="fsdp2"` the search that is not held to those.

        They are priced on first use, and saved with the plan. Where that would need a missing solver, there are none.
        """
        self._compare_with_baselines()
        return self.known_baselines or ()

    def _compare_with_baselines(self) -> None:
        if self.known_baselines is None:
            with suppress(ImportError):
                object.__setattr__(self, "known_baselines", deferred.baselines_of(self))

    @property
    def compute_time(self) -> float:
        """The part of the step in which the GPU is not only waiting for communication."""
        return self.step_time - self.exposed_comm_time

    @property
    def tf32(self) -> bool:
        return self.settings.tf32

    @property
    def fp8(self) -> bool:
        return self.settings.fp8

    @property
    def memory_budget(self) -> int:
        return self.request.memory_budget

    @property
    def program(self) -> Program:
        """The program that every rank runs. A pipeline has one in each of `stage_plans`."""
        return self.programs[0]

    @property
    def pipeline(self) -> Pipeline | None:
        """The schedule and the cuts that were chosen, if it has stages."""
        return None

    @property
    def stage_plans(self) -> tuple["Plan", ...]:
        """A plan for each stage of a pipeline. Any other plan is its own one stage."""
        return (self,)

    @property
    def main_stage(self) -> "Plan":
        """The stage that stands for all in a few words: a middle one, or the first of two."""
        return self.stage_plans[(len(self.stage_plans) - 1) // 2]

    @property
    def bubble(self) -> float:
        """The share of the step in which a rank of the pipeline waits for another, as a mean over the ranks."""
        return 0.0

    @cached_property
    def simulation(self) -> Simulation:
        """The predicted timeline and memory of the program."""
        return simulate(self.program, self.settings.grad_accum)

    @cached_property
    def footprint(self) -> Footprint:
        """The parts of `device_memory`: `reserved`, `context` and `communicators`."""
        return footprint_of(self.program, self.cluster, self.peak_memory)

    @property
    def reserved_memory(self) -> int:
        """The caching allocator's peak, as `torch.cuda.max_memory_reserved` gives it on a GPU that is large enough."""
        return self.footprint.reserved

    @property
    def device_memory(self) -> int:
        """`reserved_memory` plus the CUDA context and NCCL's buffers, as nvidia-smi shows it."""
        return self.footprint.total

    @property
    def host_memory(self) -> int:
        """What the ranks of one node offload to their host, with `offload=True`."""
        return host_memory(self.programs[0], self.cluster)

    @cached_property
    def before_overlap(self) -> Simulation:
        """The same collectives in the same order, each blocking."""
        accum = self.settings.grad_accum
        return simulate(without_overlap(self.program, self.graph, accum), accum)

    @property
    def options(self) -> dict[str, Any]:
        """`solve(plan.graph, plan.cluster, **plan.options)` gives this plan again."""
        options = vars(self.request) | self.settings.options
        if self.request.target != "explorer" and self.gap is not None:  # the search chose the recipe
            options["recipe"] = None
        return options

    @cached_property
    def traits(self) -> tuple[str, ...]:
        """Which of experts, a pipeline, a split context, fp8 and the like it has."""
        return traits_of([(stage.graph, stage.program) for stage in self.stage_plans], self.settings)

    @cached_property
    def similar_runs(self) -> tuple[PublishedRun, ...]:
        """The published runs with the same traits, each with the error of a fit that left it out. There may be none."""
        return runs_like(self.traits, self.cluster) if is_like_fitted(self.graph, self.stage_plans[0].cluster) else ()

    @property
    def typical_error(self) -> float:
        """The median relative error of the step times predicted for `similar_runs`.

        With none it is assumed, and is the 90th percentile of all published runs.
        """
        return typical_step_error(self.cluster, self.similar_runs)

    def layout(self, source: int) -> Layout:
        """How a parameter, buffer or input is stored, by its node."""
        return self.program.buffers[self.program.sources[source]].layout

    def subjects(self, event: Event) -> list[Node]:
        """The nodes whose tensors an event moves: for a gradient, its weight. A bucket has several."""
        subjects = []
        for part in event.instruction.parts if isinstance(event.instruction, Convert) else [event.instruction]:
            node = self.graph.nodes[part.node]
            if node.op == "gradient":
                node = self.graph.nodes[node.args["target"]]
            elif isinstance(part, Convert):
                node = self.graph.producer[self.program.buffers[part.source].value]
            subjects.append(node)
        return subjects

    def subject(self, event: Event) -> Node:
        return self.subjects(event)[0]

    @property
    def placements(self) -> dict[str, dict[str, str]]:
        """Parameter name to `{axis: placement}`, in the form that `pins` takes."""
        axes = self.cluster.axis_names
        return {name: self.layout(parameter.node).placements(axes) for name, parameter in self.graph.parameters.items()}

    @property
    def input_placements(self) -> dict[str, dict[str, str]]:
        """Input name to `{axis: placement}`."""
        axes = self.cluster.axis_names
        return {name: self.layout(given.node).placements(axes) for name, given in self.graph.inputs.items()}

    def nodes(self) -> "pd.DataFrame":
        """A row for each node: its op, shapes, placement and time in one micro-step."""
        return deferred.node_table(self)

    def stages(self) -> "pd.DataFrame":
        """A row for each stage: its `rank`, `modules`, `time` for a micro-batch, and its rank's `peak_memory`."""
        return deferred.stage_table(self)

    def collectives(self) -> "pd.DataFrame":
        """A row for each collective of one micro-step, in the order in which they start. `calls` is for a step."""
        return deferred.collective_table(self)

    def memory(self) -> "pd.DataFrame":
        """Live bytes by kind, at each allocation."""
        return deferred.memory_table(self)

    def explain(self, name: str) -> "deferred.Explanation":
        """A node's or parameter's other placements, and what each would cost once its neighbours adapt."""
        return deferred.explain(self, name)

    def diff(self, other: "Plan") -> "deferred.Diff":
        """What changes from this plan to `other`."""
        return deferred.diff(self, other)

    def compare(self, trace: Any, step: int | None = None) -> "deferred.Comparison":
        """One step of a `torch.profiler` trace, or of its file, beside the prediction."""
        return deferred.compare(self, trace, step)

    def to_torch(self) -> str:
        """For a recipe or `target="fsdp2"`: Python source that imports only torch."""
        return deferred.to_torch(self)

    def to_config(self, launcher: str = "accelerate") -> str:
        """For a recipe or `target="fsdp2"`: the YAML of `accelerate launch`. It warns of what that can't express."""
        return deferred.to_config(self, launcher)

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the predicted timeline as a trace that Perfetto opens."""
        return deferred.write_trace(self, path)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one JSON file that holds all that a replay or a report needs, and no weights."""
        self._compare_with_baselines()
        if self.recipe is not None and self.graph.rerun is not None and not self.pipeline:
            object.__setattr__(self, "known_reduction", deferred.saved_reduction(self))
        return deferred.save_plan(self, path)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        return deferred.report_page(self, [[(self, self.baselines)]], framed=False).write(path)

    def _repr_html_(self) -> str:
        return deferred.report_page(self, [[(self, self.baselines)]], framed=True).notebook_html()

    def __repr__(self) -> str:
        baselines = self.known_baselines
        if baselines is None and not self.pipeline:
            with suppress(ImportError):
                baselines = tuple(deferred.headline_baselines(self))
        return deferred.headline_text(self, baselines or ())
