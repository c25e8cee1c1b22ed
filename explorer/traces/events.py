"""The events in a file that torch.profiler wrote."""

import glob
import gzip
import io
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from explorer.errors import ExplorerError
from explorer.files import read_bytes
from explorer.units import format_bytes

_EXPORT = "Pass the file that the profiler's export_chrome_trace() or tensorboard_trace_handler wrote."
_SMALLER = "Record fewer steps, without with_stack or record_shapes"
_CHUNK = 2**22
_LATEST, _LONGEST = 1e19, 1e13  # microseconds: a date in nanoseconds, and months


class TraceEvent(NamedTuple):
    """One event of a profiler trace.

    Times are in microseconds. `category` is in lower case, since older profilers capitalize it.
    """

    category: str
    name: str
    thread: tuple[str, str]
    start: float
    end: float
    args: dict[str, Any]


def read_document(path: Path, limit: int) -> dict[str, Any]:
    if os.path.isdir(path):
        names = sorted(glob.glob("*.json*", root_dir=path))
        raise ExplorerError(
            f"{path} is a folder. " + (f"Pass one rank's file, such as {names[0]}." if names else _EXPORT)
        )
    try:
        # The profiler copies names into the file as they are, control characters and stray bytes too.
        document = json.loads(_text(path, limit), strict=False)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ExplorerError(f"{path} is a gzip file that is cut short or corrupt ({error}). Copy it again.") from error
    except MemoryError:
        raise ExplorerError(f"{path} is too large for this machine's memory. {_SMALLER}.") from None
    except (ValueError, RecursionError) as error:
        raise ExplorerError(f"{path} is cut short or is not JSON ({error}). {_EXPORT}") from error
    document = {"traceEvents": document} if isinstance(document, list) else document
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ExplorerError(f"{path} is not a profiler trace: it has no traceEvents. {_EXPORT}")
    return document


def _text(path: Path, limit: int) -> str:
    data = read_bytes(path, limit)
    if data and data.startswith(b"\x1f\x8b"):
        data = _unpacked(data, limit)
    if data is None:
        raise ExplorerError(
            f"{path} holds more than {format_bytes(limit)} of JSON, the limit for a trace. {_SMALLER}; or, with "
            "memory for several times its size, raise read_trace's max_size."
        )
    return data.decode(json.detect_encoding(data), "replace")


def _unpacked(data: bytes, limit: int) -> bytes | None:
    """None if that is over `limit` bytes. A first pass finds out, and keeps nothing."""
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while file.read(_CHUNK):
            if file.tell() > limit:
                return None
        file.rewind()
        return file.read()


def events_of(document: dict[str, Any], path: Path) -> Iterator[TraceEvent]:
    """Those that have a duration, timed from the first of them, as a float can't hold a date to the nanosecond."""
    origin = None
    for index, item in enumerate(document["traceEvents"]):
        if not isinstance(item, dict) or item.get("ph") != "X":
            continue
        category, name = str(item.get("cat", "")).lower(), str(item.get("name", ""))
        start, duration = _number(item.get("ts"), _LATEST), _number(item.get("dur"), _LONGEST)
        if start is None or duration is None or duration < 0:
            # Without its mark, a step's kernels would count for the step before.
            bad_mark = name.startswith("ProfilerStep") and None in (start, _number(item.get("dur", 0), math.inf))
            if category != "kernel" and not bad_mark:  # an op that was still open when the profiler stopped
                continue
            raise ExplorerError(
                f"{path} is corrupt: event {index}, the {'mark' if bad_mark else 'kernel'} {name!r:.60}, has "
                f"ts={item.get('ts')!r:.30} and dur={item.get('dur')!r:.30}. Record the trace again."
            )
        origin = start if origin is None else origin
        thread = str(item.get("pid")), str(item.get("tid"))
        args = item["args"] if isinstance(item.get("args"), dict) else {}
        yield TraceEvent(category, name, thread, start - origin, start - origin + duration, args)


def _number(given: Any, most: float) -> float | None:
    try:
        number = float(given)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) <= most and not isinstance(given, bool) else None
