"""Totals with no gradient that a loss divides by, such as the number of labels that are not padding."""

from typing import NamedTuple

import torch

from explorer.graph import Graph, Node, Value, ops
from explorer.graph.calls import bind, call_torch, from_bytes
from explorer.graph.dtypes import torch_dtype

_CARRIERS = {"to_copy", "clone", "constant_pad_nd", "bitwise_not", "logical_not", "clamp"}


class Count(NamedTuple):
    """A sum over the entries of one input or constant. `steps` lead from that to the sum.

    Attributes:
        test: The comparison with a number that picks the entries, if there is one.
    """

    source: Node
    steps: tuple[Node, ...]
    test: Node | None


def count_of(graph: Graph, value: Value) -> Count | None:
    """None for a total that is more than a count, such as a sum of weights that were looked up."""
    node = graph.producer[value.id]
    while len(node.inputs) == 1 and ops.short_name(node.op) != "sum":  # a cast, or an epsilon
        node = graph.producer[node.inputs[0].id]
    steps: list[Node] = []
    while len(node.inputs) == 1:
        steps.insert(0, node)
        node = graph.producer[node.inputs[0].id]
    others = [step for step in steps if not step.is_view and ops.short_name(step.op) not in _CARRIERS | {"sum"}]
    if node.op not in ("input", "constant") or not steps or steps[-1].outputs[0].numel != 1 or len(others) > 1:
        return None
    if others and ops.short_name(others[0].op) not in ops.COMPARISONS:
        return None
    return Count(node, tuple(steps), others[0] if others else None)


def is_uneven(graph: Graph, count: Count, dim: int, ranks: int) -> bool:
    """Whether the ranks' counts differ on the captured batch, where the graph has it."""
    source = count.source
    whole = graph.tensors.get(source.id)
    if source.op == "constant":
        whole = from_bytes(graph.constants[source.id], source.shape, torch_dtype(source.dtype))
    if whole is None:
        return False
    # The graph's sizes are those of the whole batch, so each rank's samples are repeated to fill it.
    totals = []
    for part in whole.cpu().chunk(ranks, dim):
        tensor = torch.cat([part] * ranks, dim)
        for step in count.steps:
            (tensor,) = call_torch(step.op, {key: bind(arg, [tensor], part.device) for key, arg in step.args.items()})
        totals.append(tensor.item())
    return len(set(totals)) > 1
