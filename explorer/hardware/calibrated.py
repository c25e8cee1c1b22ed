"""A `GPU` that follows the user's own measurements."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from explorer.errors import ExplorerError
from explorer.hardware.calibration_file import Calibration, KernelTime
from explorer.hardware.catalogue import find_gpu
from explorer.hardware.compute import body_time, correction_key
from explorer.hardware.constants import Kernels
from explorer.hardware.curves import rising
from explorer.hardware.fitting import fit_matmuls
from explorer.hardware.gpu import GPU, precision
from explorer.hardware.network import Fabric, GroupSpan
from explorer.hardware.timings import Timings, implied_fabric
from explorer.hardware.work import Work

_NODE = 8  # GPUs, in the largest usual one
_RATES = {"float32": "fp32_tflops", "tf32": "tf32_tflops", "float16": "fp16_tflops", "bfloat16": "bf16_tflops"}


@lru_cache(maxsize=8)
def gpu_of(calibration: Calibration) -> GPU:
    """Its kernels alone. What was not measured comes from the catalogue, if the device is there."""
    rows = calibration.kernels
    matmuls = [row for row in rows if row.kind == "matmul" and precision(row.dtype, row.tf32) in _RATES]
    plain = rising((row.nbytes, row.seconds) for row in rows if row.op == "stream")
    try:
        gpu = find_gpu(calibration.device)
    except ExplorerError:
        rate = max([plain[-1][0] / plain[-1][1], *(row.nbytes / row.seconds for row in rows if row.op == "sgd")])
        gpu = GPU(calibration.device, calibration.memory, rate / Kernels.stream_efficiency, 1.0)
    rates: dict[str, float] = defaultdict(float)
    for row in matmuls:
        name = _RATES[precision(row.dtype, row.tf32)]
        rates[name] = max(rates[name], row.flops / row.seconds / 0.8e12)
    gpu = replace(gpu, name=f"{calibration.device} (calibrated)", memory=calibration.memory, sms=calibration.sms)
    synchronous = calibration.device == "CPU"
    kernels = replace(gpu.kernels, clock=1.0, sustained=1.0 if synchronous else gpu.kernels.sustained)
    gpu = replace(gpu, kernels=kernels, **rates)  # type: ignore[arg-type]
    gpu = fit_matmuls(gpu, [(row.dims, row.dtype, row.tf32, row.seconds) for row in matmuls], list(rates))
    gpu = replace(gpu, fp8_tflops=gpu.fp8_tflops and 2 * (gpu.bf16_tflops or 0))  # it is not timed
    launch, slowdown = min(gpu.kernels.launch, plain[0][1]), calibration.compute_slowdown
    evidence = {f"{row.kind} {precision(row.dtype, row.tf32)}" for row in rows if row.flops}
    gpu = replace(
        gpu,
        kernels=replace(gpu.kernels, launch=launch, host=max(0.0, calibration.host - launch * synchronous)),
        links=gpu.links if slowdown is None else replace(gpu.links, compute_slowdown=slowdown),
        stream_times=tuple((size, max(time - launch, time / 10)) for size, time in plain),
        measured=tuple(sorted({*gpu.measured, *evidence, "calibration"})),
        synchronous=synchronous,
    )
    return replace(gpu, corrections=_corrections(gpu, [r for r in rows if r.kind != "matmul" and r.op != "stream"]))


def _corrections(gpu: GPU, rows: Sequence[KernelTime]) -> tuple[tuple[str, float], ...]:
    measured: dict[str, float] = defaultdict(float)
    modelled: dict[str, float] = defaultdict(float)
    for row in rows:
        work = Work(row.kind, row.flops, row.nbytes, row.dtype, row.op, row.dims)  # type: ignore[arg-type]
        key = correction_key(work, row.tf32)
        measured[key] += max(row.seconds - gpu.kernels.launch, row.seconds / 10)
        modelled[key] += body_time(gpu, work, row.tf32)
    return tuple((key, measured[key] / modelled[key]) for key in sorted(measured))


def timings_of(calibration: Calibration) -> list[Timings]:
    samples = defaultdict(list)
    for row in calibration.collectives:
        samples[row.kind, GroupSpan(row.ranks, row.nodes)].append((row.nbytes, row.seconds))
    return [Timings(kind, span, rising(points)) for (kind, span), points in samples.items()]


def with_timings(gpu: GPU, timings: Sequence[Timings], link: float | None, network: float | None) -> GPU:
    """`link` and `network`, per GPU, are what the user says that the measured machines have."""
    unknown = [name for name, given in (("link", link), ("network", network)) if given is None]
    # A group with much of each rack has so many NICs that its time does not show what one of them can do.
    telling = [t for t in timings if t.span.nodes == 1 or not gpu.gpus_per_rack or t.span.ranks <= _NODE * t.span.nodes]
    fabric = implied_fabric(telling, Fabric(link or gpu.link, network or gpu.network, gpu.links), unknown)
    new = tuple(replace(timing, link=fabric.link, network=fabric.network) for timing in timings)
    evidence = {"network" if timing.span.nodes > 1 else "link" for timing in telling}
    return replace(
        gpu,
        link=fabric.link,
        network=fabric.network,
        timings=new + gpu.timings,
        measured=tuple(sorted({*gpu.measured, *evidence})),
    )
