"""The named recipes as rivals of the search: the MILP is a model, so one that fits may turn out faster."""

import math
import time
from collections.abc import Hashable
from dataclasses import replace

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.solve import priced_recipe
from explorer.graph import Graph
from explorer.graph.dtypes import itemsize
from explorer.hardware import Cluster
from explorer.plan.candidate import Candidate
from explorer.plan.plan import Request
from explorer.program.pricing import OPTIMIZERS, StepSettings
from explorer.solver.milp.search import Search

_POLICIES = ("none", "selective", "full")  # from fastest to smallest
_HOPELESS = 1.03  # beyond the error of the MILP's model of a step


def named_recipes(graph: Graph, cluster: Cluster) -> list[tuple[str, str]]:
    """Each recipe that differs from the others on this mesh, with each `recompute` setting."""
    axes = [size for size in cluster.shape if size > 1]
    names = ["ddp", *(["fsdp"] if axes else [])]
    names += ["hsdp"] if len(axes) > 1 and cluster.shape[0] > 1 else []
    names += ["fsdp+tp"] if cluster.shape[-1] > 1 else []
    return [(name, policy) for name in names for policy in _POLICIES[: 3 if graph.training else 1]]


def best_with_recipes(searched: Candidate, search: Search, request: Request, deadline: float) -> Candidate:
    """The fastest of `searched` and the recipes that fit, or else the smallest."""
    graph, cluster, settings = search.pricer.graph, search.pricer.cluster, search.pricer.settings
    budget, best = request.memory_budget, searched
    policies: dict[str, list[str]] = {}
    for name, policy in named_recipes(graph, cluster):
        if request.recompute in ("auto", policy) and not request.pins:
            policies.setdefault(name, []).append(policy)

    def rank(candidate: Candidate) -> tuple[float, float]:
        return max(candidate.peak, budget), candidate.time

    for name, allowed in policies.items():
        if state_bytes(name, graph, cluster, settings) > max(budget, best.peak):
            continue
        fits = best.peak <= budget
        if fits and name == "fsdp+tp" and not search.milp.is_tiny:  # the dearest to price
            if search.least_with_tensor_parallelism > best.time * _HOPELESS:
                continue
        # Pricing takes time, so stop where the rest can only be slower, or only larger.
        for policy in allowed if fits else allowed[::-1]:
            if time.monotonic() >= deadline:
                return best
            asked = replace(request, recipe=name, recompute=policy)
            if (figures := _figures(graph, cluster, settings, asked)) is None:
                continue
            peak, step_time = figures
            beaten = step_time >= best.time if fits else peak > budget
            if (max(peak, budget), step_time) < rank(best):
                rival = priced_recipe(graph, cluster, settings, asked)
                best = min(best, replace(rival, gap=searched.gap_of(rival), recipe=None, notes=()), key=rank)
            if beaten:
                break
    return best


def _same_figures(cluster: Cluster, settings: StepSettings, request: Request) -> Hashable:
    """A recipe that uses all axes alike has the same figures on every mesh of the same GPUs."""
    mesh = cluster.n_gpus if request.recipe in ("ddp", "fsdp") else cluster.shape
    hardware = cluster.gpu, cluster.gpus_per_node, cluster.network, cluster.link
    return mesh, hardware, settings, request.recipe, request.recompute


@cached(keep=256, key=_same_figures)
def _figures(graph: Graph, cluster: Cluster, settings: StepSettings, request: Request) -> tuple[int, float] | None:
    """A recipe's peak memory and step time, or None if it does not apply to this model."""
    try:
        candidate = priced_recipe(graph, cluster, settings, request)
    except ExplorerError:
        return None
    return candidate.peak, candidate.time


def state_bytes(recipe: str, graph: Graph, cluster: Cluster, settings: StepSettings) -> float:
    """The weights, gradients and optimizer state of one GPU, at the least."""
    shards = {"ddp": 1, "hsdp": math.prod(cluster.shape[1:])}.get(recipe, cluster.n_gpus)
    copies = 2 + OPTIMIZERS[settings.optimizer][0]
    sizes = (
        math.prod(graph.nodes[p.node].shape) * itemsize(p.dtype) * (copies if p.has_gradient else 1)
        for p in graph.parameters.values()
    )
    return sum(sizes) / shards
