"""The predicted timeline in Chrome's trace format, which Perfetto opens."""

import json
import os
from pathlib import Path
from typing import Any

from explorer.files import write_atomically
from explorer.plan.plan import Plan
from explorer.program.instructions import MEMORY_KINDS
from explorer.views.lanes import lanes_of

_CLEARANCE = 2e-9  # Perfetto drops a slice that overlaps the one before, even by a rounding error
_FIRST_TRACK = 1001  # Perfetto puts it after the name, where "over dp 2" would read as a size


def write_trace(plan: Plan, path: str | os.PathLike[str]) -> Path:
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "One GPU, predicted"}}
    ]
    for index, (name, spans) in enumerate(lanes_of(plan, plan.simulation).items()):
        track = {"pid": 0, "tid": _FIRST_TRACK + index}
        events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": name}})
        for start, end, node, kind, what in spans:
            times = {"ts": _microseconds(start), "dur": _microseconds(end - start - _CLEARANCE)}
            if times["dur"] <= 0:  # Perfetto would stack those of one moment, each in a row of its own
                continue
            events.append(
                {"ph": "X", **track, "name": plan.graph.nodes[node].name, "cat": kind, **times, "args": {"what": what}}
            )
    for time, sizes in plan.simulation.memory:
        live = dict(zip(MEMORY_KINDS, sizes, strict=True))
        events.append({"ph": "C", "pid": 0, "name": "memory", "ts": _microseconds(time), "args": live})
    return write_atomically(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
