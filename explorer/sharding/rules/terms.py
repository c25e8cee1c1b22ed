"""Pieces that rules are made of."""

from collections.abc import Collection, Iterable
from typing import Any

from explorer.graph import Node, Value
from explorer.sharding.signature import Signature, Term


def dims_of(arg: Any, rank: int) -> set[int]:
    """The dims that a `dim` argument names. None, or none at all, means every dim."""
    if arg is None or arg == ():
        return set(range(rank))
    return {dim % rank for dim in (arg if isinstance(arg, Iterable) else [arg]) if rank}


def named(rank: int, whole: Collection[int] = ()) -> Term:
    """A factor for each dim, except for those that must stay whole."""
    return tuple(None if dim in whole else f"d{dim}" for dim in range(rank))


def broadcast(term: Term, value: Value) -> Term:
    return term[len(term) - len(value.shape) :]


def leading(term: Term, value: Value) -> Term:
    return (term + (None,) * len(value.shape))[: len(value.shape)]


def without(term: Term, dims: Collection[int]) -> Term:
    return tuple(factor for dim, factor in enumerate(term) if dim not in dims)


def aligned(node: Node, whole: Collection[int], *, linear: bool = False) -> Signature:
    """Tensors of the output's rank agree on each dim that is not in `whole`. Any others are replicated."""
    rank = len(node.shape)
    tensors = [value for value in node.inputs + node.outputs if len(value.shape) == rank]
    unequal = {dim for dim in range(rank) if len({value.shape[dim] for value in tensors}) > 1}
    term = named(rank, unequal.union(whole))
    inputs, outputs = (
        [term if len(value.shape) == rank else (None,) * len(value.shape) for value in values]
        for values in (node.inputs, node.outputs)
    )
    return Signature(inputs, outputs, linear=(tuple(range(len(inputs))),) if linear else ())
