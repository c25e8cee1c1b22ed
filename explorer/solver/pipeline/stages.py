"""Solving one stage, by the search or by a recipe, with some micro-batches in flight."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Protocol

from explorer.caches import cached
from explorer.fsdp2.resolve import ResolvedRecipe
from explorer.fsdp2.stages import StageRecipe
from explorer.graph import Graph
from explorer.graph.folding import segments_of
from explorer.hardware import Cluster
from explorer.plan.candidate import Candidate
from explorer.plan.pins import Pins, pinned_nodes
from explorer.plan.plan import Request
from explorer.program.accumulation import saved_bytes
from explorer.program.decisions import by_node, fold, in_windows
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.windows import Window, windows_of
from explorer.solver.milp.search import Search, lowered
from explorer.solver.searches import search_for

_AS_GOOD = 1.005  # times the time with memory to spare


class StageSolver(Protocol):
    def solve(self, whole: Graph, stage: Graph, in_flight: int, limit: int) -> Candidate:
        """The fastest within so many bytes, or else the smallest."""

    def estimate(self, whole: Graph, stage: Graph, in_flight: int, limit: int) -> float:
        """Close to the time of that, and sooner. It is infinite if nothing fits."""


def with_in_flight(candidate: Candidate, count: int) -> Candidate:
    return replace(candidate, waiting=(count - 1) * saved_bytes(candidate.program))


class SearchedStages:
    """Stages that are alike share one MILP, and a solution serves for any count in flight that it has room for.

    Args:
        cluster: Of one stage.
        roomiest: The largest limit that will be asked for.
    """

    def __init__(
        self, cluster: Cluster, settings: StepSettings, request: Request, roomiest: int, deadline: float
    ) -> None:
        self.cluster, self.settings, self.roomiest, self.deadline = cluster, settings, roomiest, deadline
        self.request = replace(request, pipeline=None)
        self._firsts: dict[Hashable, Graph] = {}
        self._alike: dict[Graph, tuple[Graph, Pins]] = {}
        self._solved: dict[tuple[Graph, int, int], Candidate] = {}

    def _first_like(self, whole: Graph, stage: Graph) -> tuple[Graph, Pins]:
        if stage not in self._alike:
            pins = self._pins(whole, stage)
            key = _structure(stage), repr(sorted(pinned_nodes(pins, stage, self.cluster).items()) if pins else ())
            self._alike[stage] = self._firsts.setdefault(key, stage), pins
        return self._alike[stage]

    def _pins(self, whole: Graph, stage: Graph) -> Pins:
        """The user's that apply to it. A weight that stages share must lie alike in all, so it is pinned as FSDP would
        shard it, on the axes that the user left free."""
        given = self.request.pins
        by_glob = {glob: pinned_nodes({glob: given[glob]}, whole, self.cluster) for glob in given}
        names = {glob: {whole.nodes[node].name for node in nodes} for glob, nodes in by_glob.items()}
        pins = {glob: given[glob] for glob in given if any(node.name in names[glob] for node in stage.nodes)}
        for node in (node for node in stage.nodes if node.op == "parameter" and node.args.get("shared")):
            taken = {axis for glob in given if node.name in names[glob] for axis in given[glob]}
            placement = next((f"S({dim})" for dim, size in enumerate(node.shape) if size > 1), "R")
            free = {axis: placement for axis in self.cluster.mesh if axis not in taken}
            pins[node.name] = pins.get(node.name, {}) | free
        return pins

    def _search(self, whole: Graph, stage: Graph, in_flight: int) -> Search:
        first, _ = self._first_like(whole, stage)
        request = replace(self.request, pins=self._alike[first][1])
        return search_for(first, self.cluster, self.settings, request, in_flight)

    def solve(self, whole: Graph, stage: Graph, in_flight: int, limit: int) -> Candidate:
        if (key := (stage, in_flight, limit)) not in self._solved:
            first, _ = self._first_like(whole, stage)
            free = self.solve(whole, stage, 1, self.roomiest) if key[1:] != (1, self.roomiest) else None
            known = (with_in_flight(each, in_flight) for (other, *_), each in self._solved.items() if other is stage)
            as_good = [each for each in known if free and each.peak <= limit and each.time <= _AS_GOOD * free.time]
            if as_good:
                self._solved[key] = min(as_good, key=lambda each: each.time)
            elif first is stage:
                self._solved[key] = self._search(whole, stage, in_flight).fastest(limit, self.deadline)
            else:
                self._solved[key] = self._copied(self.solve(whole, first, in_flight, limit), stage, in_flight, limit)
        return self._solved[key]

    def _copied(self, solved: Candidate, stage: Graph, in_flight: int, limit: int) -> Candidate:
        nodes, windows = by_node(fold(solved.graph, solved.windows, solved.decisions)), _windows(stage)
        decisions = in_windows(windows, [nodes[node.id] for node in stage.nodes])
        pricer = Pricer(stage, self.cluster, self.settings)
        return replace(lowered(windows, decisions, pricer, limit, in_flight), gap=solved.gap, estimate=solved.estimate)

    def estimate(self, whole: Graph, stage: Graph, in_flight: int, limit: int) -> float:
        return self._search(whole, stage, in_flight).milp.bound(limit)


@cached()
def _windows(stage: Graph) -> list[Window]:
    return windows_of(stage, [segment.nodes for segment in segments_of(stage)])


@cached()
def _structure(stage: Graph) -> Hashable:
    """Equal for stages in which every node can take the same decision, at the same price."""
    place = {value.id: (node.id, index) for node in stage.nodes for index, value in enumerate(node.outputs)}
    ends = [
        [node.args.get(key) for key in ("batch_dim", "samples", "shared", "target")]
        for node in stage.nodes
        if not node.is_op
    ]
    return (
        tuple((node.form(), node.phase, node.origin, *(place[v.id] for v in node.inputs)) for node in stage.nodes),
        tuple((parameter.dtype, parameter.has_gradient) for parameter in stage.parameters.values()),
        tuple(given.batch_dim for given in stage.inputs.values()),
        repr(ends),
    )


class RecipeStages:
    """Each stage takes the first of the recipe's variants that fits."""

    def __init__(self, recipe: StageRecipe) -> None:
        self.recipe = recipe
        self._priced: dict[tuple[Graph, int], Candidate] = {}

    def _price(self, stage: Graph, variant: ResolvedRecipe) -> Candidate:
        if (stage, id(variant)) not in self._priced:
            self._priced[stage, id(variant)] = self.recipe.priced(stage, variant)
        return self._priced[stage, id(variant)]

    def solve(self, whole: Graph, stage: Graph, in_flight: int, limit: int) -> Candidate:
        tried = []
        for variant in self.recipe.variants():
            tried.append(with_in_flight(self._price(stage, variant), in_flight))
            if tried[-1].peak <= limit:
                return tried[-1]
        return min(tried, key=lambda candidate: candidate.peak)

    def estimate(self, whole: Graph, stage: Graph, in_flight: int, limit: int) -> float:
        candidate = self.solve(whole, stage, in_flight, limit)
        return candidate.time if candidate.peak <= limit else float("inf")
