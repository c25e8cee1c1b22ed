"""The MILP with only those of its memory rows that bind."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from explorer.solver.milp.costs import Memory
from explorer.solver.milp.formulation import Formulation
from explorer.solver.milp.highs import Answer, Highs
from explorer.solver.milp.linear import ONE, Expr

_MEMORY_SCALE = 1000.0  # about what a full memory row comes to
_POINTS_A_ROUND = 2  # for each kind of window


class LazyRows:
    """One objective under one limit on memory. With no `limit`, memory is bounded by the variable for the peak."""

    def __init__(
        self, problem: Formulation, highs: Highs, objective: Expr, memory: Memory, limit: float | None, deadline: float
    ) -> None:
        self.problem, self.highs, self.limit, self.deadline = problem, highs, limit, deadline
        self.memory = memory
        self.costs = problem.model.matrix([objective]).toarray()[0]
        self._points: list[int] = []
        self.scale = 1.0  # bytes in a unit of the rows

    @property
    def is_limited(self) -> bool:
        return bool(self._points)

    def solve(self, **options: Any) -> Answer:
        """Solve, add the points where memory is over the limit, and repeat until there are none."""
        while True:
            if options == {"relaxed": True} and not self._points:
                answer = self.highs.unlimited(self.costs, self.deadline)
            else:
                answer = self.highs.solve(self.costs, self._rows(), self.deadline, **options)
            if answer.solution is None:
                return answer
            profile = self.memory.profile(answer.solution)
            if not self._points:
                self.scale = max(min(profile.max(), self.limit or math.inf) / _MEMORY_SCALE, profile.max() / 1e6, 1e-3)
            allowed = self.problem.peak.at(answer.solution) * self.scale if self.limit is None else self.limit + 0.5
            if not (over := self._worst_points(np.where(profile > allowed * (1 + 1e-9), profile, 0))):
                return answer
            self._points += over

    def _rows(self) -> sparse.csr_array:
        if not self._points:
            return sparse.csr_array((0, len(self.costs)))
        bound = self.problem.peak if self.limit is None else (self.limit + 0.5) / self.scale * ONE
        return self.memory.rows(self._points) / self.scale - self.problem.model.matrix([bound] * len(self._points))

    def _worst_points(self, excess: np.ndarray) -> list[int]:
        excess[self._points] = 0
        kinds = np.repeat(self.problem.window_kinds, np.diff(self.problem.costs.starts))
        worst: list[int] = []
        for kind in np.unique(kinds[excess > 0]):
            points = np.flatnonzero((kinds == kind) & (excess > 0))
            worst += points[np.argsort(-excess[points], kind="stable")[:_POINTS_A_ROUND]].tolist()
        return worst
