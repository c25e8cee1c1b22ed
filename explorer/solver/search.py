"""Solving the MILP under a budget, with the simulator having the last word."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from explorer.schedule.lowering import lower
from explorer.schedule.pricing import Pricer
from explorer.schedule.program import Program
from explorer.schedule.simulator import Simulation, simulate
from explorer.solver.formulation import Formulation
from explorer.solver.highs import Answer, Highs, OutOfTime
from explorer.solver.linear import ONE, Expr
from explorer.solver.space import Space

_GAPS = ((1000, 1e-6), (3000, 2e-4), (math.inf, 2e-3))  # the gap to prove, by the most variables
_MEMORY_SCALE = 1000.0
_TIGHTENINGS = 6


@dataclass(frozen=True)
class Found:
    """`objective` is the MILP's own figure for the step time, and `bound` the least that it could be."""

    program: Program
    simulation: Simulation
    peak: int
    objective: float
    bound: float

    @property
    def gap(self) -> float:
        return min(max(1 - self.bound / self.objective, 0.0), 1.0) if self.objective else 0.0


class Search:
    """One problem, to be solved at any budget. No answer depends on what was solved before."""

    def __init__(self, space: Space, pricer: Pricer) -> None:
        self.space, self.pricer = space, pricer
        self.problem = Formulation(space, pricer)
        self._peak = self.problem.model.variable(np.inf)
        self.problem.memory.sizes.resize(self.problem.memory.sizes.shape[0], len(self.problem.model.upper))
        self._highs = Highs(self.problem.model)
        self._gap = next(gap for most, gap in _GAPS if len(self.problem.model.upper) <= most)
        self._smallest: tuple[Found, float] | None = None

    def fastest(self, budget: float, deadline: float = math.inf) -> Found | None:
        """The fastest plan within the budget, or None if `smallest` is over it."""
        limit, objective = budget, self.problem.time + self.problem.ties
        for attempt in range(_TIGHTENINGS):
            if (answer := self._minimize(objective, limit, deadline)) is None:
                break
            found = self._simulated(answer)
            if found.peak <= budget:
                return found
            limit = min(limit, self._model_peak(answer)) - (found.peak - budget) * 2**attempt
        # The MILP's memory is an upper bound in places, so the smallest plan may fit where it finds none.
        smallest, model_peak = self._least_memory(deadline)
        if smallest.peak > budget:
            return None
        answer = self._minimize(objective, model_peak, deadline)
        if answer and (found := self._simulated(answer)).peak <= budget:
            return found
        return replace(smallest, bound=found.bound if answer else 0.0)

    def smallest(self, deadline: float = math.inf) -> Found:
        return self._least_memory(deadline)[0]

    def _least_memory(self, deadline: float) -> tuple[Found, float]:
        if self._smallest:
            return self._smallest
        answer = self._minimize(self._peak + 1e-2 * self._gap * self.problem.time + self.problem.ties, None, deadline)
        assert answer is not None
        result = self._simulated(answer), self._model_peak(answer)
        if deadline == math.inf:
            self._smallest = result
        return result

    def _model_peak(self, answer: Answer) -> float:
        return float(self.problem.memory.profile(answer.solution).max())

    def _simulated(self, answer: Answer) -> Found:
        program = lower(self.space.windows, self.problem.decisions(answer.solution), self.pricer)
        simulation = simulate(program, self.pricer.settings.grad_accum)
        time, ties = (expr.at(answer.solution) for expr in (self.problem.time, self.problem.ties))
        seconds = self.problem.seconds
        return Found(program, simulation, sum(simulation.peak.values()), time * seconds, (answer.bound - ties) * seconds)

    def _minimize(self, objective: Expr, limit: float | None, deadline: float) -> Answer | None:
        """With no `limit`, memory is bounded by the variable for the peak.

        Points where memory is over the limit are added until there are none: first for the LP, which is quick and
        often integral, then for the MILP.
        """
        model, memory = self.problem.model, self.problem.memory
        costs = model.matrix([objective]).toarray()[0]
        points: list[int] = []
        relaxed, scale, best = True, 1.0, None
        while True:
            rows = sparse.csr_array((0, len(costs)))
            if points:
                bound = self._peak if limit is None else (limit + 0.5) / scale * ONE
                rows = memory.rows(points) / scale - model.matrix([bound] * len(points))
            try:
                answer = self._highs.solve(costs, rows, relaxed=relaxed, gap=self._gap, deadline=deadline)
            except OutOfTime:
                if best is None:
                    raise
                return best  # over the limit at some point, by the MILP's count. The simulator will tell.
            if answer is None:
                return None
            profile = memory.profile(answer.solution)
            if not points:
                scale = max(min(profile.max(), limit or math.inf), 1) / _MEMORY_SCALE
                scale = max(scale, profile.max() / 1e6)
            allowed = self._peak.at(answer.solution) * scale if limit is None else limit + 0.5
            over = self._worst_points(np.where(profile > allowed * (1 + 1e-9), profile, 0), points)
            if not relaxed or self._highs.is_integral(answer.solution):
                best = answer
                if not over:
                    return answer
            points += over
            relaxed = relaxed and bool(over)

    def _worst_points(self, excess: np.ndarray, known: list[int]) -> list[int]:
        """The two worst new points of each kind of window."""
        excess[known] = 0
        starts = self.problem.ledger.starts
        kinds = np.repeat(self.problem.window_kinds, np.diff(starts))
        worst: list[int] = []
        for kind in np.unique(kinds[excess > 0]):
            points = np.flatnonzero((kinds == kind) & (excess > 0))
            worst += points[np.argsort(-excess[points], kind="stable")[:2]].tolist()
        return worst
