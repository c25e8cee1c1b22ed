"""The file that `calibrate()` writes. It holds times, not fitted constants, so a better model can read an old file."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.files import write_atomically
from explorer.hardware.gpu import precision
from explorer.hardware.network import COLLECTIVES
from explorer.hardware.text import read_text
from explorer.units import format_bytes, format_time

FORMAT, VERSION = "explorer-calibration", 1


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
    kind: str
    ranks: int
    nodes: int
    nbytes: int
    seconds: float


@dataclass(frozen=True)
class Calibration:
    """`host` is the seconds to issue one op. `compute_slowdown` is None where there was only one rank."""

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


def write_calibration(calibration: Calibration, path: str | os.PathLike[str]) -> Path:
    def line(value: Any) -> str:
        if isinstance(value, tuple) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    fields = {"format": FORMAT, "version": VERSION} | asdict(calibration)
    return write_atomically(path, "{\n" + ",\n".join(f' "{key}": {line(v)}' for key, v in fields.items()) + "\n}\n")


def read_calibration(path: str | os.PathLike[str]) -> Calibration:
    again = "Write it again with `python -m explorer calibrate`."
    try:
        data = json.loads(read_text(path, "a calibration"))
    except (ValueError, RecursionError) as error:
        hint = "If it is the output of nccl-tests, pass it as nccl_tests=."
        raise ExplorerError(f"{path} is not a calibration: it is not whole JSON ({error}). {again} {hint}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ExplorerError(f"{path} is not a calibration. {again}")
    if data.get("version") != VERSION:
        raise ExplorerError(
            f"{path} is a calibration of version {data.get('version')!r:.20}, and this Explorer reads version "
            f"{VERSION}. Upgrade Explorer, or calibrate again with this one."
        )
    try:
        return _calibration(data)
    except KeyError as error:
        raise ExplorerError(f"{path} is damaged: it has no {error}. {again}") from None
    except (ValueError, TypeError) as error:
        raise ExplorerError(f"{path} is damaged: {error}. {again}") from None


def _number(row: dict[str, Any], key: str, low: float = 1e-12, high: float = 1e18) -> Any:
    if type(row[key]) not in (int, float) or not low <= row[key] <= high:
        raise ValueError(f"{key} is {row[key]!r:.20}")
    return row[key]


def _choice(row: dict[str, Any], key: str, choices: tuple[Any, ...]) -> Any:
    if row[key] not in choices:
        raise ValueError(f"{key} is {row[key]!r:.20}")
    return row[key]


def _kernel(row: dict[str, Any]) -> KernelTime:
    kind = _choice(row, "kind", ("matmul", "attention", "convolution", "stream"))
    dims = tuple(int(_number({"dims": size}, "dims", 1, 2**31)) for size in row["dims"])
    if len(dims) != {"matmul": 4, "attention": 2}.get(kind, 0):
        raise ValueError(f"a {kind} has {len(dims)} dims")
    dtype = _choice(row, "dtype", ("float16", "bfloat16", "float32", "float64"))
    work = _number(row, "flops", kind != "stream"), _number(row, "nbytes", 1)
    return KernelTime(kind, *work, dtype, str(row["op"]), dims, bool(row["tf32"]), _number(row, "seconds", high=1e4))


def _collective(row: dict[str, Any]) -> CollectiveTime:
    ranks = int(_number(row, "ranks", 2, 2**20))
    sizes = ranks, int(_number(row, "nodes", 1, ranks)), int(_number(row, "nbytes", 1))
    return CollectiveTime(_choice(row, "kind", COLLECTIVES), *sizes, _number(row, "seconds", high=1e4))


def _calibration(data: dict[str, Any]) -> Calibration:
    kernels = tuple(map(_kernel, data["kernels"]))
    if not any(row.op == "stream" for row in kernels):
        raise ValueError("it has no time for a plain pass over memory")
    if not any((row.kind, row.dtype, row.tf32) == ("matmul", "float32", False) for row in kernels):
        raise ValueError("it has no float32 matmul")
    return Calibration(
        str(data["device"]),
        str(data["torch"]),
        int(_number(data, "memory", 1)),
        int(_number(data, "sms", 1, 2**20)),
        _number(data, "host", high=1),
        None if data["compute_slowdown"] is None else _number(data, "compute_slowdown", 0, 0.99),
        kernels,
        tuple(map(_collective, data["collectives"])),
    )
