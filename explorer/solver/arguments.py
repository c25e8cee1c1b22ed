"""The arguments of `solve`, checked and with their defaults filled in."""

import numbers
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from explorer.errors import ExplorerError, one_of, positive_int
from explorer.graph import Graph
from explorer.graph.dtypes import dtype_name, parse_dtype
from explorer.hardware import GPU, Cluster
from explorer.plan.pins import normalize_pins
from explorer.plan.plan import Request
from explorer.plan.recipe import RECIPES, Recipe
from explorer.program.pricing import OPTIMIZERS, StepSettings
from explorer.solver.milp.space import RECOMPUTE
from explorer.units import parse_bytes

TARGETS = ("explorer", "fsdp2")


def checked(graph: Graph, cluster: Cluster, options: Mapping[str, Any]) -> tuple[StepSettings, Request]:
    given = SimpleNamespace(**options)
    if not isinstance(graph, Graph) or not isinstance(cluster, Cluster):
        raise ExplorerError("solve() takes a graph from capture() or capture_hf(), and then a Cluster.")
    if given.compile not in (True, False):
        raise ExplorerError(f"compile must be True or False, not {given.compile!r}.")
    if given.tf32 not in (None, True, False):
        raise ExplorerError(f"tf32 must be True, False or None, not {given.tf32!r}.")
    if given.time_limit is not None and not (
        isinstance(given.time_limit, numbers.Real) and float(given.time_limit) > 0
    ):
        raise ExplorerError(f"time_limit must be a positive number of seconds, not {given.time_limit!r}.")
    settings = StepSettings(
        torch.backends.cuda.matmul.fp32_precision == "tf32" if given.tf32 is None else bool(given.tf32),
        one_of("optimizer", given.optimizer, OPTIMIZERS),
        None if given.reduce_dtype is None else dtype_name(parse_dtype("reduce_dtype", given.reduce_dtype)),
        positive_int("grad_accum", given.grad_accum),
        bool(given.compile),
    )
    request = Request(
        default_budget(cluster.gpu)
        if given.memory_budget is None
        else parse_bytes("memory_budget", given.memory_budget),
        given.recipe
        if given.recipe is None or isinstance(given.recipe, Recipe)
        else one_of("recipe", given.recipe, RECIPES),
        one_of(
            "recompute", ("none" if given.recipe else "auto") if given.recompute is None else given.recompute, RECOMPUTE
        ),
        normalize_pins(given.pins, cluster),
        bool(given.exhaustive),
        one_of("target", given.target, TARGETS),
    )
    return settings, request


def default_budget(gpu: GPU) -> int:
    """The reserve is a tenth for the allocator's fragmentation, and 2 GiB for the CUDA context and NCCL."""
    return int(max(gpu.memory * 0.9 - 2 * 2**30, gpu.memory / 2))
