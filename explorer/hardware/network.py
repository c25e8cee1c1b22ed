"""The time of one collective. docs/costs.md says where each constant comes from."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
LINK_EFFICIENCY = 0.72
PAIR_EFFICIENCY = 0.56  # two ranks use fewer of NCCL's channels
NETWORK_EFFICIENCY = 0.9
BASE_LATENCY = 6e-6
LINK_LATENCY = 1e-6  # for each further rank in the node
NETWORK_LATENCY = 50e-6  # for each doubling of the nodes
COMPUTE_SLOWDOWN = 0.1  # the share of the GPU that a collective takes from the compute that hides it


class Span(NamedTuple):
    """Where one group's ranks are."""

    ranks: int
    nodes: int


def groups_along(mesh: tuple[int, ...], axes: tuple[int, ...]) -> torch.Tensor:
    """A row of ranks for each group. Ranks fill one node after another, the last axis fastest."""
    grid = torch.arange(math.prod(mesh), device="cpu").view(mesh)
    return grid.movedim(sorted(axes), list(range(-len(axes), 0))).reshape(-1, math.prod(mesh[axis] for axis in axes))


@lru_cache(maxsize=1024)
def span_of(mesh: tuple[int, ...], axes: tuple[int, ...], gpus_per_node: int) -> Span:
    """The most spread-out of the groups along `axes`."""
    nodes = groups_along(mesh, axes) // gpus_per_node
    return Span(nodes.shape[1], int(nodes.diff().count_nonzero(1).max()) + 1)


def collective_time(kind: str, nbytes: float, span: Span, link: float, network_per_gpu: float) -> float:
    """Every group along an axis runs at once, so a group has only its own ranks' share of a node's network."""
    if span.ranks == 1:
        return 0.0
    local = span.ranks / span.nodes
    inside = nbytes * (local - 1) / local / (link * (PAIR_EFFICIENCY if span.ranks == 2 else LINK_EFFICIENCY))
    crossing = nbytes * (span.nodes - 1) / span.nodes / (network_per_gpu * NETWORK_EFFICIENCY)
    if kind == "all_to_all":
        inside /= span.nodes
    elif span.nodes > 1:  # a ring carries (n - 1) / n of the buffer over each hop, on all of the group's NICs at once
        crossing = nbytes * (span.ranks - 1) / span.ranks / (local * network_per_gpu * NETWORK_EFFICIENCY)
    passes = 2 if kind == "all_reduce" else 1
    latency = BASE_LATENCY + passes * (LINK_LATENCY * (local - 1) + NETWORK_LATENCY * math.log2(span.nodes))
    return latency + passes * max(inside, crossing)
