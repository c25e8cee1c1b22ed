"""The tensors that a replay starts from: the captured ones where they were real, else seeded ones."""

import math

import torch

from explorer.graph import Graph, Node, ops
from explorer.graph.calls import from_bytes
from explorer.graph.dtypes import torch_dtype
from explorer.runtime.randomness import seed_of


def whole_value(graph: Graph, node: Node, device: torch.device) -> torch.Tensor:
    """The same on every rank. A captured tensor stays where it is, and must not be written to."""
    dtype = torch_dtype(graph.parameters[node.name].dtype if node.op == "parameter" else node.dtype)
    if node.id in graph.tensors:
        return graph.tensors[node.id]
    if node.id in graph.constants:
        return from_bytes(graph.constants[node.id], node.shape, dtype)
    generator = torch.Generator(device).manual_seed(seed_of("value", node.name))
    tensor = torch.empty(node.shape, dtype=dtype, device=device)
    if not (dtype.is_floating_point or dtype.is_complex):
        given = graph.inputs.get(node.name)
        return tensor.random_(given.low, given.high + 1, generator=generator) if given else tensor.zero_()
    if node.op == "output_gradient":
        is_loss = node.name == ":loss.gradient"
        return tensor.fill_(1) if is_loss else tensor.normal_(generator=generator)
    if node.op == "input":  # valid as features, as probabilities and under a logarithm
        return tensor.uniform_(0, 1, generator=generator)
    if node.op == "parameter" and _is_bias(graph, node):
        return tensor.normal_(0, 0.02, generator=generator)
    if node.op == "buffer" or len(node.shape) < 2:  # valid as a scale and as a variance
        return tensor.uniform_(0.5, 1.5, generator=generator)
    return tensor.normal_(0, max(math.prod(node.shape[1:]), 1) ** -0.5, generator=generator)


def _is_bias(graph: Graph, node: Node) -> bool:
    value = node.outputs[0]
    return any(
        ops.short_name(user.op) == "add" or (user.args.get("bias") is not None and user.operand("bias") == value)
        for user in graph.consumers[value.id]
    )
