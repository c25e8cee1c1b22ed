"""Measured times beside predicted ones, row by row."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from explorer.frames import data_frame
from explorer.traces.timeline import COMM_KINDS, COMPUTE_KINDS, Timeline
from explorer.units import format_time

if TYPE_CHECKING:
    import pandas as pd

EXPOSED, IDLE = "exposed communication", "idle"


class Row(NamedTuple):
    """Seconds in one step. `measured` is None for what was not measured."""

    name: str
    measured: float | None
    predicted: float

    @property
    def difference(self) -> float | None:
        return None if self.measured is None else self.measured - self.predicted

    def __str__(self) -> str:
        measured = "not" if self.measured is None else format_time(self.measured)
        return f"{self.name}: {measured} measured, {format_time(self.predicted)} predicted"


def kind_rows(measured: Timeline, predicted: Timeline, *, only_compute: bool = False) -> list[Row]:
    """The step, then compute and its kinds, communication and its kinds, and exposed and idle time."""

    def row(name: str, kinds: Sequence[str]) -> Row:
        known = not only_compute or kinds[0] in COMPUTE_KINDS
        return Row(name, measured.time_of(*kinds) if known else None, predicted.time_of(*kinds))

    def total(name: str, attribute: str) -> Row:
        return Row(name, None if only_compute else getattr(measured, attribute), getattr(predicted, attribute))

    rows = [total("step", "duration")]
    for name, kinds in (("compute", COMPUTE_KINDS), ("communication", COMM_KINDS)):
        rows.append(row(name, kinds))
        rows += [row(kind, [kind]) for kind in kinds if kind in measured.by_kind or kind in predicted.by_kind]
    return [*rows, total(EXPOSED, "exposed_comm_time"), total(IDLE, "idle_time")]


def node_times(timeline: Timeline, kinds: Iterable[str]) -> dict[str, float]:
    times: dict[str, float] = {}
    for kind in kinds:
        for span in timeline.by_kind.get(kind, ()):
            times[span.node] = times.get(span.node, 0.0) + span.time
    return times


def folded_rows(measured: Timeline, predicted: Timeline, kinds: Sequence[str]) -> list[Row]:
    """A row for each node and kind of work, where nodes that differ only in a block's number are one."""
    rows: list[Row] = []
    for kind in kinds:
        sides = node_times(measured, [kind]), node_times(predicted, [kind])
        pattern = {name: re.sub(r"(?<![^.])\d+(?=[.:]|$)", "*", name) for side in sides for name in side}
        repeats = Counter(pattern.values())
        sums: dict[str, list[float]] = {}
        for name, folded in pattern.items():
            label = name if repeats[folded] == 1 else f"{folded} ×{repeats[folded]}"
            times = sums.setdefault(f"{label} ({kind})" if kind in (*COMM_KINDS, "optimizer") else label, [0.0, 0.0])
            times[0] += sides[0].get(name, 0.0)
            times[1] += sides[1].get(name, 0.0)
        taken = {row.name for row in rows}  # by a matmul, say, that also has its operands cast
        rows += [Row(f"{label} (copies)" if label in taken else label, *times) for label, times in sums.items()]
    return rows


def largest(rows: Iterable[Row], count: int) -> list[Row]:
    return sorted((row for row in rows if row.difference), key=lambda row: -abs(row.difference or 0))[:count]


def frame(rows: Sequence[Row]) -> "pd.DataFrame":
    table = data_frame(rows, columns=Row._fields).astype({"measured": float, "predicted": float})
    return table.assign(difference=table.measured - table.predicted)
