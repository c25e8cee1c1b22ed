"""The events in a file that torch.profiler wrote."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from explorer.errors import ExplorerError

_EXPORT = "Pass the file that the profiler's export_chrome_trace() or tensorboard_trace_handler wrote."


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


def read_document(path: Path) -> dict[str, Any]:
    if path.is_dir():
        names = sorted(file.name for file in path.glob("*.json*"))
        raise ExplorerError(
            f"{path} is a folder. " + (f"Pass one rank's file, such as {names[0]}." if names else _EXPORT)
        )
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        # The profiler copies names into the file as they are, control characters and stray bytes too.
        document = json.loads(data.decode(json.detect_encoding(data), "replace"), strict=False)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ExplorerError(f"{path} is a gzip file that is cut short or corrupt ({error}). Copy it again.") from error
    except OSError as error:
        raise ExplorerError(f"can't read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise ExplorerError(f"{path} is cut short or is not JSON ({error}). {_EXPORT}") from error
    document = {"traceEvents": document} if isinstance(document, list) else document
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ExplorerError(f"{path} is not a profiler trace: it has no traceEvents. {_EXPORT}")
    return document


def events_of(document: dict[str, Any], path: Path) -> Iterator[TraceEvent]:
    """Those that have a duration, timed from the first of them, as a float can't hold a date to the nanosecond."""
    origin = None
    for index, item in enumerate(document["traceEvents"]):
        if not isinstance(item, dict) or item.get("ph") != "X":
            continue
        category, name = str(item.get("cat", "")).lower(), str(item.get("name", ""))
        start, duration = _number(item.get("ts")), _number(item.get("dur"))
        if start is None or duration is None or duration < 0:
            if category != "kernel":  # an op that was still open when the profiler stopped
                continue
            raise ExplorerError(
                f"{path} is corrupt: event {index}, the kernel {name!r:.60}, has ts={item.get('ts')!r:.30} and "
                f"dur={item.get('dur')!r:.30}. Record the trace again."
            )
        origin = start if origin is None else origin
        thread = str(item.get("pid")), str(item.get("tid"))
        args = item["args"] if isinstance(item.get("args"), dict) else {}
        yield TraceEvent(category, name, thread, start - origin, start - origin + duration, args)


def _number(given: Any) -> float | None:
    try:
        number = float(given)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(given, bool) else None
