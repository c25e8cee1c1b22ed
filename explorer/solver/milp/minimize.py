"""Minimizing the MILP for one objective under one limit on memory."""

import math
import time
from dataclasses import dataclass

import numpy as np

from explorer.plan.candidate import OutOfTime
from explorer.solver.milp.costs import Memory
from explorer.solver.milp.formulation import Formulation
from explorer.solver.milp.highs import Answer, Highs
from explorer.solver.milp.lazy_rows import LazyRows
from explorer.solver.milp.linear import Expr

_TINY = 1000  # variables in a problem that is solved to the end
_GAP, _TINY_GAP = 5e-3, 1e-6
# Effort is counted in branch-and-bound nodes and not in seconds, so that the same inputs give the same plan anywhere.
_NODES = ((1000, 1000), (2000, 150), (4000, 40), (8000, 5))  # by the most variables that are still in play
_NEARBY_NODES = 200


@dataclass(frozen=True)
class Solution:
    """A value for each of the MILP's variables.

    `objective` is the MILP's own figure for the step time, and `bound` the least that it could be.
    """

    values: np.ndarray
    objective: float
    bound: float
    is_limited: bool  # by memory
    byte_price: float  # the most seconds that a further byte saves in the LP

    @property
    def gap(self) -> float:
        return min(max(1 - self.bound / self.objective, 0.0), 1.0) if self.objective else 0.0


class Milp:
    """A formulation with its solver.

    With `prefetch`, memory includes the buffers of collectives in flight. Without, it is that of a program whose
    collectives all block.
    """

    def __init__(self, problem: Formulation, exhaustive: bool) -> None:
        self.problem, self._highs, self._exhaustive = problem, Highs(problem.model), exhaustive
        self.is_tiny = len(problem.model.upper) <= _TINY
        self.gap = _TINY_GAP if self.is_tiny else 1e-3 if exhaustive else _GAP
        self._smallest: dict[bool, Solution] = {}
        self._free: Solution | None = None

    def bound(self, budget: float, same_samples: int | None = None) -> float:
        """The LP's step time within the budget, if the ranks along the axis `same_samples` do not split the batch."""
        problem = self.problem
        rows = LazyRows(problem, self._highs, problem.time + problem.ties, problem.blocking_memory, budget, math.inf)
        options = {} if same_samples is None else {"zero": problem.splitting_the_batch(same_samples)}
        solution = rows.solve(relaxed=True, **options).solution
        return math.inf if solution is None else float(problem.time.at(solution) * problem.seconds)

    def unlimited(self, deadline: float) -> Solution | None:
        """The fastest solution with no limit on memory."""
        fastest = self._free or self.minimize(self.problem.time, prefetch=True, limit=math.inf, deadline=deadline)
        self._free = fastest if time.monotonic() < deadline else self._free
        return fastest

    def least(self, *, prefetch: bool, deadline: float) -> Solution:
        """The solution with the least memory."""
        objective = self.problem.peak + 1e-2 * self.gap * self.problem.time
        smallest = self._smallest.get(prefetch)
        smallest = smallest or self.minimize(objective, prefetch=prefetch, limit=None, deadline=deadline)
        if smallest is None:
            raise OutOfTime
        if time.monotonic() < deadline:
            self._smallest[prefetch] = smallest
        return smallest

    def has_proven(self, smallest: Solution) -> bool:
        """Whether the search for it ran to its end."""
        return smallest is self._smallest.get(False)

    def minimize(
        self,
        objective: Expr,
        *,
        prefetch: bool,
        limit: float | None,
        deadline: float,
        to_beat: float = math.inf,
        thorough: bool = True,
    ) -> Solution | None:
        """The LP first, which is often integral. Then the MILP over only the options that the LP uses, and last,
        if that leaves a gap and it is to be `thorough`, over all that the LP's prices do not rule out."""
        rows = LazyRows(
            self.problem, self._highs, objective + self.problem.ties, self._memory(prefetch), limit, deadline
        )
        relaxed = rows.solve(relaxed=True)
        if relaxed.solution is None or relaxed.bound * self.problem.seconds >= to_beat:
            return None

        def solution_of(solution: np.ndarray, bound: float) -> Solution:
            figures = objective.at(solution), bound - self.problem.ties.at(solution)
            value, least = (float(figure * self.problem.seconds) for figure in figures)
            return Solution(
                solution, value, least, rows.is_limited, float(relaxed.rows_price / rows.scale * self.problem.seconds)
            )

        if self._highs.is_integral(relaxed.solution):
            return solution_of(relaxed.solution, relaxed.bound)

        def near(*solutions: np.ndarray) -> Answer:
            unused = self.problem.unused_options(sum(solutions, np.zeros(1)))
            return rows.solve(zero=unused, mip_rel_gap=self.gap, mip_max_nodes=_NEARBY_NODES)

        best, bound = near(relaxed.solution), relaxed.bound
        if best.solution is None and not thorough:
            return None
        if best.solution is None and limit is not None:
            # Close to the least memory, plans are hard to come by. The smallest is one, and leads to others.
            smallest = self.least(prefetch=prefetch, deadline=deadline)
            if self.peak(smallest, prefetch=prefetch) > limit + 0.5:
                return None
            start = Answer(smallest.values, float(rows.costs @ smallest.values), bound)
            best = min(near(relaxed.solution, smallest.values), start, key=lambda answer: answer.value)
        if best.solution is None:
            best = rows.solve(mip_rel_gap=self.gap)
            bound = max(bound, best.bound)
        elif thorough and (goal := best.value * (1 - self.gap)) > bound:
            assert relaxed.prices is not None
            ruled_out = self._highs.binary & (relaxed.bound + relaxed.prices > goal)
            size = int((~ruled_out).sum())
            if nodes := 2**31 - 1 if self._exhaustive else next((n for most, n in _NODES if size <= most), 0):
                whole = rows.solve(zero=ruled_out, mip_rel_gap=self.gap, objective_bound=goal, mip_max_nodes=nodes)
                best = min(best, whole, key=lambda answer: answer.value)
                bound = max(bound, min(whole.bound, goal))
        return None if best.solution is None else solution_of(best.solution, bound)

    def _memory(self, prefetch: bool) -> Memory:
        return self.problem.memory if prefetch else self.problem.blocking_memory

    def peak(self, solution: Solution, *, prefetch: bool) -> float:
        return float(self._memory(prefetch).profile(solution.values).max())
