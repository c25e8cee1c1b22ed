"""Which conversions gain from a bucket, and how large a bucket grows. The MILP and the pass both ask here."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from explorer.program.instructions import Task
from explorer.program.pricing import Pricer

# What a second on a link is worth in seconds of copying: all of it where the link is the limit, and next to nothing
# where it is hidden. One figure serves both, so that the MILP knows which conversions will be bucketed.
_LINK_WORTH = 0.3
_FULL = 1.1  # a bucket is full when a byte costs at most this much more than in the largest collective
_TINY = 2  # it stays open past its window while it takes less than this many times an empty collective
_SIZES = [2**power for power in range(10, 35)]


class Sizes(NamedTuple):
    """In bytes of a conversion's largest collective."""

    own: int
    tiny: int
    full: int


class Overhead(NamedTuple):
    """A bucket's latency, which a window pays once for all of its conversions with the same `key`."""

    key: Hashable
    link: str
    time: float


def worth(tasks: Iterable[Task]) -> float:
    return sum(task.time * (_LINK_WORTH if task.link else 1) for task in tasks)


def flat_bytes(part: Sequence[Task | Overhead]) -> int:
    """What a conversion takes of its bucket's flat buffer, given its tasks from `Sizing.shared`."""
    in_bucket = any(isinstance(task, Overhead) for task in part)
    return max(task.nbytes for task in part if isinstance(task, Task)) if in_bucket else 0


class Sizing:
    def __init__(self, pricer: Pricer) -> None:
        self.pricer = pricer
        self._limits: dict[tuple[str, tuple[int, ...]], tuple[int, int]] = {}
        self._sizes: dict[tuple[Task, ...], Sizes | None] = {}

    def of(self, tasks: tuple[Task, ...]) -> Sizes | None:
        """None for a conversion that is better off alone."""
        if tasks not in self._sizes:
            largest = max(tasks, key=lambda task: task.nbytes)
            self._sizes[tasks] = None
            if largest.nbytes and largest.kind != "all_to_all":
                sizes = Sizes(largest.nbytes, *self._limits_of(largest))
                if sizes.own < sizes.full and worth(self._part(tasks, sizes.full / sizes.own)) < worth(tasks):
                    self._sizes[tasks] = sizes
        return self._sizes[tasks]

    def shared(self, tasks: tuple[Task, ...], in_window: float, in_all: float) -> tuple[Task | Overhead, ...]:
        """A conversion's part of its bucket, if its window and the graph have so many times its bytes."""
        if not (sizes := self.of(tasks)):
            return tasks
        times = min(max(in_window, min(sizes.tiny / sizes.own, in_all)), sizes.full / sizes.own)
        if worth(part := self._part(tasks, times)) >= worth(tasks):
            return tasks
        bucket, result = tuple((task.kind, task.axes) for task in tasks if task.link), list[Task | Overhead]()
        for task in part:
            fixed = 0.0
            if task.link:  # where the line through the times of this bucket and of half of it meets zero bytes
                half = self.pricer.collective(task.kind, int(task.nbytes * times / 2), task.axes).time
                fixed = min(max(2 * half - task.time * times, 0.0), task.time * times)
                result.append(Overhead((bucket, task.kind, task.axes), task.link, fixed * min(in_window / times, 1)))
            result.append(task._replace(time=task.time - fixed / max(times, in_window)))
        return tuple(result)

    def _part(self, tasks: tuple[Task, ...], times: float) -> tuple[Task, ...]:
        """Of a bucket that is `times` as large, with one more copy, through its flat buffer."""
        pricer, launch = self.pricer, self.pricer.copy(0).time
        part = []
        for task in (*tasks, pricer.copy(2 * max(task.nbytes for task in tasks))):
            if task.link:
                time = pricer.collective(task.kind, int(task.nbytes * times), task.axes).time / times
            else:
                time = task.time - launch * (1 - 1 / times)
            part.append(task._replace(time=time))
        return tuple(part)

    def _limits_of(self, task: Task) -> tuple[int, int]:
        if (key := (task.kind, task.axes)) not in self._limits:
            times = {size: self.pricer.collective(task.kind, size, task.axes).time for size in _SIZES}
            first, last = _SIZES[0], _SIZES[-1]
            tiny = next((size for size in _SIZES if times[size] >= _TINY * times[first]), last)
            full = next(size for size in _SIZES if times[size] / size <= _FULL * times[last] / last)
            self._limits[key] = min(tiny, full), full
        return self._limits[key]
