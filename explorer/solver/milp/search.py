"""Solving the MILP under a budget, with the simulator having the last word."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from explorer.plan.candidate import Candidate, OutOfTime
from explorer.program.arrange import arrange
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.simulator import simulate
from explorer.solver.milp.formulation import Formulation
from explorer.solver.milp.linear import Expr
from explorer.solver.milp.minimize import Choice, Milp
from explorer.solver.milp.space import Space

_TIGHTENINGS = 6
_CLOSE = 0.005
_MISLED = 1.05


class _Attempt(NamedTuple):
    choice: Choice
    found: Candidate
    lean: bool
    thorough: bool


class Search:
    """One problem, to be solved at any budget. No answer depends on what was solved before."""

    def __init__(self, space: Space, pricer: Pricer, exhaustive: bool) -> None:
        self.space, self.pricer = space, pricer
        self.problem = Formulation(space, pricer)
        self.milp = Milp(self.problem, exhaustive)

    @cached_property
    def least_with_tensor_parallelism(self) -> float:
        """A bound on the step time of any plan whose last axis does not split the batch, in any memory."""
        bound = self.milp.bound(math.inf, same_samples=len(self.pricer.mesh) - 1)
        return bound if bound < math.inf else 0.0

    def fastest(self, budget: float, deadline: float = math.inf) -> Candidate:
        """The fastest plan within the budget, or else the smallest."""
        milp, attempts = self.milp, self._attempts(budget, deadline)
        found = [attempt.found for attempt in attempts]
        # The MILP's memory is an upper bound in places, so the plans at the two ends may fit where it thinks not.
        if not attempts or attempts[0].choice.is_limited:
            if (free := milp.unlimited(deadline)) and milp.peak(free, True) <= budget * 1.01:
                found.append(self._scheduled(free, budget))
            if not attempts or milp.is_tiny:
                found += self._near_the_least(budget, deadline, alone=not attempts)
        if not (fitting := [plan for plan in found if plan.peak <= budget]):
            return min(found, key=lambda plan: plan.peak)
        first, best = fitting[0], min(fitting, key=lambda plan: plan.time)
        return best if best is first else replace(best, gap=first.gap_of(best))

    def _attempts(self, budget: float, deadline: float) -> list[_Attempt]:
        """The MILP first leaves room to prefetch a window ahead. Where that room is dear it may be better spent, so it
        tries without, and last with all communication counted as exposed. The first that is returned gives the gap."""
        problem, milp = self.problem, self.milp
        attempt = partial(self._fitting, budget=budget, deadline=deadline)
        best = attempt(problem.time, lean=False, thorough=False)
        others: list[_Attempt | None] = []
        if best is None or self._room_is_dear(best.choice):
            to_beat = best.found.time * (1 - milp.gap) if best else math.inf
            if lean := attempt(problem.time, lean=True, thorough=best is None, to_beat=to_beat):
                if lean.found.time > lean.choice.objective * (1 + _CLOSE):
                    others.append(attempt(problem.blocking_time, lean=True, thorough=False))
                best, beaten = (best, lean) if best and best.found.time <= lean.found.time else (lean, best)
                others.append(beaten)
        if best and not best.thorough and best.choice.gap > milp.gap:
            best, others = attempt(problem.time, lean=best.lean, thorough=True), [best, *others]
        return [found for found in (best, *others) if found]

    def _room_is_dear(self, choice: Choice) -> bool:
        room = self.milp.peak(choice, False) - self.milp.peak(choice, True)
        return choice.is_limited and (self.milp.is_tiny or choice.byte_price * room > _CLOSE * choice.objective)

    def _fitting(
        self, objective: Expr, *, lean: bool, thorough: bool, budget: float, deadline: float, to_beat: float = math.inf
    ) -> _Attempt | None:
        milp, limit, thorough = self.milp, budget, thorough or self.milp.is_tiny
        for attempt in range(_TIGHTENINGS):
            if (choice := milp.minimize(objective, lean, limit, deadline, to_beat, thorough)) is None:
                break
            if (found := self._scheduled(choice, budget)).peak <= budget:
                return _Attempt(choice, found, lean, thorough)
            limit = min(limit, milp.peak(choice, lean)) - (found.peak - budget) * 2**attempt
        return None

    def _near_the_least(self, budget: float, deadline: float, *, alone: bool) -> list[Candidate]:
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

    def _scheduled(self, choice: Choice, budget: float) -> Candidate:
        windows, decisions = self.space.windows, self.problem.decisions(choice.solution)
        program = arrange(lower(windows, decisions, self.pricer), budget)
        simulation = simulate(program, self.pricer.settings.grad_accum)
        if simulation.step_time > choice.objective * _MISLED:  # then the gap within the model proves little
            choice = replace(choice, objective=simulation.step_time)
        return Candidate(windows=windows, decisions=decisions, program=program, simulation=simulation, gap=choice.gap)
