"""The named recipes, for a plan to be compared with."""

import math

from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.solver.rivals import named_recipes
from explorer.solver.solve import solve


def recipe_plans(plan: Plan) -> list[Plan]:
    """Each named recipe under each `recompute` setting, on the plan's cluster, whether it fits or not."""
    options = vars(plan.settings) | {"memory_budget": math.ldexp(1, 62)}
    plans = []
    for recipe, recompute in named_recipes(plan.graph, plan.cluster):
        try:
            priced = solve(plan.graph, plan.cluster, recipe=recipe, recompute=recompute, **options)
        except ExplorerError:  # it does not apply to this model
            continue
        options_that_fit = options | {"memory_budget": max(plan.memory_budget, priced.peak_memory)}
        plans.append(solve(plan.graph, plan.cluster, recipe=recipe, recompute=recompute, **options_that_fit))
    return plans
