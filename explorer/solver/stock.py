"""Plans that stock PyTorch can run: pricing a recipe, and searching for the best."""

from dataclasses import replace

from explorer.errors import ExplorerError
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.plan.plan import Request
from explorer.schedule.lowering import lower
from explorer.schedule.pricing import Pricer, StepSettings
from explorer.schedule.simulator import simulate
from explorer.schedule.stock import stock_program
from explorer.solver.cache import cached
from explorer.solver.found import Found
from explorer.solver.search import Search
from explorer.solver.space import space_of


def priced_recipe(graph: Graph, cluster: Cluster, settings: StepSettings, request: Request) -> Found:
    """The same whatever the budget."""

    def make() -> Found:
        assert isinstance(request.recipe, str)
        space = space_of(graph, cluster, request.pins, request.recipe, request.recompute, False)
        pricer = Pricer(graph, cluster, settings)
        program = stock_program(lower(space.windows, Search(space, pricer, False).unconstrained(), pricer))
        return Found(program, simulate(program, settings.grad_accum))

    return cached(graph, "recipes", (cluster, settings, repr(replace(request, memory_budget=0))), make, keep=24)


def best_stock(
    graph: Graph, cluster: Cluster, settings: StepSettings, request: Request, deadline: float
) -> tuple[Request, Found]:
    """The fastest recipe that fits, with a gap, or else the smallest."""
    raise ExplorerError('target="fsdp2" is not supported. Leave out target.')
