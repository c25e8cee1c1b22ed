"""What a replay measured, beside what its plan predicted."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from explorer import deferred
from explorer.errors import positive_int
from explorer.frames import data_frame
from explorer.plan.plan import Plan
from explorer.plan.summary.headline import Figure, title
from explorer.traces.matching import other_gpu
from explorer.traces.predicted import predicted_timeline
from explorer.traces.reported import Reported
from explorer.traces.rows import Row, folded_rows, frame, kind_rows, largest, node_times
from explorer.traces.timeline import COMM_KINDS, COMPUTE_KINDS, Timeline
from explorer.units import format_bytes, format_time

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = ("step_time", "compute_time", "comm_time", "exposed_comm_time", "peak_memory", "loss")


@dataclass(repr=False, eq=False)
class Measured:
    """What the ranks of a replay measured.

    Attributes:
        step_time: The median of `step_times`, each of which is the slowest rank's. In "one_rank" it is an estimate,
            from the measured compute and the cost model's collectives, and there are no `step_times`.
        peak_memory: On the fullest rank. On a GPU it is the allocator's count of live tensors; on a CPU it is the
            storage that is live, without what kernels and gloo allocate inside.
        reserved_memory: The caching allocator's peak, on the fullest rank. None on a CPU, as is the next.
        allocator_retries: How often, in all steps, a rank's allocator had to empty its cache to go on; the most of any.
        rank_peaks: With all ranks of a pipeline, `peak_memory` at each place along its axis.
        timeline: Of the first rank, in a further step that was watched.
        loss, gradients, buffers, outputs: Of the first step. The last three are whole tensors by name, with `check`.
        max_error: With `check`, the largest relative error against the reference.
        reference: With `check`, "model" for the model's own step, or "graph" for only the captured graph, unsharded.
    """

    mode: str
    device: str
    tf32: bool
    step_time: float
    step_times: tuple[float, ...]
    peak_memory: int
    timeline: Timeline
    loss: float | None
    warnings: tuple[str, ...]
    torch_version: str
    gradients: dict[str, Tensor] | None = None
    buffers: dict[str, Tensor] | None = None
    outputs: dict[str, Tensor] | None = None
    max_error: float | None = None
    reference: str | None = None
    reserved_memory: int | None = None
    allocator_retries: int | None = None
    rank_peaks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.reference is None and self.max_error is not None:  # a file from before there was a choice
            self.reference = "graph"

    @property
    def checked_against(self) -> str:
        """The reference, in words."""
        return "the model's own step" if self.reference == "model" else "the unsharded graph, without the model"

    @property
    def compute_time(self) -> float:
        return self.timeline.compute_time

    @property
    def comm_time(self) -> float:
        return self.timeline.comm_time

    @property
    def exposed_comm_time(self) -> float:
        return self.timeline.exposed_comm_time

    @property
    def alone(self) -> bool:
        """Whether one rank ran with its peers faked."""
        return self.mode == "one_rank"

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the figures that are measurements."""
        names = ("compute_time", "peak_memory") if self.alone else _FIGURES
        return tuple(name for name in (*names, "reserved_memory") if getattr(self, name) is not None)

    @property
    def not_measured(self) -> tuple[str, ...]:
        """The others. Their communication is the cost model's, and the loss is None."""
        return tuple(name for name in _FIGURES if name not in self.measured)


@dataclass(repr=False, eq=False, kw_only=True)
class Run(Measured, Reported):
    """A replay's measurements, with the plan that it ran.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> plan = explorer.solve(graph, explorer.Cluster("h100", {"dp": 2}), recipe="fsdp")
        >>> run = explorer.run_on_gpus(plan, device="cpu", mode="one_rank")
        >>> run.measured  # the other figures come from the cost model
        ('compute_time', 'peak_memory')
    """

    plan: Plan

    @cached_property
    def predicted(self) -> Timeline:
        """The plan's step, as a timeline to hold `timeline` against."""
        return predicted_timeline(self.plan, unslowed=self.alone)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the figures."""
        notes = [*other_gpu(self.plan, self.device), *self.warnings]
        if self.alone:
            notes.append("Communication was not measured. The step time takes it from the cost model.")
        if self.plan.pipeline:
            notes.append("Compute and communication are those of the pipeline's first rank. Its sends count as idle.")
        if self.allocator_retries:
            notes.append(
                f"The allocator ran out of memory and emptied its cache {self.allocator_retries:,} "
                f"time{'s' * (self.allocator_retries > 1)}, which stalls the GPU. Solve with a lower memory_budget, "
                "or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
        if self.plan.settings.compile:
            notes.append("Compiled ops are timed together. Their time is split among nodes and kinds as predicted.")
        return notes

    @property
    def rows(self) -> list[Row]:
        step, *rest = kind_rows(self.timeline, self.predicted, only_compute=self.alone)
        return [step if self.alone else step._replace(measured=self.step_time), *rest]

    @cached_property
    def node_rows(self) -> list[Row]:
        return folded_rows(self.timeline, self.predicted, COMPUTE_KINDS + (() if self.alone else COMM_KINDS))

    def table(self) -> "pd.DataFrame":
        """Measured and predicted seconds: of the step, each kind of kernel and collective, exposed and idle time."""
        return frame(self.rows)

    def nodes(self) -> "pd.DataFrame":
        """Each node's compute in one step, with its recomputation and copies. A parameter's is its optimizer step."""
        measured, predicted = (node_times(side, COMPUTE_KINDS) for side in (self.timeline, self.predicted))
        nodes = [node for node in self.plan.graph.nodes if node.name in measured or node.name in predicted]
        table = frame([Row(n.name, measured.get(n.name, 0.0), predicted.get(n.name, 0.0)) for n in nodes])
        return table.join(data_frame([(n.op, n.phase, n.module) for n in nodes], columns=["op", "phase", "module"]))

    def misses(self, count: int = 10) -> "pd.DataFrame":
        """The nodes and collectives that the prediction misses by most. A repeated block's are added up."""
        return frame(largest(self.node_rows, positive_int("count", count)))

    @property
    def title(self) -> str:
        return f"Replay of {title(self.plan)}"

    @property
    def sentence(self) -> str:
        count = self.plan.cluster.n_gpus
        who = "one rank, its peers faked," if self.alone else f"{count} rank{'s' * (count > 1)}"
        who = "one GPU as each stage in turn," if self.alone and self.plan.pipeline else who
        return f"Measured with {who} on {self.device}; predicted for {self.plan.cluster.gpu.name}."

    @property
    def figures(self) -> list[Figure]:
        def figure(label: str, name: str, predicted: float) -> Figure:
            value, text = getattr(self, name), format_bytes if name.endswith("memory") else format_time
            how = "measured" if name in self.measured else "estimated"
            part = name in ("compute_time", "exposed_comm_time") and not self.alone
            whole = f"of a watched step of {format_time(self.timeline.duration)}; " if part else ""
            return Figure(f"{label}, {how}", text(value), f"{whole}{text(predicted)} predicted")

        shown = [
            figure("Step time", "step_time", self.plan.step_time),
            figure("Compute time", "compute_time", self.predicted.compute_time),
            figure("Exposed communication", "exposed_comm_time", self.predicted.exposed_comm_time),
            figure("Peak memory", "peak_memory", self.plan.peak_memory),
        ]
        if self.reserved_memory is not None:
            reserved = figure("Reserved memory", "reserved_memory", self.plan.reserved_memory)
            shown.append(reserved._replace(detail=f"{reserved.detail}; allocator retries: {self.allocator_retries}"))
        return shown

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one JSON file, with the plan in it and no tensors, that `explorer.load` reads."""
        return deferred.save_run(self, path)

    def __repr__(self) -> str:
        lines = [self.title, self.sentence, *(f"  {f.label:<33} {f.value} ({f.detail})" for f in self.figures)]
        if self.loss is not None:
            lines.append(f"  {'Loss':<33} {self.loss:.6g}")
        if self.max_error is not None:
            lines.append(f"  Largest relative error against {self.checked_against}: {self.max_error:.1e}")
        lines += ["Largest misses:", *(f"  {row}" for row in largest(self.node_rows, 3))]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])
