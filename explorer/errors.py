"""The errors that a user's input can cause, and the checks that many entry points share."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

MAX_INT = 2**63 - 1  # torch's, and a file's


class ExplorerError(Exception):
    """Something about the input is wrong. The message names the cause and the fix.

    Example:
        >>> import explorer
        >>> try:
        ...     explorer.Cluster("h100", {"dp": 0})
        ... except explorer.ExplorerError as error:
        ...     print(error)
        the size of the axis 'dp' must be a whole number of 1 or more, not 0.
    """


class InfeasibleError(ExplorerError):
    """No plan fits the memory budget. `min_memory` is the smallest budget that solves, in bytes.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> cluster = explorer.Cluster("h100", {"dp": 2})
        >>> try:
        ...     plan = explorer.solve(graph, cluster, memory_budget="1KiB")
        ... except explorer.InfeasibleError as error:
        ...     plan = explorer.solve(graph, cluster, memory_budget=error.min_memory)
        >>> plan.peak_memory == plan.memory_budget
        True
    """

    def __init__(self, message: str, min_memory: int = 0) -> None:
        super().__init__(message)
        self.min_memory = min_memory


class ExplorerWarning(UserWarning):
    """The result is valid, but something about it may surprise.

    Example:
        >>> import explorer, warnings
        >>> with warnings.catch_warnings(action="error", category=explorer.ExplorerWarning):  # to stop at any of them
        ...     warnings.warn("this may surprise", explorer.ExplorerWarning)
        Traceback (most recent call last):
        explorer.errors.ExplorerWarning: this may surprise
    """


def shown(value: object) -> str:
    """A user's value for a message: its `repr`, cut short."""
    try:
        text = repr(value)
    except ValueError:  # Python does not print an integer of thousands of digits
        return "a number too long to print"
    return text if len(text) <= 80 else f"{text[:60]}..."


def nearest(word: object, choices: Iterable[str], count: int = 3) -> str:
    """The choices most like `word`, quoted and ready for a message."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(
        (word if isinstance(word, str) else shown(word)).lower(), by_lower, n=count, cutoff=0
    )
    return ", ".join(repr(by_lower[match]) for match in matches)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """`value` in lower case, if it is one of `choices`."""
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    raise ExplorerError(f"{name}={shown(value)} is not known. Use one of: {', '.join(map(repr, choices))}.")


def positive_int(name: str, value: Any, *, most: int = MAX_INT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ExplorerError(f"{name} must be a whole number of 1 or more, not {shown(value)}.")
    if int(value) > most:
        raise ExplorerError(f"{name} must be at most {most:,}, not {shown(value)}.")
    return int(value)


def as_float(value: object) -> float:
    """A real number of Python's or numpy's as a float. Anything else, a bool too, is NaN, and so is in no range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan


def positive_float(name: str, value: object, unit: str = "", *, least: float = 1e-9, most: float = 1e18) -> float:
    if not least <= (number := as_float(value)) <= most:
        what = f"a positive number of {unit}" if unit else "a positive number"
        raise ExplorerError(f"{name} must be {what}, from {least:g} to {most:g}, not {shown(value)}.")
    return number
