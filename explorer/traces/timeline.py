"""What one GPU did over time. A prediction, a replay and a profiler trace all take this form."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from explorer.frames import data_frame
from explorer.units import format_time

if TYPE_CHECKING:
    import pandas as pd

COMPUTE_KINDS = ("matmul", "attention", "convolution", "optimizer", "other")
# "collective" is one whose kind the trace does not give.
COMM_KINDS = (
    "all_gather",
    "reduce_scatter",
    "all_reduce",
    "all_to_all",
    "send_recv",
    "broadcast",
    "reduce",
    "collective",
)
MEMCPY = "memcpy"  # the copy engines' work, which counts as neither

Interval = tuple[float, float]


class Span(NamedTuple):
    """A kernel or a collective, in seconds from the timeline's start.

    `node` is the graph's node, or in a profiler trace the kernel's name. `nbytes` is a collective's larger buffer, and
    0 where that is not known.
    """

    node: str
    kind: str
    start: float
    end: float
    nbytes: int = 0

    @property
    def time(self) -> float:
        return self.end - self.start


def union(spans: Iterable[Span]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted((span.start, span.end) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _without(intervals: list[Interval], holes: list[Interval]) -> Iterator[Interval]:
    """Both lists are sorted, and neither overlaps itself."""
    at = 0
    for start, end in intervals:
        while at < len(holes) and holes[at][0] < end:
            if holes[at][0] > start:
                yield start, holes[at][0]
            start = max(start, holes[at][1])
            if holes[at][1] > end:
                break
            at += 1
        if start < end:
            yield start, end


def _length(intervals: Iterable[Interval]) -> float:
    return sum((end - start for start, end in intervals), 0.0)


@dataclass(frozen=True, repr=False)
class Timeline(Sequence[Span]):
    """What one GPU did over time.

    Spans in the order of their starts. A time is the length of a union, so what runs side by side counts once.

    Example:
        >>> import explorer, json, pathlib
        >>> matmul = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 300}
        >>> gather = {"ph": "X", "cat": "kernel", "name": "ncclKernel_AllGather", "ts": 200, "dur": 300}
        >>> _ = pathlib.Path("trace.json").write_text(json.dumps([matmul, gather]))  # as the profiler would
        >>> timeline = explorer.read_trace("trace.json")
        >>> round(timeline.comm_time * 1e6), round(timeline.exposed_comm_time * 1e6)
        (300, 200)
    """

    spans: tuple[Span, ...]
    duration: float

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        return self.spans[index]

    @cached_property
    def by_kind(self) -> dict[str, list[Span]]:
        spans = defaultdict(list)
        for span in self.spans:
            spans[span.kind].append(span)
        return dict(spans)

    def _union(self, kinds: Iterable[str]) -> list[Interval]:
        return union(span for kind in kinds for span in self.by_kind.get(kind, ()))

    def time_of(self, *kinds: str) -> float:
        """The seconds in which any span of these kinds runs."""
        return _length(self._union(kinds))

    @cached_property
    def compute_time(self) -> float:
        return self.time_of(*COMPUTE_KINDS)

    @cached_property
    def comm_time(self) -> float:
        return self.time_of(*COMM_KINDS)

    @cached_property
    def stalls(self) -> list[Interval]:
        """When a collective runs and no compute kernel does."""
        return list(_without(self._union(COMM_KINDS), self._union(COMPUTE_KINDS)))

    @property
    def exposed_comm_time(self) -> float:
        """The seconds in which a collective runs and no compute kernel does."""
        return _length(self.stalls)

    @property
    def idle_time(self) -> float:
        """With neither compute nor communication. Compute, exposed and idle time add up to the duration."""
        idle = self.duration - self.compute_time - self.exposed_comm_time
        return idle if idle > 1e-9 * self.duration else 0.0

    def table(self) -> "pd.DataFrame":
        """A row for each span."""
        return data_frame(self.spans, columns=Span._fields).assign(time=lambda frame: frame.end - frame.start)

    def __repr__(self) -> str:
        return (
            f"{len(self):,} spans in {format_time(self.duration)}: {format_time(self.compute_time)} of compute, "
            f"{format_time(self.comm_time)} of communication, of which {format_time(self.exposed_comm_time)} is "
            f"exposed, and {format_time(self.idle_time)} idle"
        )
