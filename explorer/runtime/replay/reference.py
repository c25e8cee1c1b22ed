"""The unsharded step, and how far a sharded one is from it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from explorer.graph import Graph, Node, ops
from explorer.graph.calls import is_random
from explorer.graph.dtypes import torch_dtype
from explorer.graph.fp8 import fp8_roles
from explorer.runtime.kernels.dispatch import Local, kernel_for
from explorer.runtime.kernels.fp8 import Fp8
from explorer.runtime.kernels.randomness import random_kernel
from explorer.runtime.launch.watchdog import beat
from explorer.runtime.replay.draws import torch_kernel
from explorer.runtime.replay.values import has_real_integers, whole_value

if TYPE_CHECKING:
    from explorer.runtime.checkpoint.weights import Weights

K = TypeVar("K")


@torch.no_grad()
def unsharded_step(
    graph: Graph,
    device: torch.device,
    micro_steps: int = 1,
    weights: "Weights | None" = None,
    as_torch_draws: bool = False,
    fp8_layers: frozenset[str] = frozenset(),
) -> dict[int, Tensor]:
    """What leaves the graph, by node, when one device runs it in order. By default it draws as checked ranks do."""
    state = {node.id: whole_value(graph, node, device, weights) for node in graph.nodes if node.op in ops.SOURCES}
    results: dict[int, Tensor] = {}
    real_labels, roles = has_real_integers(graph), fp8_roles(graph, fp8_layers)
    for step in range(micro_steps):
        values: dict[int, Tensor] = {}
        for node in graph.nodes:
            beat()
            inputs = [values[value.id] for value in node.inputs]
            if node.op == "gradient":
                results[node.id] = results.get(node.id, 0) + inputs[0] / micro_steps
            elif node.op in ops.RESULTS:
                results[node.id] = inputs[0]
                state.update({node.args["target"]: inputs[0]} if node.op == "buffer_update" else {})
            elif node.op in ops.SOURCES:
                values[node.outputs[0].id] = state[node.id].to(device, torch_dtype(node.dtype))
            else:
                float8 = Fp8.on(device, roles[node.id])._replace(emulated=True) if node.id in roles else None
                local = Local.whole(node)._replace(real_labels=real_labels, float8=float8)
                if not is_random(node):
                    kernel = kernel_for(node, local, device)
                elif as_torch_draws:
                    kernel = torch_kernel(node, device)
                else:
                    kernel = random_kernel(node, local, device, partial(int, step), as_one_device=True)
                values.update(zip((value.id for value in node.outputs), kernel(inputs), strict=True))
            for value in node.inputs:
                if graph.consumers[value.id][-1] is node:
                    values.pop(value.id, None)
    return results


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def scales_of(expected: Mapping[K, Tensor], *groups: Collection[K]) -> dict[K, float]:
    """Each error is relative to its tensor's largest entry, or to a thousandth of its group's if that is more."""
    scales = {key: float(_wide(t).abs().nan_to_num(0, 0, 0).max()) if t.numel() else 0 for key, t in expected.items()}
    for group in groups:
        floor = max((scales[key] for key in group), default=0) / 1000
        scales |= {key: max(scales[key], floor) for key in group}
    return scales


def statistics_of(graph: Graph) -> list[list[Node]]:
    """Each module's updates of float buffers. One that should be zero, as a mean after a norm, holds only rounding."""
    by_module = defaultdict(list)
    for node in graph.nodes:
        if node.op == "buffer_update" and torch_dtype(node.inputs[0].dtype).is_floating_point:
            by_module[node.name.rpartition(".")[0]].append(node)
    return list(by_module.values())


def relative_error(found: Tensor, wanted: Tensor, scale: float) -> float:
    beat()
    if not found.numel():
        return 0.0
    error = (_wide(found) - _wide(wanted)).abs().masked_fill(found == wanted, 0).nan_to_num(torch.inf, torch.inf)
    return float(error.max()) / (scale or 1)


def max_error(
    graph: Graph, expected: Mapping[int, Tensor], parts: Iterable[tuple[int, tuple[slice, ...], Tensor]]
) -> float:
    gradients = [node for node in expected if graph.nodes[node].op == "gradient"]
    scales = scales_of(expected, gradients, *([node.id for node in group] for group in statistics_of(graph)))
    return max((relative_error(part, expected[node][box], scales[node]) for node, box, part in parts), default=0.0)
