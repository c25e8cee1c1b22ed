"""What a replay measured."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from explorer.plan.headline import title
from explorer.plan.plan import Plan
from explorer.units import format_bytes, format_time


class Span(NamedTuple):
    """One instruction on the first rank, in seconds from the step's start."""

    node: str
    kind: str
    start: float
    end: float


@dataclass(repr=False, eq=False)
class Measured:
    """
    Attributes:
        step_time: The median over the timed steps, on the slowest rank.
        peak_memory: On the fullest rank. On a GPU it is the allocator's count of live tensors; on a CPU it is the
            storage that is live between instructions, without what kernels and collectives allocate inside.
        loss, gradients, buffers, outputs: Of the first step. The last three are whole tensors by name, with `check`.
        max_error: With `check`, the largest relative error against the unsharded step.
    """

    mode: str
    device: str
    tf32: bool
    step_time: float
    peak_memory: int
    timeline: list[Span]
    loss: float | None
    gradients: dict[str, Tensor] | None = None
    buffers: dict[str, Tensor] | None = None
    outputs: dict[str, Tensor] | None = None
    max_error: float | None = None


@dataclass(repr=False, eq=False, kw_only=True)
class Run(Measured):
    """A replay's measurements, with the plan that it ran."""

    plan: Plan

    def __repr__(self) -> str:
        plan, alone = self.plan, self.mode == "one_rank"
        who = "one rank, its peers faked," if alone else f"{plan.cluster.n_gpus} ranks"
        what, predicted = ("Compute time", plan.compute_time) if alone else ("Step time", plan.step_time)
        lines = [
            f"Replay of {title(plan)}",
            f"Measured with {who} on {self.device}; predicted for {plan.cluster.gpu.name}:",
            f"  {what:<13} {format_time(self.step_time)} measured, {format_time(predicted)} predicted",
            f"  Peak memory   {format_bytes(self.peak_memory)} measured, {format_bytes(plan.peak_memory)} predicted",
        ]
        if alone:
            lines.append("  Communication was not measured.")
        if self.loss is not None:
            lines.append(f"  Loss          {self.loss:.6g}")
        if self.max_error is not None:
            lines.append(f"  Largest relative error against the unsharded step: {self.max_error:.1e}")
        return "\n".join(lines)
