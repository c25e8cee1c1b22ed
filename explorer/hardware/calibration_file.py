"""The file that `calibrate()` writes. It holds times, not fitted constants, so a better model can read an old file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.files import write_atomically
from explorer.formats import Format
from explorer.hardware.gpu import precision
from explorer.hardware.network import COLLECTIVES
from explorer.hardware.text import read_text
from explorer.schema import FLAG, TEXT, Schema, choice, nullable, number, record, sequence
from explorer.units import format_bytes, format_time

_AGAIN = "Write it again with `python -m explorer calibrate`."
FORMAT = Format(name="explorer-calibration", damaged=f"{{path}} is damaged: {{cause}}. {_AGAIN}")


@dataclass(frozen=True)
class KernelTime:
    """The fields of a `Work`, and how long it took."""

    kind: str
    flops: float
    nbytes: float
    dtype: str
    op: str
    dims: tuple[int, ...]
    tf32: bool
    seconds: float


@dataclass(frozen=True)
class CollectiveTime:
    """How long one collective took."""

    kind: str
    ranks: int
    nodes: int
    nbytes: int
    seconds: float


@dataclass(frozen=True)
class Calibration:
    """The times that were measured on one kind of machine.

    `host` is the seconds to issue one op. `compute_slowdown` is None where there was only one rank.
    """

    device: str
    torch: str
    memory: int
    sms: int
    host: float
    compute_slowdown: float | None
    kernels: tuple[KernelTime, ...]
    collectives: tuple[CollectiveTime, ...]

    def __str__(self) -> str:
        """The best rate of each kind, for a user to hold against what they expect."""
        rates: dict[str, float] = {}
        for row in self.kernels:
            if row.kind in ("matmul", "attention"):
                name = f"{row.op.replace('_', ' ')}, {precision(row.dtype, row.tf32)}"
                rates[name] = max(rates.get(name, 0), row.flops / row.seconds)
        lines = {name: f"{rate / 1e12:.3g} TFLOP/s" for name, rate in sorted(rates.items(), reverse=True)}
        plain = max((row for row in self.kernels if row.op == "stream"), key=lambda row: row.nbytes)
        lines["memory"] = f"{plain.nbytes / plain.seconds / 1e9:.4g} GB/s"
        lines["host"] = f"{format_time(self.host)} an op"
        for last in sorted(self.collectives, key=lambda row: row.nbytes):
            name = f"{last.kind}, {last.ranks} ranks" + (f" on {last.nodes} nodes" if last.nodes > 1 else "")
            lines[name] = f"{format_time(last.seconds)} for {format_bytes(last.nbytes)}"
        width = max(map(len, lines))
        return "\n".join([f"Measured on {self.device}:", *(f"  {key:{width}}  {text}" for key, text in lines.items())])


def _whole(low: int, high: float = 1e18) -> Schema:
    """Some tools write 8 as 8.0."""
    return Schema(int, lambda data: int(number(low, high).decode(data)))


_SECONDS = number(1e-12, 1e4)
_KERNEL = record(
    KernelTime,
    ignore_unknown=True,
    kind=choice("matmul", "attention", "convolution", "stream"),
    flops=number(0, 1e18),
    nbytes=number(1, 1e18),
    dtype=choice("float16", "bfloat16", "float32", "float64"),
    op=TEXT,
    dims=sequence(_whole(1, 2**31)),
    tf32=FLAG,
    seconds=_SECONDS,
)
_COLLECTIVE = record(
    CollectiveTime,
    ignore_unknown=True,
    kind=choice(*COLLECTIVES),
    ranks=_whole(2, 2**20),
    nodes=_whole(1, 2**20),
    nbytes=_whole(1),
    seconds=_SECONDS,
)
# People annotate these files, and a measurement that is not understood does no harm.
CALIBRATION = record(
    Calibration,
    ignore_unknown=True,
    device=TEXT,
    torch=TEXT,
    memory=_whole(1),
    sms=_whole(1, 2**20),
    host=number(1e-12, 1),
    compute_slowdown=nullable(number(0, 0.99)),
    kernels=sequence(_KERNEL),
    collectives=sequence(_COLLECTIVE),
)


def write_calibration(calibration: Calibration, path: str | os.PathLike[str]) -> Path:
    """With a line for each measurement, so that people can read it."""

    def lines(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    with FORMAT.writing():
        fields = FORMAT.header() | CALIBRATION.encode(calibration)
    return write_atomically(path, "{\n" + ",\n".join(f' "{key}": {lines(v)}' for key, v in fields.items()) + "\n}\n")


def read_calibration(path: str | os.PathLike[str]) -> Calibration:
    try:
        document = json.loads(read_text(path, "a calibration"))
    except (ValueError, RecursionError) as error:
        hint = "If it is the output of nccl-tests, pass it as nccl_tests=."
        raise ExplorerError(f"{path} is not a calibration: it is not whole JSON ({error}). {_AGAIN} {hint}") from None
    if not FORMAT.matches(document):
        raise ExplorerError(f"{path} is not a calibration. {_AGAIN}")
    with FORMAT.reading(document, path) as current:
        _check(calibration := CALIBRATION.decode(current))
    return calibration


def _check(calibration: Calibration) -> None:
    for row in calibration.kernels:
        if len(row.dims) != {"matmul": 4, "attention": 2}.get(row.kind, 0):
            raise ValueError(f"a {row.kind} has {len(row.dims)} dims")
        if row.kind != "stream" and row.flops < 1:
            raise ValueError(f"a {row.kind} has no flops")
    if any(row.nodes > row.ranks for row in calibration.collectives):
        raise ValueError("a collective has more nodes than ranks")
    if not any(row.op == "stream" for row in calibration.kernels):
        raise ValueError("it has no time for a plain pass over memory")
    if not any((row.kind, row.dtype, row.tf32) == ("matmul", "float32", False) for row in calibration.kernels):
        raise ValueError("it has no float32 matmul")
