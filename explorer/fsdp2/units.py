"""Rewriting a draft so that weights are gathered, and gradients reduced, a whole unit at a time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from explorer.graph import Node
from explorer.program.bucket_pricing import bucketed
from explorer.program.draft import Draft, Section
from explorer.program.instructions import Buffer, Compute, Convert, MemoryKind, Store, Task, Wait
from explorer.program.pricing import Conversion, once_a_step, unchanged
from explorer.sharding.conversion import Step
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


class TorchBehaviour(NamedTuple):
    """What stock PyTorch does beyond what the strategies call for.

    Attributes:
        has_dtensors: Whether they convert along the tensor axis. Beside experts, Explorer's runtime does.
        no_sync, holds_weights: As in `ResolvedRecipe`.
        cached: By segment, the nodes whose results a selective checkpoint keeps, whether they are needed or not.
        detours: For a node, an input that is whole, and that DTensor still cuts to this layout and joins again.
        lingering: For a node, another whose result stays until it has run, in place of a temporary of torch's.
    """

    data_axes: tuple[int, ...]
    tensor_axis: int | None
    is_ddp: bool
    has_dtensors: bool
    no_sync: bool | Literal["all_reduce"]
    holds_weights: bool
    cached: Mapping[int, Sequence[int]]
    detours: Mapping[int, tuple[int, Layout]]
    lingering: Mapping[int, int]


class UnitRewriter:
    """Copies a draft's instructions to `section`, less the conversions of weights and their gradients.

    Attributes:
        unreduced: By weight, its gradient's sink and the buffer that has this rank's term of it.
    """

    def __init__(self, draft: Draft, units: Sequence[Unit], behaviour: TorchBehaviour) -> None:
        self.draft = replace(draft, buffers=list(draft.buffers))
        self.buffers, self.pricer, self.graph = self.draft.buffers, draft.pricer, draft.pricer.graph
        self.behaviour, self.data_axes, self.tensor_axis = behaviour, behaviour.data_axes, behaviour.tensor_axis
        self.section: Section = []
        self.unreduced: dict[int, tuple[Node, int]] = {}
        self.results: dict[int, tuple[int, ...]] = {}  # of each node, in the forward
        self.accumulator_bytes, self.resident_bytes = draft.accumulator_bytes, 0
        self._layouts = {node.id: layout for unit in units for node, layout in unit.weights}
        self._gathered = {draft.sources[node]: draft.sources[node] for node in self._layouts}
        self._origins: dict[int, int] = {}  # for each conversion that is left out: its source, or its duplicate
        self._made: dict[Hashable, int] = {}
        self._variants: dict[tuple[int, Layout], int] = {}

    def copy(self, instructions: Section) -> None:
        origins = self._origins
        for item in instructions:
            if type(item) is Compute:
                if not origins.keys().isdisjoint(item.inputs):
                    item = replace(item, inputs=tuple(self._instead(item.node, buffer) for buffer in item.inputs))
                if item.node in self.behaviour.detours:
                    item = self._detoured(item)
                self.results.setdefault(item.node, item.outputs)
            elif type(item) is Convert and (item.source in self._gathered or self._target(item.node) is not None):
                origins[item.target] = item.source
                continue
            elif type(item) is Convert and any(step.axes == (self.tensor_axis,) for step in item.steps):
                # The draft converts once in each segment, and a module's style once in all.
                key = item.source, self.buffers[item.target].layout, id(self.section)
                if self._made.setdefault(key, item.target) != item.target:
                    origins[item.target] = self._made[key]
                    continue
                item = self._as_dtensor_does(item) if self.behaviour.has_dtensors else item
            elif type(item) is Store:
                if (target := self._target(item.node)) is not None:
                    self.unreduced[target] = self.graph.nodes[item.node], origins.get(item.buffer, item.buffer)
                    continue
                item = replace(item, buffer=self._instead(item.node, item.buffer))
            self.section.append(item)
            if type(item) is Compute and item.node in self.behaviour.lingering:
                self.hold(self.results[self.behaviour.lingering[item.node]])

    def _detoured(self, item: Compute) -> Compute:
        index, layout = self.behaviour.detours[item.node]
        if (whole := item.inputs[index]) not in self._made:
            self._made[whole] = self._now(item.node, self._now(item.node, whole, layout), self.buffers[whole].layout)
        return replace(item, inputs=(*item.inputs[:index], self._made[whole], *item.inputs[index + 1 :]))

    def _as_dtensor_does(self, convert: Convert) -> Convert:
        """It never reduces in place. And between two styles a tensor is whole: one joins it, and the next cuts it."""
        source, step = convert.source, convert.steps[0]
        if step.kind == "all_to_all" or (step.kind == "reduce_scatter" and step.after.dims[-1]):
            dims = tuple(tuple(axis for axis in axes if axis != self.tensor_axis) for axes in step.before.dims)
            units = tuple(unit if axes else 1 for unit, axes in zip(step.before.units, dims, strict=True))
            partial = tuple(axis for axis in step.before.partial if axis != self.tensor_axis)
            source = self._now(convert.node, source, Layout(dims, units, partial))
        elif not convert.overwrites:
            return convert
        held, wanted = self.buffers[source], self.buffers[convert.target]
        how = self.pricer.use(self.graph.value(held.value), held.layout, wanted.layout)
        assert how is not None
        return replace(convert, source=source, steps=how.steps, overwrites=False, scratch=how.scratch, tasks=how.tasks)

    def _target(self, node_id: int) -> int | None:
        node = self.graph.nodes[node_id]
        return node.args["target"] if node.op == "gradient" and node.args["target"] in self._layouts else None

    def _instead(self, user: int, buffer: int) -> int:
        """What stands in for the target of a conversion that is left out: for a weight, the unit's gathered one."""
        if buffer not in self._origins:
            return buffer
        if self._origins[buffer] not in self._gathered:
            return self._origins[buffer]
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
        return how.instruction(node=user, source=source, target=len(self.buffers) - 1)

    def hold(self, buffers: Iterable[int]) -> None:
        """Keep these alive up to here, with an instruction that has no outputs and is dropped once frees are placed."""
        self.section.append(Compute(node=0, inputs=tuple(buffers), outputs=(), exchange=(), recomputed=False, tasks=()))

    def hold_weights(self, unit: Unit) -> None:
        self.hold(self._gathered[self.draft.sources[node.id]] for node, _ in unit.weights)

    def is_resident(self, unit: Unit) -> bool:
        return self.behaviour.holds_weights and not unit.reshards

    def flat_buffer(self, unit: Unit) -> list[int]:
        """Copies of the unit's gathered weights. They cost no time, and stand for the buffer that those came in."""
        copies = []
        for node, layout in unit.weights:
            gathered = self._gathered[source := self.draft.sources[node.id]]
            if self.buffers[source].layout != layout:
                how = _plain_copy(node, layout, self.data_axes, self.buffers[gathered].nbytes, Task("copy", 0.0))
                self.section.append(convert := self._convert(node.id, gathered, layout, how, "buffers"))
                copies.append(convert.target)
        return copies

    def gather(self, unit: Unit, stream: int) -> Section:
        """Start to gather the unit's weights. Returns what ends that. With nothing to gather they are copied."""
        converts = []
        axes = self.data_axes or (() if self.tensor_axis is None else (self.tensor_axis,))
        for node, layout in unit.weights:
            source = self.draft.sources[node.id]
            how = self.pricer.fetch(node.outputs[0], self.buffers[source].layout, layout)
            if how is None and axes and node.shape and not self.behaviour.is_ddp:
                nbytes = self.buffers[source].nbytes
                how = _plain_copy(node, layout, axes, nbytes, self.pricer.copy(2 * nbytes))
            if how and self.is_resident(unit):
                self.resident_bytes += how.nbytes
                how = how.as_resident()
            if how:
                converts.append(self._convert(node.id, source, layout, how, "buffers"))
                self._gathered[source] = converts[-1].target
        return self._start(converts, stream)

    def reduce(self, weights: Iterable[int], stream: int) -> Section:
        """Start to reduce the gradients that these weights have. Returns what ends that.

        To add to an offloaded gradient, FSDP2's thread waits for the reduction and the copy, and issues nothing else.
        """
        converts, stores, settings = [], [], self.pricer.settings
        for weight in weights:
            if weight in self.unreduced:
                sink, buffer = self.unreduced.pop(weight)
                stored = self.buffers[self.draft.sources[weight]].layout
                # Each rank sends its whole term, even where it happens to equal the others'.
                if not any(axis in axes for axes in self.buffers[buffer].layout.dims for axis in self.data_axes):
                    buffer = self._now(sink.id, buffer, self._layouts[weight]._replace(partial=self.data_axes))
                tasks = self.pricer.store(sink, stored)
                if how := self.pricer.gradient(sink, self.buffers[buffer].layout, stored):
                    if (how := self._deferring(sink, how)).deferred:
                        self.accumulator_bytes += how.held if settings.offload else max(how.held - how.nbytes, 0)
                        tasks = once_a_step(tasks)
                    converts.append(self._convert(sink.id, buffer, stored, how, "gradients"))
                    buffer = converts[-1].target
                elif self._sends_beside(sink.id):
                    converts.append(self._convert(sink.id, buffer, stored, unchanged(sink.dtype, 0), "gradients"))
                    buffer = converts[-1].target
                stores.append(Store(sink.id, buffer, tasks))
        ending = [*self._start(converts, stream), *stores]
        if settings.offload and settings.grad_accum > 1 and not any(convert.deferred for convert in converts):
            self.section += ending
            return []
        return ending

    def _sends_beside(self, node_id: int) -> bool:
        """Whether this is a gradient that goes to the host beside the compute."""
        settings = self.pricer.settings
        return settings.offload and settings.grad_accum == 1 and self._target(node_id) is not None

    def _deferring(self, sink: Node, how: Conversion) -> Conversion:
        """FSDP2 does not hold a scalar, whose hook reduces in every micro-step."""
        if not (self.behaviour.no_sync and how.steps and (sink.inputs[0].shape or self.behaviour.is_ddp)):
            return how
        if self.behaviour.no_sync is True:
            return self.pricer.deferring(sink, how, len(how.steps))
        return self.pricer.deferring(sink, how, 1) if how.steps[-1].kind == "all_reduce" else how

    def _start(self, converts: list[Convert], stream: int) -> Section:
        groups: dict[Hashable, list[Convert]] = defaultdict(list)
        ending: Section = []
        for convert in converts:
            kinds = [step.kind for step in convert.steps]
            if kinds in (["all_gather"], ["reduce_scatter"], ["reduce_scatter", "all_reduce"], ["all_reduce"]):
                groups[convert.bucket_key].append(convert)
            elif convert.communicates or self._sends_beside(convert.node):  # only a pin leads to the first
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


def _plain_copy(weight: Node, layout: Layout, axes: tuple[int, ...], nbytes: int, task: Task) -> Conversion:
    """A conversion that changes nothing: a slice that takes all of the tensor."""
    steps, dtype = (Step("slice", axes, layout, layout),), weight.dtype
    return Conversion(
        steps=steps, wire_dtype=dtype, dtype=dtype, overwrites=False, tasks=(task,), nbytes=nbytes, scratch=0
    )
