"""A profiler trace: a timeline, with its steps and where it was recorded."""

import numbers
from dataclasses import dataclass

from explorer.errors import ExplorerError, shown
from explorer.traces.reported import Reported
from explorer.traces.timeline import Timeline


@dataclass(frozen=True, repr=False)
class Trace(Timeline, Reported):
    """A profiler trace, as the timeline of one GPU.

    Attributes:
        steps: By the profiler's step number. Empty where the trace marks no steps.
        device, world_size: None where the trace does not say.
        notes: What was assumed in reading it.

    Example:
        >>> import explorer, json, pathlib
        >>> matmul = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 300}
        >>> gather = {"ph": "X", "cat": "kernel", "name": "ncclKernel_AllGather", "ts": 200, "dur": 300}
        >>> _ = pathlib.Path("trace.json").write_text(json.dumps([matmul, gather]))  # as the profiler would
        >>> trace = explorer.read_trace("trace.json")
        >>> trace.name, trace.steps, trace.device
        ('trace.json', {}, None)
    """

    name: str
    steps: dict[int, Timeline]
    device: str | None
    world_size: int | None
    notes: tuple[str, ...]

    def step_number(self, step: int | None = None) -> int | None:
        """`step` if the trace has it. By default the step of median length, or None where no steps are marked."""
        if step is None:
            # The profiler may start or stop in the middle of a step.
            most = max(map(len, self.steps.values()), default=0)
            whole = [number for number, timeline in self.steps.items() if 2 * len(timeline) > most]
            whole.sort(key=lambda number: self.steps[number].duration)
            return whole[(len(whole) - 1) // 2] if whole else None
        if isinstance(step, numbers.Integral) and not isinstance(step, bool) and step in self.steps:
            return int(step)
        if not self.steps:
            raise ExplorerError(
                f"{self.name} marks no steps, so it has no step {shown(step)}. Leave `step` out, or profile with "
                "a schedule and call profiler.step() after each step."
            )
        raise ExplorerError(
            f"{self.name} has no step {shown(step)} with GPU kernels. Use one of: {', '.join(map(str, self.steps))}."
        )

    def __repr__(self) -> str:
        lines = [f"Trace {self.name}, measured on {self.device or 'a GPU that it does not name'}", super().__repr__()]
        lines += [f"  Step {number}: {step!r}" for number, step in self.steps.items()]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])
