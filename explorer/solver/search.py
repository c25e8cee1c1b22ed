"""Solving the MILP under a budget, with the simulator having the last word."""

import math
from collections.abc import Iterator
from dataclasses import replace

from explorer.schedule.arrange import arrange
from explorer.schedule.lowering import lower
from explorer.schedule.pricing import Pricer
from explorer.schedule.simulator import simulate
from explorer.solver.formulation import Formulation
from explorer.solver.found import Found, OutOfTime
from explorer.solver.linear import Expr
from explorer.solver.milp import Choice, Milp
from explorer.solver.space import Space

_TIGHTENINGS = 6
_SMALL_ROOM = 0.04  # of the budget
_CLOSE = 0.01  # of the step


class Search:
    """One problem, to be solved at any budget. No answer depends on what was solved before."""

    def __init__(self, space: Space, pricer: Pricer, exhaustive: bool) -> None:
        self.space, self.pricer = space, pricer
        self.problem = Formulation(space, pricer)
        self.milp = Milp(self.problem, exhaustive)

    def fastest(self, budget: float, deadline: float = math.inf) -> Found:
        """The fastest plan within the budget, or else the smallest."""
        milp, attempts = self.milp, list(self._attempts(budget, deadline))
        found = [found for _, found in attempts]
        # The MILP's memory is an upper bound in places, so the plans at the two ends may fit where it thinks not.
        if not attempts or attempts[0][0].is_limited:
            if (free := milp.unlimited(deadline)) and milp.peak(free, True) <= budget * (1 + _CLOSE):
                found.append(self._scheduled(free, budget))
            if not attempts or milp.is_tiny:
                found += self._near_the_least(budget, deadline, alone=not attempts)
        if not (fitting := [plan for plan in found if plan.peak <= budget]):
            return min(found, key=lambda plan: plan.peak)
        return replace(min(fitting, key=lambda plan: plan.time), gap=fitting[0].gap)

    def _attempts(self, budget: float, deadline: float) -> Iterator[tuple[Choice, Found]]:
        """The MILP first leaves room to prefetch a window ahead. Where that room is much of the budget it may be better
        spent, so it tries without, and last with all communication counted as exposed."""
        problem, milp, best = self.problem, self.milp, math.inf
        for objective, lean in ((problem.time, False), (problem.time, True), (problem.blocking_time, True)):
            to_beat = best * (1 - milp.gap) if objective is problem.time else math.inf
            if (attempt := self._fitting(objective, lean, budget, deadline, to_beat, best == math.inf)) is None:
                if lean:
                    return
                continue
            yield attempt
            choice, found = attempt
            best = min(best, found.time)
            if lean and found.time <= choice.objective * (1 + _CLOSE):
                return
            room = milp.peak(choice, False) - milp.peak(choice, True)
            if not lean and (not choice.is_limited or room < _SMALL_ROOM * budget):
                return

    def _fitting(
        self, objective: Expr, lean: bool, budget: float, deadline: float, to_beat: float, thorough: bool
    ) -> tuple[Choice, Found] | None:
        milp, limit = self.milp, budget
        for attempt in range(_TIGHTENINGS):
            if (choice := milp.minimize(objective, lean, limit, deadline, to_beat, thorough or milp.is_tiny)) is None:
                break
            if (found := self._scheduled(choice, budget)).peak <= budget:
                return choice, found
            limit = min(limit, milp.peak(choice, lean)) - (found.peak - budget) * 2**attempt
        return None

    def _near_the_least(self, budget: float, deadline: float, *, alone: bool) -> list[Found]:
        """The smallest plan. If it stands `alone` and fits, the fastest with the same memory in the MILP too."""
        milp = self.milp
        try:
            smallest = milp.least(True, deadline)
        except OutOfTime:
            if alone:
                raise
            return []
        found = self._scheduled(replace(smallest, bound=0.0), budget)
        if alone and found.peak > budget and not milp.has_proven(smallest):
            raise OutOfTime
        if alone and found.peak <= budget:
            if choice := milp.minimize(self.problem.time, True, milp.peak(smallest, True), deadline):
                return [self._scheduled(choice, budget), replace(found, gap=choice.gap)]
        return [found]

    def _scheduled(self, choice: Choice, budget: float) -> Found:
        program = arrange(lower(self.space.windows, self.problem.decisions(choice.solution), self.pricer), budget)
        return Found(program, simulate(program, self.pricer.settings.grad_accum), choice.gap)
