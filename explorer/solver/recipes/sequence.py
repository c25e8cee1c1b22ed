"""Sequence parallelism: inside some modules, each rank holds a part of the sequence wherever features are whole."""

from collections.abc import Collection

from explorer.graph import Node, ops
from explorer.solver.recipes.modules import enclosing
from explorer.solver.recipes.tensor_parallel import TensorParallel, Unsplittable


def split_sequence(plan: TensorParallel, scopes: Collection[str]) -> list[str]:
    """Fills in the plan's scopes, and returns the modules with weights that then see a part of the sequence."""
    tree = plan.model.tree
    norms: dict[str, None] = {}
    for scope in scopes:
        _enter(plan, scope)
        for node in tree.nodes(scope):
            layer = plan.model.layer_of.get(node.id)
            if layer and plan.styles.get(layer.path) == "row":
                value = tree.modules[layer.path].calls[0].outputs["0"]
                if node.outputs[0].id != value or len(node.shape) != 3 or layer.is_embedding:
                    raise Unsplittable(f"{layer.path!r} does not return a batch of sequences")
                plan.sequence_values[value] = plan.sequence_dim
            elif node.id not in plan.columns and any(value.id in plan.sequence_values for value in node.inputs):
                norms.update(dict.fromkeys(_follow(plan, node)))
    for scope in scopes:
        _leave(plan, scope)
    for path in norms:
        call = tree.call(path)
        own = all(
            user.module == path and user.id in plan.on_sequence
            for n in tree.weights[path]
            for user in tree.weight_users(n)
        )
        if not (call and own and list(call.inputs) == ["0"] and call.positional == 1 and call.returned == 0):
            raise Unsplittable(f"{path!r} is not a norm of one tensor that is called once")
        if plan.sequence_values.get(call.inputs["0"]) != plan.sequence_dim or call.overwritten or tree.children[path]:
            raise Unsplittable(f"{path!r} does not take the sequence as its block does")
    return list(norms)


def _enter(plan: TensorParallel, scope: str) -> None:
    graph, dims = plan.model.graph, plan.model.dims
    call = plan.model.tree.call(scope)
    for slot, given in call.inputs.items() if call and not call.writes_input else ():
        values = graph.producer[given].outputs if given in graph.producer else ()
        for value in values:
            if value.id == given and len(value.shape) == 3 and "float" in value.dtype:
                dim = 0 if dims.colour(value, 1) in dims.batch else 1
                if value.shape[dim] % plan.ranks or (plan.scopes and dim != plan.sequence_dim):
                    raise Unsplittable(f"{plan.ranks} ranks do not divide the sequence of {value.shape[dim]}")
                plan.sequence_dim, plan.scopes[scope], plan.sequence_values[given] = dim, slot, dim
                return
    raise Unsplittable(f"{scope!r} is not called once on a batch of sequences")


def _follow(plan: TensorParallel, node: Node) -> list[str]:
    """Run a node on a part of the sequence. Returns the modules whose weights it uses."""
    graph, signature = plan.model.graph, plan.model.dims.signatures[node.id]
    uses = list(zip(node.inputs, signature.inputs, strict=True))
    factors = {term[plan.sequence_values[value.id]] for value, term in uses if value.id in plan.sequence_values}
    factor = factors.pop()
    fits = factor and not factors and factor not in signature.exchanged and node.op not in ops.CONTRACTIONS
    if not fits or any(factor not in term for term in signature.outputs):
        raise Unsplittable(f"{ops.short_name(node.op)} at {node.source} can't work on a part of the sequence")
    owners = []
    for value, term in uses:
        source = graph.producer[value.id]
        if source.op == "parameter":
            # SequenceParallel makes every weight that it touches trainable.
            if source.module != node.module or graph.training > graph.parameters[source.name].has_gradient:
                raise Unsplittable(f"{source.name!r} is frozen, or is not the weight of a norm")
            owners.append(node.module)
        elif value.id not in plan.sequence_values:
            raise Unsplittable(f"{ops.short_name(node.op)} at {node.source} reads another tensor beside the sequence")
        elif factor not in term:
            raise Unsplittable(f"{ops.short_name(node.op)} at {node.source} mixes two sequences")
    plan.on_sequence[node.id] = factor or ""
    plan.sequence_values.update(
        (v.id, term.index(factor)) for v, term in zip(node.outputs, signature.outputs, strict=True)
    )
    return owners


def _leave(plan: TensorParallel, scope: str) -> None:
    """A result stays split if the next scope, or a column layer, is all that reads it."""
    tree = plan.model.tree
    call = tree.modules[scope].calls[0]
    slots = {value: slot for slot, value in call.outputs.items()}
    for node in tree.nodes(scope):
        for value in node.outputs:
            users = [n for n in tree.users(value.id) if not (n.outputs and n.outputs[0].id < call.stop)]
            if value.id not in plan.sequence_values or not users:
                continue
            if value.id not in slots or plan.sequence_values[value.id] != plan.sequence_dim or call.overwritten:
                raise Unsplittable(f"{scope!r} hands on a part of the sequence in a way that can't be gathered")
            takers = {enclosing(user.module, plan.scopes) if user.is_op else None for user in users}
            inputs = {None if s is None else tree.modules[s].calls[0].inputs[plan.scopes[s]] for s in takers}
            if inputs != {value.id} and not (len(users) == 1 and users[0].id in plan.columns):
                if (
                    any(user.id in plan.columns for user in users)
                    or plan.exits.setdefault(scope, slots[value.id]) != slots[value.id]
                ):
                    raise Unsplittable(f"{scope!r} hands its sequence on to several readers")
