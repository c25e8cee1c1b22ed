"""Measured times by size."""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterable

Points = tuple[tuple[float, float], ...]  # bytes and seconds, both rising


def rising(samples: Iterable[tuple[float, float]]) -> Points:
    """One time for each size, and none above a larger size's: noise only ever adds time."""
    by_size = defaultdict(list)
    for size, time in samples:
        by_size[float(size)].append(time)
    points: list[tuple[float, float]] = []
    for size in sorted(by_size, reverse=True):
        time = statistics.median(by_size[size])
        points.append((size, min(time, points[-1][1]) if points else time))
    return tuple(reversed(points))


def interpolate(points: Points, size: float) -> float:
    """Straight lines from the origin through the points, and the last point's rate beyond them."""
    index = bisect.bisect_left(points, (size, 0.0))
    if index == len(points):
        return points[-1][1] * size / points[-1][0]
    (low, before), (high, after) = points[index - 1] if index else (0.0, 0.0), points[index]
    return before + (after - before) * (size - low) / (high - low)
