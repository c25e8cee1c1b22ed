"""One call of HiGHS, through cvxpy."""

import time
import warnings
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from explorer.errors import ExplorerError
from explorer.solver.linear import Model

_FEASIBLE = 2  # HiGHS's kSolutionStatusFeasible
# The LP is nearly integral, so strong branching, cuts below the root and sub-MIP heuristics cost more than they save.
_OPTIONS = {
    "mip_pscost_minreliable": 0,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class OutOfTime(Exception):
    """The time ran out before HiGHS had any solution."""


class Answer(NamedTuple):
    """`bound` is proven: no solution has a lower objective."""

    solution: np.ndarray
    bound: float


class Highs:
    def __init__(self, model: Model) -> None:
        self.integer = np.array(model.integer)
        self.upper = np.array(model.upper)
        self.lower = np.r_[1.0, np.zeros(len(model.upper) - 1)]
        self.equalities = model.matrix(model.equalities)
        self.inequalities = model.matrix(model.inequalities)

    def is_integral(self, solution: np.ndarray) -> bool:
        return bool(np.allclose(solution[self.integer], solution[self.integer].round(), rtol=0, atol=1e-7))

    def solve(
        self, objective: np.ndarray, rows: sparse.csr_array, *, relaxed: bool, gap: float, deadline: float
    ) -> Answer | None:
        """Minimize with `rows` at most 0 as well. None means infeasible."""
        if (left := deadline - time.monotonic()) <= 0:
            raise OutOfTime
        whole = self.integer & (not relaxed)
        parts = [
            (mask, cp.Variable(int(mask.sum()), integer=integer, bounds=[self.lower[mask], self.upper[mask]]))
            for mask, integer in ((whole, True), (~whole, False))
            if mask.any()
        ]

        def times(matrix: sparse.csr_array | np.ndarray) -> cp.Expression:
            return sum(matrix[:, mask] @ variable for mask, variable in parts)

        limits = sparse.vstack([self.inequalities, rows], format="csr")
        problem = cp.Problem(cp.Minimize(times(objective[None])), [times(self.equalities) == 0, times(limits) <= 0])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about statuses that are read below
                problem.solve(solver=cp.HIGHS, warm_start=False, mip_rel_gap=gap, time_limit=min(left, 1e9), **_OPTIONS)
        except cp.SolverError as error:
            if time.monotonic() >= deadline:
                raise OutOfTime from error
            raise ExplorerError(f"HiGHS failed on this problem: {error}. Try another budget, or a recipe.") from error
        if "infeasible" in problem.status:
            return None
        info = problem.solver_stats.extra_stats
        # On a time-out cvxpy can hand back zeros as if they were a solution.
        if info.primal_solution_status != _FEASIBLE or not whole.any() and problem.status != cp.OPTIMAL:
            raise OutOfTime
        solution = np.zeros(len(whole))
        for mask, variable in parts:
            solution[mask] = variable.value
        return Answer(solution, info.mip_dual_bound if whole.any() else float(objective @ solution))
