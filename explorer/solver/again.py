"""A plan's problem with something changed."""

from typing import Any

from explorer.plan.plan import Plan
from explorer.solver.solve import solve


def solve_again(plan: Plan, **changes: Any) -> Plan:
    return solve(plan.graph, plan.cluster, **plan.options | changes)
