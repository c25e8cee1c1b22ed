"""What stays with a graph between calls of `solve`. An entry follows from its key, so history changes no plan."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from explorer.graph import Graph
from explorer.hardware.work import FLOP_COUNTS
from explorer.sharding.signature import RULES

T = TypeVar("T")


def cached(graph: Graph, shelf: str, key: Hashable, make: Callable[[], T], keep: int = 6) -> T:
    """The last `keep` entries of each shelf are kept. Registering an op makes all of them stale."""
    entries = graph.derived.setdefault(shelf, {})
    key = (key, *RULES.values(), *FLOP_COUNTS.values())
    entries[key] = found = entries.pop(key) if key in entries else make()
    if len(entries) > keep:
        del entries[next(iter(entries))]
    return found
