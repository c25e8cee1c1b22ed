"""Which dims of a graph's tensors are the same dim of the data, such as the batch or one block's heads."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property

from explorer.graph import Graph, Node, Value
from explorer.sharding.signature import Signature, signature_of


class Dims:
    """Dims that an op's signature ties together have one colour, a number.

    Attributes:
        forms: For each node, a number that it shares with the nodes that shard alike.
        colours: For each node, the colour of each of its factors, the output's first.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.forms: list[int] = []
        self.signatures: list[Signature] = []
        self._first: dict[int, int] = {}  # each value's dims are numbered from here
        self._parents: list[int] = []
        known: dict[Hashable, tuple[int, Signature, dict[str, list[tuple[int, int]]]]] = {}
        anchors = []
        for node in graph.nodes:
            if (form := node.form()) not in known:
                signature = signature_of(node)
                known[form] = len(known), signature, _places(signature)
            number, signature, places = known[form]
            self.forms.append(number)
            self.signatures.append(signature)
            for value in node.outputs:
                self._first[value.id] = start = len(self._parents)
                self._parents += range(start, start + len(value.shape))
            starts = [self._first[value.id] for value in node.outputs + node.inputs]
            anchor = {}
            for factor, ((tensor, dim), *others) in places.items():
                anchor[factor] = root = self._root(starts[tensor] + dim)
                for tensor, dim in others:
                    other = self._root(starts[tensor] + dim)
                    root, later = min(root, other), max(root, other)
                    self._parents[later] = root
            anchors.append(anchor)
        self.colours = [{factor: self._root(dim) for factor, dim in anchor.items()} for anchor in anchors]
        batches = [
            (graph.nodes[i.node].outputs[0], i.batch_dim) for i in graph.inputs.values() if i.batch_dim is not None
        ]
        self.batch = {self.colour(value, dim) for value, dim in batches}
        self.batch_size = math.gcd(*(value.shape[dim] for value, dim in batches)) or 1

    def _root(self, dim: int) -> int:
        parents = self._parents
        while (parent := parents[dim]) != dim:
            parents[dim] = parents[parent]
            dim = parents[dim]
        return dim

    def colour(self, value: Value, dim: int) -> int:
        return self._root(self._first[value.id] + dim % len(value.shape))

    def factor(self, node: Node, colours: set[int] | dict[int, int]) -> str | None:
        """The node's first factor that has one of these colours."""
        for factor, colour in self.colours[node.id].items():
            if colour in colours:
                return factor
        return None

    @cached_property
    def holders(self) -> dict[int, list[tuple[Value, int]]]:
        """For each colour, the forward's values that have it, and on which dim."""
        found = defaultdict(list)
        for node in self.graph.nodes:
            if node.phase == "forward":
                for value in node.outputs:
                    for dim in range(len(value.shape)):
                        found[self.colour(value, dim)].append((value, dim))
        return found


def _places(signature: Signature) -> dict[str, list[tuple[int, int]]]:
    """Where each factor is, as a dim of one of the outputs and then the inputs."""
    places = defaultdict(list)
    for tensor, term in enumerate([*signature.outputs, *signature.inputs]):
        for dim, factor in enumerate(term):
            if factor:
                places[factor].append((tensor, dim))
    return places
