"""The named recipes as rivals of the search: the MILP is a model, so one that fits may turn out faster."""

import math
from collections.abc import Hashable
from dataclasses import replace

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.solve import priced_recipe
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.plan.candidate import Candidate
from explorer.plan.plan import Request
from explorer.program.pricing import lasting_bytes
from explorer.program.settings import StepSettings
from explorer.solver.device_fit import DeviceFit
from explorer.solver.milp.search import Search

_POLICIES = ("none", "selective", "full")  # from fastest to smallest
_CLOSE = 0.0075  # of a step: less than FSDP2's own copies take
_FAR = 0.9  # of the least memory: no recipe fits
_HOPELESS = 1.03  # beyond the error of the MILP's model of a step


def named_recipes(graph: Graph, cluster: Cluster, settings: StepSettings) -> list[tuple[str, str]]:
    """Each recipe that differs from the others on this mesh, with each `recompute` setting."""
    axes = [size for size in cluster.shape if size > 1]
    names = ["ddp", *(["fsdp"] if axes else [])]
    names += ["hsdp"] if len(axes) > 1 and cluster.shape[0] > 1 else []
    names += ["fsdp+tp"] if cluster.shape[-1] > 1 else []
    names += ["zero1", "zero2"] if axes and settings.grad_accum > 1 and graph.training else []
    return [(name, policy) for name in names for policy in _POLICIES[: 3 if graph.training else 1]]


class Rivals:
    """The named recipes for one request. With pins there are none."""

    def __init__(self, graph: Graph, device: DeviceFit, settings: StepSettings, request: Request) -> None:
        self.graph, self.device, self.settings, self.request = graph, device, settings, request
        self.policies: dict[str, list[str]] = {}
        for name, policy in named_recipes(graph, device.cluster, settings):
            if request.recompute in ("auto", policy) and not request.pins:
                self.policies.setdefault(name, []).append(policy)

    def against(self, searched: Candidate, search: Search) -> Candidate:
        """The fastest of `searched` and the recipes that fit, or else the smallest."""
        if search.milp.is_tiny or not self._fits(searched):
            is_far = searched.is_least and self.request.memory_budget < _FAR * searched.peak
            best = self.best(searched, without="fsdp+tp" if is_far and not search.milp.is_tiny else None)
        elif _is_unrivalled(searched):
            return searched
        else:  # "fsdp+tp" is the dearest to price
            is_hopeless = search.least_with_tensor_parallelism > searched.time * _HOPELESS
            best = self.best(searched, without="fsdp+tp" if is_hopeless else None)
        return searched if best is None or best is searched else replace(best, gap=searched.gap_of(best))

    def best(self, best: Candidate | None = None, without: str | None = None) -> Candidate | None:
        """Pricing takes time, so each recipe stops where the rest can only be slower, or only larger."""
        graph, cluster, settings, budget = self.graph, self.device.cluster, self.settings, self.request.memory_budget
        for name, allowed in self.policies.items():
            if name == without or state_bytes(name, graph, cluster, settings) > max(budget, best.peak if best else 0):
                continue
            fits = best is not None and self._fits(best)
            if fits and best and best.is_least and not self._could_fit(name, allowed[-1]):
                continue
            for policy in allowed if fits else allowed[::-1]:
                asked = replace(self.request, recipe=name, recompute=policy)
                if (figures := _figures(graph, cluster, settings, asked)) is None:
                    continue
                peak, step_time = figures
                if fits and best and step_time >= best.time:
                    break
                if best is None or not self._fits(best) or (peak <= budget and step_time < best.time):
                    rival = replace(priced_recipe(graph, cluster, settings, asked), gap=1.0, recipe=None, notes=())
                    best = rival if best is None or self._rank(rival) < self._rank(best) else best
                if not fits and peak > budget:
                    break
        return best

    def _could_fit(self, name: str, policy: str) -> bool:
        asked = replace(self.request, recipe=name, recompute=policy)
        figures = _figures(self.graph, self.device.cluster, self.settings, asked)
        return figures is not None and figures[0] <= self.request.memory_budget

    def _fits(self, candidate: Candidate) -> bool:
        return self.device.accepts(candidate, self.request.memory_budget)

    def _rank(self, candidate: Candidate) -> tuple[int, float]:
        return 0 if self._fits(candidate) else candidate.peak, candidate.time


def _is_unrivalled(searched: Candidate) -> bool:
    """A recipe has three ways to recompute, and so does not match a plan that is proven to spend its memory well."""
    is_proven = (searched.gap or 0) <= _CLOSE and (searched.estimate or 0) <= searched.time * (1 + _CLOSE)
    is_hidden = searched.simulation.exposed_comm_time <= _CLOSE * searched.time
    return is_proven and is_hidden and bool(searched.decisions.recomputed)


def _same_figures(cluster: Cluster, settings: StepSettings, request: Request) -> Hashable:
    """A recipe that uses all axes alike has the same figures on every mesh of the same GPUs."""
    mesh = cluster.n_gpus if request.recipe in ("ddp", "fsdp", "zero1", "zero2") else cluster.shape
    hardware = cluster.gpu, cluster.gpus_per_node, cluster.network, cluster.link, *cluster.host.values()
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
    sizes = (lasting_bytes(graph, parameter, settings) for parameter in graph.parameters.values())
    whole = sum(graph.nodes[p.node].outputs[0].nbytes for p in graph.parameters.values())
    return sum(sizes) / shards + (whole if recipe in ("zero1", "zero2") else 0)
