"""Plans that stock PyTorch can run: pricing a recipe, and searching for the best."""

import time
from collections.abc import Hashable
from dataclasses import replace

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.candidates import Saving, checkpoint_choices
from explorer.fsdp2.host_fit import check_host, host_notes
from explorer.fsdp2.pricing import priced
from explorer.fsdp2.resolve import resolve, with_chunked_loss
from explorer.fsdp2.search import Priced, RecipeSearch
from explorer.fsdp2.structure import structure_of
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.plan.candidate import Candidate, OutOfTime
from explorer.plan.pins import pinned_nodes
from explorer.plan.plan import Request
from explorer.plan.recipe import Recipe
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings


def _without_budget(cluster: Cluster, settings: StepSettings, request: Request) -> Hashable:
    return cluster, settings, request.recipe, request.recompute, repr(request.pins)


@cached(keep=24, key=_without_budget)
def priced_recipe(graph: Graph, cluster: Cluster, settings: StepSettings, request: Request) -> Candidate:
    """The request's recipe as stock PyTorch runs it, whatever the budget."""
    assert request.recipe is not None
    resolved = resolve(graph, cluster, settings, request.recipe, request.recompute)
    if resolved.recipe.chunked_loss:
        resolved = with_chunked_loss(resolved)
    graph = resolved.model.graph
    pricer = _pricer(graph, cluster, replace(settings, reduce_dtype=resolved.reduce_dtype))
    candidate = priced(resolved, pricer, pinned_nodes(request.pins, graph, cluster))
    check_host(candidate, cluster)
    return replace(candidate, notes=candidate.notes + host_notes(candidate, cluster))


@cached(keep=6)
def _pricer(graph: Graph, cluster: Cluster, settings: StepSettings) -> Pricer:
    return Pricer(graph, cluster, settings, is_stock=True)


@cached(keep=6)
def _known_figures(graph: Graph, problem: Hashable) -> dict[Recipe, Priced | None]:
    """A program is large and its two figures are not, so these outlast it and make the next budget quick."""
    return {}


def search_recipes(
    graph: Graph, cluster: Cluster, settings: StepSettings, request: Request, deadline: float
) -> Candidate:
    """The fastest recipe that fits, or else the smallest. Given a recipe, only its checkpoints are chosen."""
    given = Recipe.named(request.recipe, cluster) if isinstance(request.recipe, str) else request.recipe
    if not given:  # their errors are the user's, not a candidate's
        pinned_nodes(request.pins, graph, cluster)

    def candidate_for(recipe: Recipe) -> Candidate:
        return priced_recipe(graph, cluster, settings, replace(request, recipe=recipe, recompute="none"))

    if given and (given.checkpoint or given.selective_checkpoint):
        return candidate_for(given)
    figures = _known_figures(graph, (cluster, settings, repr(request.pins), bool(given)))

    def price(recipe: Recipe) -> Priced | None:
        if recipe not in figures:
            try:
                candidate = candidate_for(recipe)
                figures[recipe] = Priced(recipe, candidate.time, candidate.peak) if given or candidate.recipe else None
            except ExplorerError:
                figures[recipe] = None
        return figures[recipe]

    model = structure_of(graph)
    search = RecipeSearch(model, cluster, settings, price, request.memory_budget, request.recompute, deadline)
    if given:
        candidate_for(given)  # its errors are the user's
        search.fit(given, [Saving(None, choice) for choice in checkpoint_choices(model.tree, given, "auto")])
    else:
        search.run()
    if search.best and search.best.peak > request.memory_budget and time.monotonic() >= deadline:
        raise OutOfTime
    if search.best is None:
        candidate_for(Recipe())  # it shards the most, so its error says what a host must hold
        raise ExplorerError(
            f"no layout of stock PyTorch has the pins {', '.join(map(repr, request.pins))}. "
            "Drop them and describe the layout as a Recipe, or leave out target."
        )
    gap = None if given else 1 - search.least_time / search.best.time if search.best.time else 0.0
    return replace(candidate_for(search.best.recipe), gap=gap)
