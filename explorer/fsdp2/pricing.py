"""The program that stock PyTorch runs for a layout, and its time and memory."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

from explorer.caches import cached
from explorer.fsdp2.resolve import ResolvedRecipe
from explorer.fsdp2.schedule import with_torch_schedule
from explorer.fsdp2.software import under_software
from explorer.fsdp2.strategies import strategies_of, weight_layout
from explorer.fsdp2.structure import ModelStructure
from explorer.fsdp2.units import TorchBehaviour, Unit
from explorer.graph import Node, ops
from explorer.graph.module_tree import enclosing
from explorer.hardware.compiled_memory import compiled_spans, recomputed_by_compiler
from explorer.notes import Note
from explorer.plan.candidate import Candidate
from explorer.plan.pins import Pin
from explorer.program.accumulation import conversions
from explorer.program.decisions import Decisions
from explorer.program.draft import Draft
from explorer.program.instructions import Compute, Program
from explorer.program.lowering import lower
from explorer.program.pricing import Pricer
from explorer.program.simulator import simulate
from explorer.program.windows import Window, windows_of
from explorer.sharding.layout import Layout, Mesh
from explorer.sharding.strategy import Strategy

_MATMULS = (ops.MATMUL, "aten.convolution.default")


def priced(resolved: ResolvedRecipe, pricer: Pricer, pins: Mapping[int, tuple[Pin, ...]]) -> Candidate:
    """Lower the recipe's strategies, rewrite the draft to FSDP2's or DDP's schedule, and simulate that."""
    strategies = strategies_of(resolved, pricer.cluster, pins)
    candidate = scheduled(resolved, pricer, strategies, partial(weight_layout, resolved, mesh=pricer.mesh))
    expressible = not pins or strategies == strategies_of(resolved, pricer.cluster, {})
    return replace(candidate, recipe=resolved.recipe if expressible else None, notes=recipe_notes(resolved))


def scheduled(
    resolved: ResolvedRecipe, pricer: Pricer, strategies: list[Strategy], gathered: Callable[[Node], Layout]
) -> Candidate:
    """`gathered` gives a weight's layout while its unit runs."""
    cuts = _cuts(resolved, pricer.settings.fuses)
    segment_at = {cut: index for index, cut in enumerate(cuts)}
    windows, read = _windows(resolved.model, cuts)
    recomputed, saved, inside = _checkpointed(resolved, segment_at)
    if pricer.settings.fuses:  # it saves nothing that the backward does not read
        recomputed, saved = recomputed | recomputed_by_compiler(pricer.graph), {}
    # Autograd keeps the converted tensor that an op read. A checkpoint keeps only those that it was given.
    kept = read - inside
    if pricer.settings.software.regather:
        inputs = {node.inputs[0].id for node in resolved.model.tree.forward if node.op == ops.MATMUL}
        kept = {pair for pair in kept if pair[0] not in inputs}
    decisions = Decisions(strategies, recomputed, kept)
    draft, units = lower(windows, decisions, pricer), _units(resolved, segment_at, gathered)
    behaviour = TorchBehaviour(
        data_axes=resolved.data_axes,
        tensor_axis=resolved.tensor_axis,
        is_ddp=resolved.is_ddp,
        has_dtensors=not resolved.recipe.expert_axis,
        no_sync=resolved.no_sync,
        holds_weights=resolved.holds_weights,
        cached=saved,
        detours=_detours(resolved, strategies, pricer.mesh),
        lingering=_lingering(resolved, strategies),
    )
    program = under_software(with_torch_schedule(draft, windows, units, behaviour), pricer, resolved.tensor_axis)
    return Candidate(
        graph=pricer.graph,
        windows=windows,
        decisions=_across_micro_steps(_as_run(decisions, draft, units), program, resolved),
        program=program,
        simulation=simulate(program, pricer.settings.grad_accum),
    )


def _cuts(resolved: ResolvedRecipe, compiled: bool) -> tuple[int, ...]:
    """The positions in the forward at which a unit, a checkpoint or a compiled block starts or ends."""
    tree = resolved.model.tree
    spans = [tree.span(call) for path in (*resolved.units, *resolved.checkpoints) for call in tree.modules[path].calls]
    spans += compiled_spans(resolved.model.graph) if compiled else []
    return tuple(sorted({0, len(tree.forward), *(edge for span in spans for edge in (span.start, span.stop))}))


def _checkpointed(
    resolved: ResolvedRecipe, segment_at: Mapping[int, int]
) -> tuple[set[int], dict[int, list[int]], set[tuple[int, int]]]:
    """The nodes that run again; by segment, those that a selective checkpoint saves; and each value that is made
    inside a checkpoint, with its window."""
    model, tree = resolved.model, resolved.model.tree
    recomputed: set[int] = set()
    saved: dict[int, list[int]] = {}
    inside: set[tuple[int, int]] = set()
    for path, selective in resolved.checkpoints.items():
        for span in map(tree.span, tree.modules[path].calls):
            nodes, segment = tree.forward[span.start : span.stop], segment_at[span.start]
            selected = [node.id for node in _selected(nodes)] if selective else []
            if selected and any(value.id in model.learned for node in nodes for value in node.outputs):
                saved[segment] = selected
            recomputed.update({node.id for node in nodes}.difference(selected))
            inside.update((value.id, segment + 1) for node in nodes for value in node.outputs)
    return recomputed, saved, inside


def _units(resolved: ResolvedRecipe, segment_at: Mapping[int, int], gathered: Callable[[Node], Layout]) -> list[Unit]:
    """The root, and then the others in the order in which they are entered."""
    model, graph, tree = resolved.model, resolved.model.graph, resolved.model.tree
    spans = {path: tree.span(tree.modules[path].calls[0]) for path in resolved.units}
    units = {"": Unit(first=0, last=max(len(segment_at) - 2, 0), reshards=False, has_input_gradient=False)}
    for path in sorted(resolved.units, key=lambda path: (spans[path].start, -spans[path].stop, path)):
        if span := spans[path]:
            start = tree.modules[path].calls[0].start
            inputs = (value.id for node in tree.nodes(path) for value in node.inputs if value.id < start)
            units[path] = Unit(
                first=segment_at[span.start],
                last=segment_at[span.stop] - 1,
                reshards=path in resolved.resharded,
                has_input_gradient=any(v in model.learned and graph.producer[v].op != "parameter" for v in inputs),
            )
    for name, parameter in graph.parameters.items():
        node = graph.nodes[parameter.node]
        units[enclosing(name, units) or ""].weights.append((node, gathered(node)))
    return list(units.values())


def _as_run(decisions: Decisions, draft: Draft, units: list[Unit]) -> Decisions:
    """What the schedule made of them: a unit that reshards keeps no weight, and not all of a checkpoint runs again."""
    resharded = {node.outputs[0].id for unit in units if unit.reshards for node, _ in unit.weights}
    recomputed = {item.node for item in draft.backward if type(item) is Compute and item.recomputed}
    return Decisions(decisions.strategies, recomputed, {pair for pair in decisions.kept if pair[0] not in resharded})


def _across_micro_steps(decisions: Decisions, program: Program, resolved: ResolvedRecipe) -> Decisions:
    """With the weights that the schedule holds, and the reductions that it defers."""
    if not (resolved.no_sync or resolved.holds_weights):
        return decisions
    parts, producer = list(conversions(program)), resolved.model.graph.producer
    return replace(
        decisions,
        resident={producer[program.buffers[part.source].value].id for part in parts if part.resident},
        deferred={part.node: part.deferred for part in parts if part.deferred},
    )


@cached()
def _windows(model: ModelStructure, cuts: tuple[int, ...]) -> tuple[list[Window], set[tuple[int, int]]]:
    """The windows of a forward that is cut at these positions, and each value that one of them reads."""
    windows = windows_of(model.graph, [model.tree.forward[start:stop] for start, stop in pairwise(cuts)] or [[]])
    return windows, {
        (value.id, i) for i, window in enumerate(windows) for node in window.nodes for value in node.inputs
    }


def _detours(resolved: ResolvedRecipe, strategies: list[Strategy], mesh: Mesh) -> dict[int, tuple[int, Layout]]:
    """Where a block's result is gathered, its gradient is cut; and the block's last row layer gathers it again."""
    tp, graph, axis, detours = resolved.tensor_parallel, resolved.model.graph, resolved.tensor_axis, {}
    if tp is None or axis is None or not tp.exits:
        return {}
    rows = {layer.node.id for layer in tp.layers if layer.node.outputs[0].id in tp.sequence_values}
    for node in graph.nodes:
        if node.op == ops.MATMUL and node.origin in rows:
            gradient, dim = node.inputs[0], tp.sequence_dim
            source, whole = graph.producer[gradient.id], strategies[node.id].inputs[0]
            if len(gradient.shape) == 3 and strategies[source.id].outputs[source.outputs.index(gradient)] == whole:
                detours[node.id] = 0, whole.with_dim(dim, (*whole.dims[dim], axis), 1, gradient.shape[dim], mesh)
    return detours


def _lingering(resolved: ResolvedRecipe, strategies: list[Strategy]) -> dict[int, int]:
    """`loss_parallel` takes the cross entropy's gradient in steps, which hold one more tensor of the logits' size."""
    graph = resolved.model.graph
    return {
        node.id: graph.producer[graph.nodes[node.origin].inputs[0].id].id
        for node in (graph.nodes if resolved.tensor_parallel else ())
        if node.origin is not None and resolved.tensor_axis in strategies[node.id].exchange
    }


def _selected(nodes: list[Node]) -> list[Node]:
    """Attention and every second matmul, as in torchtitan."""
    return [node for node in nodes if node.op in _MATMULS][::2] + [node for node in nodes if node.op == ops.ATTENTION]


def recipe_notes(resolved: ResolvedRecipe) -> tuple[Note, ...]:
    if not resolved.batch_axes or (node := next(iter(resolved.model.mixed.values()), None)) is None:
        return resolved.notes
    where = f"{ops.short_name(node.op)} at {node.source}"
    text = (
        f"The batch can't stay split through {where}, so its gathers are priced. Stock PyTorch would "
        "run that on each rank's own samples: cheaper, and the same result only if samples do not affect each other."
    )
    return (*resolved.notes, Note(text, "batch_mixed"))
