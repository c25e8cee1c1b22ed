"""The time and memory of a node or a conversion. The solver and the lowering both price through here."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from explorer.graph import Graph, Node, Parameter, Value, ops
from explorer.graph.dtypes import is_float, itemsize
from explorer.hardware import Cluster
from explorer.hardware.attention import has_packed_kernel, platform_of
from explorer.hardware.compute import streaming_time, sync_time
from explorer.hardware.offload import host_time
from explorer.hardware.work import attention_call
from explorer.program.context import TiledAttention
from explorer.program.instructions import BLOCKING, Buffer, Convert, Task, Update
from explorer.program.kernels import KernelPrices
from explorer.program.optimizers import AVERAGE_PASSES, FUSED, state_bytes, update_of
from explorer.program.replicas import drifting_axes
from explorer.program.settings import StepSettings
from explorer.sharding.context import splits_context
from explorer.sharding.conversion import Step, steps_between
from explorer.sharding.layout import Layout, Shape, ranks
from explorer.sharding.routed import fullest_shape, in_rank_order, moves_rows, within_rows
from explorer.sharding.strategy import Strategy

_SPLIT_NORM_KERNELS, _SPLIT_NORM_PASSES = 10, 16  # of a split batch norm's backward, beyond the fused kernel's


def lasting_bytes(graph: Graph, parameter: Parameter, settings: StepSettings) -> int:
    """What the GPUs that share a weight hold in all for it, its gradient and its optimizer's state, at the least."""
    node = graph.nodes[parameter.node]
    nbytes = math.prod(node.shape) * itemsize(parameter.dtype)
    if parameter.has_gradient:
        state = state_bytes(graph, node, settings.optimizer, Layout.replicated(len(node.shape)), ())
        nbytes = (2 + settings.ema) * nbytes + state
    return 0 if settings.offload else nbytes


class Conversion(NamedTuple):
    """A redistribution with its time and memory. `held` is what it keeps across micro-steps."""

    steps: tuple[Step, ...]
    wire_dtype: str
    dtype: str
    overwrites: bool
    tasks: tuple[Task, ...]
    nbytes: int
    scratch: int
    resident: bool = False
    deferred: int = 0
    held: int = 0

    @property
    def communicates(self) -> bool:
        return any(step.is_collective for step in self.steps)

    def as_resident(self) -> "Conversion":
        return self._replace(tasks=once_a_step(self.tasks), nbytes=0, resident=True, held=self.nbytes)

    def instruction(self, *, node: int, source: int, target: int) -> Convert:
        """As a blocking instruction between two buffers."""
        return Convert(
            node=node,
            source=source,
            target=target,
            steps=self.steps,
            wire_dtype=self.wire_dtype,
            dtype=self.dtype,
            stream=BLOCKING,
            overwrites=self.overwrites,
            scratch=self.scratch,
            tasks=self.tasks,
            resident=self.resident,
            deferred=self.deferred,
        )


def unchanged(dtype: str, nbytes: int) -> Conversion:
    """For a tensor that only goes to or from the host. `offload.with_host_copies` gives it its task."""
    return Conversion(steps=(), wire_dtype=dtype, dtype=dtype, overwrites=False, tasks=(), nbytes=nbytes, scratch=0)


def once_a_step(tasks: Iterable[Task]) -> tuple[Task, ...]:
    return tuple(task._replace(once=True) for task in tasks)


_Run = tuple[Strategy, tuple[Buffer, ...], tuple[Task, ...], int]


class Pricer:
    """The prices of one graph's nodes and conversions, on one cluster. A recipe's `is_stock` PyTorch."""

    def __init__(self, graph: Graph, cluster: Cluster, settings: StepSettings, *, is_stock: bool = False) -> None:
        self.graph, self.cluster, self.settings = graph, cluster, settings
        self.mesh = cluster.shape
        self._stored = {graph.nodes[p.node].outputs[0].id: p.dtype for p in graph.parameters.values()}
        self.kernels = KernelPrices(graph, cluster, settings, is_stock)
        self._shares = self.kernels.shares
        self._numel: dict[tuple[Layout, Shape], int] = {}
        self._nodes: dict[Any, tuple[Task, ...]] = {}
        self._attentions: dict[Any, tuple[tuple[Task, ...], int]] = {}
        self._conversions: dict[Any, Conversion] = {}
        self._last: dict[int, _Run] = {}

    def is_weight(self, value: Value) -> bool:
        return value.id in self._stored

    def stored_dtype(self, value: Value) -> str:
        return self._stored.get(value.id, value.dtype)

    def numel(self, shape: Shape, layout: Layout) -> int:
        if (layout, shape) not in self._numel:
            self._numel[layout, shape] = math.prod(layout.local_shape(shape, self.mesh))
        return self._numel[layout, shape]

    def local_shape(self, value: Value, layout: Layout) -> Shape:
        return fullest_shape(value, layout, self.mesh, self.settings.expert_imbalance)

    def nbytes(self, value: Value, layout: Layout) -> int:
        numel = self.numel(value.shape, layout) if value.route is None else math.prod(self.local_shape(value, layout))
        nbytes = numel * itemsize(self.stored_dtype(value))
        return math.ceil(nbytes * self._shares[value.id]) if value.id in self._shares else nbytes

    def run(self, node: Node, strategy: Strategy) -> _Run:
        """An op's outputs, tasks and scratch. A new budget leaves most strategies as they were, so the last is kept."""
        if (last := self._last.get(node.id)) is None or last[0] is not strategy:
            outputs = tuple(
                Buffer(value.id, layout, 0 if node.is_view else self.nbytes(value, layout), "activations")
                for value, layout in zip(node.outputs, strategy.outputs, strict=True)
            )
            self._last[node.id] = last = strategy, outputs, self._op(node, strategy), self.scratch(node, strategy)
        return last

    def node(self, node: Node, strategy: Strategy) -> tuple[Task, ...]:
        """With the synchronization of all its replicas. The lowering leaves out what turns out not to matter."""
        axes = drifting_axes(node, strategy.outputs, self.mesh)
        return self._op(node, strategy) + self.synchronize(node, strategy, axes)

    def synchronize(self, node: Node, strategy: Strategy, axes: tuple[int, ...]) -> tuple[Task, ...]:
        sizes = map(self.nbytes, node.outputs, strategy.outputs) if axes else ()
        return tuple(task for n in sizes if n for task in (self.copy(2 * n), self.collective("all_reduce", n, axes)))

    def scratch(self, node: Node, strategy: Strategy) -> int:
        if not self.kernels.has_scratch(node):
            return 0
        if tiled := self._tiled(node, strategy):
            return tiled[1]
        return self.kernels.scratch(node, *self._shapes(node, strategy))

    def _shapes(self, node: Node, strategy: Strategy) -> tuple[list[Shape], list[Shape]]:
        inputs = list(map(self.local_shape, node.inputs, strategy.inputs))
        return inputs, list(map(self.local_shape, node.outputs, strategy.outputs))

    def _op(self, node: Node, strategy: Strategy) -> tuple[Task, ...]:
        if node.is_view or not node.is_op:
            return ()
        if node.op in ops.ATTENTIONS and (tiled := self._tiled(node, strategy)):
            return tiled[0]
        if (key := (self.kernels.key(node), strategy)) not in self._nodes:
            inputs, outputs = self._shapes(node, strategy)
            exchange = self._exchange(node, strategy, inputs[0]) if strategy.exchange else ()
            self._nodes[key] = (*exchange, Task("compute", self.kernels.time(node, inputs, outputs)))
        return self._nodes[key]

    def _tiled(self, node: Node, strategy: Strategy) -> tuple[tuple[Task, ...], int] | None:
        """The tasks and scratch of an attention, if it runs in tiles."""
        if not ((is_split := splits_context(node, strategy.inputs)) or "documents" in node.args):
            return None
        if (key := (node.form(), strategy)) not in self._attentions:
            inputs = list(map(self.local_shape, node.inputs, strategy.inputs))
            if not is_split and has_packed_kernel(platform_of(self.cluster.gpu), attention_call(node, inputs)):
                return None
            send = partial(self.collective, "send_recv", axes=strategy.exchange)
            tiled = TiledAttention(self.cluster, node, strategy, inputs, self.settings, send)
            self._attentions[key] = tiled.tasks(), tiled.scratch()
        return self._attentions[key]

    def _exchange(self, node: Node, strategy: Strategy, shape: Shape) -> tuple[Task, ...]:
        """A pass over the input for its statistic, which is then gathered: one number a row, or four a channel.

        A chunked loss has its two for each token at hand.
        """
        if node.op == ops.CHUNKED_LOSS:
            nbytes = 8 * math.prod(shape[:-1]) * ranks(strategy.exchange, self.mesh)
            return (self.collective("all_gather", nbytes, strategy.exchange),)
        numbers = math.prod(shape) // shape[node.args["dim"]] if "dim" in node.args else 4 * shape[1]
        gathered = 4 * numbers * ranks(strategy.exchange, self.mesh)
        gpu, numel, size = self.cluster.gpu, math.prod(shape), itemsize(node.inputs[0].dtype)
        scan = streaming_time(gpu, numel * size)
        if node.op == ops.BATCH_NORM_BACKWARD:  # it is written out in plain ops, which a CPU runs in float64
            wide = 8 if gpu.synchronous else max(size, 4)
            scan = _SPLIT_NORM_KERNELS * streaming_time(gpu, numel * _SPLIT_NORM_PASSES * wide / _SPLIT_NORM_KERNELS)
        return Task("compute", scan), self.collective("all_gather", gathered, strategy.exchange)

    def use(self, value: Value, source: Layout, target: Layout, overwrites: bool = False) -> Conversion | None:
        """What it takes to use a value in another layout. A weight is cast before it is gathered."""
        if value.route is not None and source != target:
            return self._routed(value, source, target)
        dtypes = self.stored_dtype(value), value.dtype, value.dtype
        return self._conversion(value.shape, source, target, overwrites, *dtypes)

    def is_offloaded(self, value: Value) -> bool:
        return self.settings.offload and self.is_weight(value)

    def fetch(self, value: Value, stored: Layout, target: Layout) -> Conversion | None:
        """As `use`, from where the value was made. A weight on the host takes a copy even if nothing else changes."""
        how = self.use(value, stored, target)
        return unchanged(value.dtype, self.nbytes(value, target)) if how is None and self.is_offloaded(value) else how

    def gradient(self, sink: Node, source: Layout, target: Layout) -> Conversion | None:
        """What it takes to reduce a gradient into the layout and dtype of its weight."""
        value, stored = sink.inputs[0], self.stored_dtype(self.graph.nodes[sink.args["target"]].outputs[0])
        wire = (source.partial and is_float(value.dtype) and self.settings.reduce_dtype) or value.dtype
        return self._conversion(value.shape, source, target, self.has_one_reader(value), value.dtype, wire, stored)

    def deferring(self, sink: Node, how: Conversion, deferred: int) -> Conversion:
        """A gradient's reduction with its last steps left to the last micro-step, if those communicate."""
        first = max(len(how.steps) - deferred, 0)
        now, later, value = how.steps[:first], how.steps[first:], sink.inputs[0]
        if not self.is_accumulated(sink) or not any(step.is_collective for step in later):
            return how
        shape, wire, stored, between = value.shape, how.wire_dtype, how.dtype, later[0].before
        arriving = wire if now else value.dtype
        head = self._price(shape, now, how.steps[0].before, how.overwrites, value.dtype, arriving, arriving)
        tail = self._price(shape, later, between, False, stored, wire, stored)
        held = self.numel(shape, between) * itemsize(stored)
        return how._replace(
            tasks=(*head.tasks, self.copy(head.nbytes + 2 * held), *once_a_step(tail.tasks)),
            scratch=max(head.nbytes + head.scratch - tail.nbytes, tail.scratch),
            deferred=len(later),
            held=held,
        )

    def has_one_reader(self, value: Value) -> bool:
        maker = self.graph.producer[value.id]
        if len(self.graph.consumers[value.id]) > 1 or not maker.is_op:
            return False
        return not maker.is_view or (maker.op == ops.RESHAPE and self.has_one_reader(maker.inputs[0]))

    def store(self, sink: Node, layout: Layout) -> tuple[Task, ...]:
        if not self.is_accumulated(sink):
            return ()
        return (self.copy(3 * self.nbytes(self.graph.nodes[sink.args["target"]].outputs[0], layout)),)

    def is_accumulated(self, sink: Node) -> bool:
        """Whether the node adds its tensor to an accumulator. The others hold on to theirs."""
        return sink.op == "gradient" and self.settings.grad_accum > 1

    @property
    def keeps_gradients(self) -> bool:
        """Whether a stored gradient stays in its buffer, and goes neither to an accumulator nor to the host."""
        return self.settings.grad_accum == 1 and not self.settings.offload

    def optimizer_bytes(self, parameter: Node, layout: Layout) -> int:
        average = self.settings.ema * self.nbytes(parameter.outputs[0], layout)
        return average + state_bytes(self.graph, parameter, self.settings.optimizer, layout, self.mesh)

    def update(self, parameter: Node, layout: Layout) -> Update:
        if self.settings.offload:
            passes = FUSED[self.settings.optimizer][1] + self.settings.ema * AVERAGE_PASSES
            time = host_time(self.cluster, passes * self.nbytes(parameter.outputs[0], layout))
            return Update(parameter.id, (Task("host", time),))
        update = update_of(self.graph, parameter, self.settings.optimizer, layout, self.cluster, self._redistribute)
        if not self.settings.ema:
            return update
        time = streaming_time(self.cluster.gpu, AVERAGE_PASSES * self.nbytes(parameter.outputs[0], layout), "sgd")
        return replace(update, tasks=(*update.tasks, Task("compute", time)))

    def _redistribute(self, shape: Shape, source: Layout, target: Layout, dtype: str) -> tuple[tuple[Task, ...], int]:
        how = self._conversion(shape, source, target, False, dtype, dtype, dtype)
        return (how.tasks, how.nbytes + how.scratch) if how else ((), 0)

    def copy(self, traffic: int) -> Task:
        return Task("copy", streaming_time(self.cluster.gpu, traffic))

    def collective(self, kind: str, nbytes: int, axes: tuple[int, ...]) -> Task:
        span = self.cluster.span(axes)
        return Task(
            kind, self.cluster.time_over(kind, nbytes, span), "network" if span.nodes > 1 else "node", axes, nbytes
        )

    def _conversion(
        self, shape: Shape, source: Layout, target: Layout, overwrites: bool, *dtypes: str
    ) -> Conversion | None:
        if source == target and dtypes[0] == dtypes[1] == dtypes[2]:
            return None
        if (key := (shape, source, target, overwrites, dtypes)) not in self._conversions:
            steps = steps_between(source, target, shape, self.mesh)
            self._conversions[key] = self._price(shape, steps, source, overwrites, *dtypes)
        return self._conversions[key]

    def _routed(self, value: Value, source: Layout, target: Layout) -> Conversion:
        if (key := (value.shape, value.dtype, value.id == value.route, source, target)) not in self._conversions:
            steps = steps_between(source, target, value.shape, self.mesh, True)
            tasks: list[Task] = []
            held = peak = 0
            for step in steps:
                if moves_rows(step):
                    own, most = self._moving_rows(value, step)
                else:
                    plain, shape = within_rows(step), (*self.local_shape(value, step.before)[:2], *value.shape[2:])
                    how = self._price(shape, (plain,), plain.before, False, *[value.dtype] * 3)
                    own, most = list(how.tasks), how.nbytes + how.scratch
                tasks, peak, held = tasks + own, max(peak, held + most), self.nbytes(value, step.after)
            self._conversions[key] = Conversion(steps, value.dtype, value.dtype, False, tuple(tasks), held, peak - held)
        return self._conversions[key]

    def _moving_rows(self, value: Value, step: Step) -> tuple[list[Task], int]:
        """The tasks of one step, and the most that it allocates at once.

        The route pays for the exchange of sizes. Rows that take an all-to-all go its way, or back, and reuse them.
        """
        before, after = self.nbytes(value, step.before), self.nbytes(value, step.after)
        count, tasks = ranks(step.axes, self.mesh), []
        if value.id == value.route or step.kind != "all_to_all":
            tasks += [self.collective("all_to_all", 8 * count, step.axes)] * step.is_collective
            tasks.append(Task("host_wait", sync_time(self.cluster.gpu)))
        if step.kind == "slice":
            return [*tasks, self.copy(2 * after)], after
        sent = count * before if step.kind == "all_gather" else before
        received = count * after if step.kind == "reduce_scatter" else after
        packs, unpacks = (not in_rank_order(step, sent=s, shape=value.shape, mesh=self.mesh) for s in (True, False))
        unpacks |= step.kind == "reduce_scatter"  # a sum
        if step.kind == "all_to_all" and self.settings.software.fused_dispatch:
            return [*tasks, self._fused_dispatch(value, step, max(sent, received))], received
        tasks += [self.copy(2 * sent)] * packs
        tasks.append(self.collective("all_to_all", max(sent, received), step.axes))
        tasks += [self.copy(received + after)] * unpacks
        return tasks, received + max(sent * packs, after * unpacks)

    def _fused_dispatch(self, value: Value, step: Step, nbytes: int) -> Task:
        """A token goes once to each node that has one of its experts, or inside one node once to each such rank."""
        span = self.cluster.span(step.axes)
        dispatch = next((node for node in self.graph.consumers[value.route or 0] if node.op == ops.DISPATCH), None)
        choices = value.shape[1] // dispatch.inputs[1].shape[0] if dispatch else 1
        places = span.nodes if span.nodes > 1 else span.ranks
        copies = places * (1 - (1 - 1 / places) ** choices)
        return self.collective("all_to_all", math.ceil(nbytes * copies / choices), step.axes)

    def _price(
        self, shape: Shape, steps: tuple[Step, ...], source: Layout, overwrites: bool, first: str, wire: str, last: str
    ) -> Conversion:
        target = steps[-1].after if steps else source
        tasks: list[Task] = []
        held = peak = 0  # the intermediate in hand, and the most that is allocated at once

        def copy(read: int, written: int) -> None:
            nonlocal held, peak
            tasks.append(self.copy(read + written))
            held, peak = written, max(peak, held + written)

        if first != wire:
            copy(self.numel(shape, source) * itemsize(first), self.numel(shape, source) * itemsize(wire))
        for step in steps:
            before, after = (self.numel(shape, layout) * itemsize(wire) for layout in (step.before, step.after))
            count = ranks(step.axes, self.mesh)
            if not step.is_collective:
                copy(after, after)
            elif step.kind == "all_reduce":
                if not held and not overwrites:  # it works in place
                    copy(before, before)
                tasks.append(self.collective(step.kind, before, step.axes))
            else:
                if step.kind == "all_to_all":
                    smaller = step.before._replace(
                        dims=_both(step), units=tuple(map(max, step.before.units, step.after.units))
                    )
                    sent = received = count * self.numel(shape, smaller) * itemsize(wire)
                else:
                    sent, received = (before, count * before) if step.kind == "all_gather" else (count * after, after)
                if step.kind != "all_gather" and not is_contiguous(step, step.scattered_dim, sent == before):
                    copy(before, sent)
                tasks.append(self.collective(step.kind, max(sent, received), step.axes))
                held, peak = received, max(peak, held + received)
                if step.kind != "reduce_scatter" and not is_contiguous(step, step.gathered_dim, received == after):
                    copy(received, after)
        nbytes = self.numel(shape, target) * itemsize(last)
        if wire != last:
            copy(self.numel(shape, target) * itemsize(wire), nbytes)
        return Conversion(
            steps=steps,
            wire_dtype=wire,
            dtype=last,
            overwrites=overwrites,
            tasks=tuple(tasks),
            nbytes=nbytes,
            scratch=peak - nbytes,
        )


def _both(step: Step) -> tuple[tuple[int, ...], ...]:
    """The dims of the piece that one rank sends to another: split as before the step and as after it."""
    return tuple(max(pair, key=len) for pair in zip(step.before.dims, step.after.dims, strict=True))


def is_contiguous(step: Step, dim: int, even: bool) -> bool:
    """Whether the ranks' pieces lie end to end in rank order, so that no copy has to pack or unpack them."""
    return dim == 0 and even and list(step.axes) == sorted(step.axes)
