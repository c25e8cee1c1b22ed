"""What a local tensor means where it meets an output: this rank's share of the batch, or the whole thing.

A tag says which. Without one the shapes decide, and never the values, which are only checked.
"""

import itertools
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from explorer.errors import ExplorerError
from explorer.sharding.layout import Layout, shape_of
from explorer.training.batches import Batches, checksum
from explorer.training.outputs import Lineage, Output, Part
from explorer.training.ranks import Ranks
from explorer.training.shares import USE_DISTRIBUTE, Share, only_local, untagged
from explorer.training.torch_calls import TorchCall, remember, warn

_BY_ROW_INDEX = frozenset("gather take_along_dim scatter scatter_add scatter_ scatter_add_".split())
_MOST_UNTAGGED = 4
_UNTAGGED, _MIXED = -1, -2


class Paired(NamedTuple):
    """A call's operands, with a `Part` for each output and share. `dims` has the batch dims, by leaf."""

    operands: list[Any]
    dims: dict[int, int]
    untagged_shares: Collection[int]


class Pairing:
    """The reader of a call's local operands. Every rank comes to the same reading, or raises."""

    def __init__(self, ranks: Ranks, batches: Batches) -> None:
        self.ranks, self.batches = ranks, batches
        self._fits: dict[Any, tuple[Any, ...] | None] = {}

    def read(self, call: TorchCall, lineage: Lineage, is_row_wise: Callable[[], bool]) -> Paired:
        """`is_row_wise` tells whether the call keeps the rows apart, with every local tensor taken as it is."""
        outputs = {i: leaf for i, leaf in enumerate(call.leaves) if isinstance(leaf, Output)}
        local = {i: x for i, x in enumerate(call.leaves) if isinstance(x, Tensor) and not isinstance(x, DTensor)}
        operands = [_operand(leaf) for leaf in call.leaves]
        dims = {i: output.lineage.dim for i, output in outputs.items() if output.lineage.dim is not None}
        kinds = {i: _kind(tensor, lineage) for i, tensor in local.items()}
        if not local or self.ranks.size == 1:
            return Paired(operands, dims, ())
        # One rank alone may log a scalar.
        alone = max(kinds.values()) < 0 and not any(output.ndim for output in outputs.values())
        own = [n for i, kind in kinds.items() for n in (kind, _length(operands[i], max(kind, 0)))]
        table = [own] if alone else self.ranks.numbers(*own)
        rows = {i: [row[2 * k + 1] for row in table] for k, i in enumerate(local)}
        for k, i in enumerate(local):
            everyone = {row[2 * k] for row in table}
            if _MIXED in everyone:
                raise only_local(call.leaves[i].tag, "an output") if kinds[i] == _MIXED else _differs(call)
            kinds[i] = everyone.pop() if len(everyone) == 1 else _UNTAGGED
        if alone:
            return Paired(operands, dims, ())

        plain = [i for i, kind in kinds.items() if kind == _UNTAGGED]
        shares = self._shares_among(call, lineage, kinds, rows, is_row_wise) if self.batches.size > 1 else []
        if plain:
            self._check_agreement(call, {i: operands[i] for i in plain}, shares)
        joined = {i: kind for i, kind in kinds.items() if kind >= 0} | dict.fromkeys(shares, 0)
        if call.in_place and 0 in joined:
            raise ExplorerError(f"{call.name} would write an output into this rank's share. {USE_DISTRIBUTE}")
        for i, dim in joined.items():
            operands[i] = self._joined(operands[i], dim, rows[i])
        return Paired(operands, dims | joined, shares)

    def _shares_among(
        self,
        call: TorchCall,
        lineage: Lineage,
        kinds: dict[int, int],
        rows: dict[int, list[int]],
        is_row_wise: Callable[[], bool],
    ) -> list[int]:
        """The untagged tensors that are shares of the batch."""
        plain = [i for i, kind in kinds.items() if kind == _UNTAGGED and _may_be_a_share(call.leaves[i])]
        if not plain:
            return []
        totals = {i: self.batches.total(counts) for i, counts in rows.items()}
        uneven = [i for i in plain if len(set(rows[i])) > 1]
        fitting = self._readings(call, {i: kind for i, kind in kinds.items() if kind >= 0}, plain, uneven, totals)
        if not fitting:  # the call itself will say why
            return uneven
        least = min(fitting, key=len)
        in_order = {x.shape[0] for x in call.leaves if isinstance(x, Output) and x.lineage.dim == 0}
        if any(totals[i] not in in_order for i in least):
            raise ExplorerError(
                f"{call.name} pairs a tensor of this rank's rows with an output whose rows are no longer the batch's, "
                f"in their order, as after cat() or chunk(). {USE_DISTRIBUTE}"
            )
        shares = list(least)
        for i in (i for i in plain if i not in least and totals[i] in in_order):
            also = [results for reading, results in fitting.items() if i in reading]
            if rows[i][0] == 1 and fitting[least] in also:  # as a share, it is right for a row to broadcast too
                shares.append(i)
            elif also and call.name in _BY_ROW_INDEX:
                warn(
                    f"{call.name} is given an index with as many rows as this rank has. It is taken for this rank's "
                    f"share of the batch, and not for the whole index. To be sure: {USE_DISTRIBUTE}"
                )
                shares.append(i)
            elif (also or call.name == "__getitem__") and _may_hold_a_count(lineage) and (least or not is_row_wise()):
                raise ExplorerError(
                    f"{call.name} is given a tensor with as many rows as this rank has, such as arange(len(labels)). "
                    f"It could be this rank's share of the batch, or the whole tensor. {USE_DISTRIBUTE}"
                )
        return shares

    def _readings(
        self, call: TorchCall, tagged: dict[int, int], plain: list[int], uneven: list[int], totals: dict[int, int]
    ) -> dict[tuple[int, ...], tuple[Any, ...]]:
        """The sets of `plain` tensors that the op takes as shares, with the shapes that it then returns."""
        sizes = range(len(plain) + 1) if len(plain) <= _MOST_UNTAGGED else (0, len(plain))
        readings = [each for size in sizes for each in itertools.combinations(plain, size) if set(uneven) <= set(each)]
        for device in ("meta", "cpu"):  # a shape that depends on the data needs values
            fitting = {}
            for reading in readings:
                shapes = {i: list(untagged(x).shape) for i, x in enumerate(call.leaves) if isinstance(x, Tensor)}
                for i, dim in (tagged | dict.fromkeys(reading, 0)).items():
                    shapes[i][dim] = totals[i]
                if (results := self._results(call, shapes, device)) is not None:
                    fitting[reading] = results
            if fitting:
                return fitting
        return {}

    def _results(self, call: TorchCall, shapes: dict[int, list[int]], device: str) -> tuple[Any, ...] | None:
        leaves = [
            torch.zeros((), dtype=leaf.dtype, device=device).expand(shapes[i]) if i in shapes else leaf
            for i, leaf in enumerate(call.leaves)
        ]
        if (key := (call.key(leaves), device)) in self._fits:
            return self._fits[key]
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                results = tuple(getattr(x, "shape", None) for x in tree_leaves(call.functional()(*leaves)))
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):
            return remember(self._fits, key, None, 1024)
        return remember(self._fits, key, results, 1024)

    def _check_agreement(self, call: TorchCall, plain: dict[int, Tensor], shares: list[int]) -> None:
        cut = [i for i in plain if i not in shares or self.batches.size < self.ranks.size]
        table = self.ranks.numbers(*(checksum(plain[i]) for i in cut)) if cut else []
        for k, i in enumerate(cut):
            if self.batches.disagreeing([row[k] for row in table], is_share=i in shares):
                raise _differs(call)

    def _joined(self, share: Tensor, dim: int, rows: list[int]) -> Part:
        """The tensor of which each rank has a share with these many rows."""
        shape = (*share.shape[:dim], self.batches.total(rows), *share.shape[dim + 1 :])
        whole = Layout.replicated(len(shape))
        layout = whole.with_dim(dim, self.batches.axes, 1, shape[dim], self.ranks.shape)
        if rows == [shape_of(layout.box(shape, self.ranks.shape, at))[dim] for at in self.batches.places]:
            return Part(share.to(self.ranks.device), layout, shape)
        everyone = self.ranks.gather(share.detach().cpu().clone())  # an uneven batch that was flattened
        everyone[self.batches.owners[self.batches.rank]] = share
        pieces = [everyone[rank].to(self.ranks.device) for rank in self.batches.owners]
        return Part(torch.cat(pieces, dim), whole, shape)


def _operand(leaf: Any) -> Any:
    if isinstance(leaf, Output):
        return leaf._own
    return leaf.full_tensor() if isinstance(leaf, DTensor) else untagged(leaf) if isinstance(leaf, Share) else leaf


def _kind(tensor: Tensor, lineage: Lineage) -> int:
    """A share's batch dim. Rows that were moved, as the model's inputs were, are like a sampler's."""
    if not isinstance(tensor, Share) or (tensor.tag.moved and lineage.moved and tensor.ndim):
        return _UNTAGGED
    return _MIXED if tensor.tag.dim is None else tensor.tag.dim


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.ndim else 0


def _may_be_a_share(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and not isinstance(tensor, torch.nn.Parameter)


def _may_hold_a_count(lineage: Lineage) -> bool:
    return lineage.sampled or any(batch.counted for batch in lineage.batches)


def _differs(call: TorchCall) -> ExplorerError:
    return ExplorerError(
        f"{call.name} combines an output with a tensor that differs between ranks which must agree on it. If it comes "
        f"from this rank's rows, as mask.sum() does: {USE_DISTRIBUTE} If it is random, seed the ranks alike."
    )
