"""The storage that is live between instructions: the measure of memory on a CPU, whose allocator keeps no count."""

from collections import Counter
from collections.abc import Hashable

from torch import Tensor

from explorer.runtime.compiled import Region
from explorer.runtime.executor import Executor
from explorer.schedule.program import Compute, Convert, Free, Instruction, Wait


class LiveStorage:
    """A background conversion's result counts from its start, which is when a GPU allocates it."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._micro_step = executor, -1
        self._held: dict[Hashable, tuple[int, int]] = {}
        self._users: Counter[tuple[int, int]] = Counter()
        self._in_flight: dict[int, tuple[Convert, int, int]] = {}
        self._live = sum(tensor.nbytes for optimizer in executor.optimizers.values() for tensor in optimizer.state)
        self._live += executor.program.accumulator_bytes
        self._history: list[int] = []

    @property
    def peak(self) -> int:
        return max(self._history, default=self._live)

    def after(self, instruction: Instruction | Region) -> None:
        executor, slots = self._executor, self._executor.slots
        if self._micro_step != executor.micro_steps:  # what a micro-step starts with, and no instruction made
            self._micro_step = executor.micro_steps
            for owner in list(self._held):
                self._release(owner)
            for buffer, tensor in slots.items():
                self._hold(buffer, tensor)
        if isinstance(instruction, Compute | Region):
            for buffer in instruction.outputs:
                self._hold(buffer, slots[buffer])
        elif isinstance(instruction, Convert):
            self._start(instruction)
        elif isinstance(instruction, Wait):
            self._arrive(instruction.buffer)
        elif isinstance(instruction, Free):
            self._release(instruction.buffer)
        self._history.append(self._live)

    def _start(self, convert: Convert) -> None:
        for part in convert.parts:
            self._release(part.target)
        staged = self._executor.staged.get(convert.target, ())
        for index, tensor in enumerate(staged):
            self._hold((convert.target, index), tensor)
        self._in_flight[convert.target] = convert, len(self._history), len(staged)
        if not convert.background:
            self._arrive(convert.target)

    def _arrive(self, target: int) -> None:
        (convert, since, staged), before = self._in_flight.pop(target), self._live
        for part in convert.parts:
            self._hold(part.target, self._executor.slots[part.target])
        if not convert.copies_out_late:
            self._history[since:] = [live + self._live - before for live in self._history[since:]]
        self._history.append(self._live)
        for index in range(staged):
            self._release((target, index))

    def _hold(self, owner: Hashable, tensor: Tensor) -> None:
        self._release(owner)
        storage = tensor.untyped_storage()
        self._held[owner] = key = storage.data_ptr(), storage.nbytes()
        self._live += 0 if self._users[key] else key[1]
        self._users[key] += 1

    def _release(self, owner: Hashable) -> None:
        if key := self._held.pop(owner, None):
            self._users[key] -= 1
            self._live -= 0 if self._users[key] else key[1]
