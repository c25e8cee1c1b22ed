"""Comparing a replay with the model's own step, which shows what capture and the kernels get wrong too."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from explorer.errors import ExplorerWarning
from explorer.graph import Graph, ops
from explorer.graph.calls import is_random
from explorer.graph.dtypes import torch_dtype
from explorer.plan.plan import Plan
from explorer.runtime.devices import tf32_set_to
from explorer.runtime.replay.draws import same_draws
from explorer.runtime.replay.reference import relative_error, scales_of, statistics_of, unsharded_step
from explorer.runtime.replay.run import Measured
from explorer.runtime.replay.values import whole_value

if TYPE_CHECKING:
    from explorer.runtime.checkpoint.weights import Weights

_TOLERANCE = 1e-4
Results = dict[str, Tensor]  # by the name of the sink that has, or would have, each


def against_model(plan: Plan, measured: Measured, weights: "Weights | None", device: torch.device) -> Measured:
    """`measured`, with the model as its reference; or with a warning that says why the model can't be."""
    graph = plan.graph
    assert graph.rerun is not None and measured.max_error is not None
    try:
        errors = _errors(plan, measured, weights, device)
    except Exception as error:
        return _unchecked(measured, f"the model's own step raised {error!r:.300} on the replay's values")
    finally:
        if device.type == "cuda":
            torch.cuda.empty_cache()
    name = max(errors, key=errors.__getitem__)
    difference = f"{name.strip(':')} differs from the model's own by {errors[name]:.1e}"
    if errors[name] > _TOLERANCE and graph.rerun.has_changed():
        return _unchecked(measured, f"something that the model reads has changed since capture(), and {difference}")
    if errors[name] > _TOLERANCE >= measured.max_error and is_exact(plan, device.type == "cpu"):
        finding = f"The ranks agree with the unsharded graph, but {difference}. The fault is not in the sharding."
        measured = replace(measured, warnings=(*measured.warnings, finding))
    return replace(measured, reference="model", max_error=max(measured.max_error or 0, errors[name]))


def is_exact(plan: Plan, on_cpu: bool) -> bool:
    """Whether rounding stays within the tolerance."""
    dtypes = {node.dtype for node in plan.graph.nodes} | {plan.settings.reduce_dtype}
    return not dtypes & {"float16", "bfloat16"} and (on_cpu or not plan.tf32) and not plan.settings.fp8_layers


def _unchecked(measured: Measured, why: str) -> Measured:
    warning = f"The check is against the unsharded graph only, which can't show a fault in the capture: {why}."
    warnings.warn(warning, ExplorerWarning, stacklevel=4)
    return replace(measured, warnings=(*measured.warnings, warning))


def _errors(plan: Plan, measured: Measured, weights: "Weights | None", device: torch.device) -> dict[str, float]:
    """The ranks' random numbers and float8 are not the model's. The graph that they were held to then stands in."""
    graph, micro_steps = plan.graph, plan.settings.grad_accum
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.device("cpu"))
        if device.type == "cuda":
            stack.enter_context(tf32_set_to(plan.tf32))
        if any(map(is_random, graph.nodes)) or plan.settings.fp8_layers:
            stack.enter_context(same_draws(device))
            results = unsharded_step(graph, device, micro_steps, weights, as_torch_draws=True)
            found = {graph.nodes[node].name: results.pop(node).cpu() for node in list(results)}
        else:
            found = _results_of(measured)
        values = {
            node.name: whole_value(graph, node, device, weights).to(torch_dtype(node.dtype))
            for node in graph.nodes
            if node.op in ops.SOURCES and node.op != "constant"
        }
        # A buffer that the graph leaves alone must not change in the model either.
        found = {f"{node.name}:update": values[node.name].cpu() for node in graph.nodes if node.op == "buffer"} | found
        expected = _model_step(graph, values, micro_steps, device)
    if ":loss" in expected:
        found[":loss"], expected[":loss"] = (side[":loss"].real.reshape(()) for side in (found, expected))
    for name in found.keys() ^ expected.keys():
        if name.endswith(":gradient"):  # one side has none
            zeros = torch.zeros_like(found[name] if name in found else expected[name])
            found, expected = {name: zeros} | found, {name: zeros} | expected
    statistics = ([node.name for node in group if node.name in expected] for group in statistics_of(graph))
    scales = scales_of(expected, [name for name in expected if name.endswith(":gradient")], *statistics)
    return {name: _error(found[name], wanted, scales[name]) for name, wanted in expected.items()}


def _error(found: Tensor, wanted: Tensor, scale: float) -> float:
    if found.shape != wanted.shape:
        return torch.inf
    both_nan = found.isnan() & wanted.isnan()  # a buffer may start so, and a result has failed on the ranks already
    return relative_error(found.masked_fill(both_nan, 0), wanted.masked_fill(both_nan, 0), scale)


def _results_of(measured: Measured) -> Results:
    assert measured.gradients is not None and measured.buffers is not None and measured.outputs is not None
    results = {} if measured.loss is None else {":loss": torch.tensor(measured.loss, dtype=torch.float64)}
    results |= {f":{name}": tensor for name, tensor in measured.outputs.items()}
    results |= {f"{name}:gradient": tensor for name, tensor in measured.gradients.items()}
    return results | {f"{name}:update": tensor for name, tensor in measured.buffers.items()}


def _model_step(graph: Graph, values: Results, micro_steps: int, device: torch.device) -> Results:
    """As in a replay, each micro-step has the same batch and the last one's buffers, and the gradients are averaged."""
    assert graph.rerun is not None
    results: Results = {}
    for _ in range(micro_steps):
        for name, tensor in graph.rerun.eager_step(graph, values, device).items():
            if name.endswith(":gradient"):
                wide = tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32))
                results[name] = results.get(name, 0) + wide / micro_steps
            elif not name.endswith(":update"):
                results[name] = tensor.cpu()
            elif tensor.shape == values[buffer := name.removesuffix(":update")].shape:  # else a cache, built anew
                values[buffer], results[name] = tensor, tensor.cpu()
    return results
