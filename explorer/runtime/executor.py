"""One rank running a plan's program, instruction by instruction."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.graph import Graph, ops
from explorer.graph.calls import is_random
from explorer.graph.dtypes import torch_dtype
from explorer.graph.fp8 import fp8_roles
from explorer.plan.plan import Plan
from explorer.program.instructions import (
    BLOCKING,
    TO_HOST,
    Compute,
    Convert,
    Free,
    Instruction,
    Store,
    Update,
    Wait,
    host_copy_in,
)
from explorer.program.optimizers import optimizer_of
from explorer.program.replicas import axes_to_synchronize
from explorer.runtime.collectives.buckets import Stages, finished
from explorer.runtime.collectives.communication import Communication
from explorer.runtime.collectives.deferred import DeferredReduction, conversion_stages
from explorer.runtime.collectives.groups import background, group_along, peers_present
from explorer.runtime.collectives.redistribute import Collectives
from explorer.runtime.collectives.routed import Routing, balanced_route
from explorer.runtime.collectives.synchronized import synchronized
from explorer.runtime.devices import Work
from explorer.runtime.host import to_device, to_host, wait_for
from explorer.runtime.kernels.compiled import CompiledRegion, with_regions
from explorer.runtime.kernels.context import ContextRank
from explorer.runtime.kernels.dispatch import Kernel, Local, kernel_for
from explorer.runtime.kernels.fp8 import Fp8
from explorer.runtime.kernels.indices import OutOfRangeError, explained, reads_indices
from explorer.runtime.kernels.optimizers import Optimizer, WeightShard
from explorer.runtime.kernels.randomness import random_kernel
from explorer.runtime.launch.watchdog import beat
from explorer.sharding.context import SEQUENCE_DIM, Context, splits_context
from explorer.sharding.layout import Box, Layout, shape_of
from explorer.traces.timeline import MEMCPY

T = TypeVar("T")
CopyKey = tuple[str, Layout, str]  # a weight's name, and the layout and dtype of its copy


class Watcher(Protocol):
    """What measures an executor as it runs."""

    def stage(self, instruction: Convert, stream: int, work: Callable[[], T]) -> T:
        """Run a conversion, or a part of it, on the stream that is current."""

    def after(self, instruction: Instruction | CompiledRegion) -> None: ...


class Executor:
    """One rank's runner of a program.

    Needs the default process group, whose ranks must all make it together. It holds no tensor of its own.

    A caller puts this rank's part of each source in `slots`, and may replace any of these between two sections.

    Attributes:
        slots: Tensors by buffer.
        routings: By route, where its layer's rows are. Like `slots`, they last from a forward to its backward.
        results: The loss, outputs and new buffers, by node.
        gradients: By source node. A gradient is added in place to one that is already there.
        unreduced: By source node, the sums that wait for the deferred steps of their reductions. Once those have run, a
            sum leaves for `gradients`.
        may_wait: The source nodes whose deferred steps need not run now. A bucket waits only if all of its parts may.
        copies: The resident copies of weights. Those that are here are not made again, so the caller must drop them
            when a weight changes. With None, each is let go after its last use.
        optimizers: By source node, for the optimizer's section.
        accumulates: Whether a gradient will be added to, and so must be a tensor of its own.
        sections: The program's, the parts of its backward, and "unshard", which makes all of `copies`.
        inside_kernel: Gives a context for each kernel that is predicted to take scratch.
        seed: Of the random ops. A forward and its backward need the same one.
        fake_peers: No other rank exists. Background work then runs in line, so as not to disturb the kernels' times.

    Args:
        draw_as_one_device: Random ops and float8 scales are those of one device, so that a check can be tight.
        real_labels: A label outside the classes is an error.
        supervised: An exception on one rank ends them all. Otherwise CPU ranks raise together for a bad index.
        whole: For a stage, the graph that it is cut from. Random ops draw as they would there.
    """

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        *,
        communication: Communication | None = None,
        draw_as_one_device: bool = False,
        fake_peers: bool = False,
        real_labels: bool = True,
        supervised: bool = False,
        whole: Graph | None = None,
    ) -> None:
        self.plan, self.program, self.graph, self.device = plan, plan.program, plan.graph, device
        self.seed, self.fake_peers, self.accumulates = 0, fake_peers, plan.settings.grad_accum > 1
        self.watcher: Watcher | None = None
        self.inside_kernel: Callable[[], AbstractContextManager[object]] | None = None
        self.slots: dict[int, Tensor] = {}
        self.routings: dict[int, Routing] = {}
        self.results: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        self.optimizers: dict[int, Optimizer] = {}
        self.unreduced: dict[int, Tensor] = {}
        self.may_wait: Collection[int] = ()
        self.copies: dict[CopyKey, Tensor] | None = None
        self._pending: dict[int, tuple[Convert, Work]] = {}
        instructions = self.program.forward + self.program.backward
        converts = [i for i in instructions if isinstance(i, Convert)]
        self.copy_keys = {part.target: self._copy_key(part) for i in converts if i.resident for part in i.parts}
        self._deferred = {
            i.target: DeferredReduction(i, [self.graph.nodes[part.node].args["target"] for part in i.parts])
            for i in converts
            if i.deferred
        }
        self._may_be_absent = {part.target for i in converts if i.deferred for part in i.parts}
        self._replicas, mesh = _replicas_of(plan), plan.cluster.within or plan.cluster.shape
        self.streams = {s: Collectives(mesh, axes, s, communication, device) for s, axes in _axes_of(plan).items()}
        self._ids = {node.name: node.id for node in whole.nodes} if whole else None
        for stream in self.streams.values():
            stream.fake_peers = fake_peers
        self._background = {s: background(device, s) for s in self.streams if s != BLOCKING and not fake_peers}
        in_tiles = (self.graph.nodes[i.node] for i in instructions if isinstance(i, Compute) and self._place(i))
        self._needing_lse = {self.graph.producer[n.operand("lse").id].id for n in in_tiles if "lse" in n.args}
        self._fp8 = fp8_roles(self.graph, plan.settings.fp8_layers)
        self._kernels = {
            i.node: self._kernel(i, draw_as_one_device, real_labels) for i in instructions if isinstance(i, Compute)
        }
        on_cpu = device.type == "cpu"
        self.sections = {**self.program.sections, **self.program.backward_parts}
        self.sections["unshard"] = tuple(step for i in converts if i.resident for step in _alone(i))
        parts = (self.program.forward, *self.program.backward_parts.values())
        sections = parts if plan.settings.compile else ()
        self._compiled = {
            id(part): with_regions(part, self.graph, self._kernels, self.box, on_cpu, self._fp8) for part in sections
        }
        looks_up = any(isinstance(i, Compute) and reads_indices(self.graph.nodes[i.node]) for i in self.program.forward)
        together = looks_up and on_cpu and not supervised and plan.cluster.n_gpus > 1
        self._failing_group = group_along(mesh, _own_axes(plan), BLOCKING) if together else None

    def box(self, buffer: int) -> Box:
        value, layout, *_ = self.program.buffers[buffer]
        return self.streams[BLOCKING].box(layout, self.graph.value(value).shape)

    def new_optimizer(self, node: int, weight: Tensor) -> Optimizer:
        """The plan's, for this rank's part of a weight."""
        source, stream, settings = self.graph.nodes[node], self.streams[BLOCKING], self.plan.settings
        box = self.box(self.program.sources[node])
        shard = WeightShard(source.shape, self.plan.layout(node), self.plan.cluster.shape, box, stream.convert)
        return Optimizer(optimizer_of(self.graph, source, settings.optimizer), weight, shard, ema=settings.ema)

    def _copy_key(self, convert: Convert) -> CopyKey:
        copy = self.program.buffers[convert.target]
        return self.graph.producer[copy.value].name, copy.layout, convert.dtype

    def _kernel(self, instruction: Compute, draw_as_one_device: bool, real_labels: bool) -> Kernel:
        node = self.graph.nodes[instruction.node]
        float8 = Fp8.on(self.device, self._fp8[node.id]) if node.id in self._fp8 else None
        sharing = _own_axes(self.plan) if float8 and draw_as_one_device else instruction.exchange
        share = partial(self.streams[BLOCKING].stack, sharing) if sharing else None
        inputs, outputs = ([self.box(b) for b in buffers] for buffers in (instruction.inputs, instruction.outputs))
        local = Local(
            inputs, outputs, share, real_labels, self._place(instruction), node.id in self._needing_lse, float8
        )
        if is_random(node):
            if self._ids:
                origin = None if node.origin is None else self._ids.get(self.graph.nodes[node.origin].name)
                node = replace(node, id=self._ids[node.name], origin=origin)
            kernel = random_kernel(node, local, self.device, lambda: self.seed, draw_as_one_device)
        else:
            kernel = kernel_for(node, local, self.device)
        if node.op == ops.ROUTE:
            return partial(self._route, kernel, instruction.outputs[0])
        axes = self._replicas.get(instruction.node)
        return synchronized(kernel, node, outputs, self.streams[BLOCKING], axes) if axes else kernel

    def _place(self, instruction: Compute) -> ContextRank | None:
        node, stream = self.graph.nodes[instruction.node], self.streams[BLOCKING]
        layouts = tuple(self.program.buffers[buffer].layout for buffer in instruction.inputs)
        if not splits_context(node, layouts):
            return None
        index = 0
        for axis in layouts[0].dims[SEQUENCE_DIM]:
            index = index * stream.mesh[axis] + stream.coordinates[axis]
        return ContextRank(
            Context.of(node, layouts, stream.mesh), index, partial(stream.send_receive, instruction.exchange)
        )

    def _route(self, kernel: Kernel, buffer: int, ids: Sequence[Tensor]) -> list[Tensor]:
        value, layout, *_ = self.program.buffers[buffer]
        if self.fake_peers:
            route = balanced_route(self.box(buffer), self.graph.value(value).shape, self.device)[None]
        else:
            (route,) = kernel(ids)
        self.routings[value] = Routing(layout, route)
        return [route]

    def run(self, section: Sequence[Instruction]) -> None:
        """Run one of the program's sections. Its casts are all in the graph, so a caller's autocast is set aside."""
        together = self._failing_group is not None and section is self.program.forward
        failure: Exception | None = None
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for instruction in self._compiled.get(id(section), section):
                try:
                    self._execute(instruction)
                except Exception as error:
                    if not isinstance(instruction, Free | Wait):
                        node = self.graph.nodes[instruction.node]
                        error.add_note(f"while running {node.name} ({node.op}, {node.source})")
                    if not isinstance(instruction, Compute) or self.device.type != "cpu":
                        raise
                    if instruction.exchange and not (node.op == ops.CHUNKED_LOSS and isinstance(error, IndexError)):
                        raise  # the peers may still wait in this op; a chunked loss checks its labels after that
                    failure = failure or explained(error, node, [self.slots[buffer] for buffer in instruction.inputs])
                    if not together or (node.is_routed and node.op != ops.ROUTE):
                        raise failure from error.__cause__
                    # The other ranks wait in the collectives to come, so this one goes on to the end.
                    self.slots.update(zip(instruction.outputs, self._stand_ins(instruction), strict=True))
                if self.watcher:
                    self.watcher.after(instruction)
                beat()
        if self.plan.settings.offload:
            wait_for(self.device)
        if together:
            _raise_together(failure, self._failing_group)

    def finish_reductions(self) -> None:
        """Run the deferred steps on what is in `unreduced`, with no backward."""
        stores = {i.buffer: i for i in self.program.backward if isinstance(i, Store)}
        for convert in (i for i in self.program.backward if isinstance(i, Convert) and i.deferred):
            weights = self._deferred[convert.target].weights
            if like := [self.unreduced[weight] for weight in weights if weight in self.unreduced]:
                for weight, part in zip(weights, convert.parts, strict=True):
                    if weight not in self.unreduced:  # another program's bucket has taken it
                        box = self.streams[BLOCKING].box(
                            part.steps[-part.deferred].before, self.graph.nodes[weight].shape
                        )
                        self.unreduced[weight] = like[0].new_zeros(shape_of(box))
                del like
                self.run(_alone(convert, *(stores[part.target] for part in convert.parts)))

    def let_go(self) -> None:
        """Of all that a caller lent it."""
        self.slots, self.routings, self.results, self.gradients, self.unreduced = {}, {}, {}, {}, {}
        self.may_wait, self.copies, self.watcher, self.inside_kernel = (), None, None, None

    def _stand_ins(self, failed: Compute) -> Sequence[Tensor]:
        node = self.graph.nodes[failed.node]
        if node.op == ops.ROUTE:
            return self._kernels[node.id]([torch.zeros_like(self.slots[failed.inputs[0]])])
        return [
            torch.zeros(shape_of(self.box(buffer)), dtype=torch_dtype(value.dtype), device=self.device)
            for buffer, value in zip(failed.outputs, node.outputs, strict=True)
        ]

    def _execute(self, instruction: Instruction | CompiledRegion) -> None:
        slots = self.slots
        if type(instruction) is Free:
            slots.pop(instruction.buffer, None)
        elif type(instruction) is Compute:
            kernel, tensors = self._kernels[instruction.node], [slots[buffer] for buffer in instruction.inputs]
            if self.inside_kernel and instruction.scratch:
                with self.inside_kernel():
                    made = kernel(tensors)
            else:
                made = kernel(tensors)
            slots.update(zip(instruction.outputs, made, strict=True))
        elif type(instruction) is Convert:
            self._start(instruction)
        elif type(instruction) is Wait:
            self._arrive(*self._pending.pop(instruction.buffer))
        elif type(instruction) is Store:
            if instruction.buffer in slots or instruction.buffer not in self._may_be_absent:
                self._store(instruction, slots[instruction.buffer])
        elif type(instruction) is Update:
            with self.inside_kernel() if self.inside_kernel and instruction.scratch else nullcontext():
                self.optimizers[instruction.node].step(self.gradients[instruction.node])
        elif type(instruction) is CompiledRegion:
            slots.update(zip(instruction.outputs, instruction([slots[b] for b in instruction.inputs]), strict=True))

    def _start(self, instruction: Convert) -> None:
        for part in instruction.parts:
            self.slots.pop(part.target, None)  # the room that was reserved for it
        is_due = instruction.deferred and instruction.source not in self.slots  # in `finish_reductions`
        sources = [] if is_due else [self.slots[part.source] for part in instruction.parts]
        work: Work
        if instruction.resident and (held := self._held_copies(instruction)):
            work = held.copy
        elif instruction.background and instruction.staged:
            work = self._start_staged(instruction, self._stages(instruction, sources))
        else:
            work = partial(_results, instruction, self._stages(instruction, sources))
            if instruction.background:
                work = self._beside(instruction, work)
            else:
                work = partial(self._stage, instruction, BLOCKING, work)
        if instruction.background:
            self._pending[instruction.target] = instruction, work
        else:
            self._arrive(instruction, work)

    def _held_copies(self, instruction: Convert) -> dict[int, Tensor]:
        """All of a bucket's, or none: it is then made again whole, and the others make room for that."""
        copies, keys = self.copies or {}, {part.target: self.copy_keys[part.target] for part in instruction.parts}
        held = {target: copies.pop(key) for target, key in keys.items() if key in copies}
        return held if len(held) == len(keys) else {}

    def _copied(self, copy: Callable[[Tensor, torch.device], Tensor], given: list[Tensor], stream: int) -> list[Tensor]:
        with self.streams[stream].around(MEMCPY, sum(tensor.nbytes for tensor in given)):
            return [copy(tensor, self.device) for tensor in given]

    def _stages(self, instruction: Convert, sources: list[Tensor]) -> Stages:
        if self.plan.settings.offload and instruction.host_copy:
            return self._with_host_copy(instruction, sources)
        return self._conversion(instruction, sources)

    def _with_host_copy(self, instruction: Convert, tensors: list[Tensor]) -> Stages:
        if instruction.host_copy == TO_HOST:
            tensors = yield from self._conversion(instruction, tensors)
            return self._copied(to_host, tensors, instruction.stream)
        if instruction.staged:
            yield ()  # the compute stream has nothing to copy in
        stages = self._conversion(instruction, self._copied(to_device, tensors, instruction.stream))
        if instruction.staged:
            next(stages)
        return (yield from stages)

    def _conversion(self, instruction: Convert, sources: list[Tensor]) -> Stages:
        stream = self.streams[instruction.stream]
        values = [self.graph.value(self.program.buffers[part.source].value) for part in instruction.parts]
        if (route := values[0].route) is not None:
            return self.routings[route].stages(stream, instruction.steps, sources[0], values[0])
        shapes = [value.shape for value in values]
        if reduction := self._deferred.get(instruction.target):
            waits = all(weight in self.may_wait for weight in reduction.weights)
            if waits or any(weight in self.unreduced for weight in reduction.weights):
                return reduction.stages(stream, sources, shapes, self.unreduced, not waits)
        return conversion_stages(stream, instruction, sources, shapes)

    def _arrive(self, instruction: Convert, work: Work) -> None:
        results = work()
        self.slots.update(results)
        if instruction.resident and self.copies is not None:
            self.copies.update((self.copy_keys[target], copy) for target, copy in results.items())
        if instruction.deferred and results:  # only now, since another stream was reading them
            for weight in self._deferred[instruction.target].weights:
                self.unreduced.pop(weight, None)

    def _beside(self, instruction: Convert, work: Work) -> Work:
        work = partial(self._stage, instruction, instruction.stream, work)
        return work().copy if self.fake_peers else self._background[instruction.stream].start(work)

    def _stage(self, instruction: Convert, stream: int, work: Callable[[], T]) -> T:
        return self.watcher.stage(instruction, stream, work) if self.watcher else work()

    def _start_staged(self, instruction: Convert, stages: Stages) -> Work:
        """As FSDP2 does: copy in on the compute stream, and copy a gather out there too, once it is needed."""
        # The compute stream owns these buffers, and could reuse them in flight if they were dropped before the wait.
        in_flight = list(self._stage(instruction, BLOCKING, partial(next, stages)))
        finish = partial(_results, instruction, stages)

        def gather() -> dict[int, Tensor]:
            next(stages)
            return {}

        wait = self._beside(instruction, gather if instruction.copies_out_late else finish)

        def arrive() -> dict[int, Tensor]:
            results = wait()
            in_flight.clear()
            return self._stage(instruction, BLOCKING, finish) if instruction.copies_out_late else results

        return arrive

    def _store(self, store: Store, tensor: Tensor) -> None:
        node, tensor = self.graph.nodes[store.node], tensor.resolve_conj().resolve_neg()
        if node.op != "gradient":
            self.results[node.id] = tensor
        elif self.plan.settings.offload:
            (tensor,) = self._copied(to_host, [tensor], BLOCKING) if host_copy_in(store.tasks) else (tensor,)
            if (total := self.gradients.setdefault(node.args["target"], tensor)) is not tensor:
                wait_for(self.device)
                total += tensor
        elif (target := node.args["target"]) in self.gradients:
            self.gradients[target] += tensor
        else:
            is_added_to = self.accumulates or self.graph.nodes[target].args.get("shared")
            self.gradients[target] = tensor.clone() if is_added_to else tensor


def _results(convert: Convert, stages: Stages) -> dict[int, Tensor]:
    """By buffer. A reduction that waits has none."""
    results = finished(stages)
    return dict(zip((part.target for part in convert.parts), results, strict=True)) if results else {}


def _alone(convert: Convert, *stores: Store) -> list[Instruction]:
    """What runs a conversion outside its section."""
    return [
        convert,
        *[Wait(convert.target)] * convert.background,
        *stores,
        *(Free(part.target) for part in convert.parts),
    ]


@cached()
def _replicas_of(plan: Plan) -> dict[int, tuple[int, ...]]:
    """A plan from before `synchronized` does not say where."""
    instructions = plan.program.forward + plan.program.backward
    replicas = axes_to_synchronize(plan.graph, plan.program.buffers, instructions, plan.cluster.shape)
    return replicas | {i.node: i.synchronized for i in instructions if isinstance(i, Compute) and i.synchronized}


def _own_axes(plan: Plan) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(plan.cluster.shape) if size > 1)


def _axes_of(plan: Plan) -> dict[int, set[tuple[int, ...]]]:
    """By stream, the axes of its collectives."""
    axes = {BLOCKING: set(_replicas_of(plan).values())}
    if plan.settings.fp8_layers and _own_axes(plan):
        axes[BLOCKING].add(_own_axes(plan))
    for i in plan.program.forward + plan.program.backward + plan.program.optimizer:
        if isinstance(i, Compute | Convert | Update):
            axes.setdefault(getattr(i, "stream", BLOCKING), set()).update(t.axes for t in i.tasks if t.link and t.axes)
    return dict(sorted(axes.items()))


def make_groups(stage: Plan) -> None:
    """Those that a stage's executor will need. Every rank must call it for every stage, also for the others'."""
    for stream, axes in _axes_of(stage).items():
        for each in sorted({tuple(sorted(each)) for each in axes}):
            group_along(stage.cluster.within or (), each, stream)


def _raise_together(failure: Exception | None, group: Any) -> None:
    """Every rank of the group calls it, and all raise if one has failed."""
    ranks = dist.get_world_size()
    first = torch.tensor(dist.get_rank() if failure else ranks, device="cpu")
    with peers_present():
        dist.all_reduce(first, dist.ReduceOp.MIN, group)
        if first == ranks:
            return
        report = [isinstance(failure, OutOfRangeError), str(failure)]
        dist.broadcast_object_list(report, int(first), group)
    error = failure or (OutOfRangeError if report[0] else ExplorerError)(f"on rank {int(first)}: {report[1]}")
    vars(error)["on_every_rank"] = True
    raise error
