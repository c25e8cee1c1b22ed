"""`solve`: the fastest plan that fits."""

import math
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from explorer.errors import ExplorerError, ExplorerWarning, InfeasibleError, nearest
from explorer.fsdp2.host_fit import HostMemoryError
from explorer.fsdp2.solve import priced_recipe, search_recipes
from explorer.graph import Graph
from explorer.hardware import Cluster
from explorer.hardware.device_memory import must_fit
from explorer.hardware.software import Software
from explorer.pauses import no_collection
from explorer.pipeline.options import Pipeline
from explorer.plan.candidate import Candidate, OutOfTime
from explorer.plan.plan import Plan, Request
from explorer.plan.recipe import Recipe
from explorer.plan.summary.rates import uses_tf32
from explorer.program.decisions import fold
from explorer.program.settings import StepSettings
from explorer.progress import progress
from explorer.solver.arguments import checked
from explorer.solver.device_fit import DeviceFit
from explorer.solver.infeasible import infeasible
from explorer.solver.loss_choice import LossChoice
from explorer.solver.notes import notes_for, settings_notes
from explorer.solver.pipeline.result import pipeline_plan
from explorer.solver.pipeline.search import pipeline_estimate
from explorer.solver.rivals import Rivals
from explorer.solver.searches import search_for

_solving = threading.RLock()  # the widget solves on threads, and what a graph keeps is shared


def solve(
    graph: Graph,
    cluster: Cluster,
    *,
    memory_budget: float | str | None = None,
    tf32: bool | None = None,
    fp8: bool = False,
    recipe: Recipe | str | None = None,
    recompute: str | None = None,
    pins: Mapping[str, Mapping[str, Any]] | None = None,
    optimizer: str = "adamw",
    ema: bool = False,
    offload: bool = False,
    reduce_dtype: torch.dtype | str | None = None,
    grad_accum: int = 1,
    compile: bool = False,
    expert_imbalance: float | None = None,
    software: Software | None = None,
    pipeline: Pipeline | str | None = None,
    target: str = "explorer",
    time_limit: float | None = None,
    exhaustive: bool = False,
) -> Plan:
    """The plan with the shortest predicted step whose peak of live tensors on one GPU is within the budget.

    Args:
        memory_budget: Bytes, or a string such as "70GiB". By default the GPU's memory less a tenth and 2 GiB,
            and at least half of it. With that budget, the plan's `device_memory` fits the GPU too.
        tf32: Whether float32 matmuls, convolutions and attention use tf32. None reads torch's current setting.
        fp8: Run linear layers' matmuls in float8 with dynamic scales, as torchao trains, where the GPU allows it.
        recipe: Price "ddp", "fsdp", "hsdp", "fsdp+tp", "zero1", "zero2" or a `Recipe` instead of searching.
        recompute: "auto" (a search's default), "none" (a recipe's), "selective" or "full".
        pins: A glob of parameter or node names to placements, as in `{"*.up_proj.weight": {"tp": "S(0)"}}`.
        optimizer: "adamw", "adam", "sgd", "adagrad", "adamw8bit", "adafactor" or "muon".
        ema: Leave room and time for a moving average of the weights that train, sharded as they are.
        offload: With a recipe or `target="fsdp2"`: keep weights, gradients and optimizer state in the host's memory.
        reduce_dtype: The dtype in which gradients are reduced. By default the one in which they are computed.
        grad_accum: How many times a step runs the captured batch.
        compile: Price the local compute as torch.compile fuses it.
        expert_imbalance: Where experts are split, the tokens of the fullest rank over the mean. By default 1.2.
        software: Price another stack's kernels and overlap, such as `Software(attention="flash3")`.
        pipeline: An axis, or a `Pipeline`, for stages along it. The graph is then one of `grad_accum` micro-batches.
        target: "fsdp2" searches only what stock PyTorch can run, for `plan.to_torch()`.
        time_limit: Seconds for the solver. When they run out, the best plan so far is returned, which may be a recipe.
        exhaustive: Give every node every strategy, with no folding or pruning. For small graphs.

    Raises:
        InfeasibleError: No plan fits. Its `min_memory` is the smallest budget that does.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> cluster = explorer.Cluster("h100", {"dp": 2})
        >>> plan = explorer.solve(graph, cluster, memory_budget="20GiB", pins={"weight": {"dp": "S(1)"}})
        >>> plan.placements["weight"]
        {'dp': 'S(1)'}
    """
    settings, request = checked(
        graph,
        cluster,
        memory_budget=memory_budget,
        tf32=tf32,
        fp8=fp8,
        recipe=recipe,
        recompute=recompute,
        pins=pins,
        optimizer=optimizer,
        ema=ema,
        offload=offload,
        reduce_dtype=reduce_dtype,
        grad_accum=grad_accum,
        compile=compile,
        expert_imbalance=expert_imbalance,
        software=software,
        pipeline=pipeline,
        target=target,
        time_limit=time_limit,
        exhaustive=exhaustive,
    )
    plan = solve_request(graph, cluster, settings, request, time_limit=time_limit, typed_budget=memory_budget)
    if threading.current_thread() is threading.main_thread():
        for note in plan.notes:
            if note.code == "unknown_op":
                warnings.warn(note.text, ExplorerWarning, stacklevel=2)
    return plan


def solve_request(
    graph: Graph,
    cluster: Cluster,
    settings: StepSettings,
    request: Request,
    *,
    time_limit: float | None = None,
    typed_budget: object = None,
) -> Plan:
    """`solve` on checked arguments, and with no warnings. `typed_budget` is the budget as the user gave it."""
    deadline = math.inf if time_limit is None else time.monotonic() + float(time_limit)
    graph, device = graph.unchunked or graph, DeviceFit(cluster)
    with _solving, no_collection(), progress("Solving", 2) as bar:
        try:
            if request.pipeline:
                return pipeline_plan(graph, cluster, settings, request, deadline)
            best = _best(graph, device, settings, request, deadline)
            bar.advance()
            if not device.accepts(best, request.memory_budget):
                unpinned = replace(request, pins={}, memory_budget=0)
                smallest_unpinned = _best(graph, device, settings, unpinned, deadline) if request.pins else best
                raise infeasible(best.graph, device, request, best, smallest_unpinned, typed_budget)
        except OutOfTime:
            if time_limit is None:
                raise ExplorerError("HiGHS gave up on this problem. Try another mesh, or price a recipe.") from None
            raise ExplorerError(
                f"the solver found no plan within time_limit={time_limit} s. Raise the limit, or price a recipe."
            ) from None
        notes = notes_for(best.graph, device, request.memory_budget, best, settings.grad_accum)
        plan = Plan(
            graph=best.graph,
            cluster=cluster,
            settings=settings,
            request=request,
            programs=(best.program,),
            step_time=best.time,
            exposed_comm_time=best.simulation.exposed_comm_time,
            peak_memory=best.peak,
            gap=best.gap,
            notes=(*notes, *settings_notes(cluster, settings, best.recipe is not None)),
            recipe=best.recipe,
            decisions=fold(best.graph, best.windows, best.decisions),
        )
    vars(plan)["simulation"] = best.simulation
    if footprint := device.known_footprint(best):
        vars(plan)["footprint"] = footprint
    return plan


def solve_again(plan: Plan, **changes: Any) -> Plan:
    """Solve a plan's problem with some options changed."""
    return solve(plan.graph, plan.cluster, **plan.options | changes)


def least_memory(graph: Graph, cluster: Cluster, **options: Any) -> int:
    """The smallest budget that solves with these options of `solve`."""
    options["memory_budget"] = 1
    try:
        return solve(graph, cluster, **options).peak_memory
    except InfeasibleError as error:
        return error.min_memory


def estimate(graph: Graph, cluster: Cluster, **options: Any) -> float:
    """Close to the step time of `solve`'s plan, in less time: the LP's bound. It is infinite if nothing fits."""
    settings, request = checked(graph, cluster, **check_names(options))
    graph, device, budget = graph.unchunked or graph, DeviceFit(cluster), request.memory_budget
    with _solving, no_collection():
        if request.pipeline:
            return pipeline_estimate(graph, cluster, settings, request)
        if not request.recipe and request.target == "explorer":
            first = LossChoice(graph, device, settings, request).graphs[0]
            milp, limit = search_for(first, cluster, settings, request).milp, device.first_limit(budget)
            return milp.bound(budget) if (bound := milp.bound(limit)) == math.inf and limit < budget else bound
        try:
            candidate = _best(graph, device, settings, request, math.inf)
        except HostMemoryError:
            return math.inf
    return candidate.time if device.accepts(candidate, budget) else math.inf


def check_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options that are to be passed on to `solve`, with its defaults for the rest."""
    defaults = solve.__kwdefaults__ or {}
    for name in options.keys() - defaults.keys():
        raise ExplorerError(f"{name!r} is not an option of solve(). Nearest: {nearest(name, defaults)}.")
    return defaults | dict(options)


def _best(graph: Graph, device: DeviceFit, settings: StepSettings, request: Request, deadline: float) -> Candidate:
    """The fastest that fits, or else the smallest."""
    cluster, budget = device.cluster, request.memory_budget

    def within(limit: int) -> Request:
        return replace(request, memory_budget=limit)

    if settings.tf32 and not uses_tf32(graph):  # so that flipping it builds nothing again
        settings = replace(settings, tf32=False)
    if request.recipe and request.recompute != "auto":
        return priced_recipe(graph, cluster, settings, request)
    if request.recipe or request.target == "fsdp2":
        return device.fastest(lambda limit: search_recipes(graph, cluster, settings, within(limit), deadline), budget)
    return _searched(graph, device, settings, request, deadline)


def _searched(graph: Graph, device: DeviceFit, settings: StepSettings, request: Request, deadline: float) -> Candidate:
    """The better of the search and the named recipes. Under a time limit those go first, so that there is a plan."""
    cluster, budget = device.cluster, request.memory_budget

    def searched(variant: Graph) -> Candidate:
        search = search_for(variant, cluster, settings, request)
        fastest = partial(search.fastest, deadline=deadline, with_communicators=must_fit(cluster.gpu, budget))
        return device.fastest(fastest, budget, device.first_limit(budget))

    rivals = Rivals(graph, device, settings, request)
    standby = rivals.best() if deadline < math.inf else None
    try:
        if standby and device.accepts(standby, budget) and time.monotonic() >= deadline:
            raise OutOfTime
        best = LossChoice(graph, device, settings, request).best(searched)
        return rivals.against(best, search_for(best.graph, cluster, settings, request))
    except OutOfTime:
        if (standby := standby or rivals.best()) is None or not device.accepts(standby, budget):
            raise
        return standby
