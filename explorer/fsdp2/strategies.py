"""Each node's strategy under a stock layout. There is nothing to choose: every op runs on the shards that reach it."""

from collections.abc import Callable, Hashable, Mapping

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.resolve import ResolvedRecipe
from explorer.fsdp2.structure import ModelStructure
from explorer.fsdp2.tensor_parallel.styles import TensorParallel
from explorer.graph import Node, ops
from explorer.hardware import Cluster
from explorer.plan.pins import Pin
from explorer.sharding.context import with_gathered_keys
from explorer.sharding.layout import Layout, Mesh, ranks
from explorer.sharding.signature import Signature
from explorer.sharding.strategy import Choice, Partial, Split, Strategy, strategy_for

_WORTH_SPLITTING = 2**14  # elements, for a tensor that has lost its batch dim


def strategies_of(resolved: ResolvedRecipe, cluster: Cluster, pins: Mapping[int, tuple[Pin, ...]]) -> list[Strategy]:
    model, mesh, tp = resolved.model, cluster.shape, resolved.tensor_parallel
    dims, batch = model.dims, batch_choices(model)
    tensor: list[Choice] = _on_graph(tp, model) if tp else [None] * len(batch)
    if tp and resolved.recipe.expert_axis:
        tensor = _around_experts(resolved, tp, tensor)
    known = _known_strategies(
        model,
        mesh,
        resolved.batch_axes,
        resolved.tensor_axis,
        resolved.expert_axes,
        resolved.context_axis,
        resolved.recipe.context,
        bool(resolved.recipe.expert_axis),
    )
    context = (
        _context_choices(model, resolved.recipe.context) if resolved.context_axis is not None else [None] * len(batch)
    )
    experts = _expert_choices(model) if resolved.expert_axes else [None] * len(batch)
    keys = list(zip(dims.forms, batch, tensor, experts, context, strict=True))

    def by_axis(node: Node) -> list[Choice]:
        choices = [batch[node.id] if axis in resolved.batch_axes else None for axis in range(len(mesh))]
        if resolved.tensor_axis is not None:
            choices[resolved.tensor_axis] = tensor[node.id]
        if resolved.context_axis is not None:
            choices[resolved.context_axis] = context[node.id]
        for split in (tensor[node.id] if resolved.recipe.expert_axis else None, context[node.id]):
            if isinstance(split, Split):  # axes that share a factor must cut it into the same pieces
                choices = [split if isinstance(c, Split) and c.factor == split.factor else c for c in choices]
        for axis in resolved.expert_axes if experts[node.id] else ():
            choices[axis] = experts[node.id]
        return choices

    def unpinned(node: Node) -> Strategy:
        if node.op not in ops.ATTENTIONS:
            return strategy_for(node, dims.signatures[node.id], by_axis(node), mesh)
        # An all-to-all shares out the heads that tensor parallelism has left to a rank.
        first = resolved.tensor_axis or 0 if resolved.recipe.context == "all_to_all" else 0
        strategy = strategy_for(node, dims.signatures[node.id], by_axis(node), mesh, first)
        return strategy if resolved.recipe.context == "ring" else with_gathered_keys(node, strategy)

    strategies: list[Strategy] = []
    strategy: Strategy | None
    for node in model.graph.nodes:
        if node.op == "parameter":
            strategy = Strategy((), (weight_layout(resolved, node, mesh, resolved.shard, pins.get(node.id, ())),))
        elif node.op == "gradient":
            strategy = Strategy(strategies[node.args["target"]].outputs, ())
        elif node.id in pins:
            strategy = _pinned(node, dims.signatures[node.id], by_axis(node), pins[node.id], cluster)
        elif (strategy := known.get(key := keys[node.id])) is None:
            strategy = known[key] = unpinned(node)
        strategies.append(strategy)
    return strategies


@cached()
def _known_strategies(model: ModelStructure, mesh: Mesh, *axes: Hashable) -> dict[Hashable, Strategy]:
    """For one use of the axes: by a node's form, and what each kind of axis does there."""
    return {}


@cached()
def _expert_choices(model: ModelStructure) -> list[Choice]:
    """What an axis that splits the experts does at each node that has them."""
    dims = model.dims
    factors = ((node, dims.factor(node, dims.experts)) for node in model.graph.nodes)
    return [Split(factor, dims.signatures[node.id].sizes[factor]) if factor else None for node, factor in factors]


def weight_layout(
    resolved: ResolvedRecipe, weight: Node, mesh: Mesh, shard: tuple[int, ...] = (), pins: tuple[Pin, ...] = ()
) -> Layout:
    """FSDP shards a weight after tensor and expert parallelism have made their own cuts. It can't shard a scalar."""
    cuts: dict[int, int | None] = {}
    if resolved.tensor_parallel and resolved.tensor_axis is not None:
        cuts[resolved.tensor_axis] = resolved.tensor_parallel.weight_dims.get(weight.id)
    sharded, dims = sharded_dim(resolved, weight, mesh), resolved.model.dims
    if resolved.tensor_axis is not None and resolved.recipe.expert_tensor_parallel:
        if factor := dims.factor(weight, resolved.model.expert_features):
            cuts[resolved.tensor_axis] = dims.signatures[weight.id].outputs[0].index(factor)
    if resolved.expert_axes and (factor := dims.factor(weight, dims.experts)):
        cuts = {axis: dim for axis, dim in cuts.items() if axis not in resolved.expert_axes}  # for their order
        cuts |= dict.fromkeys(resolved.expert_axes, dims.signatures[weight.id].outputs[0].index(factor))
    cuts |= dict.fromkeys((axis for axis in shard if weight.shape and axis not in cuts), sharded)
    cuts |= {pin.axis: None if pin.placement == "R" else int(pin.placement[2:-1]) for pin in pins if mesh[pin.axis] > 1}
    result = Layout.replicated(len(weight.shape))
    for axis, dim in cuts.items():
        if dim is not None:
            result = result.with_dim(dim, (*result.dims[dim], axis), 1, weight.shape[dim], mesh)
    return result


def sharded_dim(resolved: ResolvedRecipe, weight: Node, mesh: Mesh) -> int:
    """The first, but for experts that the ranks don't divide: each rank would be padded to a whole expert."""
    dims = resolved.model.dims
    if not dims.factor(weight, dims.experts):
        return 0
    shards = ranks([axis for axis in resolved.shard if axis not in resolved.expert_axes], mesh)
    sizes = -(-weight.shape[0] // ranks(resolved.expert_axes, mesh)), *weight.shape[1:]
    return next((dim for dim, size in enumerate(sizes) if size % shards == 0), 0)


def _pinned(
    node: Node, signature: Signature, choices: list[Choice], pins: tuple[Pin, ...], cluster: Cluster
) -> Strategy:
    others = [None, *(Split(*item) for item in signature.sizes.items()), *map(Partial, signature.linear)]
    for pin in (pin for pin in pins if cluster.shape[pin.axis] > 1):
        for choice in [choices[pin.axis], *others]:
            choices[pin.axis] = choice
            if strategy_for(node, signature, choices, cluster.shape).outputs[0].placement(pin.axis) == pin.placement:
                break
        else:
            raise ExplorerError(
                f"the pin {pin.glob!r} can't hold: {node.name} {list(node.shape)} can't be {pin.placement} on "
                f"{cluster.axis_names[pin.axis]!r}. Drop it, or use 'R'."
            )
    return strategy_for(node, signature, choices, cluster.shape)


def _passing(node: Node, signature: Signature, partial: set[int]) -> Partial | None:
    """A backward op is linear in its gradient, so ranks that each hold a term of that hold a term of its result."""
    held = {index for index, value in enumerate(node.inputs) if value.id in partial}
    if not held or not node.is_op:
        return None
    linear = list(signature.linear)
    if node.op == ops.MATMUL and len(node.inputs) == 2:
        linear += [(0,), (1,)]
    elif ops.is_built_in(node.op) and "backward" in node.op and next(iter(node.args)).startswith("grad"):
        linear.append((0,))
    elif ops.short_name(node.op) == "index_put" and node.args["accumulate"]:
        linear.append((0, len(node.inputs) - 1))
    return next((Partial(inputs) for inputs in linear if held.issubset(inputs)), None)


def _summed(node: Node, signature: Signature, choice: Choice) -> list[int]:
    """The outputs that are partial sums."""
    if choice is None or (isinstance(choice, Split) and choice.factor in signature.exchanged):
        return []
    terms = zip(node.outputs, signature.outputs, strict=True)
    return [value.id for value, term in terms if isinstance(choice, Partial) or choice.factor not in term]


def _with_partials(model: ModelStructure, split_of: Callable[[Node], Choice]) -> list[Choice]:
    """What an axis does at each node. A backward op that it does not split passes on the partial sums that reach it."""
    choices: list[Choice] = []
    partial: set[int] = set()
    for node in model.graph.nodes:
        signature, choice = model.dims.signatures[node.id], split_of(node)
        if node.phase == "backward":
            choice = choice or _passing(node, signature, partial)
            partial.update(_summed(node, signature, choice))
        choices.append(choice)
    return choices


@cached()
def batch_choices(model: ModelStructure) -> list[Choice]:
    """What an axis that splits the batch does at each node."""
    graph, dims = model.graph, model.dims
    stand_ins: dict[int, int] = {}

    def split_of(node: Node) -> Choice:
        signature = dims.signatures[node.id]
        if node.op == "input":
            dim = graph.inputs[node.name].batch_dim
            factor = None if dim is None else signature.outputs[0][dim]
        else:
            factor = dims.factor(node, dims.batch)
        if factor:
            size = signature.sizes[factor]
            return Split(factor, dims.batch_size if size % dims.batch_size == 0 and dims.batch_size > 1 else size)
        is_mixed = (node.id if node.phase == "forward" else node.origin) in model.mixed and node.is_op
        return _without_batch(model, node, stand_ins) if is_mixed else None

    return _with_partials(model, split_of)


@cached()
def _context_choices(model: ModelStructure, context: str) -> list[Choice]:
    """What an axis that splits the sequence does at each node. Each rank is given whole rows.

    Rows that are flattened into tokens are split as tokens. The reshape itself can split only their features.
    """
    dims = model.dims

    def split_of(node: Node) -> Choice:
        signature = dims.signatures[node.id]
        factor, of_batch = dims.factor(node, model.sequences), dims.factor(node, dims.batch)
        if not node.is_op:
            return None
        if node.op in ops.ATTENTIONS and (context == "all_to_all" or "sequence" not in signature.sizes):
            factor = "heads" if "heads" in signature.sizes else None
        elif not factor and of_batch and signature.sizes[of_batch] > dims.batch_size:
            factor = of_batch
        elif not factor and of_batch and node.op == ops.RESHAPE and "float" in node.dtype and len(node.shape) > 1:
            factor = signature.outputs[0][-1]
        return Split(factor, signature.sizes[factor]) if factor else None

    return _with_partials(model, split_of)


def _without_batch(model: ModelStructure, node: Node, stand_ins: dict[int, int]) -> Choice:
    """Where samples are mixed, as in a sort of the whole batch, some other dim shares out the work."""
    signature, classes = model.dims.signatures[node.id], model.dims.of_factor[node.id]
    kept = [f for f in signature.outputs[0] if f and f not in signature.exchanged]
    if not kept or node.outputs[0].numel < _WORTH_SPLITTING or "float" not in node.dtype:
        return None
    factor = next((f for f in kept if classes[f] in stand_ins), max(kept, key=signature.sizes.__getitem__))
    stand_ins.setdefault(classes[factor], node.id)
    return Split(factor, signature.sizes[factor])


def _on_graph(tp: TensorParallel, model: ModelStructure) -> list[Choice]:
    """What the tensor axis does at each node, where the loss may have been chunked since the layers were split."""
    if model is tp.model:
        return _tensor_choices(tp)
    by_name = {node.name: choice for node, choice in zip(tp.model.graph.nodes, _tensor_choices(tp), strict=True)}

    def choice(node: Node) -> Choice:
        if node.op not in ops.CHUNKED_LOSSES:
            return by_name.get(node.name)
        is_split = tp.weight_dims.get(model.graph.producer[node.operand("weight").id].id) == node.args["transposed"]
        return Split("classes", model.dims.signatures[node.id].sizes["classes"]) if is_split else None

    return list(map(choice, model.graph.nodes))


def _around_experts(resolved: ResolvedRecipe, tp: TensorParallel, layers: list[Choice]) -> list[Choice]:
    """What the tensor axis does in a mixture, as in Megatron: all that its `layers` leave whole is split by token.

    Where it splits the experts' features, each of its ranks sends them its part of every row.
    """
    model, dims = resolved.model, resolved.model.dims
    features = model.expert_features if resolved.recipe.expert_tensor_parallel else set()
    by_token, split_layers = _context_choices(model, "all_to_all"), {layer.node.name for layer in tp.layers}
    widths = {node.shape[-1] for node in model.graph.nodes if node.op == ops.DISPATCH and node.shape[-1] > 1}

    def between_layers(node: Node) -> Choice:
        split, signature = by_token[node.id], dims.signatures[node.id]
        if node.op in ops.CONTRACTIONS and model.graph.nodes[node.origin or node.id].name in split_layers:
            return None
        if not (features and isinstance(split, Split) and dims.of_factor[node.id][split.factor] in dims.batch):
            return split if isinstance(split, Split) else None
        factor = signature.outputs[0][-1] if len(node.shape) > 1 and node.shape[-1] in widths else None
        return Split(factor, signature.sizes[factor]) if factor else None

    choices: list[Choice] = []
    downstream, partial = set[int](), set[int]()  # of a weight, so that masks and positions stay whole; and sums
    for node in model.graph.nodes:
        choice, signature = layers[node.id], dims.signatures[node.id]
        if node.op == "parameter" or node.phase == "backward" or any(v.id in downstream for v in node.inputs):
            downstream.update(value.id for value in node.outputs)
        if node.is_op and (factor := dims.factor(node, features)):
            choice = Split(factor, dims.pieces[dims.of_factor[node.id][factor]])
        elif node.is_op and choice is None and node.value.id in downstream:
            passing = _passing(node, signature, partial) if node.phase == "backward" else None
            is_sum = ops.short_name(node.op) == "add" and all(value.id in partial for value in node.inputs)
            choice = (is_sum and passing) or between_layers(node) or passing
        partial.update(_summed(node, signature, choice))
        choices.append(choice)
    return choices


def _is_of_weight(tp: TensorParallel, node: Node) -> bool:
    """Of a layer's two backward ops, the one for its weight's gradient reads the layer's input and not the weight."""
    layer, graph = tp.model.layer_of[node.origin or 0], tp.model.graph
    sources = (graph.producer[value.id] for value in node.inputs)
    return all(layer.weight.outputs[0] not in (*source.outputs, *source.inputs[: source.is_view]) for source in sources)


@cached()
def _tensor_choices(tp: TensorParallel) -> list[Choice]:
    """What the tensor axis does at each node."""
    dims, choices = tp.model.dims, []
    company = {column: len(entry.columns) for entry in tp.entries for column in entry.columns}
    missing: dict[int, int] = {}  # for a sum of column layers' input gradients: how many more it waits for
    partial: set[int] = set()  # gradients of the weights of norms
    on_sequence: set[int] = set()  # gradients that a rank has a part of
    of_weights: dict[int, int] = {}  # for the gradient of a split weight, the class of dims that is split
    for node in tp.model.graph.nodes:
        signature = dims.signatures[node.id]
        choice: Choice = tp.split_of(node) if node.is_op else None
        if node.phase == "backward" and node.is_op:
            carried = {of_weights[value.id] for value in node.inputs if value.id in of_weights}
            if factor := dims.factor(node, carried):
                choice = Split(factor, tp.ranks)
            elif ops.short_name(node.op) == "add" and len(node.inputs) == 2:
                # Which node an accumulation of gradients is filed under says nothing of its layout.
                if waiting := [missing[value.id] for value in node.inputs if missing.get(value.id)]:
                    choice = Partial((0, 1))
                    missing[node.outputs[0].id] = min(waiting) - (len(waiting) - 1)
                elif any(value.id in on_sequence for value in node.inputs) and len(node.shape) == 3:
                    choice = Split(signature.outputs[0][tp.sequence_dim] or "", tp.ranks)
            choice = choice or _passing(node, signature, partial)
            summed = _summed(node, signature, choice)
            if node.op == ops.MATMUL and node.origin in tp.columns:
                missing.update(dict.fromkeys(summed, company.get(tp.columns[node.origin].path, 1) - 1))
            elif node.outputs[0].id not in missing:
                partial.update(summed)
            if (
                isinstance(choice, Split)
                and (dim_class := dims.of_factor[node.id].get(choice.factor, -1)) not in tp.local
            ):
                parts = [value.id for value in node.outputs if value.id not in summed]
                if carried or (node.op in ops.CONTRACTIONS and _is_of_weight(tp, node)):
                    of_weights.update(dict.fromkeys(parts, dim_class))
                elif node.op not in ops.CONTRACTIONS:
                    on_sequence.update(parts)
        choices.append(choice)
    return choices
