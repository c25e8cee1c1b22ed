"""One call of HiGHS, on a problem that cvxpy states."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cvxpy as cp
import highspy
import numpy as np
from highspy import HighsModelStatus as Status
from scipy import sparse

from explorer.solver.milp.linear import LinearModel

_INFEASIBLE = (Status.kInfeasible, Status.kUnboundedOrInfeasible)
_STOPPED_EARLY = (
    Status.kObjectiveBound,
    Status.kObjectiveTarget,
    Status.kTimeLimit,
    Status.kIterationLimit,
    Status.kSolutionLimit,
)
# The LP is nearly integral, so strong branching, cuts below the root, restarts and most heuristics cost more
# than they save.
_OPTIONS = {
    "log_to_console": False,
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
    """What one call of HiGHS gives.

    `bound` is proven: no solution has a lower objective. It is infinite where there is no solution at all.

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
    """A linear model's matrices, ready to be solved with further rows."""

    def __init__(self, model: LinearModel) -> None:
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
        if time.monotonic() >= deadline:
            return UNKNOWN
        present = np.ones_like(self.integer) if zero is None else ~zero
        integer = self.integer & present & (not relaxed)
        lp, columns = self._state(costs, rows, integer, present & ~integer)
        # On a problem at the very edge of feasibility the simplex method can give up. Presolve is the usual cause.
        for presolve in ("choose", "off"):
            time_limit = min(max(deadline - time.monotonic(), 0.0), 1e9)
            solver = _run(lp, {"time_limit": time_limit, "presolve": presolve} | _OPTIONS | options)
            if (status := solver.getModelStatus()) in (Status.kOptimal, *_INFEASIBLE, *_STOPPED_EARLY):
                break
        else:
            return UNKNOWN
        if status in _INFEASIBLE:
            return Answer(None, math.inf, math.inf)
        info, result = solver.getInfo(), solver.getSolution()
        solution = np.zeros(len(costs))
        if integer.any():
            if info.primal_solution_status != highspy.kSolutionStatusFeasible:
                return UNKNOWN._replace(bound=info.mip_dual_bound)
            solution[columns] = result.col_value
            return Answer(solution, float(costs @ solution), info.mip_dual_bound)
        if status != Status.kOptimal:
            return UNKNOWN
        prices = np.full(len(costs), math.inf)
        solution[columns], prices[columns] = result.col_value, result.col_dual
        value = float(costs @ solution)
        return Answer(solution, value, value, prices, -sum(result.row_dual[lp.num_row_ - rows.shape[0] :]))

    def _state(
        self, costs: np.ndarray, rows: sparse.csr_array, integer: np.ndarray, continuous: np.ndarray
    ) -> tuple[highspy.HighsLp, np.ndarray]:
        """The problem over the variables in the two masks, and which variable each of its columns is."""
        parts = [
            (mask, cp.Variable(int(mask.sum()), integer=mask is integer))
            for mask in (integer, continuous)
            if mask.any()
        ]

        def times(matrix: sparse.csr_array | np.ndarray) -> cp.Expression:
            return sum(matrix[:, mask] @ variable for mask, variable in parts)

        limits = sparse.vstack([self.inequalities, rows], format="csr")
        problem = cp.Problem(cp.Minimize(times(costs[None])), [times(self.equalities) == 0, times(limits) <= 0])
        # Before 1.9 cvxpy would otherwise state an LP as a QP, and before 1.8 it would make a row of each bound.
        data = problem.get_problem_data(cp.HIGHS, solver_opts={"use_quad_obj": False})[0]
        parts.sort(key=lambda part: data["param_prob"].var_id_to_col[part[1].id])
        columns = np.concatenate([np.flatnonzero(mask) for mask, _ in parts])
        return _highs_lp(data, self.lower[columns], self.upper[columns]), columns


def _highs_lp(data: dict[str, Any], lower: np.ndarray, upper: np.ndarray) -> highspy.HighsLp:
    """From cvxpy's standard form: `A x = b` in the first rows, and `A x <= b` in the rest."""
    lp, matrix = highspy.HighsLp(), data["A"].tocsc()
    lp.num_row_, lp.num_col_ = matrix.shape
    lp.col_cost_, lp.col_lower_, lp.col_upper_ = data["c"], lower, upper
    lp.row_lower_, lp.row_upper_ = np.where(np.arange(lp.num_row_) < data["dims"].zero, data["b"], -np.inf), data["b"]
    lp.a_matrix_.format_ = highspy.MatrixFormat.kColwise
    lp.a_matrix_.start_, lp.a_matrix_.index_, lp.a_matrix_.value_ = matrix.indptr, matrix.indices, matrix.data
    if integers := set(data["int_vars_idx"]):
        kinds = highspy.HighsVarType
        lp.integrality_ = [kinds.kInteger if column in integers else kinds.kContinuous for column in range(lp.num_col_)]
    return lp


def _run(lp: highspy.HighsLp, options: dict[str, Any]) -> highspy.Highs:
    """HiGHS never looks at Python's signals, so it runs on a thread while this one waits for an interrupt.

    That is also why cvxpy does not make the call: it would hand out the solver only once that had finished.
    """
    solver = highspy.Highs()
    for name, value in options.items():
        if solver.setOptionValue(name, value) == highspy.HighsStatus.kError:
            raise ValueError(f"this HiGHS does not take {name}={value!r}")
    solver.passModel(lp)
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(solver.run).result()
        finally:
            solver.setOptionValue("time_limit", 0.0)  # stops it, if this thread was interrupted
    return solver
