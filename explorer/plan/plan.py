"""A solved plan: its program, and what is predicted of it."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from explorer.graph import Graph, Node
from explorer.hardware import Cluster
from explorer.schedule.pricing import StepSettings
from explorer.schedule.program import Convert, Program
from explorer.schedule.simulator import Event, Simulation, simulate
from explorer.sharding.layout import Layout

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Request:
    """The arguments of `solve` that shaped the search, with their defaults filled in."""

    memory_budget: int
    recipe: str | None
    recompute: str
    pins: dict[str, dict[str, str]]
    exhaustive: bool


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Every figure is a prediction for one GPU and one optimizer step, in seconds or bytes.

    Attributes:
        exposed_comm_time: The time for which the GPU only waits for communication.
        gap: The solver's proven relative gap, or None for a recipe.
        notes: What was assumed, or may surprise.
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

    def layout(self, source: int) -> Layout:
        """How a parameter, buffer or input is stored, by its node."""
        return self.program.buffers[self.program.sources[source]].layout

    def subject(self, event: Event) -> Node:
        """The node whose tensor an event moves: for a gradient, its weight."""
        node = self.graph.nodes[event.instruction.node]
        if node.op == "gradient":
            return self.graph.nodes[node.args["target"]]
        if isinstance(event.instruction, Convert):
            return self.graph.producer[self.program.buffers[event.instruction.source].value]
        return node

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
        from explorer.plan.tables import node_table

        return node_table(self)

    def collectives(self) -> "pd.DataFrame":
        """A row for each collective of one micro-step, in the order in which they are started."""
        from explorer.plan.tables import collective_table

        return collective_table(self)

    def memory(self) -> "pd.DataFrame":
        """Live bytes by kind, at each allocation."""
        from explorer.plan.tables import memory_table

        return memory_table(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one JSON file that holds all that a replay needs, and no weights."""
        from explorer.plan.file import save

        return save(self, path)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        from explorer.views.report import write_report

        return write_report(self, path)

    def _repr_html_(self) -> str:
        from explorer.views.report import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        from explorer.plan.headline import headline_text

        return headline_text(self)
