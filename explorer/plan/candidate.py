"""What a search or a recipe comes to."""

from dataclasses import dataclass
from functools import cached_property

from explorer.plan.recipe import Recipe
from explorer.program.instructions import Program
from explorer.program.simulator import Simulation


class OutOfTime(Exception):
    """The time ran out before there was any plan."""


@dataclass(frozen=True)
class Found:
    """`gap` is the solver's proven relative gap, or None for a recipe."""

    program: Program
    simulation: Simulation
    gap: float | None = None
    recipe: Recipe | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def peak(self) -> int:
        return sum(self.simulation.peak.values())

    def gap_of(self, other: "Found") -> float:
        """The gap of another plan against this one's bound."""
        return max(1 - self.time * (1 - (self.gap or 0.0)) / other.time, 0.0) if other.time else 0.0

    @property
    def time(self) -> float:
        return self.simulation.step_time
