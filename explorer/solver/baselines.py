"""The named recipes, for a plan to be compared with."""

from collections.abc import Iterator
from dataclasses import replace

from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.solver.rivals import named_recipes, state_bytes
from explorer.solver.solve import solve

_ANY_BUDGET = 2**62


def recipe_plans(plan: Plan) -> Iterator[Plan]:
    """Each named recipe under each `recompute` setting, on the plan's cluster, unless it is nowhere near fitting."""
    graph, cluster = plan.graph, plan.cluster
    for recipe, recompute in named_recipes(graph, cluster):
        if recipe != "fsdp" and state_bytes(recipe, graph, cluster, plan.settings) > 2 * cluster.gpu.memory:
            continue
        try:
            priced = solve(
                graph, cluster, memory_budget=_ANY_BUDGET, recipe=recipe, recompute=recompute, **vars(plan.settings)
            )
        except ExplorerError:  # it does not apply to this model
            continue
        budget = max(plan.memory_budget, priced.peak_memory)
        yield replace(priced, request=replace(priced.request, memory_budget=budget))
