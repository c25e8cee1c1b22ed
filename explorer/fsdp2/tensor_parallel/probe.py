"""Checking that a model's own code does the right thing on local shards, by tracing it on them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.tensor_parallel.regions import region_of
from explorer.fsdp2.tensor_parallel.styles import TensorParallel
from explorer.graph import Node, ops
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
        seen[node.module, node.op, node.source].add(_work(node, (value.shape for value in node.inputs + node.outputs)))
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
        wanted = _work(node, (layout.local_shape(value.shape, (tp.ranks,)) for value, layout in tensors))
        if (ran or split) and wanted not in ran:  # what only skipped blocks read is gone
            return f"on a rank's share, {ops.short_name(node.op)} at {node.source} computes something else"
    return None


def _work(node: Node, shapes: Iterable[Shape]) -> Hashable:
    return tuple(shapes), tuple(repr(arg) for arg in node.args.values() if isinstance(arg, int | float))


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
