"""How one tensor lies on a mesh. Axes are known by their index; an axis of size 1 appears in no layout."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Mesh = tuple[int, ...]
Shape = tuple[int, ...]
Box = tuple[slice, ...]  # the part of a tensor that one rank holds


class Layout(NamedTuple):
    """A tensor's placements on a mesh.

    `dims[d]` has the axes that split dim d, in the order in which they do; `partial` those that hold a partial sum.

    A dim is cut only at multiples of its `units` entry. Nine heads of 64 on two ranks are 320 and 256 columns, with
    a unit of 64. The unit is 1 wherever it would make no difference, so equal layouts compare equal.
    """

    dims: tuple[tuple[int, ...], ...]
    units: tuple[int, ...]
    partial: tuple[int, ...] = ()

    @classmethod
    def replicated(cls, rank: int) -> "Layout":
        return cls(((),) * rank, (1,) * rank)

    def with_dim(self, dim: int, axes: tuple[int, ...], unit: int, size: int, mesh: Mesh) -> "Layout":
        unit = effective_unit(size, axes, unit, mesh)
        dims, units = list(self.dims), list(self.units)
        dims[dim], units[dim] = axes, unit
        return Layout(tuple(dims), tuple(units), self.partial)

    def placement(self, axis: int) -> str:
        """As DTensor prints it: "R", "P" or "S(dim)"."""
        for dim, axes in enumerate(self.dims):
            if axis in axes:
                return f"S({dim})"
        return "P" if axis in self.partial else "R"

    def placements(self, names: Sequence[str]) -> dict[str, str]:
        """By axis name. Axes that share a dim are listed in the order in which they split it."""
        order = list(range(len(names)))
        for axes in self.dims:
            for position, axis in zip(sorted(axes), axes, strict=True):
                order[position] = axis
        return {names[axis]: self.placement(axis) for axis in order}

    def box(self, shape: Shape, mesh: Mesh, coordinates: Sequence[int]) -> Box:
        """The part that one rank holds: `torch.chunk`, axis by axis."""
        box = []
        for size, axes, unit in zip(shape, self.dims, self.units, strict=True):
            start, length = 0, size // unit
            for axis in axes:
                chunk = -(-length // mesh[axis])
                skipped = min(chunk * coordinates[axis], length)
                start, length = start + skipped, min(chunk, length - skipped)
            box.append(slice(start * unit, (start + length) * unit))
        return tuple(box)

    def local_shape(self, shape: Shape, mesh: Mesh) -> Shape:
        """The first rank's shape, which is the largest and so sets the pace."""
        return shape_of(self.box(shape, mesh, (0,) * len(mesh)))


def shape_of(box: Sequence[slice]) -> Shape:
    return tuple(part.stop - part.start for part in box)


def ranks(axes: Sequence[int], mesh: Mesh) -> int:
    return math.prod(mesh[axis] for axis in axes)


def effective_unit(size: int, axes: Sequence[int], unit: int, mesh: Mesh) -> int:
    return 1 if size // unit % ranks(axes, mesh) == 0 else unit
