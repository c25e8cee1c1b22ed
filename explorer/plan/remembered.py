"""What is worked out from a graph or a plan, kept for as long as that lives."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

K = TypeVar("K")
T = TypeVar("T")


def remembered(derive: Callable[[K], T]) -> Callable[[K], T]:
    """The result must not refer to the argument, or neither is ever freed."""
    results: WeakKeyDictionary[K, T] = WeakKeyDictionary()

    @wraps(derive)
    def cached(source: K) -> T:
        if source not in results:
            results[source] = derive(source)
        return results[source]

    return cached
