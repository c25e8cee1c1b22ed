"""A program for another trace of the same model, with no search: the plan's choices are carried over.

A node takes the choices of its namesake in the plan, and one that has none follows its inputs. Any choices give a
correct program, and these depend on nothing but the two graphs, so every rank arrives at the same one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from explorer.graph import Graph, Node, ops
from explorer.graph.folding import segments_of
from explorer.plan.plan import Plan
from explorer.program.arrange import arrange
from explorer.program.instructions import Compute, Convert, Store
from explorer.program.lowering import Decisions, lower
from explorer.program.pricing import Pricer
from explorer.program.windows import Window, windows_of
from explorer.sharding.dim_classes import GraphDims
from explorer.sharding.layout import Layout
from explorer.sharding.signature import Term, signature_of
from explorer.sharding.strategy import Choice, Partial, Split, Strategy, strategy_for


def carry_over(plan: Plan, graph: Graph, fixed: Mapping[str, Layout], *, related: bool = True) -> Plan:
    """A plan for `graph` in which the named parameters and inputs have the `fixed` layouts. It keeps `plan`'s figures.

    Unless the graphs are `related`, only the cluster and the settings are taken over.
    """
    old = _Choices(plan if related else None)
    strategies = _Carrier(graph, tuple(plan.cluster.shape), old, fixed).strategies
    windows = windows_of(graph, [segment.nodes for segment in segments_of(graph)])
    recomputed = {node.id for window in windows if window.backward for node in window.nodes if old.recomputes(node)}
    decisions = Decisions(strategies, recomputed, old.kept(windows))
    program = arrange(lower(windows, decisions, Pricer(graph, plan.cluster, plan.settings)), plan.peak_memory)
    return replace(plan, graph=graph, programs=(program,))


class _Choices:
    """What a plan's program shows of the solver's decisions, by node name."""

    def __init__(self, plan: Plan | None) -> None:
        self.nodes: dict[str, tuple[Node, Strategy]] = {}
        self.recomputed: set[str] = set()
        self.held: set[tuple[str, int]] = set()  # a node, and its input whose converted copy the backward reads
        if plan is None:
            return
        program, nodes = plan.program, plan.graph.nodes

        def note(node: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
            layouts = (tuple(program.buffers[buffer].layout for buffer in side) for side in (inputs, outputs))
            self.nodes.setdefault(nodes[node].name, (nodes[node], Strategy(*layouts)))  # type: ignore[arg-type]

        for node, buffer in program.sources.items():
            note(node, (), (buffer,))
        for step in program.forward + program.backward:
            if isinstance(step, Compute):
                note(step.node, step.inputs, step.outputs)
                self.recomputed.update([nodes[step.node].name] * step.recomputed)
            elif isinstance(step, Store):
                note(step.node, (step.buffer,), ())
        copies = {c.target for step in program.forward if isinstance(step, Convert) for c in step.parts}
        copies &= {buffer for step in program.backward if isinstance(step, Compute) for buffer in step.inputs}
        for step in program.forward:
            if isinstance(step, Compute):
                self.held.update((nodes[step.node].name, i) for i, buffer in enumerate(step.inputs) if buffer in copies)

    def namesake(self, node: Node) -> tuple[Node, Strategy] | None:
        def outline(of: Node) -> object:
            return of.op, [len(value.shape) for value in of.inputs], [len(value.shape) for value in of.outputs]

        found = self.nodes.get(node.name)
        return found if found and outline(found[0]) == outline(node) else None

    def recomputes(self, node: Node) -> bool:
        return node.name in self.recomputed

    def kept(self, windows: Sequence[Window]) -> set[tuple[int, int]]:
        return {
            (value.id, index)
            for index, window in enumerate(windows)
            if not window.backward
            for node in window.nodes
            for position, value in enumerate(node.inputs)
            if (node.name, position) in self.held
        }


class _Carrier:
    def __init__(self, graph: Graph, mesh: tuple[int, ...], old: _Choices, fixed: Mapping[str, Layout]) -> None:
        self.graph, self.mesh, self.old = graph, mesh, old
        self.signatures = [signature_of(node) for node in graph.nodes]
        self.layouts: dict[int, Layout] = {}  # by value
        self.choices: dict[int, list[Choice]] = {}
        self.strategies: list[Strategy] = []
        for node in graph.nodes:
            if node.op in ("parameter", "input") and node.name in fixed:
                strategy = Strategy((), (fixed[node.name],))
            elif node.op == "gradient":
                strategy = Strategy(self.strategies[node.args["target"]].outputs, ())
            else:
                self.choices[node.id] = self._choose(node)
                strategy = strategy_for(node, self.signatures[node.id], self.choices[node.id], mesh)
            self.strategies.append(strategy)
            self.layouts.update(zip((value.id for value in node.outputs), strategy.outputs, strict=True))

    def _choose(self, node: Node) -> list[Choice]:
        signature = self.signatures[node.id]
        if node.op == ops.ATTENTION_BACKWARD and node.args["dropout_p"] and node.origin is not None:
            return self.choices[node.origin]  # it draws the forward's mask again
        values, terms = node.inputs + node.outputs, [*signature.inputs, *signature.outputs]
        if found := self.old.namesake(node):
            shapes = [value.shape for value in found[0].inputs + found[0].outputs]
            layouts: list[Layout | None] = [*found[1].inputs, *found[1].outputs]
        else:
            shapes, layouts = [value.shape for value in values], self._neighbours(node)
        # The outputs' layouts count first, then the largest input's.
        order = sorted(range(len(values)), key=lambda i: (i < len(node.inputs), -values[i].numel))
        hints = [(terms[i], layout, shapes[i], values[i].shape) for i in order if (layout := layouts[i]) is not None]
        choices: list[Choice] = []
        for axis in range(len(self.mesh)):
            factors = (
                factor
                for term, layout, *_ in hints
                for factor, axes in zip(term, layout.dims, strict=True)
                if axis in axes and factor
            )
            partial = tuple(
                i for i, layout in enumerate(layouts[: len(node.inputs)]) if layout and axis in layout.partial
            )
            if factor := next(factors, None):
                choices.append(Split(factor, self._pieces(node, factor, hints)))
            else:
                choices.append(Partial(partial) if partial in signature.linear else None)
        return choices

    def _neighbours(self, node: Node) -> list[Layout | None]:
        """Where the inputs lie, but for weights, which come to the data. A gradient goes where its value was."""
        inputs = [None if self.graph.producer[v.id].op == "parameter" else self.layouts[v.id] for v in node.inputs]
        if node.op == "output_gradient":
            sink = next(n for n in reversed(self.graph.nodes[: node.id]) if f"{n.name}.gradient" == node.name)
            return [self.strategies[sink.id].inputs[0]]
        primal: dict[tuple[int, ...], Layout] = {}
        if node.phase == "backward" and node.origin is not None:
            origin, strategy = self.graph.nodes[node.origin], self.strategies[node.origin]
            primal = {value.shape: layout for value, layout in zip(origin.inputs, strategy.inputs, strict=True)}
        contracts = node.op in ops.CONTRACTIONS and any(layout and any(layout.dims) for layout in inputs)
        return [*inputs, *(None if contracts else primal.get(value.shape) for value in node.outputs)]

    def _pieces(
        self, node: Node, factor: str, hints: list[tuple[Term, Layout, tuple[int, ...], tuple[int, ...]]]
    ) -> int:
        """The cuts stay where they were if the factor's size does, and else go where its neighbours can cut too."""
        pieces = self.signatures[node.id].sizes[factor]
        for term, layout, before, now in hints:
            if factor in term:
                dim = term.index(factor)
                limit = now[dim] // layout.units[dim] if before[dim] == now[dim] else self._shared(node, factor)
                pieces = math.gcd(pieces, limit) if math.gcd(pieces, limit) > 1 else pieces
        return pieces

    def _shared(self, node: Node, factor: str) -> int:
        return self._dims.pieces[self._dims.of_factor[node.id][factor]]

    @cached_property
    def _dims(self) -> GraphDims:
        return GraphDims(self.graph)
