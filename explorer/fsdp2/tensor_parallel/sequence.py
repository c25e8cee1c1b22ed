"""Sequence parallelism: inside some modules, each rank holds a part of the sequence wherever features are whole."""

from collections.abc import Collection

from explorer.fsdp2.tensor_parallel.styles import TensorParallel, Unsplittable
from explorer.graph import Node, ops
from explorer.graph.module_tree import enclosing


def split_sequence(tp: TensorParallel, scopes: Collection[str]) -> list[str]:
    """Fills in the plan's scopes, and returns the modules with weights that then see a part of the sequence."""
    tree = tp.model.tree
    norms: dict[str, None] = {}
    for scope in scopes:
        _enter(tp, scope)
        for node in tree.nodes(scope):
            layer = tp.model.layer_of.get(node.id)
            if layer and tp.styles.get(layer.path) == "row":
                value = tree.modules[layer.path].calls[0].outputs["0"]
                if node.outputs[0].id != value or len(node.shape) != 3 or layer.is_embedding:
                    raise Unsplittable(f"{layer.path!r} does not return a batch of sequences")
                tp.sequence_values[value] = tp.sequence_dim
            elif node.id not in tp.columns and any(value.id in tp.sequence_values for value in node.inputs):
                norms.update(dict.fromkeys(_follow(tp, node)))
    for scope in scopes:
        _leave(tp, scope)
    for path in norms:
        given = tp.model.norm_input(path)
        if given is None or tp.sequence_values.get(given.id) != tp.sequence_dim:
            raise Unsplittable(f"{path!r} reads more than a part of the sequence and its own weights, or is frozen")
    return list(norms)


def _enter(tp: TensorParallel, scope: str) -> None:
    graph, dims = tp.model.graph, tp.model.dims
    call = tp.model.tree.call(scope)
    for slot, given in call.inputs.items() if call and not call.writes_input else ():
        values = graph.producer[given].outputs if given in graph.producer else ()
        for value in values:
            if value.id == given and len(value.shape) == 3 and "float" in value.dtype:
                dim = 0 if dims.of_dim(value, 1) in dims.batch else 1
                if value.shape[dim] % tp.ranks or (tp.scopes and dim != tp.sequence_dim):
                    raise Unsplittable(f"{tp.ranks} ranks do not divide the sequence of {value.shape[dim]}")
                tp.sequence_dim, tp.scopes[scope], tp.sequence_values[given] = dim, slot, dim
                return
    raise Unsplittable(f"{scope!r} is not called once on a batch of sequences")


def _follow(tp: TensorParallel, node: Node) -> list[str]:
    """Run a node on a part of the sequence. Returns its module if it reads anything else, which must be weights."""
    signature = tp.model.dims.signatures[node.id]
    uses = list(zip(node.inputs, signature.inputs, strict=True))
    factors = {term[tp.sequence_values[value.id]] for value, term in uses if value.id in tp.sequence_values}
    factor = factors.pop()
    fits = factor and not factors and factor not in signature.exchanged and node.op not in ops.CONTRACTIONS
    if not fits or any(factor not in term for term in signature.outputs):
        raise Unsplittable(f"{ops.short_name(node.op)} at {node.source} can't work on a part of the sequence")
    others = [term for value, term in uses if value.id not in tp.sequence_values]
    if any(factor in term for term in others):
        raise Unsplittable(f"{ops.short_name(node.op)} at {node.source} reads another tensor along the sequence")
    tp.on_sequence[node.id] = factor or ""
    tp.sequence_values.update(
        (v.id, term.index(factor)) for v, term in zip(node.outputs, signature.outputs, strict=True)
    )
    return [node.module] if others else []


def _leave(tp: TensorParallel, scope: str) -> None:
    """A result stays split if the next scope, or a column layer, is all that reads it."""
    tree = tp.model.tree
    call = tree.modules[scope].calls[0]
    slots = {value: slot for slot, value in call.outputs.items()}
    for node in tree.nodes(scope):
        for value in node.outputs:
            users = [n for n in tree.users(value.id) if not (n.outputs and n.outputs[0].id < call.stop)]
            if value.id not in tp.sequence_values or not users:
                continue
            if value.id not in slots or tp.sequence_values[value.id] != tp.sequence_dim or call.overwritten:
                raise Unsplittable(f"{scope!r} hands on a part of the sequence in a way that can't be gathered")
            takers = {enclosing(user.module, tp.scopes) if user.is_op else None for user in users}
            inputs = {None if s is None else tree.modules[s].calls[0].inputs[tp.scopes[s]] for s in takers}
            if inputs != {value.id} and not (len(users) == 1 and users[0].id in tp.columns):
                if (
                    any(user.id in tp.columns for user in users)
                    or tp.exits.setdefault(scope, slots[value.id]) != slots[value.id]
                ):
                    raise Unsplittable(f"{scope!r} hands its sequence on to several readers")
