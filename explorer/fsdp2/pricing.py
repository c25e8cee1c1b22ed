"""The program that stock PyTorch runs for a layout, and its time and memory."""

from collections.abc import Mapping
from itertools import pairwise

from explorer.caches import cached
from explorer.fsdp2.resolve import StockLayout
from explorer.fsdp2.schedule import stock_program
from explorer.fsdp2.strategies import strategies_of, weight_layout
from explorer.fsdp2.structure import Model
from explorer.fsdp2.units import Habits, Unit
from explorer.graph import Node, ops
from explorer.graph.module_tree import enclosing
from explorer.plan.candidate import Found
from explorer.plan.pins import Pin
from explorer.program.lowering import Decisions, lower
from explorer.program.pricing import Pricer
from explorer.program.simulator import simulate
from explorer.program.windows import Window, windows_of
from explorer.sharding.layout import Layout, Mesh
from explorer.sharding.strategy import Strategy

MIXING = "The batch can't stay split"
_MATMULS = (ops.MATMUL, "aten.convolution.default")


def priced(layout: StockLayout, pricer: Pricer, pins: Mapping[int, tuple[Pin, ...]]) -> Found:
    model, graph, tree = layout.model, pricer.graph, layout.model.tree
    spans = {path: tree.span(tree.modules[path].calls[0]) for path in layout.units}
    runs = [(tree.span(call), how) for path, how in layout.checkpoints.items() for call in tree.modules[path].calls]
    edges = (edge for span in [*spans.values(), *(span for span, _ in runs)] for edge in (span.start, span.stop))
    cuts = sorted({0, len(tree.forward), *edges})
    segment_at = {cut: index for index, cut in enumerate(cuts)}
    windows, kept = _windows(model, tuple(cuts))

    recomputed: set[int] = set()
    cached: dict[int, list[int]] = {}
    inside: set[tuple[int, int]] = set()
    for span, selective in runs:
        nodes, segment = tree.forward[span.start : span.stop], segment_at[span.start]
        saved = [node.id for node in _selected(nodes)] if selective else []
        if saved and any(value.id in model.learned for node in nodes for value in node.outputs):
            cached[segment] = saved
        recomputed.update({node.id for node in nodes}.difference(saved))
        inside.update((value.id, segment + 1) for node in nodes for value in node.outputs)
    # Autograd keeps the converted tensor that an op read. A checkpoint keeps only those that it was given.
    kept = kept - inside

    strategies = strategies_of(layout, pricer.cluster, pins)
    draft = lower(windows, Decisions(strategies, recomputed, kept), pricer)
    units = {"": Unit(0, max(len(cuts) - 2, 0), False, False)}
    for path in sorted(layout.units, key=lambda path: (spans[path].start, -spans[path].stop, path)):
        if span := spans[path]:
            start = tree.modules[path].calls[0].start
            inputs = (value for node in tree.nodes(path) for value in node.inputs if value.id < start)
            learns = any(v.id in model.learned and graph.producer[v.id].op != "parameter" for v in inputs)
            units[path] = Unit(segment_at[span.start], segment_at[span.stop] - 1, path in layout.resharded, learns)
    for name, parameter in graph.parameters.items():
        node = graph.nodes[parameter.node]
        units[enclosing(name, units) or ""].weights.append((node, weight_layout(layout, node, pricer.mesh)))
    detours = _detours(layout, strategies, pricer.mesh)
    habits = Habits(
        layout.data_axes, layout.tensor_axis, layout.is_ddp, cached, detours, _lingering(layout, strategies)
    )
    program = stock_program(draft, windows, list(units.values()), habits)
    expressible = not pins or strategies == strategies_of(layout, pricer.cluster, {})
    simulation = simulate(program, pricer.settings.grad_accum)
    return Found(
        program, simulation, None, layout.recipe if expressible else None, (*layout.notes, *_mixing_notes(layout))
    )


@cached()
def _windows(model: Model, cuts: tuple[int, ...]) -> tuple[list[Window], set[tuple[int, int]]]:
    """The windows of a forward that is cut at these positions, and each value that one of them reads."""
    windows = windows_of(model.graph, [model.tree.forward[start:stop] for start, stop in pairwise(cuts)] or [[]])
    return windows, {
        (value.id, i) for i, window in enumerate(windows) for node in window.nodes for value in node.inputs
    }


def _detours(layout: StockLayout, strategies: list[Strategy], mesh: Mesh) -> dict[int, tuple[int, Layout]]:
    """Where a block's result is gathered, its gradient is cut; and the block's last row layer gathers it again."""
    plan, graph, axis, found = layout.tensor_parallel, layout.model.graph, layout.tensor_axis, {}
    if plan is None or axis is None or not plan.exits:
        return {}
    rows = {layer.node.id for layer in plan.layers if layer.node.outputs[0].id in plan.sequence_values}
    for node in graph.nodes:
        if node.op == ops.MATMUL and node.origin in rows:
            gradient, dim = node.inputs[0], plan.sequence_dim
            source, whole = graph.producer[gradient.id], strategies[node.id].inputs[0]
            if len(gradient.shape) == 3 and strategies[source.id].outputs[source.outputs.index(gradient)] == whole:
                found[node.id] = 0, whole.with_dim(dim, (*whole.dims[dim], axis), 1, gradient.shape[dim], mesh)
    return found


def _lingering(layout: StockLayout, strategies: list[Strategy]) -> dict[int, int]:
    """`loss_parallel` takes the cross entropy's gradient in steps, which hold one more tensor of the logits' size."""
    graph = layout.model.graph
    return {
        node.id: graph.producer[graph.nodes[node.origin].inputs[0].id].id
        for node in (graph.nodes if layout.tensor_parallel else ())
        if node.origin is not None and layout.tensor_axis in strategies[node.id].exchange
    }


def _selected(nodes: list[Node]) -> list[Node]:
    """Attention and every second matmul, as in torchtitan."""
    return [node for node in nodes if node.op in _MATMULS][::2] + [node for node in nodes if node.op == ops.ATTENTION]


def _mixing_notes(layout: StockLayout) -> list[str]:
    if not layout.batch_axes or (node := next(iter(layout.model.mixed.values()), None)) is None:
        return []
    where = f"{ops.short_name(node.op)} at {node.source}"
    return [
        f"{MIXING} through {where}, so its gathers are priced. Stock PyTorch would "
        "run that on each rank's own samples: cheaper, and the same result only if samples do not affect each other."
    ]
