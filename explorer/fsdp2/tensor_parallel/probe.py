"""Checking that a model's own code does the right thing on local shards, by tracing it on them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.tensor_parallel.regions import region_of
from explorer.fsdp2.tensor_parallel.styles import TensorParallel
from explorer.graph import Graph, Node, Value, ops
from explorer.graph.module_tree import enclosing
from explorer.graph.modules import Resize
from explorer.sharding.layout import Shape
from explorer.sharding.strategy import strategy_for


@cached()
def why_not_local(tp: TensorParallel) -> str | None:
    """What goes wrong on local shards, if anything. A graph from a file has no code to run, and passes."""
    model, resizes = tp.model, tp.resizes()
    if model.graph.rerun is None or not resizes:
        return None
    skipped = _repeats(tp, resizes)
    try:
        local_graph = model.graph.rerun([r for r in resizes if enclosing(r.module, skipped) is None], skipped)
    except ExplorerError as error:
        return f"on a rank's share, {str(error).splitlines()[0]}"
    seen = defaultdict(set)
    for node in local_graph.nodes:
        shapes = (value.shape for value in node.inputs + node.outputs)
        seen[node.module, node.op, node.source].add(_work(local_graph, node, shapes))
    extra = _lines(local_graph) - _lines(model.graph)
    # A trace with no backward may differ by itself.
    if extra and (extra := extra - _lines(model.graph.rerun([], skipped))):
        _, op, source = min(extra)
        return f"on a rank's share, {ops.short_name(op)} at {source} runs as well"
    # A head's classes are split inside a DTensor, which has the whole shape.
    classes = {region_of(model, layer).dim_class for layer in tp.layers if tp.ends_in_loss(layer)}
    for node in model.tree.forward:
        # Whether a reshape needs a copy depends on the sizes. A wrong view shows in the op that reads it.
        if node.is_view or node.op == ops.CLONE or enclosing(node.module, skipped) is not None:
            continue
        if (node.id in model.layer_of and node.module in tp.styles) or model.dims.factor(node, classes):
            continue
        split, ran = tp.split_of(node), seen.get((node.module, node.op, node.source), ())
        strategy = strategy_for(node, model.dims.signatures[node.id], [split], (tp.ranks,))
        tensors = zip(node.inputs + node.outputs, strategy.inputs + strategy.outputs, strict=True)
        wanted = _work(model.graph, node, (layout.local_shape(value.shape, (tp.ranks,)) for value, layout in tensors))
        if (ran or split) and wanted not in ran:  # what only skipped blocks read is gone
            return f"on a rank's share, {ops.short_name(node.op)} at {node.source} computes something else"
    return None


def _lines(graph: Graph) -> set[tuple[str, str, str]]:
    """Which ops run where, less those that a resize is made of."""
    work = (node for node in graph.nodes if node.is_op and node.phase == "forward" and not node.is_view)
    return {(n.module, n.op, n.source) for n in work if ops.short_name(n.op) not in ("clone", "cat")}


def _work(graph: Graph, node: Node, shapes: Iterable[Shape]) -> Hashable:
    """With its numbers and constants, which the code may have made from a size, as in `torch.tensor(x.shape[-1])`."""
    numbers = tuple(repr(arg) for arg in node.args.values() if isinstance(arg, int | float | complex))
    return tuple(shapes), numbers, tuple(_constant(graph, value) for value in node.inputs)


def _constant(graph: Graph, value: Value) -> bytes | None:
    maker = graph.producer[value.id]
    while maker.is_view or maker.op == ops.CLONE:
        maker = graph.producer[maker.inputs[0].id]
    return graph.constants[maker.id] if maker.op == "constant" else None


def _repeats(tp: TensorParallel, resizes: list[Resize]) -> dict[str, str]:
    """Each block that is just like the one before it, to the first of those. One of them tells for all."""
    tree, forms = tp.model.tree, tp.model.dims.forms
    inside = defaultdict(list)
    blocks = dict.fromkeys(sorted(tree.blocks, key=lambda path: tree.modules[path].calls[0].start))
    for resize in resizes:
        if block := enclosing(resize.module, blocks):
            inside[block].append(resize._replace(module=resize.module[len(block) :]))
    skipped: dict[str, str] = {}
    first, first_print, stop = "", None, -1
    for block in blocks:
        span = tree.span(tree.modules[block].calls[0])
        fingerprint = tree.modules[block].kind, inside[block], [forms[node.id] for node in tree.nodes(block)]
        if fingerprint == first_print and span.start == stop:
            skipped[block] = first
        else:
            first, first_print = block, fingerprint
        stop = span.stop
    return skipped
