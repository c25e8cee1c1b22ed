"""The unsharded step, and how far a sharded one is from it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from explorer.graph import Graph, ops
from explorer.graph.calls import is_random
from explorer.graph.dtypes import torch_dtype
from explorer.runtime.kernels.dispatch import Local, kernel_for
from explorer.runtime.kernels.randomness import random_kernel
from explorer.runtime.launch.watchdog import beat
from explorer.runtime.replay.values import has_real_integers, whole_value

if TYPE_CHECKING:
    from explorer.runtime.checkpoint.weights import Weights


@torch.no_grad()
def unsharded_step(
    graph: Graph, device: torch.device, micro_steps: int = 1, weights: "Weights | None" = None
) -> dict[int, Tensor]:
    """What leaves the graph, by node, when one device runs it in order."""
    state = {node.id: whole_value(graph, node, device, weights) for node in graph.nodes if node.op in ops.SOURCES}
    results: dict[int, Tensor] = {}
    real_labels = has_real_integers(graph)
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
                local = Local.whole(node)._replace(real_labels=real_labels)
                kernel = (
                    random_kernel(node, local, device, partial(int, step), as_one_device=True)
                    if is_random(node)
                    else kernel_for(node, local, device)
                )
                values.update(zip((value.id for value in node.outputs), kernel(inputs), strict=True))
            for value in node.inputs:
                if graph.consumers[value.id][-1] is node:
                    values.pop(value.id, None)
    return results


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def max_error(
    graph: Graph, expected: Mapping[int, Tensor], parts: Iterable[tuple[int, tuple[slice, ...], Tensor]]
) -> float:
    """Each error is relative to its tensor's largest entry; a gradient's to a thousandth of all gradients' if more."""
    wide = {node: tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for node, tensor in expected.items()}
    largest = {node: _largest(tensor) for node, tensor in wide.items()}
    floor = max((size for node, size in largest.items() if graph.nodes[node].op == "gradient"), default=0) / 1000
    worst = 0.0
    for node, box, part in parts:
        beat()
        if part.numel():
            wanted = wide[node][box]
            error = (
                (part.to(wanted.dtype) - wanted).abs().masked_fill(part == wanted, 0).nan_to_num(torch.inf, torch.inf)
            )
            scale = max(largest[node], floor if graph.nodes[node].op == "gradient" else 0)
            worst = max(worst, float(error.max()) / (scale or 1))
    return worst
