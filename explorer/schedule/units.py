"""Rewriting a draft so that weights are gathered, and gradients reduced, a whole unit at a time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from explorer.graph import Node
from explorer.schedule.buckets import bucketed
from explorer.schedule.draft import Draft, Section
from explorer.schedule.pricing import Conversion
from explorer.schedule.program import BLOCKING, Buffer, Compute, Convert, MemoryKind, Store, Wait
from explorer.sharding.layout import Layout


@dataclass(eq=False)
class Unit:
    """One call of `fully_shard`. It runs in the segments from `first` to `last`.

    Attributes:
        has_input_gradient: Without one, autograd does not tell FSDP2 that the unit is done until the backward ends.
        weights: Each weight's node, and its layout once gathered.
    """

    first: int
    last: int
    reshards: bool
    has_input_gradient: bool
    weights: list[tuple[Node, Layout]] = field(default_factory=list)


class Rewriter:
    """Copies a draft's instructions to `section`, less the conversions of weights and their gradients.

    Attributes:
        unreduced: By weight, its gradient's sink and the buffer that has this rank's term of it.
    """

    def __init__(self, draft: Draft, units: Sequence[Unit], data_axes: tuple[int, ...]) -> None:
        self.draft = replace(draft, buffers=list(draft.buffers))
        self.buffers, self.pricer, self.graph = self.draft.buffers, draft.pricer, draft.pricer.graph
        self.data_axes = data_axes
        self.section: Section = []
        self.unreduced: dict[int, tuple[Node, int]] = {}
        self.results: dict[int, tuple[int, ...]] = {}  # of each node, in the forward
        self._layouts = {node.id: layout for unit in units for node, layout in unit.weights}
        self._gathered = {draft.sources[node]: draft.sources[node] for node in self._layouts}
        self._origins: dict[int, int] = {}  # the source of each conversion that is left out
        self._variants: dict[tuple[int, Layout], int] = {}

    def copy(self, instructions: Section) -> None:
        origins = self._origins
        for item in instructions:
            if type(item) is Compute:
                if not origins.keys().isdisjoint(item.inputs):
                    item = replace(item, inputs=tuple(self._weight(item.node, buffer) for buffer in item.inputs))
                self.results.setdefault(item.node, item.outputs)
            elif type(item) is Convert and (item.source in self._gathered or self._target(item.node) is not None):
                origins[item.target] = item.source
                continue
            elif type(item) is Store:
                if (target := self._target(item.node)) is not None:
                    self.unreduced[target] = self.graph.nodes[item.node], origins.get(item.buffer, item.buffer)
                    continue
                item = replace(item, buffer=self._weight(item.node, item.buffer))
            self.section.append(item)

    def _target(self, node_id: int) -> int | None:
        node = self.graph.nodes[node_id]
        return node.args["target"] if node.op == "gradient" and node.args["target"] in self._layouts else None

    def _weight(self, user: int, buffer: int) -> int:
        """The gathered weight, in the layout that the draft's conversion to `buffer` gave."""
        if buffer not in self._origins:
            return buffer
        gathered, layout = self._gathered[self._origins[buffer]], self.buffers[buffer].layout
        if self.buffers[gathered].layout == layout:
            return gathered
        if (gathered, layout) not in self._variants:
            self._variants[gathered, layout] = self._now(user, gathered, layout)
        return self._variants[gathered, layout]

    def _now(self, user: int, buffer: int, layout: Layout) -> int:
        how = self.pricer.use(self.graph.value(self.buffers[buffer].value), self.buffers[buffer].layout, layout)
        if how is None:
            return buffer
        self.section.append(convert := self._convert(user, buffer, layout, how, "buffers"))
        return convert.target

    def _convert(self, user: int, source: int, layout: Layout, how: Conversion, kind: MemoryKind) -> Convert:
        self.buffers.append(Buffer(self.buffers[source].value, layout, how.nbytes, kind))
        target, dtypes = len(self.buffers) - 1, (how.wire_dtype, how.dtype)
        return Convert(user, source, target, how.steps, *dtypes, BLOCKING, how.overwrites, how.scratch, how.tasks)

    def hold(self, buffers: Iterable[int]) -> None:
        """Keep these alive up to here, with an instruction that has no outputs and is dropped once frees are placed."""
        self.section.append(Compute(0, tuple(buffers), (), (), False, ()))

    def hold_weights(self, unit: Unit) -> None:
        self.hold(self._gathered[self.draft.sources[node.id]] for node, _ in unit.weights)

    def gather(self, unit: Unit, stream: int) -> Section:
        """Start to gather the unit's weights. Returns what ends that. With nothing to gather they are only cast."""
        converts = []
        for node, layout in unit.weights:
            source = self.draft.sources[node.id]
            if how := self.pricer.use(node.outputs[0], self.buffers[source].layout, layout):
                converts.append(self._convert(node.id, source, layout, how, "buffers"))
                self._gathered[source] = converts[-1].target
        return self._start(converts, stream)

    def reduce(self, weights: Iterable[int], stream: int) -> Section:
        """Start to reduce the gradients that these weights have. Returns what ends that."""
        converts, stores = [], []
        for weight in weights:
            if weight in self.unreduced:
                sink, buffer = self.unreduced.pop(weight)
                stored = self.buffers[self.draft.sources[weight]].layout
                # Each rank sends its whole term, even where it happens to equal the others'.
                if not any(axis in axes for axes in self.buffers[buffer].layout.dims for axis in self.data_axes):
                    buffer = self._now(sink.id, buffer, self._layouts[weight]._replace(partial=self.data_axes))
                if how := self.pricer.gradient(sink, self.buffers[buffer].layout, stored):
                    converts.append(self._convert(sink.id, buffer, stored, how, "gradients"))
                    buffer = converts[-1].target
                stores.append(Store(sink.id, buffer, self.pricer.store(sink, stored)))
        return [*self._start(converts, stream), *stores]

    def _start(self, converts: list[Convert], stream: int) -> Section:
        groups: dict[Hashable, list[Convert]] = defaultdict(list)
        ending: Section = []
        for convert in converts:
            kinds = [step.kind for step in convert.steps]
            if kinds in (["all_gather"], ["reduce_scatter"], ["reduce_scatter", "all_reduce"], ["all_reduce"]):
                groups[convert.bucket_key].append(convert)
            elif convert.communicates:  # only a pin leads here
                self.section.append(replace(convert, stream=stream))
                ending.append(Wait(convert.target))
            else:
                (self.section if self._target(convert.node) is not None else ending).append(convert)
        for group in groups.values():
            bucket = bucketed(group, self.draft)
            flat = next(task.nbytes for task in bucket.tasks if task.link)
            in_place = bucket.steps[0].kind == "all_reduce" and bucket.wire_dtype == bucket.dtype
            self.section.append(replace(bucket, stream=stream, staged=True, scratch=0 if in_place else flat))
            ending.append(Wait(bucket.target))
        return ending
