"""The predicted timeline and memory of a program.

A rank has a compute stream and a background stream, each in order. A link carries one collective's bytes at a time,
a blocking one's first. A background collective slows the compute a little, and a background copy takes the whole GPU.
"""

from collections import deque
from dataclasses import dataclass, field

from explorer.hardware.network import COMPUTE_SLOWDOWN
from explorer.schedule.program import MEMORY_KINDS, Compute, Convert, Free, Program, Store, Task, Update, Wait


@dataclass(slots=True)
class Event:
    """One task as it ran. `exposed` is the time for which it kept the GPU from computing."""

    instruction: Compute | Convert | Store | Update
    section: str
    position: int
    task: Task
    start: float = -1.0
    end: float = 0.0
    exposed: float = 0.0
    left: float = 0.0

    @property
    def background(self) -> bool:
        return isinstance(self.instruction, Convert) and self.instruction.background


@dataclass
class Simulation:
    """`events`, `stalls` and `memory` cover one micro-step and the optimizer. The totals cover a whole step."""

    events: list[Event] = field(default_factory=list)
    stalls: list[tuple[float, float]] = field(default_factory=list)  # when the GPU waits for communication
    memory: list[tuple[float, tuple[int, ...]]] = field(default_factory=list)  # bytes of each of MEMORY_KINDS
    step_time: float = 0.0
    exposed_comm_time: float = 0.0

    @property
    def peak(self) -> dict[str, int]:
        return dict(zip(MEMORY_KINDS, max((row for _, row in self.memory), key=sum), strict=True))


class _Streams:
    def __init__(self, result: Simulation) -> None:
        self.result = result
        self.now = 0.0
        self.background: deque[Event] = deque()

    def run(self, event: Event) -> None:
        event.start = self.now
        while event.left > 0:
            self._advance(event)
        event.end = self.now

    def wait(self, event: Event) -> None:
        while event.left > 0:
            self._advance(None)

    def _advance(self, front: Event | None) -> None:
        """Move on until one of the two streams finishes a task."""
        back = self.background[0] if self.background else None
        front_rate = back_rate = 1.0
        if front and back:
            if front.task.link and front.task.link == back.task.link:
                back_rate = 0.0
            elif not front.task.link:
                front_rate = 1 - COMPUTE_SLOWDOWN if back.task.link else 0.0
        running = [(event, rate) for event, rate in ((front, front_rate), (back, back_rate)) if event and rate]
        span = min(event.left / rate for event, rate in running)
        for event, rate in running:
            event.left = 0.0 if event.left / rate <= span else event.left - span * rate
        if all(event.task.link for event, _ in running):
            running[0][0].exposed += span
            stalls = self.result.stalls
            start = stalls.pop()[0] if stalls and stalls[-1][1] == self.now else self.now
            stalls.append((start, self.now + span))
        if back and back_rate and back.start < 0:
            back.start = self.now
        self.now += span
        if back and back.left <= 0:
            self.background.popleft().end = self.now


def simulate(program: Program, grad_accum: int) -> Simulation:
    result = Simulation()
    streams = _Streams(result)
    live = dict.fromkeys(MEMORY_KINDS, 0) | {
        "optimizer": program.optimizer_bytes,
        "gradients": program.accumulator_bytes,
    }
    in_flight: dict[int, tuple[Event, int]] = {}

    def change(buffer: int, sign: int) -> None:
        live[program.buffers[buffer].kind] += sign * program.buffers[buffer].nbytes

    for buffer in program.sources.values():
        change(buffer, +1)
    result.memory.append((0.0, tuple(live.values())))
    for section, instructions in program.sections.items():
        began, first_event = streams.now, len(result.events)
        for position, instruction in enumerate(instructions):
            if isinstance(instruction, Free):
                change(instruction.buffer, -1)
                continue
            if isinstance(instruction, Wait):
                last, scratch = in_flight.pop(instruction.buffer)
                streams.wait(last)
                live["buffers"] -= scratch
                continue
            events = [Event(instruction, section, position, task, left=task.time) for task in instruction.tasks]
            result.events += events
            if isinstance(instruction, Compute):
                for buffer in instruction.outputs:
                    change(buffer, +1)
            elif isinstance(instruction, Convert):
                change(instruction.target, +1)
                live["buffers"] += instruction.scratch
            if (row := tuple(live.values())) != result.memory[-1][1]:
                result.memory.append((streams.now, row))
            if isinstance(instruction, Convert) and instruction.background:
                streams.background += events
                in_flight[instruction.target] = events[-1], instruction.scratch
                continue
            for event in events:
                streams.run(event)
            live["buffers"] -= instruction.scratch if isinstance(instruction, Convert) else 0
        repeats = 1 if section == "optimizer" else grad_accum
        result.step_time += repeats * (streams.now - began)
        result.exposed_comm_time += repeats * sum(event.exposed for event in result.events[first_event:])
    result.memory.append((streams.now, tuple(live.values())))
    return result
