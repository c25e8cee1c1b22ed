"""Results that are derived from a graph or a plan, and kept for as long as it lives."""

import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

P = ParamSpec("P")
T = TypeVar("T")
_owners: WeakSet[Any] = WeakSet()
_lock = threading.RLock()  # the widget works on threads


def cached(
    *, keep: int | None = None, key: Callable[..., Hashable] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keep a function's results in the `derived` dict of its first argument. All arguments go by position.

    A result must follow from the arguments alone, so that what was solved before never changes a plan.

    Args:
        keep: How many results to keep for one object, the most recently used. By default all.
        key: Maps the other arguments to what tells two calls apart. By default that is all of them.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @wraps(function)
        def lookup(owner: Any, *args: Any) -> T:
            entry = key(*args) if key else args
            with _lock:
                _owners.add(owner)
                entries = vars(owner).setdefault("derived", {}).setdefault(name, {})
                if entry in entries:
                    entries[entry] = result = entries.pop(entry)
                    return result
            result = function(owner, *args)
            with _lock:
                entries[entry] = result
                if keep is not None and len(entries) > keep:
                    del entries[next(iter(entries))]
            return result

        name = f"{function.__module__}.{function.__qualname__}"
        return lookup

    return decorate


def clear_caches() -> None:
    """Free what graphs and plans keep between calls, such as built MILPs and priced recipes. No result changes.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> plan = explorer.solve(graph, explorer.Cluster("h100", {"dp": 2}), recipe="fsdp")
        >>> explorer.clear_caches()
        >>> explorer.solve(graph, plan.cluster, **plan.options).step_time == plan.step_time
        True
    """
    with _lock:
        for owner in list(_owners):
            vars(owner)["derived"].clear()
