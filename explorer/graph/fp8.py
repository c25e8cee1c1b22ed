"""Which of a graph's matmuls can run in float8: those of the linear layers that torchao would convert."""

from typing import Literal

from explorer.caches import cached
from explorer.graph import ops
from explorer.graph.graph import Graph, Node, Value

# A layer's own matmul, and those for the gradients of its input and of its weight.
Role = Literal["forward", "input", "weight"]
ALIGNMENT = 16  # of the features, for the tensor cores


@cached()
def fp8_layers(graph: Graph) -> frozenset[str]:
    """The paths of the plain `nn.Linear`s with aligned features. Logits and routers' scores keep their precision."""
    vocabularies = {node.inputs[0].shape[0] for node in graph.nodes if node.op == ops.EMBEDDING}
    calls: dict[str, list[bool]] = {}
    for node in graph.nodes:
        module = graph.modules.get(node.module)
        if node.op == ops.MATMUL and node.phase == "forward" and module and module.base == "linear":
            weight = node.inputs[1]
            is_plain = _is_weight(graph, weight) and len(weight.shape) == 2 and node.dtype != "float64"
            calls.setdefault(node.module, []).append(
                is_plain
                and not any(size % ALIGNMENT or not size for size in weight.shape)
                and not _gives_scores(graph, node, node.shape[-1] in vocabularies)
            )
    return frozenset(path for path, suitable in calls.items() if all(suitable))


def _is_weight(graph: Graph, value: Value) -> bool:
    node = graph.producer[value.id]
    return _is_weight(graph, node.inputs[0]) if node.op == ops.CAST or node.is_view else node.op == "parameter"


def _gives_scores(graph: Graph, layer: Node, has_vocabulary: bool) -> bool:
    """Whether its result chooses experts or classes, before it meets another layer or a sum with the stream."""
    waiting, seen, is_last = [layer], {layer.id}, True
    while waiting:
        for reader in (reader for value in waiting.pop().outputs for reader in graph.consumers[value.id]):
            if reader.phase == "backward" or reader.id in seen:
                continue
            if reader.op in (ops.ROUTE, ops.PICK):
                return True
            seen.add(reader.id)
            if reader.op in ops.CONTRACTIONS or reader.op in (ops.ATTENTION, ops.DISPATCH):
                is_last = False
            elif reader.op != "aten.add.Tensor" or sum(v.numel == layer.value.numel for v in reader.inputs) < 2:
                waiting.append(reader)
            else:
                is_last = False
    return has_vocabulary and is_last


@cached(keep=4)
def fp8_roles(graph: Graph, layers: frozenset[str]) -> dict[int, Role]:
    """By node. In the backward, a matmul's first operand is the gradient."""
    roles: dict[int, Role] = {}
    for node in graph.nodes if layers else ():
        if node.op == ops.MATMUL and node.phase == "forward" and node.module in layers:
            roles[node.id] = "forward"
        elif node.op == ops.MATMUL and node.origin in roles:
            weight = graph.nodes[node.origin].inputs[1]
            roles[node.id] = "input" if node.inputs[1] == weight else "weight"
    return roles
