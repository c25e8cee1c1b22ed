"""Warnings for a count of one rank's rows that meets an output, as in `loss.sum() / len(labels)`.

A Python number carries no tag, and neither does a sampler's tensor, so this can't be known. It is suspected where the
program could have made such a count, and uses a number as it would use one.
"""

import itertools
import math
import operator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from explorer.training.outputs import Lineage, Output
from explorer.training.pairing import Paired
from explorer.training.shares import DIVISIONS, SCALINGS, USE_DISTRIBUTE, Share, warn_of_a_count
from explorer.training.torch_calls import TorchCall, warn

_ARITHMETIC = SCALINGS | frozenset("add radd iadd sub rsub isub pow floordiv floor_divide lerp".split())
_CUTS = frozenset("chunk split tensor_split narrow unbind select topk".split())
_RESHAPES = frozenset("view reshape unflatten expand repeat".split())
_SUMS = frozenset("sum nansum dot einsum matmul rmatmul".split())


def merged(call: TorchCall) -> Lineage:
    """What the operands of a call have between them."""
    lineages = [leaf.lineage for leaf in call.leaves if isinstance(leaf, Output)]
    tags = [leaf.tag for leaf in call.leaves if isinstance(leaf, Share)]
    batches = frozenset().union(*(each.batches for each in lineages), *(tag.batches for tag in tags))
    shapes = [leaf.shape for leaf in call.leaves if isinstance(leaf, Output) and leaf.lineage.dim is not None]
    counts = [count for shape in shapes for count in itertools.accumulate(shape, operator.mul)]
    return Lineage(
        batches=batches,
        sampled=any(each.sampled for each in lineages) or any(batch.untracked for batch in batches),
        moved=any(each.moved for each in lineages),
        counts=frozenset(counts).union(*(each.counts for each in lineages)),
        weighted=any(each.weighted for each in lineages),
        summed=any(each.summed for each in lineages),
    )


def checked(call: TorchCall, paired: Paired, lineage: Lineage, shares: int) -> Lineage:
    """Warn if the call is suspect, and give its results' lineage, but for their dims. The batch is cut in `shares`."""
    name = call.name.strip("_")
    numbers = call.numbers()
    plain = {i: leaf for i, leaf in enumerate(call.leaves) if _is_untagged(leaf)}
    if any(batch.counted for batch in lineage.batches) and _takes_a_count(call, name, numbers, plain):
        warn_of_a_count(name)
    elif counted_by := max((leaf.tag.counted_by for leaf in call.leaves if isinstance(leaf, Share)), default=""):
        warn_of_a_count(counted_by)
    if not (lineage.sampled or paired.untagged_shares):
        return lineage
    counts = lineage.counts
    is_local = any(math.isclose(n * shares, c) or math.isclose(n * c, shares) for n in numbers for c in counts)
    is_global = any(math.isclose(n, c) or math.isclose(n * c, 1) for n in numbers for c in counts)
    by_floats = any(call.leaves[i].is_floating_point() for i in paired.untagged_shares)
    weighted = lineage.weighted or (name in SCALINGS | _SUMS and by_floats)
    weighted |= name in SCALINGS and bool(paired.dims) and is_local and not is_global
    sums = bool(paired.dims) and (name in _SUMS or any(leaf == "sum" for leaf in call.leaves if type(leaf) is str))
    by_a_scalar = any(not tensor.ndim and not tensor.requires_grad for tensor in plain.values())
    by_a_number = bool(numbers) and not is_global and (name in DIVISIONS or (name in SCALINGS and is_local))
    if (by_a_scalar and (paired.dims or name in DIVISIONS)) or (
        lineage.summed and name in SCALINGS and (by_a_scalar or by_a_number)
    ):
        warn(
            f"{name}() combines an output, which stands for the whole batch, with a number. If that is a count of this "
            f"rank's rows, such as len(labels) or mask.sum(), the result is wrong. {USE_DISTRIBUTE}"
        )
    elif _cuts_the_rows(call, name) and call.leaves[0].requires_grad:
        warn(
            f"{name}() cuts the rows of the whole batch, which are those of all ranks, one rank after another. If each "
            f"rank's rows were meant, as after cat(), the result is wrong. {USE_DISTRIBUTE}"
        )
    is_mean = name in SCALINGS and is_global
    return lineage._replace(
        sampled=True, weighted=weighted and not is_mean, summed=(lineage.summed or sums) and not is_mean
    )


def check_sum(result: Lineage) -> None:
    """A sum over the batch of terms that were scaled beforehand."""
    if result.weighted and result.summed and result.dim is None:
        warn(
            "this sums over the whole batch, with weights that come from this rank. If they were divided by a count of "
            f"its rows, such as len(labels) or mask.sum(), the result is wrong. {USE_DISTRIBUTE}"
        )


def _is_untagged(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, DTensor | Share | nn.Parameter)


def _takes_a_count(call: TorchCall, name: str, numbers: list[float], plain: dict[int, Tensor]) -> bool:
    if plain or (numbers and name in _ARITHMETIC) or _cuts_the_rows(call, name):
        return True
    sizes = [size for leaf in call.leaves[1:] for size in (leaf if isinstance(leaf, tuple) else [leaf])]
    return name in _RESHAPES and bool(sizes) and sizes[0] not in (-1, len(call.leaves[0]))


def _cuts_the_rows(call: TorchCall, name: str) -> bool:
    target = call.leaves[0]
    if not isinstance(target, Output) or target.lineage.dim != 0:
        return False
    (_, *args), kwargs = call.structure.unflatten(call.leaves)
    if name == "getitem":
        index = call.leaves[1] if call.leaves[1:] else None
        return not isinstance(index, Tensor) and index not in (slice(None), ..., None)
    given = args[:1] if name in ("narrow", "unbind", "select") else args[1:2]
    return name in _CUTS and kwargs.get("dim", given[0] if given else -(name == "topk")) % target.ndim == 0
