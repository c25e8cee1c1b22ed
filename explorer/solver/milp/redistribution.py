"""The variables that get one value to its users in one window: which conversions run, and which are kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from explorer.program.bucket_pricing import Overhead, flat_bytes
from explorer.program.instructions import Task
from explorer.program.pricing import Conversion
from explorer.sharding.layout import Layout
from explorer.solver.milp.costs import Busy
from explorer.solver.milp.linear import ONE, ZERO, Expr, LinearModel, total, weighted

Pair = tuple[Layout, Layout]
Cases = Mapping[Pair, Expr]  # the pairs of layouts on one edge that need a conversion; at most one holds


@dataclass(frozen=True, eq=False)
class Redistribution:
    """The conversions that get one value to its users in one window.

    Attributes:
        needed: The share of blocks in which the value itself must be at hand.
        made: The conversions that run in the window.
        keep: The share of blocks that hold the forward window's copies instead, where there is that choice.
        nbytes, kept: The bytes of the copies that are used, and of those that come from the forward.
        scratch: The extra bytes while the conversions run.
        in_flight, gathered: The bytes of the background conversions while they run, and once they are done.
    """

    needed: Expr
    made: Cases
    keep: Expr
    blocking: Busy
    background: Busy
    nbytes: Expr
    kept: Expr
    scratch: Expr
    in_flight: Expr
    gathered: Expr


def redistribution(
    model: LinearModel,
    uses: list[tuple[Cases, Expr]],
    price: Callable[[Pair], Conversion],
    in_bucket: Callable[[Conversion], Sequence[Task | Overhead]] | None,
    forward: Redistribution | None,
    repeats: int,
) -> Redistribution:
    """`uses` has each edge's cases, and the share of blocks in which its user runs.

    Only a weight has `in_bucket`, and is converted in the background. It is kept in a whole number of `repeats`.
    """
    is_weight = in_bucket is not None
    edges = [dict(zip(cases, model.times(list(cases.values()), runs), strict=True)) for cases, runs in uses]
    wanted: dict[Pair, Expr] = {}
    for pair in dict.fromkeys(pair for edge in edges for pair in edge):
        shares = list(dict.fromkeys(edge[pair] for edge in edges if pair in edge))
        wanted[pair] = model.any_of(shares)
        if len(shares) > 1:
            model.at_most(wanted[pair], total(shares))
    needed = model.any_of(runs for _, runs in uses)
    made, kept, keep = dict(wanted), {}, ZERO
    if forward and (shared := [pair for pair in wanted if pair in forward.made]):
        converting = sum(map(bool, edges))
        repeats = repeats if converting == 1 else 1
        keep = 1 / repeats * model.variable(repeats, integer=True)
        for pair in shared:
            kept[pair] = model.variable()
            made[pair] = wanted[pair] - kept[pair]
            model.at_most(kept[pair], wanted[pair])
            model.at_most(kept[pair], forward.made[pair])
        model.at_most(total(kept.values()), converting * keep)
        model.at_most(total(made.values()), converting * (ONE - keep))
        if not is_weight and converting == 1:
            needed = model.at_least(
                *(runs - total(kept.values()) if edge else runs for edge, (_, runs) in zip(edges, uses, strict=True))
            )
        elif not is_weight:
            direct = [runs - total(edge.values()) for edge, (_, runs) in zip(edges, uses, strict=True)]
            needed = model.at_least(needed - keep, *direct)

    hidden = {pair: share for pair, share in made.items() if is_weight and price(pair).communicates}
    blocking = {pair: share for pair, share in made.items() if pair not in hidden}
    bucketed = [(in_bucket(price(pair)), share) for pair, share in hidden.items() if in_bucket]

    def size(cases: Cases) -> Expr:
        return weighted((price(pair).nbytes, share) for pair, share in cases.items())

    def scratch(cases: Cases) -> Expr:
        return weighted((price(pair).scratch, share) for pair, share in cases.items())

    return Redistribution(
        needed=needed,
        made=made,
        keep=keep,
        blocking=Busy.of((price(pair).tasks, share) for pair, share in blocking.items()),
        background=Busy.of(bucketed),
        nbytes=size(wanted),
        kept=size(kept),
        scratch=scratch(made),
        in_flight=size(hidden) + scratch(hidden) + weighted((flat_bytes(tasks), share) for tasks, share in bucketed),
        gathered=size(hidden),
    )
