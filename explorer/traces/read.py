"""`read_trace`: a torch.profiler trace as a timeline."""

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from explorer.errors import ExplorerError, shown
from explorer.files import as_path
from explorer.traces.events import TraceEvent, events_of, read_document
from explorer.traces.kinds import collective_kind, communicates, kernel_kind, op_kind
from explorer.traces.timeline import MEMCPY, Span, Timeline
from explorer.traces.trace import Trace
from explorer.units import parse_bytes

_ON_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime"}
_STEP = re.compile(r"ProfilerStep\s*#\s*(\d{1,18})")
_ITEMSIZES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_ITEMSIZES |= dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"), 1)


class _Kernel(NamedTuple):
    span: Span  # in the trace's microseconds
    launched: float


class _Enclosing:
    """The kind of the outermost op, among those that have one, that was running on the host at a launch."""

    def __init__(self, host: Sequence[TraceEvent], kind_of: Callable[[TraceEvent], str | None]) -> None:
        self.ops: dict[tuple[str, str], list[tuple[float, float, str]]] = defaultdict(list)
        for event in host:
            if kind := kind_of(event):
                ops = self.ops[event.thread]
                if not ops or event.start >= ops[-1][1]:
                    ops.append((event.start, event.end, kind))

    def at(self, launch: TraceEvent | None) -> str | None:
        if launch is None:
            return None
        ops = self.ops[launch.thread]
        index = bisect.bisect_right(ops, launch.start, key=lambda op: op[0])
        return ops[index - 1][2] if index and launch.start <= ops[index - 1][1] else None


def read_trace(path: str | os.PathLike[str], *, device: int | None = None, max_size: float | str = "2GiB") -> Trace:
    """Read one rank's torch.profiler trace, plain or gzipped.

    Args:
        device: The GPU's index, where the process used several. By default the busiest.
        max_size: A trace that is larger, once unpacked, is refused. Reading takes a few times its size in memory.

    Example:
        >>> import explorer, json, pathlib
        >>> matmul = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 300}
        >>> gather = {"ph": "X", "cat": "kernel", "name": "ncclKernel_AllGather", "ts": 200, "dur": 300}
        >>> _ = pathlib.Path("trace.json").write_text(json.dumps([matmul, gather]))  # as the profiler would
        >>> [span.kind for span in explorer.read_trace("trace.json")]
        ['matmul', 'all_gather']
    """
    path = as_path(path)
    document = read_document(path, parse_bytes("max_size", max_size))
    events = sorted(events_of(document, path), key=lambda event: (event.start, -event.end))
    devices: dict[str, list[TraceEvent]] = defaultdict(list)
    for event in events:
        if event.category in _ON_GPU:
            devices[str(event.args.get("device", event.thread[0]))].append(event)
    busy = {
        index: sum(event.end - event.start for event in on_device if event.category == "kernel")
        for index, on_device in devices.items()
        if any(event.category == "kernel" for event in on_device)
    }
    if not busy:
        raise ExplorerError(
            f"{path} has no GPU kernels. Record it on a GPU, with activities=[ProfilerActivity.CPU, "
            "ProfilerActivity.CUDA], and for at least one active step."
        )
    index = max(busy, key=busy.__getitem__)
    if device is not None:
        index = shown(device) if isinstance(device, int) else str(device)
    if index not in busy:
        raise ExplorerError(f"{path} has no kernels on device {shown(device)}. Use one of: {', '.join(busy)}.")
    notes = []
    if len(busy) > 1 and device is None:
        notes.append(
            f"The trace covers GPUs {', '.join(busy)}. This is GPU {index}, the busiest; device= picks another."
        )
    host = [event for event in events if event.category not in _ON_GPU | {"gpu_user_annotation"}]
    kernels = _kernels(devices[index], host)
    whole = _timeline([kernel.span for kernel in kernels], kernels[0].span.start, max(k.span.end for k in kernels))
    steps = _steps(kernels, _marked_steps(host) or _optimizer_steps(host, events[0].start))
    return Trace(whole.spans, whole.duration, path.name, steps, *_recorded_on(document, index), tuple(notes))


def _kernels(on_gpu: Sequence[TraceEvent], host: Sequence[TraceEvent]) -> list[_Kernel]:
    launches = {str(e.args["correlation"]): e for e in host if e.category in _LAUNCHES and "correlation" in e.args}
    ops, calls = _Enclosing(host, lambda event: op_kind(event.name)), _Enclosing(host, _called_collective)
    kernels = []
    for event in on_gpu:
        launch, nbytes = launches.get(str(event.args.get("correlation"))), 0
        if event.category != "kernel":
            kind = MEMCPY
        elif communicates(event.name):
            # The kernel's name comes last: an all-to-all runs as SendRecv, and RCCL has one kernel for all kinds.
            kind = _called_collective(event) or calls.at(launch) or collective_kind(event.name) or "collective"
            nbytes = _message_bytes(event.args)
        else:
            kind = ops.at(launch) or kernel_kind(event.name)
        kernels.append(_Kernel(Span(event.name, kind, event.start, event.end, nbytes), (launch or event).start))
    return kernels


def _called_collective(event: TraceEvent) -> str | None:
    if "Collective name" in event.args:
        return collective_kind(str(event.args["Collective name"]))
    return collective_kind(event.name) if event.name.startswith(("nccl:", "rccl:")) else None


def _message_bytes(args: dict[str, Any]) -> int:
    counts = [args[key] for key in ("In msg nelems", "Out msg nelems") if type(args.get(key)) is int]
    return max([0, *(count for count in counts if count < 2**50)]) * _ITEMSIZES.get(str(args.get("dtype")), 0)


def _timeline(spans: Sequence[Span], start: float, end: float) -> Timeline:
    shifted = (span._replace(start=(span.start - start) / 1e6, end=(span.end - start) / 1e6) for span in spans)
    return Timeline(tuple(shifted), (end - start) / 1e6)


def _marked_steps(host: Sequence[TraceEvent]) -> dict[int, tuple[float, float]]:
    return {int(match[1]): (event.start, event.end) for event in host if (match := _STEP.fullmatch(event.name))}


def _optimizer_steps(host: Sequence[TraceEvent], start: float) -> dict[int, tuple[float, float]]:
    """With no marks, a step ends where the last of the optimizers has stepped."""
    calls = sorted((event for event in host if op_kind(event.name) == "optimizer"), key=lambda event: event.end)
    ends = [call.end for call in calls if call.name == calls[-1].name]
    return dict(enumerate(zip([start, *ends], ends, strict=False)))


def _steps(kernels: Sequence[_Kernel], marks: dict[int, tuple[float, float]]) -> dict[int, Timeline]:
    """A kernel belongs to the step that launched it. The GPU may run well behind the host, or wait for it."""
    numbers = sorted(marks, key=marks.__getitem__)
    members: dict[int, list[Span]] = defaultdict(list)
    for span, launched in kernels:
        index = bisect.bisect_right(numbers, launched, key=lambda number: marks[number][0])
        if index and (index < len(numbers) or launched <= marks[numbers[-1]][1]):
            members[numbers[index - 1]].append(span)
    steps, done = {}, float("-inf")
    for number in numbers:
        if any(span.kind != MEMCPY for span in members[number]):
            spans, (start, end) = members[number], marks[number]
            start, done = min(max(start, done), spans[0].start), max(end, *(span.end for span in spans))
            steps[number] = _timeline(spans, start, done)
    return steps


def _recorded_on(document: dict[str, Any], index: str) -> tuple[str | None, int | None]:
    """The GPU's name and the number of ranks."""
    devices, group = document.get("deviceProperties"), document.get("distributedInfo")
    names = [
        properties.get("name")
        for properties in (devices if isinstance(devices, list) else ())
        if isinstance(properties, dict) and str(properties.get("id", index)) == index
    ]
    size = group.get("world_size") if isinstance(group, dict) else None
    return str(names[0]) if names and names[0] else None, size if type(size) is int else None
