"""A solved plan: its program, and what is predicted of it."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.graph import Graph, Node
from explorer.hardware import Cluster
from explorer.plan.recipe import Recipe
from explorer.program.blocking import without_overlap
from explorer.program.instructions import Convert, Program
from explorer.program.pricing import StepSettings
from explorer.program.simulator import Event, Simulation, simulate
from explorer.sharding.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from explorer.plan.summary.diff import Diff
    from explorer.solver.explain import Explanation


@dataclass(frozen=True)
class Request:
    """The arguments of `solve` that shaped the search, with their defaults filled in."""

    memory_budget: int
    recipe: Recipe | str | None
    recompute: str
    pins: dict[str, dict[str, str]]
    exhaustive: bool
    target: str = "explorer"


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Every figure is a prediction for one GPU and one optimizer step, in seconds or bytes.

    Attributes:
        exposed_comm_time: The time for which the GPU only waits for communication.
        gap: The solver's proven relative gap, or None for a recipe.
        notes: What was assumed, or may surprise.
        recipe: For a plan that stock PyTorch can run, its recipe, with every default worked out for this graph.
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
    notes: tuple[str, ...]
    recipe: Recipe | None = None

    @property
    def compute_time(self) -> float:
        return self.step_time - self.exposed_comm_time

    @property
    def tf32(self) -> bool:
        return self.settings.tf32

    @property
    def memory_budget(self) -> int:
        return self.request.memory_budget

    @property
    def program(self) -> Program:
        """The first rank's program."""
        return self.programs[0]

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.program, self.settings.grad_accum)

    @cached_property
    def before_overlap(self) -> Simulation:
        """The same collectives in the same order, each blocking."""
        accum = self.settings.grad_accum
        return simulate(without_overlap(self.program, self.graph, accum), accum)

    @property
    def options(self) -> dict[str, Any]:
        """`solve(plan.graph, plan.cluster, **plan.options)` gives this plan again."""
        options = vars(self.request) | vars(self.settings)
        if self.request.target != "explorer" and self.gap is not None:  # the search chose the recipe
            options["recipe"] = None
        return options

    @property
    def typical_error(self) -> float:
        """The relative error that predicted step times like this one have had against published runs."""
        from explorer.hardware.accuracy import typical_step_error

        return typical_step_error(self.cluster)

    def layout(self, source: int) -> Layout:
        """How a parameter, buffer or input is stored, by its node."""
        return self.program.buffers[self.program.sources[source]].layout

    def subjects(self, event: Event) -> list[Node]:
        """The nodes whose tensors an event moves: for a gradient, its weight. A bucket has several."""
        found = []
        for part in event.instruction.parts if isinstance(event.instruction, Convert) else [event.instruction]:
            node = self.graph.nodes[part.node]
            if node.op == "gradient":
                node = self.graph.nodes[node.args["target"]]
            elif isinstance(part, Convert):
                node = self.graph.producer[self.program.buffers[part.source].value]
            found.append(node)
        return found

    def subject(self, event: Event) -> Node:
        return self.subjects(event)[0]

    @property
    def placements(self) -> dict[str, dict[str, str]]:
        """Parameter name to `{axis: placement}`, in the form that `pins` takes."""
        axes = self.cluster.axis_names
        return {name: self.layout(found.node).placements(axes) for name, found in self.graph.parameters.items()}

    @property
    def input_placements(self) -> dict[str, dict[str, str]]:
        axes = self.cluster.axis_names
        return {name: self.layout(found.node).placements(axes) for name, found in self.graph.inputs.items()}

    def nodes(self) -> "pd.DataFrame":
        """A row for each node: its op, shapes, placement and time in one micro-step."""
        from explorer.plan.summary.tables import node_table

        return node_table(self)

    def collectives(self) -> "pd.DataFrame":
        """A row for each collective of one micro-step, in the order in which they are started."""
        from explorer.plan.summary.tables import collective_table

        return collective_table(self)

    def memory(self) -> "pd.DataFrame":
        """Live bytes by kind, at each allocation."""
        from explorer.plan.summary.tables import memory_table

        return memory_table(self)

    def explain(self, name: str) -> "Explanation":
        """A node's or parameter's other placements, and what each would cost once its neighbours adapt."""
        from explorer.solver.explain import explain

        return explain(self, name)

    def diff(self, other: "Plan") -> "Diff":
        """What changes from this plan to `other`."""
        from explorer.plan.summary.diff import diff

        return diff(self, other)

    def compare(self, trace: Any, step: int | None = None) -> Any:
        """One step of a `torch.profiler` trace, or of its file, beside the prediction."""
        from explorer.traces.compare import compare

        return compare(self, trace, step)

    def to_torch(self) -> str:
        """For a recipe or `target="fsdp2"`: Python source that imports only torch."""
        from explorer.fsdp2.source.to_torch import to_torch

        return to_torch(self)

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the predicted timeline as a trace that Perfetto opens."""
        from explorer.views.perfetto import write_trace

        return write_trace(self, path)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one JSON file that holds all that a replay needs, and no weights."""
        from explorer.plan.files.plan_file import save

        return save(self, path)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        from explorer.views.report import write_report

        return write_report(self, path)

    def _repr_html_(self) -> str:
        from explorer.views.report import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        from explorer.plan.summary.headline import headline_text

        return headline_text(self)
