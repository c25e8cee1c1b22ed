"""The self-test's plans. They are lowered as any other, but nothing is searched, so they need no solver."""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor

from explorer.capture.trace import capture
from explorer.fsdp2.solve import priced_recipe
from explorer.fsdp2.stages import StageRecipe
from explorer.graph import Graph
from explorer.graph.fp8 import fp8_layers
from explorer.hardware import Cluster
from explorer.pipeline.cuts import named_cuts
from explorer.pipeline.options import Pipeline
from explorer.pipeline.schedules import orders_of
from explorer.pipeline.splitting import split
from explorer.plan.candidate import Candidate
from explorer.plan.pipelined import Arrangement, assembled, with_late_weights
from explorer.plan.plan import Plan, Request
from explorer.program.arrange import arrange
from explorer.program.decisions import Decisions, fold
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.settings import StepSettings
from explorer.program.simulator import simulate
from explorer.program.windows import windows_of
from explorer.selftest.case import Case
from explorer.selftest.models import Subject
from explorer.sharding.layout import Layout, Mesh
from explorer.sharding.signature import signature_of
from explorer.sharding.storable import storable
from explorer.sharding.strategy import Strategy, all_strategies

_SAMPLES = 2  # for each rank
_SEGMENT = 16  # ops


def mesh_of(ranks: int) -> dict[str, int]:
    """All cases share one mesh, so that they share its communicators."""
    inner = next((size for size in (2, 3) if ranks % size == 0), 1)
    return {"dp": ranks // inner, "tp": inner}


def batch_for(model: Subject, cluster: Cluster) -> tuple[Tensor, ...]:
    return model.batch(_SAMPLES * cluster.n_gpus)


def planned(case: Case, cluster: Cluster) -> tuple[Subject, Plan]:
    """The same on every rank. It seeds torch's generator."""
    torch.manual_seed(0)
    model = case.model()
    graph = capture(model, batch_for(model, cluster), compute_dtype=case.dtype)
    if case.settings.fp8:  # a device without it emulates
        case = replace(case, settings=replace(case.settings, fp8_layers=fp8_layers(graph)))
    recipe = None if isinstance(case.layout, int) else case.layout
    request = Request(
        memory_budget=cluster.gpu.memory, recipe=recipe, recompute=case.recompute, pins={}, exhaustive=False
    )
    if case.pipeline:
        return model, _pipelined(graph, cluster, case.settings, replace(request, pipeline=case.pipeline))
    chosen = priced_recipe(graph, cluster, case.settings, request) if recipe else _at_random(case, graph, cluster)
    return model, Plan(
        graph=chosen.graph,
        cluster=cluster,
        settings=case.settings,
        request=request,
        programs=(chosen.program,),
        step_time=chosen.time,
        exposed_comm_time=chosen.simulation.exposed_comm_time,
        peak_memory=chosen.peak,
        gap=None,
        notes=(),
        recipe=chosen.recipe,
        decisions=fold(chosen.graph, chosen.windows, chosen.decisions),
    )


def _pipelined(graph: Graph, cluster: Cluster, settings: StepSettings, request: Request) -> Plan:
    """With as many of its cuts as it needs. On an axis of one rank, its two stages hand tensors over."""
    assert request.pipeline is not None
    axis, schedule = request.pipeline.axis, request.pipeline.schedule
    recipe, count = StageRecipe(graph, cluster.stage(axis), settings, request, axis), 2 * cluster.mesh[axis]
    places, variant = named_cuts(graph, request.pipeline.cuts or ()), next(recipe.variants())
    cuts = tuple(places[stage * (len(places) + 1) // count - 1] for stage in range(1, count))
    stages = [recipe.priced(stage, variant) for stage in split(graph, cuts)]
    stages = [with_late_weights(stage, settings.grad_accum) if schedule == "zero_bubble" else stage for stage in stages]
    orders = orders_of(schedule, count // 2, 2, settings.grad_accum)
    return assembled(
        Arrangement(graph, schedule, orders, cuts), stages, cluster, settings, replace(request, pipeline=Pipeline(axis))
    )


def _at_random(case: Case, graph: Graph, cluster: Cluster) -> Candidate:
    """Any decisions give a correct program."""
    draw = random.Random(repr(case.layout))
    forward = [node for node in graph.nodes if node.phase == "forward" and node.is_op]
    windows = windows_of(graph, [forward[start : start + _SEGMENT] for start in range(0, len(forward), _SEGMENT)])
    again = [node for w in windows if w.backward for node in w.nodes if node.phase == "forward" and not node.is_view]
    decisions = Decisions(
        strategies=_strategies(graph, cluster.shape, draw),
        recomputed={node.id for node in again if draw.random() < 0.5},
        kept={(value, index) for value in graph.producer for index in range(len(windows)) if draw.random() < 0.5},
    )
    if case.settings.grad_accum > 1:
        resident = {parameter.node for parameter in graph.parameters.values() if draw.random() < 0.5}
        deferred = {node.id: draw.randrange(3) for node in graph.nodes if node.op == "gradient"}
        decisions = replace(decisions, resident=resident, deferred={node: n for node, n in deferred.items() if n})
    program = arrange(lower(windows, decisions, Pricer(graph, cluster, case.settings)), math.inf)
    simulation = simulate(program, case.settings.grad_accum)
    return Candidate(graph=graph, windows=windows, decisions=decisions, program=program, simulation=simulation)


def _strategies(graph: Graph, mesh: Mesh, draw: random.Random) -> list[Strategy]:
    strategies: list[Strategy] = []
    for node in graph.nodes:
        if "target" in node.args and not node.is_op:  # a gradient, or a buffer's new value
            strategy = Strategy(strategies[node.args["target"]].outputs, ())
        elif node.is_op or node.op == "parameter":
            strategy = draw.choice(list(all_strategies(node, signature_of(node), mesh)))
        else:
            inputs, outputs = ([Layout.replicated(len(v.shape)) for v in side] for side in (node.inputs, node.outputs))
            strategy = Strategy(tuple(inputs), tuple(outputs))
        if node.op == "parameter":
            strategy = Strategy((), (storable(strategy.outputs[0], node.shape, mesh),))
        strategies.append(strategy)
    return strategies
