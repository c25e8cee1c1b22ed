"""The source of the `solve` call that gives a plan."""

import inspect
from typing import Any

from explorer.hardware import GPU, Cluster
from explorer.hardware.catalogue import CATALOGUE
from explorer.hardware.software import Software
from explorer.pipeline.options import Pipeline
from explorer.plan.plan import Plan
from explorer.plan.recipe import Recipe
from explorer.plan.summary.batch import samples_in
from explorer.program.settings import StepSettings
from explorer.units import binary_unit, parse_bandwidth, parse_bytes

_USUAL: dict[str, Any] = {"recipe": None, "pins": {}, "pipeline": None, "target": "explorer", "exhaustive": False}
_USUAL |= {name: value for name, value in StepSettings().options.items() if name != "tf32"}  # which is always shown
_MEASURED = "# `cluster` is yours, with its measurements."


def solve_call(plan: Plan) -> str:
    """It needs `explorer` and `graph`."""
    usual = _USUAL | {"recompute": "none" if plan.options["recipe"] else "auto"}
    options = {name: value for name, value in plan.options.items() if name not in usual or value != usual[name]}
    arguments = ", ".join(f"{name}={_source(_with_unit(name, value))}" for name, value in options.items())
    cluster = f"cluster = {_source(plan.cluster)}" if _is_typed(plan.cluster.gpu) else _MEASURED
    if plan.pipeline and (samples := samples_in(plan.graph)):  # a comparison of meshes may have chosen that
        cluster = f"# `graph` is one micro-batch, captured at a batch of {samples}.\n{cluster}"
    return f"{cluster}\nplan = explorer.solve(graph, cluster, {arguments})"


def _is_typed(gpu: GPU) -> bool:
    """False where it holds measurements from files."""
    return CATALOGUE.get(gpu.name) == gpu or GPU(**_arguments(gpu)) == gpu


def _arguments(value: GPU | Cluster | Recipe | Pipeline | Software) -> dict[str, Any]:
    """Those that differ from their defaults. A GPU's other keywords are for the catalogue and for calibrations."""
    return {
        name: getattr(value, name)
        for name, parameter in inspect.signature(type(value)).parameters.items()
        if getattr(value, name, parameter.default) != parameter.default
        and not (isinstance(value, GPU) and parameter.kind is parameter.KEYWORD_ONLY and name != "fp8_tflops")
    }


def _with_unit(name: str, value: Any) -> Any:
    """As a person would type it, if that gives the very same number."""
    if name in ("memory_budget", "memory", "host_memory"):
        unit, scale = binary_unit(value)
        text = f"{value / scale:.6g}{unit}"
        return text if parse_bytes(name, text) == value else value
    if name in ("network", "link", "memory_bandwidth", "host_link", "host_bandwidth"):
        text = f"{value * 8e-9:.6g}Gb/s" if name == "network" else f"{value / 1e9:.6g}GB/s"
        return text if parse_bandwidth(name, text) == value else value
    return value


def _source(value: Any) -> str:
    if isinstance(value, GPU) and CATALOGUE.get(value.name) == value:
        return repr(value.name)
    if isinstance(value, Pipeline) and value == Pipeline(value.axis):
        return repr(value.axis)
    if not isinstance(value, GPU | Cluster | Recipe | Pipeline | Software):
        return repr(value)
    arguments = [f"{name}={_source(_with_unit(name, given))}" for name, given in _arguments(value).items()]
    return f"explorer.{type(value).__name__}({', '.join(arguments)})"
