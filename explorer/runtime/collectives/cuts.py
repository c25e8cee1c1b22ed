"""How a collective's ranks divide one dim, and moving between that and a buffer with a row for each rank.

All of it is worked out once. The host's work for a call must not grow with the number of ranks, or a GPU waits for it.
"""

import itertools
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from explorer.sharding.conversion import Step
from explorer.sharding.layout import Mesh, Shape


class Stretch(NamedTuple):
    """Neighbouring ranks whose parts are equally long and lie end to end, so that one copy moves them all."""

    first_rank: int
    ranks: int
    start: int
    length: int

    def in_whole(self, whole: Tensor, dim: int) -> Tensor:
        span = whole.narrow(dim, self.start, self.ranks * self.length)
        return span.unflatten(dim, (self.ranks, self.length)).movedim(dim, 0)

    def in_rows(self, rows: Tensor, dim: int) -> Tensor:
        return rows.narrow(0, self.first_rank, self.ranks).narrow(dim + 1, 0, self.length)


class Cut(NamedTuple):
    """How a collective's ranks divide one dim.

    `ranks` parts of `dim`, which has `size`. This rank's has the length `own`, and each is padded to `longest`.
    """

    dim: int
    size: int
    ranks: int
    own: int
    longest: int
    stretches: tuple[Stretch, ...]

    @property
    def is_even(self) -> bool:
        return self.stretches == (Stretch(0, self.ranks, 0, self.longest),)

    def padded(self, part: Tensor) -> Tensor:
        """This rank's row."""
        if self.own == self.longest:
            return part.contiguous()
        row = part.new_zeros(self._with(self.longest, part.shape))
        row.narrow(self.dim, 0, self.own).copy_(part)
        return row

    def pack(self, whole: Tensor) -> Tensor:
        """Each rank's row, along a new first dim. Even parts of dim 0 need no copy."""
        if self.is_even:
            return self.stretches[0].in_whole(whole, self.dim).contiguous()
        rows = whole.new_zeros(self.ranks, *self._with(self.longest, whole.shape))
        for stretch in self.stretches:
            stretch.in_rows(rows, self.dim).copy_(stretch.in_whole(whole, self.dim))
        return rows

    def unpack(self, rows: Tensor) -> Tensor:
        if self.is_even:
            return rows.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        whole = rows.new_empty(self._with(self.size, rows.shape[1:]))
        for stretch in self.stretches:
            stretch.in_whole(whole, self.dim).copy_(stretch.in_rows(rows, self.dim))
        return whole

    def _with(self, length: int, shape: Shape) -> Shape:
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])


@lru_cache(maxsize=2**14)
def cut_of(step: Step, gathered: bool, shape: Shape, mesh: Mesh, coordinates: tuple[int, ...]) -> Cut:
    """Of the dim that the step gathers, or of the one that it scatters, on the rank at `coordinates`."""
    dim = step.gathered_dim if gathered else step.scattered_dim
    split, joined = (step.before, step.after) if gathered else (step.after, step.before)
    whole, own = (layout.box(shape, mesh, coordinates)[dim] for layout in (joined, split))
    ranges = [range(mesh[axis]) if axis in step.axes else [at] for axis, at in enumerate(coordinates)]
    parts = [split.box(shape, mesh, peer)[dim] for peer in itertools.product(*ranges)]
    stretches: list[Stretch] = []
    for rank, part in enumerate(parts):
        start, length = part.start - whole.start, part.stop - part.start
        count = stretches[-1].ranks if stretches else 0
        if count and stretches[-1] == Stretch(rank - count, count, start - count * length, length):
            stretches[-1] = stretches[-1]._replace(ranks=count + 1)
        elif length:
            stretches.append(Stretch(rank, 1, start, length))
    longest = max((stretch.length for stretch in stretches), default=0)
    return Cut(dim, whole.stop - whole.start, len(parts), own.stop - own.start, longest, tuple(stretches))
