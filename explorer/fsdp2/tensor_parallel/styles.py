"""What `parallelize_module` does with a style for each module: where tensors are split, and where they are joined."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from explorer.fsdp2.structure import Layer, ModelStructure
from explorer.fsdp2.tensor_parallel.regions import region_of
from explorer.graph import Node, Value, ops
from explorer.graph.module_tree import enclosing, lineage
from explorer.graph.modules import Resize
from explorer.sharding.strategy import Split


class Unsplittable(Exception):
    """Stock PyTorch would fail, or compute something else."""


class SharedInput(NamedTuple):
    """An argument that becomes one DTensor for the column layers under a module, so that they share its collectives."""

    module: str
    slot: str
    value: Value
    columns: tuple[str, ...]


class TensorParallel:
    """A style for each split module, and what follows from those.

    Every "column" must be one whose region has no obstacle.

    Attributes:
        local: The pieces of each class of dims that stays split between layers.
        norms: The modules that apply their weights to a rank's heads, each with the dim of those.
        scopes: The modules inside which the sequence is split, each with the slot in which it arrives.
        on_sequence: The nodes, and `sequence_values` the values, of which a rank has a part of the sequence.
        exits: The slots in which scopes return a sequence that must be gathered.
    """

    def __init__(self, model: ModelStructure, styles: Mapping[str, str], ranks: int) -> None:
        self.model, self.styles, self.ranks = model, dict(styles), ranks
        self.layers = [layer for path, layer in model.layers.items() if path in styles]
        self.columns = {layer.node.id: layer for layer in self.layers if styles[layer.path] != "row"}
        regions = [region_of(model, layer) for layer in self.layers if styles[layer.path] == "column"]
        self.local = {region.dim_class: region.pieces for region in regions}
        self.norms = {path: dim for region in regions for path, dim in region.norms.items()}
        self.weight_dims: dict[int, int] = {}
        for layer in self.layers:
            self.weight_dims[layer.weight.id] = layer.dim(styles[layer.path])
            if layer.bias and styles[layer.path] != "row":
                self.weight_dims[layer.bias.id] = 0
        self.sequence_dim = 1
        self.scopes: dict[str, str] = {}
        self.on_sequence: dict[int, str] = {}  # each node's factor
        self.sequence_values: dict[int, int] = {}  # each value's dim
        self.exits: dict[str, str] = {}
        self.entries: list[SharedInput] = []

    def _cut(self, layer: Layer, node: Node) -> Split | None:
        """How a split layer's op, or one of its two gradients, is cut."""
        dims, weight, dim = self.model.dims, layer.weight.outputs[0], self.weight_dims[layer.weight.id]
        factors = [
            factor for factor, dim_class in dims.of_factor[node.id].items() if dim_class == dims.of_dim(weight, dim)
        ]
        if len(factors) > 1:  # a square weight on a residual stream; a linear layer's gradients keep its letters
            factors = [dims.signatures[layer.node.id].inputs[layer.node.inputs.index(weight)][dim] or ""]
        return Split(factors[0], self.ranks) if factors else None

    def has_local_input(self, layer: Layer) -> bool:
        return self.model.dims.of_dim(layer.weight.outputs[0], 1 - layer.out_dim) in self.local

    def ends_in_loss(self, layer: Layer) -> bool:
        return self.styles[layer.path] == "column" and region_of(self.model, layer).ends_in_loss

    def find_entries(self) -> None:
        readers: dict[Value, list[Layer]] = defaultdict(list)
        for layer in self.columns.values():
            if not layer.is_embedding:
                readers[layer.operand].append(layer)
        for value, layers in readers.items():
            is_split = value.id in self.sequence_values
            entry = self._entry(value, layers) if is_split or len(layers) > 1 else None
            if is_split and (entry is None or (len(layers) > 1 and len(self.model.tree.users(value.id)) > len(layers))):
                names = ", ".join(repr(layer.path) for layer in layers)
                raise Unsplittable(f"no module takes the input of {names} for them alone, to gather its sequence once")
            self.entries += [entry] if entry else []

    def _entry(self, value: Value, layers: list[Layer]) -> SharedInput | None:
        tree, shared = self.model.tree, None
        for path in lineage(layers[0].path):
            if not path or path in self.scopes:
                break
            if (call := tree.call(path)) is None or call.writes_input:
                continue
            inside = {n.id for n in tree.users(value.id) if n.outputs and call.start <= n.outputs[0].id < call.stop}
            slots = [slot for slot, given in call.inputs.items() if given == value.id]
            if (
                len(slots) == 1
                and inside == {layer.node.id for layer in layers}
                and value.id not in call.outputs.values()
            ):
                shared = SharedInput(path, slots[0], value, tuple(layer.path for layer in layers))
        return shared

    def scope_source(self, scope: str) -> Node:
        return self.model.graph.producer[self.model.tree.modules[scope].calls[0].inputs[self.scopes[scope]]]

    def arrives_split(self, scope: str) -> bool:
        """Whether the scope's argument is a part of the sequence already."""
        source = self.scope_source(scope)
        before = enclosing(source.module, self.scopes)
        if before is not None:
            return before not in self.exits
        return self.feeds_a_scope(source)

    def feeds_a_scope(self, node: Node) -> bool:
        """Whether this is a row layer outside the scopes whose result goes to one of them and nowhere else."""
        layer, tree = self.model.layer_of.get(node.id), self.model.tree
        if layer is None or self.styles.get(layer.path) != "row" or enclosing(layer.path, self.scopes) is not None:
            return False
        value = node.outputs[0].id
        takers = {enclosing(user.module, self.scopes) if user.is_op else None for user in tree.users(value)}
        return len(takers) == 1 and None not in takers and value in self.sequence_values and layer.has_torch_style

    def resizes(self) -> list[Resize]:
        """The sizes that the model's own code would see. A DTensor has its whole size."""
        resizes = []
        for scope, slot in self.scopes.items():
            if not self.arrives_split(scope) or self.feeds_a_scope(self.scope_source(scope)):
                resizes.append(Resize(scope, "input", slot, self.sequence_dim, self.ranks, False))
        resizes += [
            Resize(scope, "output", slot, self.sequence_dim, self.ranks, True) for scope, slot in self.exits.items()
        ]
        for entry in self.entries:
            if entry.value.id in self.sequence_values:
                resizes.append(Resize(entry.module, "input", entry.slot, self.sequence_dim, self.ranks, True))
        for layer in self.layers:
            if self.styles[layer.path] == "column" and not self.ends_in_loss(layer):
                resizes.append(Resize(layer.path, "output", "0", -1, self.ranks, False))
            elif self.styles[layer.path] == "row" and not layer.is_embedding:
                if self.has_local_input(layer):
                    resizes.append(Resize(layer.path, "input", "0", -1, self.ranks, True))
                if enclosing(layer.path, self.scopes) is not None:
                    resizes.append(Resize(layer.path, "output", "0", self.sequence_dim, self.ranks, False))
        return resizes

    def split_of(self, node: Node) -> Split | None:
        """How a node of either pass is cut, by its own dims and by the forward node that it belongs to."""
        dims = self.model.dims
        forward = node.id if node.phase == "forward" else node.origin
        layer = self.model.layer_of.get(-1 if forward is None else forward)
        if node.op == ops.EMBEDDING_BACKWARD and layer and self.styles.get(layer.path) == "row":
            return None  # DTensor makes the whole table's gradient on every rank
        if layer and layer.path in self.styles and node.op in ops.CONTRACTIONS:
            return self._cut(layer, node)
        if factor := dims.factor(node, self.local):
            return Split(factor, self.local[dims.of_factor[node.id][factor]])
        if forward in self.on_sequence:
            dim_class = dims.of_factor[forward][self.on_sequence[forward]]
            if factor := dims.factor(node, {dim_class}):
                return Split(factor, self.ranks)
        return None
