"""Sizes, bandwidths and times, as people type and read them."""

import math
import re
from decimal import Decimal

from explorer.errors import MAX_INT, ExplorerError, as_float, positive_float, shown

_QUANTITY = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(.*?)\s*", re.IGNORECASE)
_SIZE_UNIT = re.compile(r"(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE)
_RATE_UNIT = re.compile(r"(?:([kmgt])(i?))?(b|bits?|bytes?)(?:/s|ps|/sec)", re.IGNORECASE)
_BINARY = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def _scale(prefix: str | None, binary: str | None) -> int:
    return (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1


def _split(name: str, value: object, example: str) -> tuple[Decimal, str | None]:
    """The number in `value` and its unit, which is None for a plain number."""
    number, unit = Decimal(as_float(value)), None
    if isinstance(value, str) and (match := _QUANTITY.fullmatch(value)):
        number, unit = Decimal(match[1].replace("_", "")), match[2]
        if not unit:
            raise ExplorerError(f"{name}={value!r} is ambiguous: it has no unit. Write it like {example!r}.")
    if not number.is_finite() or number <= 0:
        raise ExplorerError(f"{name} must be a positive number or a string like {example!r}, not {shown(value)}.")
    return number, unit


def parse_bytes(name: str, value: object) -> int:
    """Bytes from a number or a string. "70GB" and "70G" are decimal; "70GiB" is binary.

    More than any memory, such as 1e30 for a budget with no limit, counts as the most that a file can state.
    """
    number, unit = _split(name, value, "70GiB")
    if unit is not None:
        if not (match := _SIZE_UNIT.fullmatch(unit)):
            raise ExplorerError(f"{name}={value!r} is not a size. Write it like '70GiB', '70.5 GB' or '512MiB'.")
        number *= _scale(match[1], match[2])
    return min(int(number), MAX_INT)


def parse_bandwidth(name: str, value: object) -> float:
    """Bytes per second from a number or a string. "Gb/s" is bits and "GB/s" is bytes."""
    number, unit = _split(name, value, "3200Gb/s")
    rate = float(number) if unit is None else float(number * _rate_scale(name, value, unit))
    return positive_float(name, rate, "bytes a second", least=1)


def _rate_scale(name: str, value: object, unit: str) -> Decimal:
    match = _RATE_UNIT.fullmatch(unit)
    if not match or (match[3] == "b" and unit.islower() and "/" in unit):  # "gb/s" is typed for both
        raise ExplorerError(f"{name}={value!r} is not a clear bandwidth. Write 'Gb/s' for bits or 'GB/s' for bytes.")
    bits = match[3] == "b" or match[3].lower().startswith("bit")
    return Decimal(_scale(match[1], match[2])) / (8 if bits else 1)


def binary_unit(nbytes: float) -> tuple[str, int]:
    """The largest unit that is not more than `nbytes`, and its size."""
    return next(((unit, scale) for unit, scale in _BINARY if nbytes >= scale), ("B", 1))


def format_bytes(nbytes: float, *, round_up: bool = False) -> str:
    """A size for people. With `round_up`, the text parses back to at least `nbytes`."""
    unit, scale = binary_unit(nbytes)
    digits = 0 if scale == 1 else 1 if nbytes >= 10 * scale else 2
    number = math.ceil(nbytes / scale * 10**digits) / 10**digits if round_up else nbytes / scale
    return f"{number:.{digits}f} {unit}"


def format_time(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= scale:
            return f"{seconds / scale:.{2 if abs(seconds) < 10 * scale else 1}f} {unit}"
    return f"{seconds * 1e6:.1f} µs" if seconds else "0 s"
