"""The MILPs that a graph keeps, so that a new budget, or another placement of a pinned weight, builds none again."""

from collections.abc import Hashable
from dataclasses import replace

from explorer.caches import cached
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.plan.pins import pinned_nodes
from explorer.plan.plan import Request
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.solver.milp.search import Search
from explorer.solver.milp.space import Space, space_of


def _problem(cluster: Cluster, settings: StepSettings, request: Request, in_flight: int = 1) -> Hashable:
    return cluster, settings, repr(replace(request, memory_budget=0)), in_flight


@cached(keep=12, key=_problem)
def search_for(graph: Graph, cluster: Cluster, settings: StepSettings, request: Request, in_flight: int = 1) -> Search:
    pinned = pinned_nodes(request.pins, graph, cluster) if request.pins else {}
    fixed = {pin for node, pins in pinned.items() if graph.nodes[node].op != "parameter" for pin in pins}
    globs = [glob for glob, placements in request.pins.items() if placements]
    shape = repr((request.recompute, request.exhaustive, globs, sorted(fixed)))
    search = _built(graph, cluster, settings, shape, in_flight, request)
    return search.with_pins(request.pins) if request.pins else search


@cached(keep=8, key=lambda *args: args[:-1])
def _built(
    graph: Graph, cluster: Cluster, settings: StepSettings, shape: str, in_flight: int, request: Request
) -> Search:
    """`shape` is equal for the requests that have the same space."""
    return Search(
        _space(graph, cluster, shape, request), Pricer(graph, cluster, settings), request.exhaustive, in_flight
    )


@cached(keep=8, key=lambda cluster, shape, request: (repr(cluster.mesh), shape))
def _space(graph: Graph, cluster: Cluster, shape: str, request: Request) -> Space:
    return space_of(graph, cluster, request.pins, request.recompute, request.exhaustive)
