"""Whether the code that a layer's output features run through can work on a part of them, as far as the graph tells."""

import math
from dataclasses import dataclass, field

from explorer.caches import cached
from explorer.fsdp2.structure import Layer, ModelStructure
from explorer.graph import Node, ops

# Between a head and its loss, DTensor runs these on split classes. It mixes with no plain tensor but the labels.
_BEFORE_LOSS = {"to_copy", "clone", "reshape", "slice", "mul", "div", "tanh", "log_softmax", "pick"}


@dataclass
class SplitRegion:
    """What a layer's output features run through, until other layers sum over them or a loss picks from them.

    `norms` are modules that apply one weight to every part, as to each head, with the dim on which the parts arrive.
    """

    dim_class: int
    pieces: int = 0
    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    norms: dict[str, int] = field(default_factory=dict)
    ends_in_loss: bool = False
    obstacle: str | None = None


def region_of(model: ModelStructure, layer: Layer) -> SplitRegion:
    return _region(model, model.dims.of_dim(layer.weight.outputs[0], layer.out_dim))


@cached()
def _region(model: ModelStructure, dim_class: int) -> SplitRegion:
    _explore(model, region := SplitRegion(dim_class))
    return region


def _explore(model: ModelStructure, region: SplitRegion) -> None:
    graph, dims = model.graph, model.dims
    nodes: dict[int, Node] = {}
    for value, dim in dims.holders[region.dim_class]:
        source = graph.producer[value.id]
        users = model.tree.users(value.id)
        if source.op == "parameter" and all(user.id in model.layer_of for user in users):
            pass
        elif not source.is_op:
            region.obstacle = f"they meet {source.name!r}, which stays whole"
        elif dims.signatures[source.id].outputs[source.outputs.index(value)][dim] is None:
            region.obstacle = f"{ops.short_name(source.op)} at {source.source} makes them whole"
        else:
            nodes[source.id] = source
        for user in users:
            terms = [term for v, term in zip(user.inputs, dims.signatures[user.id].inputs, strict=True) if v is value]
            if not user.is_op:
                region.obstacle = "the model returns them"
            elif any(term[dim] is None for term in terms):
                region.obstacle = f"{ops.short_name(user.op)} at {user.source} needs them all"
            nodes[user.id] = user
        if region.obstacle:
            return
    region.ends_in_loss = any(node.op == ops.PICK for node in nodes.values())
    for node in sorted(nodes.values(), key=lambda node: node.id):
        region.obstacle = region.obstacle or _visit(model, region, node)
    if not region.obstacle and not region.rows and not region.ends_in_loss:
        region.obstacle = "no layer sums over them"


def _visit(model: ModelStructure, region: SplitRegion, node: Node) -> str | None:
    signature, where = model.dims.signatures[node.id], f"{ops.short_name(node.op)} at {node.source}"
    factors = [factor for factor, dim_class in model.dims.of_factor[node.id].items() if dim_class == region.dim_class]
    if len(factors) != 1:
        return f"{where} has them on two dims"
    region.pieces = math.gcd(region.pieces, signature.sizes[factors[0]])
    kept = all(factors[0] in term for term in signature.outputs)
    if layer := model.layer_of.get(node.id):
        if factors[0] not in signature.inputs[0 if layer.is_embedding else 1]:
            return f"{where} has them as its rows"
        (region.columns if kept else region.rows).append(layer.path)
        if kept and region.ends_in_loss and not layer.has_torch_style:
            return f"{layer.path!r} is not an nn.Linear"
    elif region.ends_in_loss:
        root, name = model.tree.call(""), ops.short_name(node.op)
        if root is None or node.outputs[0].id >= root.stop:
            return "the loss is taken outside the model"
        users = [user.op for user in model.tree.users(node.outputs[0].id)]
        plain = name != "log_softmax" or (len(node.shape) == 2 and users == [ops.PICK])
        if name not in _BEFORE_LOSS or len(node.inputs) != 1 + (name == "pick") or not plain:
            return f"{where} is more than a plain cross entropy"
    elif not kept or factors[0] in signature.exchanged:
        return f"{where} mixes them"
    elif any(v.id in model.learned and factors[0] not in t for v, t in zip(node.inputs, signature.inputs, strict=True)):
        # Each rank has only a term of that tensor's gradient, and on plain tensors nothing adds them up.
        given = model.norm_input(node.module)
        dims = [d for d in range(len(given.shape)) if model.dims.of_dim(given, d) == region.dim_class] if given else []
        if len(dims) != 1:
            return f"{where} applies one learned tensor to them all"
        region.norms[node.module] = dims[0]
    return None
