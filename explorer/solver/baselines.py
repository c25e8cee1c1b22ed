"""The other plans that a plan is compared with."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.hardware.device_memory import default_budget, must_fit
from explorer.notes import Note
from explorer.plan.baseline import Baseline, best_recipe
from explorer.plan.pipelined import PipelinePlan
from explorer.plan.plan import Plan, Request
from explorer.plan.summary.nearest import nearest_of
from explorer.plan.summary.rates import uses_tf32
from explorer.plan.summary.verdict import PLAIN_RECIPES, is_as_good, is_compared
from explorer.program.settings import StepSettings
from explorer.progress import progress
from explorer.solver.rivals import named_recipes, state_bytes
from explorer.solver.solve import solve_again, solve_request

ANY_BUDGET = 2**62


def baselines_of(plan: Plan, recipe: str | None = None) -> tuple[Baseline, ...]:
    """The named recipes, and for a plan that is held to stock PyTorch the search that is not.

    That search has its changes listed, and so has the best of the recipes, or of the one that `recipe` names.
    """
    with progress("Comparing with the recipes", len(named_recipes(plan.graph, plan.cluster, plan.settings))) as bar:
        plans = {}
        for other in recipe_plans(plan):
            plans[baseline_of(other)] = other
            bar.advance()
        best = best_recipe(plans, plan.memory_budget, recipe)
        baselines = [replace(b, changes=other.diff(plan).changes) if b is best else b for b, other in plans.items()]
        if plan.request.target == "fsdp2" and not plan.settings.offload:
            with suppress(ExplorerError):
                request = replace(plan.request, target="explorer", recipe=None)
                free = solve_request(plan.graph, plan.cluster, plan.settings, request)
                baselines.append(replace(baseline_of(free), changes=plan.diff(free).changes))
    return tuple(baselines)


def headline_baselines(plan: Plan) -> list[Baseline]:
    """Just those that the headline's verdict turns on, so that printing a plan prices few recipes or none."""
    if not is_compared(plan):
        return []
    nearest, budget = nearest_of(plan).recipe, plan.memory_budget
    baselines: list[Baseline] = []
    for name in dict.fromkeys([nearest, *PLAIN_RECIPES]):
        if name != nearest and state_bytes(name, plan.graph, plan.cluster, plan.settings) > budget:
            continue
        for baseline in map(baseline_of, recipe_plans(plan, name)):
            baselines.append(baseline)
            if is_as_good(baseline, plan):
                return baselines
            # More recomputation is slower still.
            is_slow = not is_as_good(replace(baseline, peak_memory=0, refused_at=None), plan)
            if baseline.fits(budget) or (is_slow and name != nearest):
                break
    return baselines


def baseline_of(plan: Plan) -> Baseline:
    gpu, default = plan.cluster.gpu, default_budget(plan.cluster.gpu)
    is_refused = must_fit(gpu, default) and plan.peak_memory <= default and plan.device_memory > gpu.memory
    return Baseline(
        recipe=None if plan.request.recipe is None else str(plan.request.recipe),
        recompute=plan.request.recompute,
        step_time=plan.step_time,
        exposed_comm_time=plan.exposed_comm_time,
        peak_memory=plan.peak_memory,
        refused_at=default if is_refused else None,
    )


def recipe_plans(plan: Plan, only: str | None = None) -> Iterator[Plan]:
    """Each named recipe under each `recompute` setting, on the plan's cluster, unless it is nowhere near fitting.

    A pipeline is compared with none: its graph is a micro-batch, which is too small a batch for them.
    """
    if plan.pipeline:
        return
    graph, cluster = plan.graph, plan.cluster
    for recipe, recompute in named_recipes(graph, cluster, plan.settings):
        if only not in (None, recipe):
            continue
        if recipe == "fsdp" or state_bytes(recipe, graph, cluster, plan.settings) <= 2 * cluster.gpu.memory:
            if priced := _recipe_plan(graph, cluster, plan.settings, recipe, recompute):
                yield priced


@cached(keep=48)  # all of them, on both sides of each toggle
def _recipe_plan(graph: Graph, cluster: Cluster, settings: StepSettings, recipe: str, recompute: str) -> Plan | None:
    """None if the recipe does not apply to this model."""
    request = Request(memory_budget=ANY_BUDGET, recipe=recipe, recompute=recompute, pins={}, exhaustive=False)
    with suppress(ExplorerError):
        return solve_request(graph, cluster, settings, request)
    return None


def toggled(plan: Plan) -> list[Plan]:
    """The plan under each setting of tf32, and of fp8 where that can change it. Its own setting comes first."""
    has_fp8 = replace(plan.settings, fp8=True).for_job(plan.graph, plan.cluster.gpu).fp8_layers
    plans = [plan, *([_flipped(plan, "fp8")] if has_fp8 else [])]
    return [each for plan in plans for each in (plan, _flipped(plan, "tf32"))]


def _flipped(plan: Plan, toggle: Literal["tf32", "fp8"]) -> Plan:
    """At the same budget. If that can't be solved, the plan stays as it is and says why."""
    if toggle == "tf32" and not uses_tf32(plan.graph):
        flipped = replace(plan, settings=replace(plan.settings, tf32=not plan.tf32))
        if isinstance(flipped, PipelinePlan):
            stages = tuple(replace(stage, settings=flipped.settings) for stage in plan.stage_plans)
            return replace(flipped, stage_plans=stages)
        return flipped
    with suppress(ExplorerError):
        return solve_again(plan, **{toggle: not getattr(plan, toggle)})
    text = f"No plan was found for the other {toggle} setting at this budget."
    return replace(plan, notes=(*plan.notes, Note(text, "tf32_unsolved" if toggle == "tf32" else "fp8_unsolved")))
