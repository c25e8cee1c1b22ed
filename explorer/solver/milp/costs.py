"""Time by window and memory by program point, as linear expressions."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from explorer.program.bucket_pricing import Overhead
from explorer.program.instructions import Task
from explorer.program.windows import Window
from explorer.solver.milp.linear import ZERO, Expr, LinearModel, total, weighted

_LINKS = ("", "node", "network")


@dataclass(frozen=True, eq=False)
class Busy:
    """The time that some tasks take.

    `times` are on the GPU itself, on the links inside a node, and on the network. Each overhead has its share.
    """

    times: tuple[Expr, ...]
    overheads: tuple[tuple[Overhead, Expr], ...]

    @classmethod
    def of(cls, cases: Iterable[tuple[Sequence[Task | Overhead], Expr]]) -> "Busy":
        tasks: list[tuple[Task, Expr]] = []
        shares: dict[Hashable, list[tuple[Overhead, Expr]]] = defaultdict(list)
        for group, share in cases:
            for task in group:
                shares[task.key].append((task, share)) if isinstance(task, Overhead) else tasks.append((task, share))
        return cls(
            tuple(weighted((task.time, share) for task, share in tasks if task.link == link) for link in _LINKS),
            tuple((_largest(group), total(share for _, share in group)) for group in shares.values()),
        )


def _largest(overheads: Iterable[tuple[Overhead, Expr]]) -> Overhead:
    return max((overhead for overhead, _ in overheads), key=lambda overhead: overhead.time)


def _times(stream: Counter[Busy], model: LinearModel, unit: float) -> list[Expr]:
    """A stream's time on each of `_LINKS`."""
    parts = [[(count / unit, busy.times[i]) for busy, count in stream.items()] for i in range(len(_LINKS))]
    buckets: dict[Hashable, list[tuple[Overhead, Expr]]] = defaultdict(list)
    for busy in stream:
        for overhead, share in busy.overheads:
            buckets[overhead.key].append((overhead, share))
    for overheads in buckets.values():
        overhead = _largest(overheads)
        parts[_LINKS.index(overhead.link)].append((overhead.time / unit, model.any_of(share for _, share in overheads)))
    return [weighted(part) for part in parts]


class StepCosts:
    """The time of each window and the bytes at each point, as the formulation adds them.

    A window has a point for its start, two for each node (its conversions, then the node) and one for its end.
    """

    def __init__(self, windows: Sequence[Window]) -> None:
        self.starts = [0, *np.cumsum([2 * len(window.nodes) + 2 for window in windows]).tolist()]
        self.last = self.starts[-1] - 1
        self.blocking: list[Counter[Busy]] = [Counter() for _ in windows]
        self.background: list[Counter[Busy]] = [Counter() for _ in windows]
        self._sizes: dict[Expr, int] = {}
        self._spans: list[tuple[int, int, int, bool]] = []

    def point(self, window: int, position: int) -> int:
        return self.starts[window] + 2 * position + 2

    def end(self, window: int) -> int:
        return self.starts[window + 1] - 1

    def hold(self, nbytes: Expr, first: int, last: int, *, to_overlap: bool = False) -> None:
        """Bytes that are held `to_overlap` are not needed where every collective blocks."""
        if nbytes is not ZERO and first <= last:
            self._spans.append((self._sizes.setdefault(nbytes, len(self._sizes)), first, last + 1, to_overlap))

    def step_time(self, model: LinearModel, unit: float, slowdown: float) -> tuple[Expr, Expr, list[int]]:
        """The time of all windows, the same with nothing hidden, and for each window the first one like it.

        A window costs the largest of: its compute and blocking collectives, its background stream, and each link.
        """
        alike: dict[object, list[int]] = {}
        for index, streams in enumerate(zip(self.blocking, self.background, strict=True)):
            alike.setdefault(tuple(frozenset(stream.items()) for stream in streams), []).append(index)
        times, sums, kinds = [], [], [0] * len(self.blocking)
        for windows in alike.values():
            front, back = (_times(stream[windows[0]], model, unit) for stream in (self.blocking, self.background))
            time = total([*front, back[0]])
            if (hidden := back[1] + back[2]) is not ZERO:
                bounds = [time + slowdown * hidden, back[0] + hidden]
                bounds += [
                    mine + other for mine, other in zip(front[1:], back[1:], strict=True) if ZERO not in (mine, other)
                ]
                time = model.variable(np.inf)
                for bound in bounds:
                    model.at_most(bound, time)
            times.append((len(windows), time))
            sums.append((len(windows), total([*front, *back])))
            for window in windows:
                kinds[window] = windows[0]
        return weighted(times), weighted(sums), kinds

    def memory(self, model: LinearModel, *, overlapped: bool) -> "Memory":
        spans = np.array(self._spans)
        size, first, stop, _ = spans[spans[:, 3] <= overlapped].T
        changes = sparse.coo_array(
            (np.r_[np.ones(len(size)), -np.ones(len(size))], (np.r_[first, stop], np.r_[size, size])),
            shape=(self.last + 2, len(self._sizes)),
        )
        return Memory(changes.tocsr(), model.matrix(list(self._sizes)))


class Memory(NamedTuple):
    """Live bytes at every point. Too many rows for the MILP to hold, so it is given only those that bind."""

    changes: sparse.csr_array  # point by size: +1 where it is allocated, -1 after it is freed
    sizes: sparse.csr_array  # size by variable

    def profile(self, solution: np.ndarray) -> np.ndarray:
        return np.cumsum(self.changes @ (self.sizes @ solution))[:-1]

    def rows(self, points: Sequence[int]) -> sparse.csr_array:
        before = sparse.csr_array(np.arange(self.changes.shape[0]) <= np.array(points)[:, None], dtype=float)
        return before @ self.changes @ self.sizes
