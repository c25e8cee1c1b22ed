"""The arguments of `solve`, checked and with their defaults filled in."""

from dataclasses import replace

import torch

from explorer.errors import ExplorerError, as_float, one_of, positive_int, shown
from explorer.fsdp2.configs.recipe import ConfigRecipe
from explorer.graph import Graph
from explorer.graph.dtypes import dtype_name, parse_dtype
from explorer.hardware import Cluster
from explorer.hardware.cluster import MAX_GPUS
from explorer.hardware.device_memory import default_budget
from explorer.hardware.software import Software
from explorer.pipeline.options import MAX_FORWARDS, MAX_STAGES, Pipeline
from explorer.plan.pins import normalize_pins
from explorer.plan.plan import MAX_GRAD_ACCUM, Request
from explorer.plan.recipe import RECIPES, Recipe
from explorer.program.optimizers import FUSED, OPTIMIZERS
from explorer.program.settings import EXPERT_IMBALANCE, StepSettings
from explorer.solver.milp.space import RECOMPUTE
from explorer.units import parse_bytes

TARGETS = ("explorer", "fsdp2")


def checked(
    graph: Graph,
    cluster: Cluster,
    *,
    memory_budget: object,
    tf32: object,
    fp8: object,
    recipe: object,
    recompute: object,
    pins: object,
    optimizer: object,
    ema: object,
    offload: object,
    reduce_dtype: object,
    grad_accum: object,
    compile: object,
    expert_imbalance: object,
    software: object,
    pipeline: object,
    target: object,
    time_limit: object,
    exhaustive: object,
) -> tuple[StepSettings, Request]:
    if not isinstance(graph, Graph) or not isinstance(cluster, Cluster):
        raise ExplorerError("solve() takes a graph from capture() or capture_hf(), and then a Cluster.")
    for name, flag in {"compile": compile, "ema": ema, "offload": offload, "fp8": fp8}.items():
        if flag not in (True, False):
            raise ExplorerError(f"{name} must be True or False, not {shown(flag)}.")
    if tf32 not in (None, True, False):
        raise ExplorerError(f"tf32 must be True, False or None, not {shown(tf32)}.")
    if not isinstance(software, Software | None):
        raise ExplorerError(f'software takes an explorer.Software(attention="flash3", ...), not {shown(software)}.')
    if software and software.needs_recipe and recipe is None:
        raise ExplorerError(
            f"Software({software.needs_recipe[0]}=...) changes a recipe's schedule, and a search makes its own. "
            'Pass a recipe, such as recipe="fsdp", or leave that out.'
        )
    if time_limit is not None and not as_float(time_limit) > 0:
        raise ExplorerError(f"time_limit must be a positive number of seconds, not {shown(time_limit)}.")
    imbalance = EXPERT_IMBALANCE if expert_imbalance is None else as_float(expert_imbalance)
    if not 1 <= imbalance <= MAX_GPUS:
        raise ExplorerError(
            "expert_imbalance is the tokens of the fullest rank over the mean: 1 for even routing, or more, such as "
            f"1.5. It can't be {shown(expert_imbalance)}."
        )
    settings = StepSettings(
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32" if tf32 is None else bool(tf32),
        optimizer=one_of("optimizer", optimizer, OPTIMIZERS),
        reduce_dtype=None if reduce_dtype is None else dtype_name(parse_dtype("reduce_dtype", reduce_dtype)),
        grad_accum=positive_int("grad_accum", grad_accum, most=MAX_GRAD_ACCUM),
        compile=bool(compile),
        expert_imbalance=imbalance,
        ema=bool(ema),
        offload=bool(offload),
        fp8=bool(fp8),
        software=software or Software(),
    ).for_job(graph, cluster.gpu)
    budget = default_budget(cluster.gpu) if memory_budget is None else parse_bytes("memory_budget", memory_budget)
    if recompute is None:
        recompute = "none" if recipe else "auto"
    request = Request(
        memory_budget=budget,
        recipe=recipe if recipe is None or isinstance(recipe, Recipe) else one_of("recipe", recipe, RECIPES),
        recompute=one_of("recompute", recompute, RECOMPUTE),
        pins=normalize_pins(pins, cluster),
        exhaustive=bool(exhaustive),
        target=one_of("target", target, TARGETS),
    )
    request = replace(request, pipeline=_pipeline(pipeline, cluster, settings, request))
    if isinstance(recipe, ConfigRecipe):
        axis = request.pipeline.axis if request.pipeline else None
        request = replace(request, recipe=recipe.bound(graph, cluster, settings, axis))
    if settings.offload:
        _check_offloading(graph, settings, request)
    return settings, request


def _check_offloading(graph: Graph, settings: StepSettings, request: Request) -> None:
    if request.pipeline:
        raise ExplorerError("offload=True does not go with a pipeline. Leave one of them out.")
    if not request.recipe and request.target != "fsdp2":
        raise ExplorerError(
            'offload=True is FSDP2\'s offloading, which the search does not have. Pass target="fsdp2" to search '
            'FSDP2\'s settings with it, or a recipe, such as recipe="fsdp".'
        )
    if graph.training and settings.optimizer not in FUSED:
        raise ExplorerError(
            f"with offload=True the optimizer steps on the host's CPU, where {settings.optimizer!r} is not priced. "
            f"Use one of: {', '.join(map(repr, FUSED))}."
        )


def _pipeline(given: object, cluster: Cluster, settings: StepSettings, request: Request) -> Pipeline | None:
    """None on an axis of one rank."""
    if given is None:
        return None
    if not isinstance(given, Pipeline | str):
        raise ExplorerError(f"pipeline takes an axis's name or an explorer.Pipeline(...), not {shown(given)}.")
    pipeline = Pipeline(given) if isinstance(given, str) else given
    if pipeline.axis == "auto" and "auto" not in cluster.mesh:
        raise ExplorerError(
            'solve() keeps the mesh, so name its axis, as in pipeline="pp". To have the depth chosen, pass '
            'pipeline="auto" to compare_meshes() or compare_clusters().'
        )
    if (ranks := cluster.shape[cluster.axis_index(pipeline.axis)]) == 1:
        return None
    if request.target != "explorer":
        raise ExplorerError(
            f"target={request.target!r} is for to_torch(), which can't write a pipeline. Leave one out."
        )
    if pinned := [glob for glob, placements in request.pins.items() if pipeline.axis in placements]:
        raise ExplorerError(
            f"the pin {pinned[0]!r} names {pipeline.axis!r}, the pipeline's axis. Place layers with Pipeline(cuts=...)."
        )
    stages = ranks * min(each for _, each in pipeline.choices(ranks))
    if stages > MAX_STAGES or stages * settings.grad_accum > MAX_FORWARDS:
        raise ExplorerError(
            f"a pipeline has at most {MAX_STAGES} stages, and {MAX_FORWARDS:,} stages times micro-batches. "
            f"This one has {stages:,} stages and grad_accum={settings.grad_accum:,}. Use fewer, larger ones."
        )
    return pipeline
