"""The layouts in which a weight can be stored: those that DTensor and distributed checkpoints cut as we do."""

import itertools
import math
from collections.abc import Sequence
from functools import cache

from explorer.sharding.layout import Layout, Mesh, Shape


def in_mesh_order(layout: Layout) -> Layout:
    """The nearest layout that is plain `Shard` and `Replicate`."""
    return Layout(tuple(tuple(sorted(axes)) for axes in layout.dims), (1,) * len(layout.dims))


def storable(layout: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """`layout`, unless DTensor would cut the tensor elsewhere, as it does for some uneven strided shards."""
    same = all(_cut_alike(size, axes, mesh) for size, axes in zip(shape, layout.dims, strict=True))
    return layout if same and set(layout.units) <= {1} else in_mesh_order(layout)


def stride_of(axes: tuple[int, ...], axis: int, mesh: Mesh) -> int:
    return math.prod(mesh[earlier] for earlier in axes[: axes.index(axis)] if earlier > axis)


@cache
def _cut_alike(size: int, axes: tuple[int, ...], mesh: Mesh) -> bool:
    if list(axes) == sorted(axes) or size % math.prod(mesh[axis] for axis in axes) == 0:
        return True

    def chunk(rows: Sequence[int], count: int, index: int) -> Sequence[int]:
        length = -(-len(rows) // count)
        return rows[index * length : (index + 1) * length]

    def cut(rows: Sequence[int], axis: int, index: int) -> list[int]:
        stride = stride_of(axes, axis, mesh)
        return [row for piece in range(stride) for row in chunk(chunk(rows, stride, piece), mesh[axis], index)]

    parts: list[Sequence[int]] = [range(size)]
    for axis in sorted(axes):
        parts = [cut(rows, axis, index) for rows in parts for index in range(mesh[axis])]
    everyone = itertools.product(*(range(count if axis in axes else 1) for axis, count in enumerate(mesh)))
    boxes = (Layout((axes,), (1,)).box((size,), mesh, coordinates) for coordinates in everyone)
    return all(rows == list(range(size)[box]) for rows, (box,) in zip(parts, boxes, strict=True))
