"""One rank running a plan's program, instruction by instruction."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from explorer.graph.calls import is_random
from explorer.graph.dtypes import torch_dtype
from explorer.plan.plan import Plan
from explorer.runtime.buckets import run_bucket
from explorer.runtime.collectives import Collectives
from explorer.runtime.devices import Background, Work
from explorer.runtime.kernels import Box, Kernel, Local, kernel_for
from explorer.runtime.optimizers import Optimizer
from explorer.runtime.randomness import random_kernel
from explorer.runtime.values import whole_value
from explorer.schedule.program import BLOCKING, Compute, Convert, Free, Instruction, Store, Update, Wait


class Watcher(Protocol):
    def timed(self, instruction: Instruction, work: Callable[[], object]) -> object: ...

    def after(self, instruction: Instruction) -> None: ...


class Executor:
    """Needs the default process group.

    `results` has the loss, outputs and new buffers by node, and `gradients` has each by its source node.
    A caller that passes `sources`, this rank's part by node, keeps `slots` up to date and has its own optimizer.
    """

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        *,
        draw_as_one_device: bool = False,
        sources: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.plan, self.program, self.graph, self.device = plan, plan.program, plan.graph, device
        self.micro_steps = 0
        self.watcher: Watcher | None = None
        self.slots: dict[int, Tensor] = {}
        self.results: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        self._pending: dict[int, Work] = {}
        instructions = self.program.forward + self.program.backward
        streams = sorted({BLOCKING} | {i.stream for i in instructions if isinstance(i, Convert)})
        self._background = {stream: Background(device) for stream in streams[1:]}
        # Each stream has its own groups, so that a blocking collective never queues behind a prefetch.
        self._streams = {
            stream: Collectives(
                plan.cluster.shape,
                (
                    task.axes
                    for i in instructions
                    if isinstance(i, Compute | Convert)
                    for task in i.tasks
                    if task.link and getattr(i, "stream", BLOCKING) == stream
                ),
            )
            for stream in streams
        }
        self._kernels = {i.node: self._kernel(i, draw_as_one_device) for i in instructions if isinstance(i, Compute)}
        if sources is not None:
            self.slots = {self.program.sources[node]: tensor for node, tensor in sources.items()}
            return
        for node, buffer in self.program.sources.items():
            part = whole_value(self.graph, self.graph.nodes[node], device)[self.box(buffer)]
            self.slots[buffer] = part.to(device, copy=True, memory_format=torch.contiguous_format)
            if self.graph.nodes[node].op == "output_gradient":  # so the micro-steps' gradients average
                self.slots[buffer] /= plan.settings.grad_accum
        self.optimizers = {
            update.node: Optimizer(plan.settings.optimizer, self.slots[self.program.sources[update.node]])
            for update in self.program.optimizer
            if isinstance(update, Update)
        }

    def box(self, buffer: int) -> Box:
        value, layout, *_ = self.program.buffers[buffer]
        return self._streams[0].box(layout, self._shape(value))

    def forward_and_backward(self) -> None:
        self.gradients.clear()
        for _ in range(self.plan.settings.grad_accum):
            self.slots = {buffer: self.slots[buffer] for buffer in self.program.sources.values()}
            self.results.clear()
            self.run(self.program.forward)
            self.run(self.program.backward)
            # The backward reads a buffer's old value, so the new one takes its place only now.
            for node in map(self.graph.nodes.__getitem__, self.results):
                if node.op == "buffer_update":
                    self.slots[self.program.sources[node.args["target"]]] = self.results[node.id]
            self.micro_steps += 1

    def update(self) -> None:
        self.run(self.program.optimizer)

    def _shape(self, value: int) -> tuple[int, ...]:
        return self.graph.value(value).shape

    def _kernel(self, instruction: Compute, draw_as_one_device: bool) -> Kernel:
        node = self.graph.nodes[instruction.node]
        share = partial(self._streams[0].stack, instruction.exchange) if instruction.exchange else None
        local = Local([self.box(b) for b in instruction.inputs], [self.box(b) for b in instruction.outputs], share)
        if is_random(node):
            return random_kernel(node, local, self.device, lambda: self.micro_steps, draw_as_one_device)
        return kernel_for(node, local, self.device)

    @torch.no_grad()
    def run(self, instructions: tuple[Instruction, ...]) -> None:
        for instruction in instructions:
            try:
                if self.watcher is None:
                    self._execute(instruction)
                else:
                    self.watcher.timed(instruction, partial(self._execute, instruction))
                    self.watcher.after(instruction)
            except Exception as error:
                if not isinstance(instruction, Free | Wait):
                    node = self.graph.nodes[instruction.node]
                    error.add_note(f"while running {node.name} ({node.op}, {node.source})")
                raise

    def _execute(self, instruction: Instruction) -> None:
        slots = self.slots
        match instruction:
            case Free(buffer):
                del slots[buffer]
            case Compute(node, inputs, outputs):
                slots.update(zip(outputs, self._kernels[node]([slots[buffer] for buffer in inputs]), strict=True))
            case Convert(background=False):
                slots.update(self._convert(instruction, [slots[part.source] for part in instruction.parts]))
            case Convert():
                work: Any = partial(self._convert, instruction, [slots[part.source] for part in instruction.parts])
                work = partial(self.watcher.timed, instruction, work) if self.watcher else work
                self._pending[instruction.target] = self._background[instruction.stream].start(work)
            case Wait(buffer):
                slots.update(self._pending.pop(buffer)())
            case Store(node, buffer):
                self._store(node, slots[buffer])
            case Update(node):
                self.optimizers[node].step(self.gradients[node])

    def _convert(self, instruction: Convert, sources: list[Tensor]) -> dict[int, Tensor]:
        stream, parts = self._streams[instruction.stream], instruction.parts
        shapes = [self._shape(self.program.buffers[part.source].value) for part in parts]
        if instruction.riders:
            results = run_bucket(stream, instruction, sources, shapes)
            return {part.target: result for part, result in zip(parts, results, strict=True)}
        tensor, theirs = sources[0].to(torch_dtype(instruction.wire_dtype)), sources[0].untyped_storage().data_ptr()
        for step in instruction.steps:
            ours = instruction.overwrites or tensor.untyped_storage().data_ptr() != theirs
            tensor = stream.take(step, tensor, shapes[0], ours=ours)
        return {instruction.target: tensor.to(torch_dtype(instruction.dtype))}

    def _store(self, node_id: int, tensor: Tensor) -> None:
        node = self.graph.nodes[node_id]
        if node.op != "gradient":
            self.results[node_id] = tensor
        elif (target := node.args["target"]) in self.gradients:
            self.gradients[target] += tensor
        else:
            self.gradients[target] = tensor.clone() if self.plan.settings.grad_accum > 1 else tensor
