"""Solving the MILP under a budget, with the simulator having the last word."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from explorer.schedule.arrange import arrange
from explorer.schedule.lowering import lower
from explorer.schedule.pricing import Pricer
from explorer.schedule.simulator import simulate
from explorer.solver.formulation import Formulation
from explorer.solver.found import Found, OutOfTime
from explorer.solver.highs import Answer, Highs
from explorer.solver.lazy_rows import LazyRows
from explorer.solver.ledger import Memory
from explorer.solver.linear import Expr
from explorer.solver.space import Space

_TINY = 1000  # variables in a problem that is solved to the end
_GAP, _TINY_GAP = 5e-3, 1e-6
# Effort is counted in branch-and-bound nodes and not in seconds, so that the same inputs give the same plan anywhere.
_NODES = ((1000, 1000), (2000, 150), (4000, 40), (8000, 5))  # by the most variables that are still in play
_NEARBY_NODES = 200
_TIGHTENINGS = 6
_SMALL_ROOM = 0.04  # of the budget
_CLOSE = 0.01  # of the step


@dataclass(frozen=True)
class Choice:
    """`objective` is the MILP's own figure for the step time, and `bound` the least that it could be."""

    solution: np.ndarray
    objective: float
    bound: float
    is_limited: bool  # by memory

    @property
    def gap(self) -> float:
        return min(max(1 - self.bound / self.objective, 0.0), 1.0) if self.objective else 0.0


class Search:
    """One problem, to be solved at any budget. No answer depends on what was solved before."""

    def __init__(self, space: Space, pricer: Pricer, exhaustive: bool) -> None:
        self.space, self.pricer = space, pricer
        self.problem = Formulation(space, pricer)
        self._highs = Highs(self.problem.model)
        self._exhaustive, self._tiny = exhaustive, len(self.problem.model.upper) <= _TINY
        self._gap = _TINY_GAP if self._tiny else 1e-3 if exhaustive else _GAP
        self._smallest: dict[bool, Choice] = {}

    def bound(self, budget: float) -> float:
        """The LP's step time within the budget."""
        problem = self.problem
        rows = LazyRows(problem, self._highs, problem.time + problem.ties, problem.lean_memory, budget, math.inf)
        solution = rows.solve(relaxed=True).solution
        return math.inf if solution is None else float(problem.time.at(solution) * problem.seconds)

    def fastest(self, budget: float, deadline: float = math.inf) -> Found:
        """The fastest plan within the budget, or else the smallest.

        The MILP first leaves room to prefetch a window ahead. Where that room is much of the budget, it may be better
        spent, so it tries without, and last with all communication counted as exposed.
        """
        problem = self.problem
        best: Found | None = None
        for objective, lean in ((problem.time, False), (problem.time, True), (problem.blocking_time, True)):
            to_beat = best.time * (1 - self._gap) if best and objective is problem.time else math.inf
            thorough = best is None or self._tiny
            if (attempt := self._fitting(objective, lean, budget, deadline, to_beat, thorough)) is None:
                if lean:
                    break
                continue
            choice, found = attempt
            best = found if best is None else replace(found, gap=best.gap) if found.time < best.time else best
            if lean:
                settled = found.time <= choice.objective * (1 + _CLOSE)
            else:
                room = self._model_peak(choice, False) - self._model_peak(choice, True)
                settled = not choice.is_limited or room < _SMALL_ROOM * budget
            if settled:
                break
        if best:
            return best
        # The MILP's memory is an upper bound in places, so the smallest plan may fit where the MILP finds none.
        smallest = self._least(True, deadline)
        if (found := self._scheduled(replace(smallest, bound=0.0), budget)).peak > budget:
            if smallest is not self._smallest.get(True):  # its search was cut short, so this proves nothing
                raise OutOfTime
            return found
        if choice := self._minimize(problem.time, True, self._model_peak(smallest, True), deadline):
            other = self._scheduled(choice, budget)
            return other if other.peak <= budget and other.time < found.time else replace(found, gap=choice.gap)
        return found

    def _fitting(
        self, objective: Expr, lean: bool, budget: float, deadline: float, to_beat: float, thorough: bool
    ) -> tuple[Choice, Found] | None:
        limit = budget
        for attempt in range(_TIGHTENINGS):
            if (choice := self._minimize(objective, lean, limit, deadline, to_beat, thorough)) is None:
                break
            if (found := self._scheduled(choice, budget)).peak <= budget:
                return choice, found
            limit = min(limit, self._model_peak(choice, lean)) - (found.peak - budget) * 2**attempt
        return None

    def _least(self, lean: bool, deadline: float) -> Choice:
        objective = self.problem.peak + 1e-2 * self._gap * self.problem.time
        if (found := self._smallest.get(lean) or self._minimize(objective, lean, None, deadline)) is None:
            raise OutOfTime
        if time.monotonic() < deadline:
            self._smallest[lean] = found
        return found

    def _minimize(
        self,
        objective: Expr,
        lean: bool,
        limit: float | None,
        deadline: float,
        to_beat: float = math.inf,
        thorough: bool = True,
    ) -> Choice | None:
        """The LP first, which is often integral. Then the MILP over only the options that the LP uses, and last,
        if that leaves a gap and it is to be `thorough`, over all that the LP's prices do not rule out."""
        rows = LazyRows(self.problem, self._highs, objective + self.problem.ties, self._memory(lean), limit, deadline)
        relaxed = rows.solve(relaxed=True)
        if relaxed.solution is None or relaxed.bound * self.problem.seconds >= to_beat:
            return None

        def choice(solution: np.ndarray, bound: float) -> Choice:
            figures = objective.at(solution), bound - self.problem.ties.at(solution)
            value, least = (float(figure * self.problem.seconds) for figure in figures)
            return Choice(solution, value, least, rows.is_limited)

        if self._highs.is_integral(relaxed.solution):
            return choice(relaxed.solution, relaxed.bound)

        def near(*solutions: np.ndarray) -> Answer:
            unused = self.problem.unused_options(sum(solutions, np.zeros(1)))
            return rows.solve(zero=unused, mip_rel_gap=self._gap, mip_max_nodes=_NEARBY_NODES)

        best, bound = near(relaxed.solution), relaxed.bound
        if best.solution is None and not thorough:
            return None
        if best.solution is None and limit is not None:
            # Close to the least memory, plans are hard to come by. The smallest is one, and leads to others.
            smallest = self._least(lean, deadline)
            if self._model_peak(smallest, lean) > limit + 0.5:
                return None
            start = Answer(smallest.solution, float(rows.costs @ smallest.solution), bound)
            best = min(near(relaxed.solution, smallest.solution), start, key=lambda answer: answer.value)
        if best.solution is None:
            best = rows.solve(mip_rel_gap=self._gap)
            bound = max(bound, best.bound)
        elif thorough and (goal := best.value * (1 - self._gap)) > bound:
            assert relaxed.prices is not None
            ruled_out = self._highs.binary & (relaxed.bound + relaxed.prices > goal)
            size = int((~ruled_out).sum())
            if nodes := 2**31 - 1 if self._exhaustive else next((n for most, n in _NODES if size <= most), 0):
                whole = rows.solve(zero=ruled_out, mip_rel_gap=self._gap, objective_bound=goal, mip_max_nodes=nodes)
                best = min(best, whole, key=lambda answer: answer.value)
                bound = max(bound, min(whole.bound, goal))
        return None if best.solution is None else choice(best.solution, bound)

    def _memory(self, lean: bool) -> Memory:
        return self.problem.lean_memory if lean else self.problem.memory

    def _model_peak(self, choice: Choice, lean: bool) -> float:
        return float(self._memory(lean).profile(choice.solution).max())

    def _scheduled(self, choice: Choice, budget: float) -> Found:
        program = arrange(lower(self.space.windows, self.problem.decisions(choice.solution), self.pricer), budget)
        return Found(program, simulate(program, self.pricer.settings.grad_accum), choice.gap)
