"""Following the batch through a graph: where its rows are in each result, and whether any op mixed them."""

from collections.abc import Mapping
from typing import NamedTuple

from explorer.graph import Graph, Node
from explorer.sharding.rules.terms import dims_of
from explorer.sharding.signature import rule_for, signature_of


class Followed(NamedTuple):
    """`dim` has the batch's rows in their order, or is None. With `mixed`, an element depends on another row."""

    dim: int | None
    mixed: bool


def follow(graph: Graph, dims: Mapping[str, int]) -> dict[str, Followed]:
    """By the name of each output, given the batch dims of the inputs that have one."""
    where: dict[int, int] = {}  # by value
    mixed: set[int] = set()
    results = {}
    for node in graph.nodes:
        if node.op == "input" and node.name in dims:
            where[node.outputs[0].id] = dims[node.name]
        elif node.op in ("output", "loss"):
            results[node.name] = Followed(where.get(node.inputs[0].id), node.inputs[0].id in mixed)
        elif node.is_op and node.phase == "forward":
            paths = [_through(node, i, where[value.id]) for i, value in enumerate(node.inputs) if value.id in where]
            for index, output in enumerate(node.outputs):
                ends = {path[index] for path in paths}
                if kept := [end.dim for end in ends if end.dim is not None]:
                    where[output.id] = min(kept)
                if len(ends) > 1 or any(end.mixed for end in ends) or any(v.id in mixed for v in node.inputs):
                    mixed.add(output.id)
    return results


def _through(node: Node, index: int, dim: int) -> list[Followed]:
    """Where one dim of one input is in each of the node's outputs."""
    shape, signature = node.inputs[index].shape, signature_of(node)
    if factor := signature.inputs[index][dim]:
        exchanged = factor in signature.exchanged
        return [
            Followed(term.index(factor), exchanged) if factor in term else Followed(None, True)
            for term in signature.outputs
        ]
    along = [dims_of(node.args[key], len(shape)) for key in ("dim", "dims") if key in node.args]
    # With no rule to go by, an op is taken to work on each row unless it is told to work along them.
    leaves_it = shape[dim] == 1 or (rule_for(node.op) is None and not any(dim in each for each in along))
    return [
        Followed(dim, False) if leaves_it and output.shape[dim : dim + 1] == (shape[dim],) else Followed(None, True)
        for output in node.outputs
    ]
