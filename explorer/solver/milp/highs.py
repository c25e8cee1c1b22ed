"""One call of HiGHS, through cvxpy."""

import math
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import cvxpy as cp
import highspy
import numpy as np
from scipy import sparse

from explorer.solver.milp.linear import Model

_FEASIBLE = 2  # HiGHS's kSolutionStatusFeasible
# The LP is nearly integral, so strong branching, cuts below the root, restarts and most heuristics cost more
# than they save.
_OPTIONS = {
    "threads": 1,
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
    "mip_pscost_minreliable": 0,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class Answer(NamedTuple):
    """`bound` is proven: no solution has a lower objective. It is infinite where there is no solution at all.

    For an LP, `prices` has the least that raising each variable from 0 to 1 adds to the objective, and
    `rows_price` the most that loosening all the given rows by 1 takes from it.
    """

    solution: np.ndarray | None
    value: float
    bound: float
    prices: np.ndarray | None = None
    rows_price: float = 0.0


UNKNOWN = Answer(None, math.inf, -math.inf)


class Highs:
    def __init__(self, model: Model) -> None:
        self.integer = np.array(model.integer)
        self.upper = np.array(model.upper)
        self.lower = np.r_[1.0, np.zeros(len(model.upper) - 1)]
        self.equalities = model.matrix(model.equalities)
        self.inequalities = model.matrix(model.inequalities)
        self.binary = np.isin(np.arange(len(self.upper)), model.binary)
        self._unlimited: dict[bytes, Answer] = {}

    def is_integral(self, solution: np.ndarray) -> bool:
        return bool(np.allclose(solution[self.integer], solution[self.integer].round(), rtol=0, atol=1e-7))

    def unlimited(self, costs: np.ndarray, deadline: float) -> Answer:
        """The LP with no memory rows. Every budget starts from it."""
        answer = self._unlimited.get(key := costs.tobytes())
        answer = answer or self.solve(costs, sparse.csr_array((0, len(costs))), deadline, relaxed=True)
        if answer.solution is not None:
            self._unlimited[key] = answer
        return answer

    def solve(
        self,
        costs: np.ndarray,
        rows: sparse.csr_array,
        deadline: float,
        *,
        relaxed: bool = False,
        zero: np.ndarray | None = None,
        **options: float,
    ) -> Answer:
        """Minimize with `rows` at most 0 as well, and with the variables in the mask `zero` left out."""
        if (left := deadline - time.monotonic()) <= 0:
            return UNKNOWN
        present = np.ones_like(self.integer) if zero is None else ~zero
        whole = self.integer & present & (not relaxed)
        parts = [
            (mask, cp.Variable(int(mask.sum()), integer=integer, bounds=[self.lower[mask], self.upper[mask]]))
            for mask, integer in ((whole, True), (present & ~whole, False))
            if mask.any()
        ]

        def times(matrix: sparse.csr_array | np.ndarray) -> cp.Expression:
            return sum(matrix[:, mask] @ variable for mask, variable in parts)

        limits = sparse.vstack([self.inequalities, rows], format="csr")
        problem = cp.Problem(cp.Minimize(times(costs[None])), [times(self.equalities) == 0, times(limits) <= 0])
        # On a problem at the very edge of feasibility the simplex method can give up. Presolve is the usual cause.
        for presolve in ("choose", "off"):
            settings = _OPTIONS | options | {"time_limit": min(left, 1e9), "presolve": presolve}
            try:
                _interruptibly(partial(problem.solve, solver=cp.HIGHS, warm_start=False, **settings))
                break
            except (cp.SolverError, ValueError):  # cvxpy raises the second for a status that it does not know
                if presolve == "off" or (left := deadline - time.monotonic()) <= 0:
                    return UNKNOWN
        if "infeasible" in problem.status:
            return Answer(None, math.inf, math.inf)
        info = problem.solver_stats.extra_stats
        # When it stops early, cvxpy can hand back zeros as if they were a solution.
        if info.primal_solution_status != _FEASIBLE or (not whole.any() and problem.status != cp.OPTIMAL):
            return UNKNOWN._replace(bound=info.mip_dual_bound) if whole.any() else UNKNOWN
        solution = np.zeros(len(whole))
        for mask, variable in parts:
            solution[mask] = variable.value
        value = float(costs @ solution)
        if whole.any():
            return Answer(solution, value, info.mip_dual_bound)
        equal, at_most = (constraint.dual_value for constraint in problem.constraints)
        prices = costs + equal @ self.equalities + at_most @ limits
        return Answer(solution, value, value, prices, float(at_most[self.inequalities.shape[0] :].sum()))


def _interruptibly(solve: Callable[[], object]) -> None:
    """HiGHS never looks at Python's signals, so it runs on a thread while this one waits for an interrupt.

    cvxpy hands out its `Highs` object only afterwards. To stop it, it is looked up in that thread's frame.
    """
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        # These are about statuses that the caller reads.
        warnings.filterwarnings("ignore", message="Solution may be inaccurate|\\s*The problem is either infeasible")
        thread = pool.submit(threading.get_ident).result()
        future = pool.submit(solve)
        try:
            future.result()
        finally:
            while not future.done():
                frame = sys._current_frames().get(thread)
                for found in list(frame.f_locals.values()) if frame else ():
                    if isinstance(found, highspy.Highs):
                        found.setOptionValue("time_limit", 0.0)
                wait([future], timeout=0.05)
