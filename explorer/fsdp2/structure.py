"""A graph's modules as tensor parallelism sees them: the layers that it can split, and the norms among them."""

from functools import cached_property
from typing import NamedTuple

from explorer.caches import cached
from explorer.graph import Graph, Node, Value, ops
from explorer.graph.module_tree import ModuleTree
from explorer.sharding.dim_classes import GraphDims


class Layer(NamedTuple):
    """A module that is one matmul or lookup on its own weight. It sums over the weight's other dim.

    `out_dim` is 0 for nn.Linear, and 1 for an embedding and for a weight that is stored transposed.
    """

    path: str
    node: Node
    weight: Node
    bias: Node | None
    out_dim: int
    has_torch_style: bool

    @property
    def is_embedding(self) -> bool:
        return self.node.op == ops.EMBEDDING

    @property
    def operand(self) -> Value:
        return next(value for value in self.node.inputs if value is not self.weight.outputs[0])

    def dim(self, style: str) -> int:
        """The dim of the weight that this style splits."""
        return 1 - self.out_dim if style == "row" else self.out_dim


class ModelStructure:
    """What is known of a graph's modules, whatever the mesh."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tree, self.dims = graph, ModuleTree(graph), GraphDims(graph)
        layers = [layer for path in self.tree.modules if (layer := self._layer(path))]
        self.layers = {layer.path: layer for layer in sorted(layers, key=lambda layer: layer.node.id)}
        self.layer_of = {layer.node.id: layer for layer in layers}

    @cached_property
    def streams(self) -> set[int]:
        """The classes of the feature dims that blocks hand on."""
        results = (value for block in self.tree.blocks for value in self.tree.modules[block].calls[0].outputs.values())
        values = [self.graph.value(value) for value in results if value in self.graph.producer]
        return {self.dims.of_dim(value, -1) for value in values if value.shape}

    @cached_property
    def sequences(self) -> set[int]:
        """The classes of the dims, other than the batch, that layers treat one position at a time."""
        results = (layer.node.outputs[0] for layer in self.layers.values())
        return {
            self.dims.of_dim(y, dim) for y in results for dim in range(len(y.shape) - 1) if y.shape[dim] > 1
        } - self.dims.batch

    @cached_property
    def expert_features(self) -> set[int]:
        """The classes of the experts' hidden features: those of their weights that no dispatched row has."""
        routed = [node for node in self.tree.forward if node.is_routed]
        outside = {self.dims.of_dim(node.value, -1) for node in routed if node.op in (ops.DISPATCH, ops.COMBINE)}
        matmuls = (node for node in routed if node.op == ops.EXPERT_MATMUL)
        return {self.dims.of_dim(value, -1) for node in matmuls for value in (node.inputs[1], node.value)} - outside

    @cached_property
    def learned(self) -> set[int]:
        """The values of the forward that have a gradient to pass on."""
        targets = (self.graph.nodes[node.args["target"]] for node in self.graph.nodes if node.op == "gradient")
        learned = {node.value.id for node in (*targets, *self.graph.received)}
        for node in self.tree.forward:
            if any(value.id in learned for value in node.inputs):
                learned.update(value.id for value in node.outputs if "float" in value.dtype)
        return learned

    @cached_property
    def mixed(self) -> dict[int, Node]:
        """The forward's nodes that have lost the batch dim, and work on all samples together."""
        mixed: dict[int, Node] = {}
        values: set[int] = set()
        for node in self.tree.forward:
            if self.dims.factor(node, self.dims.batch) is None:
                floats = [value for value in node.inputs if "float" in value.dtype]
                classes = {self.dims.of_dim(value, dim) for value in floats for dim in range(len(value.shape))}
                if not classes.isdisjoint(self.dims.batch) or any(value.id in values for value in floats):
                    mixed[node.id] = node
                    values.update(value.id for value in node.outputs)
        return mixed

    def _layer(self, path: str) -> Layer | None:
        tree, graph = self.tree, self.graph
        if not path or tree.children[path] or not (call := tree.call(path)) or call.returned or "0" not in call.inputs:
            return None
        work = [node for node in tree.nodes(path) if node.op != ops.RESHAPE]
        own = {
            alias: graph.nodes[p.node]
            for n in tree.weights[path]
            for p in [graph.parameters[n]]
            for alias in (n, *p.aliases)
        }
        weight, bias = own.get(f"{path}.weight"), own.get(f"{path}.bias")
        if len(work) != 1 or weight is None or len(weight.shape) != 2 or len(tree.weights[path]) != 1 + bool(bias):
            return None
        (node,), base = work, tree.modules[path].base
        if node.op == ops.EMBEDDING and base == "embedding" and node.inputs[0] is weight.outputs[0]:
            return Layer(path, node, weight, None, 1, True)
        if node.op != ops.MATMUL or node.inputs[1:] != weight.outputs + (bias.outputs if bias else ()):
            return None
        signature = self.dims.signatures[node.id]
        if None in signature.inputs[1] or signature.outputs[0][-1] not in signature.inputs[1]:
            return None
        out_dim = signature.inputs[1].index(signature.outputs[0][-1])
        return Layer(path, node, weight, bias, out_dim, base == "linear" and out_dim == 0)

    def why_not_split(self, path: str, style: str, ranks: int) -> str | None:
        if (layer := self.layers.get(path)) is None:
            return "it is not a plain linear layer or embedding that is called once"
        if (size := layer.weight.shape[layer.dim(style)]) % ranks:
            return f"{ranks} ranks do not divide its {size} {'rows' if layer.is_embedding else 'features'}"
        if self.tree.modules[path].calls[0].overwritten:
            return "its result is changed in place, which autograd forbids on a DTensor's local part"
        for weight in filter(None, (layer.weight, layer.bias)):
            if others := [node for node in self.tree.weight_users(weight.name) if node.id not in self.layer_of]:
                return f"{weight.name!r} is also used at {others[0].source}"
        return None

    def norm_input(self, path: str) -> Value | None:
        """The argument of a module that SequenceParallel can run: one that reads only that and its own weights."""
        tree, graph, call = self.tree, self.graph, self.tree.call(path)
        if not path or call is None or tree.children[path] or call.overwritten or call.writes_input:
            return None
        if (
            list(call.inputs) != ["0"]
            or call.positional != 1
            or call.returned
            or call.inputs["0"] not in graph.producer
        ):
            return None
        weights = [graph.parameters[name] for name in tree.weights[path]]
        # It makes every weight that it touches trainable, and unties it.
        if not weights or any(weight.aliases or graph.training > weight.has_gradient for weight in weights):
            return None
        nodes, given = tree.nodes(path), graph.value(call.inputs["0"])
        own = {given, *(value for node in nodes for value in node.outputs)}
        own.update(graph.nodes[weight.node].outputs[0] for weight in weights)
        is_closed = all(
            node.inputs and own.issuperset(node.inputs) and node.op not in ops.CONTRACTIONS for node in nodes
        )
        is_private = all(user in nodes for name in tree.weights[path] for user in tree.weight_users(name))
        keeps_shape = (
            graph.value(call.outputs["0"]).shape == given.shape if call.outputs["0"] in graph.producer else False
        )
        return given if is_closed and is_private and keeps_shape else None


@cached()
def structure_of(graph: Graph) -> ModelStructure:
    return ModelStructure(graph)
