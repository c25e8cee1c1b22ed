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
from explorer.solver.milp.minimize import Milp, Solution
from explorer.solver.milp.space import Space

_TIGHTENINGS = 6  # how often the MILP's limit is lowered, when its plan turns out to be over the budget
_CLOSE = 0.005  # of a step: too little to solve again for
_MISLED = 1.05  # a simulated step this far over the objective shows that the MILP misjudged it


class _Attempt(NamedTuple):
    """A solution whose program fits, and how the MILP was set up to find it."""

    solution: Solution
    candidate: Candidate
    prefetch: bool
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
        """The fastest candidate within the budget, or else the smallest."""
        milp, attempts = self.milp, self._attempts(budget, deadline)
        candidates = [attempt.candidate for attempt in attempts]
        # The MILP's memory is an upper bound in places, so the plans at the two ends may fit where it thinks not.
        if not attempts or attempts[0].solution.is_limited:
            if (free := milp.unlimited(deadline)) and milp.peak(free, prefetch=False) <= budget * 1.01:
                candidates.append(self._simulated(free, budget))
            if not attempts or milp.is_tiny:
                candidates += self._near_the_least(budget, deadline, last_resort=not attempts)
        if not (fitting := [candidate for candidate in candidates if candidate.peak <= budget]):
            return min(candidates, key=lambda candidate: candidate.peak)
        first, best = fitting[0], min(fitting, key=lambda candidate: candidate.time)
        return best if best is first else replace(best, gap=first.gap_of(best))

    def _attempts(self, budget: float, deadline: float) -> list[_Attempt]:
        """The solutions that fit. The first gives the gap."""
        solve = partial(self._fitting, self.problem.time, budget=budget, deadline=deadline)
        # First a quick solve, which leaves room to prefetch a window ahead.
        roomy = solve(prefetch=True, thorough=False)
        attempts = [roomy] if roomy else []
        # Where that room is dear, it may be better spent on something else.
        if roomy is None or self._room_is_dear(roomy.solution):
            attempts = self._without_prefetch(roomy, budget, deadline) or attempts
        # Only the leader is worth branching on.
        if attempts and not (leader := attempts[0]).thorough and leader.solution.gap > self.milp.gap:
            if polished := solve(prefetch=leader.prefetch, thorough=True):
                attempts.insert(0, polished)
        return attempts

    def _without_prefetch(self, roomy: _Attempt | None, budget: float, deadline: float) -> list[_Attempt]:
        """Solutions with no room to prefetch, together with `roomy`; or none, if the MILP can't beat that."""
        solve = partial(self._fitting, prefetch=False, budget=budget, deadline=deadline)
        to_beat = roomy.candidate.time * (1 - self.milp.gap) if roomy else math.inf
        if (tight := solve(self.problem.time, thorough=roomy is None, to_beat=to_beat)) is None:
            return []
        blocking = None
        if tight.candidate.time > tight.solution.objective * (1 + _CLOSE):  # it counted on overlap that it did not get
            blocking = solve(self.problem.blocking_time, thorough=False)
        leader, other = (roomy, tight) if roomy and roomy.candidate.time <= tight.candidate.time else (tight, roomy)
        return [attempt for attempt in (leader, blocking, other) if attempt]

    def _room_is_dear(self, solution: Solution) -> bool:
        room = self.milp.peak(solution, prefetch=True) - self.milp.peak(solution, prefetch=False)
        return solution.is_limited and (self.milp.is_tiny or solution.byte_price * room > _CLOSE * solution.objective)

    def _fitting(
        self,
        objective: Expr,
        *,
        prefetch: bool,
        thorough: bool,
        budget: float,
        deadline: float,
        to_beat: float = math.inf,
    ) -> _Attempt | None:
        milp, limit, thorough = self.milp, budget, thorough or self.milp.is_tiny
        for tightening in range(_TIGHTENINGS):
            solution = milp.minimize(
                objective, prefetch=prefetch, limit=limit, deadline=deadline, to_beat=to_beat, thorough=thorough
            )
            if solution is None:
                break
            if (candidate := self._simulated(solution, budget)).peak <= budget:
                return _Attempt(solution, candidate, prefetch, thorough)
            limit = min(limit, milp.peak(solution, prefetch=prefetch)) - (candidate.peak - budget) * 2**tightening
        return None

    def _near_the_least(self, budget: float, deadline: float, *, last_resort: bool) -> list[Candidate]:
        """The smallest candidate. As a last resort, also the fastest that has the same memory in the MILP."""
        milp = self.milp
        try:
            smallest = milp.least(prefetch=False, deadline=deadline)
        except OutOfTime:
            if last_resort:
                raise
            return []
        candidate = self._simulated(replace(smallest, bound=0.0), budget)
        if last_resort and candidate.peak > budget and not milp.has_proven(smallest):
            raise OutOfTime
        if last_resort and candidate.peak <= budget:
            limit = milp.peak(smallest, prefetch=False)
            if fastest := milp.minimize(self.problem.time, prefetch=False, limit=limit, deadline=deadline):
                return [self._simulated(fastest, budget), replace(candidate, gap=fastest.gap)]
        return [candidate]

    def _simulated(self, solution: Solution, budget: float) -> Candidate:
        windows, decisions = self.space.windows, self.problem.decisions(solution.values)
        program = arrange(lower(windows, decisions, self.pricer), budget)
        simulation = simulate(program, self.pricer.settings.grad_accum)
        if simulation.step_time > solution.objective * _MISLED:  # then the gap within the model proves little
            solution = replace(solution, objective=simulation.step_time)
        return Candidate(windows=windows, decisions=decisions, program=program, simulation=simulation, gap=solution.gap)
