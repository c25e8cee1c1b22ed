"""Watching one step: when each instruction ran, and how much storage was live."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from explorer.runtime.collectives import unwatched
from explorer.runtime.compiled import Region
from explorer.runtime.devices import Clock, Work
from explorer.runtime.executor import Executor
from explorer.schedule.program import BLOCKING, Compute, Convert, Free, Instruction, Store, Update, Wait
from explorer.traces.predicted import compute_kind
from explorer.traces.timeline import Span

Timed = Compute | Convert | Store | Update


class _Call(NamedTuple):
    kind: str
    nbytes: int
    start: Any
    end: Any


class _Mark(NamedTuple):
    instruction: Timed | Region
    start: Any
    end: Any
    calls: list[_Call]


class _Storage:
    """Adds up the storage that is live after each instruction. A collective's result counts from its start."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.held: dict[int, tuple[int, int]] = {}
        self.users: Counter[tuple[int, int]] = Counter()
        self.in_flight: dict[int, tuple[Convert, int]] = {}
        self.live = sum(tensor.nbytes for optimizer in executor.optimizers.values() for tensor in optimizer.state)
        self.live += executor.program.accumulator_bytes
        for buffer in executor.program.sources.values():
            self._hold(buffer)
        self.history = [self.live]

    def after(self, instruction: Instruction | Region) -> None:
        if isinstance(instruction, Compute | Region):
            for buffer in instruction.outputs:
                self._hold(buffer)
        elif isinstance(instruction, Convert):
            self.in_flight[instruction.target] = instruction, len(self.history)
            if not instruction.background:
                self._arrive(instruction.target)
        elif isinstance(instruction, Wait):
            self._arrive(instruction.buffer)
        elif isinstance(instruction, Free):
            self._release(instruction.buffer)
        self.history.append(self.live)

    def _arrive(self, target: int) -> None:
        (convert, since), before = self.in_flight.pop(target), self.live
        for part in convert.parts:
            self._hold(part.target)
        self.history[since:] = [live + max(self.live - before, 0) for live in self.history[since:]]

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


class StepWatcher:
    """A context for one step. On the compute stream one mark ends an instruction and starts the next."""

    def __init__(self, executor: Executor, clock: Clock) -> None:
        self.executor, self.clock = executor, clock
        self.storage = _Storage(executor) if executor.device.type == "cpu" else None  # a GPU's allocator counts
        self._marks: list[_Mark] = []
        self._calls: dict[int, list[_Call]] = defaultdict(list)  # of the instruction that each stream is running

    def __enter__(self) -> "StepWatcher":
        self.executor.watcher = self
        for index, stream in self.executor.streams.items():
            stream.around = partial(self._call, index)
        self._origin = self._last = self.clock.mark()
        return self

    def __exit__(self, *error: object) -> None:
        self.executor.watcher = None
        for stream in self.executor.streams.values():
            stream.around = unwatched

    @contextmanager
    def _call(self, stream: int, kind: str, nbytes: int) -> Iterator[None]:
        start = self.clock.mark()
        yield
        self._calls[stream].append(_Call(kind, nbytes, start, self.clock.mark()))

    def in_background(self, instruction: Convert, work: Work) -> dict[int, Tensor]:
        start, result = self.clock.mark(), work()
        self._marks.append(_Mark(instruction, start, self.clock.mark(), self._calls.pop(instruction.stream, [])))
        return result

    def after(self, instruction: Instruction | Region) -> None:
        if isinstance(instruction, Wait) or (isinstance(instruction, Convert) and instruction.background):
            self._last = self.clock.mark()
        elif not isinstance(instruction, Free) and self._does_work(instruction):
            start, self._last = self._last, self.clock.mark()
            self._marks.append(_Mark(instruction, start, self._last, self._calls.pop(BLOCKING, [])))
        if self.storage:
            self.storage.after(instruction)

    def _does_work(self, instruction: Timed | Region) -> bool:
        if isinstance(instruction, Compute) and self.executor.graph.nodes[instruction.node].is_view:
            made, base = (self.executor.slots[buffers[0]] for buffers in (instruction.outputs, instruction.inputs))
            return made.untyped_storage().data_ptr() != base.untyped_storage().data_ptr()  # a reshape had to copy
        return not isinstance(instruction, Store) or bool(instruction.tasks)

    @property
    def duration(self) -> float:
        return self._at(self._last)

    def _at(self, mark: Any) -> float:
        return self.clock.between(self._origin, mark)

    def spans(self) -> Iterator[tuple[Timed, Span]]:
        """Each collective, and the compute around it. A compiled region's time is split as its parts' predictions."""
        graph = self.executor.graph
        for instruction, start, end, calls in self._marks:
            start, end = self._at(start), self._at(end)
            if isinstance(instruction, Region):
                shares = [(part, sum(task.time for task in part.tasks)) for part in instruction.parts]
                shares = [share for share in shares if share[1]] or [(instruction.parts[-1], 1.0)]
                rate = (end - start) / sum(share for _, share in shares)
                for part, share in shares:
                    yield (
                        part,
                        Span(graph.nodes[part.node].name, compute_kind(graph, part), start, start + share * rate),
                    )
                    start += share * rate
                continue
            name, kind = graph.nodes[instruction.node].name, compute_kind(graph, instruction)
            for call in calls:
                yield instruction, Span(name, kind, start, began := self._at(call.start))
                yield instruction, Span(name, call.kind, began, start := self._at(call.end), call.nbytes)
            yield instruction, Span(name, kind, start, end)
