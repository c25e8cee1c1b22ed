"""One rank's part in a replay: run the steps, and measure them."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from explorer.graph import ops
from explorer.plan.plan import Plan
from explorer.runtime.collectives import gather_on_first
from explorer.runtime.devices import Clock, tf32_set_to
from explorer.runtime.executor import Executor
from explorer.runtime.reference import max_error, unsharded_step
from explorer.runtime.run import Measured, Span
from explorer.schedule.program import Compute, Convert, Free, Instruction, Store, Wait

Part = tuple[int, tuple[slice, ...], Tensor]  # a sink, and the box and values that one rank has of it


@dataclass(frozen=True)
class Job:
    mode: str
    steps: int
    check: bool


class _Watcher:
    """Times each instruction, and adds up the storage that is live after it."""

    def __init__(self, executor: Executor, clock: Clock) -> None:
        self.executor, self.clock = executor, clock
        self.marks: list[tuple[Instruction, Any, Any]] = []
        self.in_flight: dict[int, Convert] = {}
        self.held: dict[int, tuple[int, int]] = {}
        self.users: Counter[tuple[int, int]] = Counter()
        self.live = sum(tensor.nbytes for optimizer in executor.optimizers.values() for tensor in optimizer.state)
        self.live += executor.program.accumulator_bytes
        for buffer in executor.program.sources.values():
            self._hold(buffer)
        self.peak = self.live

    def timed(self, instruction: Instruction, work: Callable[[], object]) -> object:
        start, result, end = self.clock.mark(), work(), self.clock.mark()
        starts_background = isinstance(instruction, Convert) and instruction.background and result is None
        if not starts_background and not isinstance(instruction, Free):
            self.marks.append((instruction, start, end))
        return result

    def after(self, instruction: Instruction) -> None:
        match instruction:
            case Compute(outputs=made):
                for buffer in made:
                    self._hold(buffer)
            case Convert(background=True):
                self.in_flight[instruction.target] = instruction
            case Convert() | Wait():
                done = self.in_flight.pop(instruction.buffer) if isinstance(instruction, Wait) else instruction
                for part in done.parts:
                    self._hold(part.target)
            case Free(buffer):
                self._release(buffer)
        self.peak = max(self.peak, self.live)

    def _hold(self, buffer: int) -> None:
        self._release(buffer)
        storage = self.executor.slots[buffer].untyped_storage()
        self.held[buffer] = key = storage.data_ptr(), storage.nbytes()
        self.live += 0 if self.users[key] else key[1]
        self.users[key] += 1

    def _release(self, buffer: int) -> None:
        if key := self.held.pop(buffer, None):
            self.users[key] -= 1
            self.live -= 0 if self.users[key] else key[1]

    def spans(self, origin: Any) -> list[Span]:
        spans, nodes = [], self.executor.graph.nodes
        for instruction, start, end in self.marks:
            if isinstance(instruction, Wait):
                name, kind = "", "wait"
            elif not isinstance(instruction, Free) and instruction.tasks:
                name = nodes[instruction.node].name
                kinds = [task.kind for task in instruction.tasks if task.link and isinstance(instruction, Convert)]
                kind = "+".join(kinds) or instruction.tasks[-1].kind
            else:
                continue
            spans.append(Span(name, kind, self.clock.between(origin, start), self.clock.between(origin, end)))
        return sorted(spans, key=lambda span: span.start)


def measure(plan: Plan, job: Job, device: torch.device) -> Measured | None:
    """Every rank of the default process group calls this. The first gets the result."""
    with tf32_set_to(plan.tf32):
        executor, clock = Executor(plan, device, draw_as_one_device=job.check), Clock(device)
        executor.forward_and_backward()  # also the warm-up
        losses = [float(tensor) for node, tensor in executor.results.items() if plan.graph.nodes[node].op == "loss"]
        parts = _parts(executor) if job.check else []
        executor.update()
        if device.type == "cuda":
            executor.gradients.clear()
            torch.cuda.reset_peak_memory_stats(device)
        times = []
        for step in range(job.steps + 1):  # the last one is watched, which slows it
            executor.watcher = watcher = _Watcher(executor, clock) if step == job.steps else None
            dist.barrier()
            start = clock.mark()
            executor.forward_and_backward()
            executor.update()
            times.append(clock.between(start, clock.mark()))
        assert watcher is not None
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else watcher.peak
        timeline = watcher.spans(start)
        del executor, watcher
        own = statistics.median(times[:-1]), peak, parts
        everyone = gather_on_first(own, device) if job.mode == "all_ranks" else [own]
        if not everyone:
            return None
        measured = Measured(
            mode=job.mode,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            step_time=max(rank[0] for rank in everyone),
            peak_memory=max(rank[1] for rank in everyone),
            timeline=timeline,
            loss=losses[0] if losses and job.mode == "all_ranks" else None,
        )
        if job.check:
            _check(plan, measured, [part for rank in everyone for part in rank[2]], device)
        return measured


def _parts(executor: Executor) -> list[Part]:
    parts = []
    for store in executor.program.forward + executor.program.backward:
        if isinstance(store, Store):
            node = executor.graph.nodes[store.node]
            tensor = executor.results[node.id] if node.op in ops.RESULTS else executor.gradients[node.args["target"]]
            parts.append((node.id, executor.box(store.buffer), tensor.to("cpu", copy=True)))
    return parts


def _check(plan: Plan, measured: Measured, parts: list[Part], device: torch.device) -> None:
    """Every rank's part is compared, so replicas that disagree show too."""
    graph = plan.graph
    expected = {node: tensor.cpu() for node, tensor in unsharded_step(graph, device, plan.settings.grad_accum).items()}
    measured.max_error = max_error(graph, expected, parts)
    measured.gradients, measured.buffers, measured.outputs = {}, {}, {}
    tables = {"gradient": measured.gradients, "buffer_update": measured.buffers, "output": measured.outputs}
    for node_id, box, part in parts:
        if (node := graph.nodes[node_id]).op in tables:
            name = graph.nodes[node.args["target"]].name if "target" in node.args else node.name.lstrip(":")
            tables[node.op].setdefault(name, part.new_empty(node.shape))[box] = part
