"""Hand-written layouts, as restrictions of the search. What a recipe leaves open, the solver fills in."""

from collections.abc import Collection

from explorer.errors import ExplorerError
from explorer.graph import Graph, Node, ops
from explorer.sharding.layout import Layout, Mesh
from explorer.solver.groups import Colour, Grouping
from explorer.solver.options import Option, narrowed

RECIPES = ("ddp", "fsdp", "hsdp", "fsdp+tp")


def restrict(
    recipe: str, grouping: Grouping, options: list[list[Option]], mesh: Mesh, pinned: Collection[int]
) -> list[list[Option]]:
    if recipe == "hsdp" and len(mesh) < 2:
        raise ExplorerError("'hsdp' replicates on the first axis and shards on the others. Add an axis, or use 'fsdp'.")
    tensor_axis = len(mesh) - 1 if recipe == "fsdp+tp" and mesh[-1] > 1 else None
    data_axes = [axis for axis, size in enumerate(mesh) if size > 1 and axis != tensor_axis]
    shard_axes = [] if recipe == "ddp" else [axis for axis in data_axes if axis or recipe != "hsdp"]
    split_dim = {} if tensor_axis is None else _megatron(grouping)

    def stored(node: Node) -> Layout:
        """FSDP shards the first dim, after tensor parallelism has made its own cut."""
        layout = Layout.replicated(len(node.shape))
        cuts = [(split_dim[node.id], tensor_axis)] if node.id in split_dim else []
        if splittable := [dim for dim, size in enumerate(node.shape) if size > 1]:
            cuts += [(splittable[0], axis) for axis in shard_axes]
        for dim, axis in cuts:
            layout = layout.with_dim(dim, (*layout.dims[dim], axis or 0), 1, node.shape[dim], mesh)
        return layout

    def uses_weights_as_stored(option: Option) -> bool:
        for node in option.group.nodes:
            for value, layout in zip(node.inputs, option.strategies[node.id].inputs, strict=True):
                source = grouping.twin[grouping.graph.producer[value.id].id]
                if source in split_dim and tensor_axis not in layout.dims[split_dim[source]]:
                    return False
        return True

    def data_parallel(option: Option) -> bool:
        """A group with no batch dim works on whole weights, or on their gradients' partial sums."""
        if any(colour.is_batch for colour in option.group.colours):
            return all(option.splits_batch(axis) for axis in data_axes)
        return option.group.nodes[0].phase == "backward" or not any(
            isinstance(option.picks[a], Colour) for a in data_axes
        )

    result = []
    for found in options:
        node = found[0].group.nodes[0]
        if node.op == "parameter":
            layout = stored(node)
            found = narrowed(found, lambda option: option.strategies[node.id].outputs[0] == layout)  # noqa: B023
        elif not any(member.id in pinned for member in found[0].group.nodes):
            found = narrowed(found, data_parallel)
            if tensor_axis is not None:  # its ranks all see the same samples
                found = narrowed(narrowed(found, lambda o: not o.splits_batch(len(mesh) - 1)), uses_weights_as_stored)
        result.append(found)
    return result


def _megatron(grouping: Grouping) -> dict[int, int]:
    """The dim that the tensor axis splits, by parameter.

    A layer is split by columns, unless its input comes from one that was: then it is split by rows, which ends the
    pair. Embeddings are split by vocabulary.
    """
    graph = grouping.graph
    split_dim: dict[int, int] = {}
    by_columns: set[int] = set()  # values
    for node in graph.nodes:
        if node.phase == "backward":
            break
        weights = {
            i: p for i, value in enumerate(node.inputs) if (p := _parameter(graph, grouping, value.id)) is not None
        }
        inherited = any(value.id in by_columns for value in node.inputs)
        if node.op == "explorer.embedding" and 0 in weights:
            split_dim.setdefault(weights[0], 0)
        elif node.op == ops.MATMUL and weights.keys() & {0, 1}:
            signature = grouping.signatures[grouping.twin[node.id]]
            index = min(weights)
            mine, other, out = signature.inputs[index], signature.inputs[1 - index], signature.outputs[0]
            wanted = [f for f in mine if f and (f in other and f not in out if inherited else f not in other)]
            for i, parameter in weights.items():
                if wanted and wanted[0] in signature.inputs[i]:
                    split_dim.setdefault(parameter, signature.inputs[i].index(wanted[0]))
            if not inherited:
                by_columns.add(node.outputs[0].id)
        # A norm needs whole rows, so the pair can not go on through it.
        elif inherited and "norm" not in node.op:
            by_columns.update(value.id for value in node.outputs)
    return split_dim


def _parameter(graph: Graph, grouping: Grouping, value: int) -> int | None:
    source = graph.producer[value]
    return grouping.twin[source.id] if source.op == "parameter" else None
