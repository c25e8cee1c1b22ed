"""From the solver's decisions to a `Program`."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from explorer.graph import Node, Value, ops
from explorer.schedule.pricing import Conversion, Pricer
from explorer.schedule.program import (
    Buffer,
    Compute,
    Convert,
    Free,
    Instruction,
    MemoryKind,
    Program,
    Store,
    Update,
    Wait,
)
from explorer.schedule.windows import Window
from explorer.sharding.layout import Layout
from explorer.sharding.strategy import Strategy


@dataclass(frozen=True)
class Decisions:
    """
    Attributes:
        strategies: One for each node, by id.
        recomputed: The forward nodes that run again in the backward, where it needs them.
        kept: Pairs of a value and a forward window. That window's converted copies of the value, such as a gathered
            weight, are held for the backward and not made again.
    """

    strategies: Sequence[Strategy]
    recomputed: Collection[int] = ()
    kept: Collection[tuple[int, int]] = ()


def lower(windows: Sequence[Window], decisions: Decisions, pricer: Pricer) -> Program:
    """Any decisions give a correct program. They change only its time and memory."""
    return _Lowering(windows, decisions, pricer).program()


class _Lowering:
    def __init__(self, windows: Sequence[Window], decisions: Decisions, pricer: Pricer) -> None:
        self.graph, self.windows, self.decisions, self.pricer = pricer.graph, windows, decisions, pricer
        self.buffers: list[Buffer] = []
        self.current: dict[int, int] = {}  # value to the buffer in its producer's layout
        self.copies: list[dict[tuple[int, Layout], int]] = [{} for _ in windows]
        # For each window: what it starts in the background, what it computes, and what ends it.
        self.gathers: list[list[Convert]] = [[] for _ in windows]
        self.reductions: list[list[Convert]] = [[] for _ in windows]
        self.bodies: list[list[Instruction]] = [[] for _ in windows]
        self.stores: list[list[Instruction]] = [[] for _ in windows]
        self.holds: dict[int, list[int]] = defaultdict(list)  # a view to the buffers that live as long as it does
        self.also_reads: dict[int, list[int]] = defaultdict(list)  # by an instruction's id(): sources of its copies

    def program(self) -> Program:
        sources = {}
        for node in self.graph.nodes:
            if node.op in ops.SOURCES:
                kind: MemoryKind = "activations" if node.op in ("input", "output_gradient") else "weights"
                (sources[node.id],) = self._outputs(node, kind)
        for index in range(len(self.windows)):
            for node in self._active(index):
                self._gradient(node, index) if node.op == "gradient" else self._run(node, index)
        sections: tuple[list[Instruction], list[Instruction]] = ([], [])
        for index, window in enumerate(self.windows):
            started = self.gathers[index] + self.reductions[index]
            waits = [Wait(convert.target) for convert in started]
            sections[window.backward].extend([*started, *self.bodies[index], *waits, *self.stores[index]])
        forward, backward = self._with_frees(sections, set(sources.values()))

        layouts = {node: self.buffers[buffer].layout for node, buffer in sources.items()}
        trained = [self.graph.nodes[p.node] for p in self.graph.parameters.values() if p.has_gradient]
        accumulated = [n.args["target"] for n in self.graph.nodes if self.pricer.is_accumulated(n)]
        return Program(
            ranks=(0, self.pricer.cluster.n_gpus),
            buffers=tuple(self.buffers),
            sources=sources,
            optimizer_bytes=sum(self.pricer.optimizer_bytes(node, layouts[node.id]) for node in trained),
            accumulator_bytes=sum(self.buffers[sources[node]].nbytes for node in accumulated),
            forward=forward,
            backward=backward,
            optimizer=tuple(Update(node.id, (self.pricer.update(node, layouts[node.id]),)) for node in trained),
        )

    def _kept_copy(self, value: Value, layout: Layout, window: int) -> int | None:
        mirror = self.windows[window].mirror
        if mirror is None or (value.id, mirror) not in self.decisions.kept:
            return None
        return self.copies[mirror].get((value.id, layout))

    def _active(self, window: int) -> list[Node]:
        """The window's nodes, less the forward ones that the backward turns out not to need."""
        if not self.windows[window].backward:
            return self.windows[window].nodes
        needed: set[int] = set()
        active = []
        for node in reversed(self.windows[window].nodes):
            may_run = node.is_view or node.id in self.decisions.recomputed
            if node.phase == "backward" or (may_run and any(value.id in needed for value in node.outputs)):
                active.append(node)
                uses = zip(node.inputs, self.decisions.strategies[node.id].inputs, strict=True)
                needed.update(value.id for value, layout in uses if self._kept_copy(value, layout, window) is None)
        return active[::-1]

    def _allocate(self, value: Value, layout: Layout, nbytes: int, kind: MemoryKind) -> int:
        self.buffers.append(Buffer(value.id, layout, nbytes, kind))
        return len(self.buffers) - 1

    def _outputs(self, node: Node, kind: MemoryKind) -> tuple[int, ...]:
        for value, layout in zip(node.outputs, self.decisions.strategies[node.id].outputs, strict=True):
            self.current[value.id] = self._allocate(
                value, layout, 0 if node.is_view else self.pricer.nbytes(value, layout), kind
            )
        return tuple(self.current[value.id] for value in node.outputs)

    def _convert(
        self, node: Node, value: Value, layout: Layout, how: Conversion, kind: MemoryKind, hide: bool
    ) -> Convert:
        target = self._allocate(value, layout, how.nbytes, kind)
        background = hide and how.communicates
        source = self.current[value.id]
        return Convert(
            node.id,
            source,
            target,
            how.steps,
            how.wire_dtype,
            how.dtype,
            background,
            how.overwrites,
            how.scratch,
            how.tasks,
        )

    def _fetch(self, node: Node, value: Value, layout: Layout, window: int) -> int:
        """The buffer that has `value` in `layout`. Users in one window share a conversion."""
        source = self.current[value.id]
        if (how := self.pricer.use(value, self.buffers[source].layout, layout)) is None:
            return source
        if (value.id, layout) not in self.copies[window]:
            weight = self.pricer.is_weight(value)
            convert = self._convert(node, value, layout, how, "buffers" if weight else "activations", hide=weight)
            (self.gathers[window - 1] if convert.background else self.bodies[window]).append(convert)
            self.copies[window][value.id, layout] = convert.target
        return self.copies[window][value.id, layout]

    def _run(self, node: Node, window: int) -> None:
        strategy = self.decisions.strategies[node.id]
        inputs, originals = [], []
        for value, layout in zip(node.inputs, strategy.inputs, strict=True):
            if (buffer := self._kept_copy(value, layout, window)) is None:
                buffer = self._fetch(node, value, layout, window)
                originals.append(self.current[value.id])
            inputs.append(buffer)
        instruction: Instruction
        if node.op in ops.SINKS:
            instruction = Store(node.id, inputs[0], self.pricer.store(node, strategy.inputs[0]))
        else:
            again = self.windows[window].backward and node.phase == "forward"
            outputs = self._outputs(node, "activations")
            tasks = self.pricer.node(node, strategy)
            instruction = Compute(node.id, tuple(inputs), outputs, strategy.exchange, again, tasks)
            if node.is_view:
                self.holds[outputs[0]] = inputs + originals
        self.bodies[window].append(instruction)
        self.also_reads[id(instruction)] = originals

    def _gradient(self, node: Node, window: int) -> None:
        value, layout = node.inputs[0], self.decisions.strategies[node.id].inputs[0]
        buffer, where = self.current[value.id], self.bodies[window]
        if how := self.pricer.gradient(node, self.buffers[buffer].layout, layout):
            convert = self._convert(node, value, layout, how, "gradients", hide=True)
            if convert.background:
                self.reductions[window + 1].append(convert)
                where = self.stores[window + 1]
            else:
                where.append(convert)
            buffer = convert.target
        owner = self.current[value.id]
        while owner in self.holds:
            owner = self.holds[owner][0]
        self.buffers[owner] = self.buffers[owner]._replace(kind="buffers" if how else "gradients")
        where.append(Store(node.id, buffer, self.pricer.store(node, layout)))

    def _with_frees(self, sections: Sequence[list[Instruction]], sources: set[int]) -> list[tuple[Instruction, ...]]:
        """Walk backwards: the first use that is met is the last, and the buffer is freed after it."""
        seen = set(sources)

        def first_met(buffers: Sequence[int]) -> list[int]:
            new = []
            for buffer in buffers:
                if buffer not in seen:
                    seen.add(buffer)
                    new += [buffer, *first_met(self.holds.get(buffer, ()))]
            return new

        source_of = {
            convert.target: convert.source for started in self.gathers + self.reductions for convert in started
        }
        for instruction in (item for section in sections for item in section):
            if isinstance(instruction, Store) and not self.pricer.is_accumulated(self.graph.nodes[instruction.node]):
                first_met([instruction.buffer])  # it outlives the program
        result = []
        for section in reversed(sections):
            reverse: list[Instruction] = []
            for instruction in reversed(section):
                match instruction:
                    case Compute():
                        used = [*instruction.outputs, *instruction.inputs]
                    case Convert():
                        used = [instruction.source]
                    case Wait():
                        used = [source_of[instruction.buffer]]
                    case _:
                        used = [instruction.buffer] if isinstance(instruction, Store) else []
                reverse += [*map(Free, first_met(used + self.also_reads.get(id(instruction), []))), instruction]
            result.append(tuple(reverse[::-1]))
        return result[::-1]
