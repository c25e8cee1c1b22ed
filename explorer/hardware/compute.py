"""The time of one kernel in a step. docs/costs.md says where each constant comes from."""

import math
from functools import lru_cache

from explorer.graph.dtypes import itemsize
from explorer.hardware.curves import interpolate
from explorer.hardware.gpu import GPU, precision
from explorer.hardware.work import Work

_TILES = ((256, 128), (128, 256), (128, 128), (64, 128), (64, 64))
_SPLITS = (1, 4, 16)
_CORNER = 5  # the roofline's corner is rounded: a kernel near it reaches neither limit
# The kernels for shapes too thin to tile reach these shares of the plain rate and of the tensor cores'.
_THIN_PLAIN, _THIN_FAST = 0.1, 0.01
_PLAIN_ATTENTION_EFFICIENCY = 0.5  # without tensor cores
_BACKWARD_EFFICIENCY = 0.92  # of attention, beside its forward
_ATTENTION_PROLOGUE = 128  # what starting and storing a block of queries takes, in keys
_CONVOLUTION_EFFICIENCY = 0.5
_IN_PLACE = ("adamw", "adam", "sgd")


def kernel_time(gpu: GPU, work: Work, tf32: bool) -> float:
    if work.kind == "matmul" and work.dims:
        return matmul_time(gpu, work.dims, work.dtype, tf32, True)
    time = body_time(gpu, work, tf32)
    if corrections := dict(gpu.corrections):
        time *= corrections.get(correction_key(work, tf32), 1.0 if work.flops else corrections.get("add", 1.0))
    if gpu.stream_times and work.op not in _IN_PLACE:  # a CPU is slow to get large fresh tensors from its system
        time = max(time, interpolate(gpu.stream_times, work.nbytes))
    return gpu.kernels.launch + time


def streaming_time(gpu: GPU, nbytes: float, op: str = "") -> float:
    """A copy, a cast or an update that reads and writes this many bytes in all."""
    return kernel_time(gpu, Work("stream", 0, nbytes, "float32", op), False)


def correction_key(work: Work, tf32: bool) -> str:
    return work.op if work.kind == "stream" else f"{work.op} {precision(work.dtype, tf32)}"


def body_time(gpu: GPU, work: Work, tf32: bool) -> float:
    """Less the launch, and before any correction."""
    constants = gpu.kernels
    memory = work.nbytes / (gpu.memory_bandwidth * constants.stream_efficiency)
    if not work.flops:
        return memory
    peak = gpu.peak_flops(work.dtype, tf32)
    efficiency = constants.sustained * constants.efficiency / (1 + constants.throttle)
    if work.kind == "convolution":
        efficiency = _CONVOLUTION_EFFICIENCY
    elif work.kind == "attention":
        blocks, keys = work.dims
        efficiency = constants.attention_efficiency if peak > 1e12 * gpu.fp32_tflops else _PLAIN_ATTENTION_EFFICIENCY
        efficiency *= _BACKWARD_EFFICIENCY if work.op.endswith("backward") else 1
        efficiency *= min(1, blocks / gpu.sms) * keys / (keys + _ATTENTION_PROLOGUE)
    return _roofline(work.flops / (peak * constants.clock * efficiency), memory)


@lru_cache(maxsize=2**16)
def matmul_time(gpu: GPU, dims: tuple[int, ...], dtype: str, tf32: bool, in_step: bool = False) -> float:
    """The best of the kernels that a library chooses from. None is faster for a larger shape, so the best is not.

    `dims` is the batch, m, n and k. A kernel cuts the result into tiles, which the SMs work through in waves. With
    few tiles it also splits k, and adds up the parts afterwards.
    """
    (batch, m, n, k), size, c = dims, itemsize(dtype), gpu.kernels
    peak = gpu.peak_flops(dtype, tf32)
    flops = 2 * batch * m * n * k
    memory = batch * (m * k + k * n + c.write_cost * m * n) * size / (gpu.memory_bandwidth * c.memory_efficiency)
    # The constants are for the fastest type. A slower one leaves more time for its loads.
    hunger = min(1, peak * size / (2 * max(gpu.peak_flops("float16", False), gpu.peak_flops("bfloat16", False))))
    # Timed alone, a short kernel ends before the clock falls. In a step it has fallen for all of them.
    burst = 0 if in_step and not gpu.synchronous else hunger / (1 + flops / (peak * c.throttle_after))
    clock = c.clock * (c.sustained if in_step else 1) / (1 + c.throttle * (1 - burst))
    rate = peak * clock * c.efficiency / gpu.sms
    best = _roofline(flops / (_THIN_PLAIN * min(peak, 1e12 * gpu.fp32_tflops) + _THIN_FAST * peak), memory)
    for rows, columns in _TILES:
        tiles = batch * -(-m // rows) * -(-n // columns)
        step = 2 * rows * columns * (1 + hunger * c.tile_penalty * (1 / rows + 1 / columns - 3 / 256)) / rate
        for parts in _SPLITS:
            waves = tiles * parts / gpu.sms
            waves = c.wave * math.ceil(waves) + (1 - c.wave) * max(1, waves)
            time = _roofline(waves * step * (k / parts + hunger * c.prologue), memory)
            if parts > 1:
                time += c.split + 2 * parts * batch * m * n / gpu.memory_bandwidth
            best = min(best, time)
    return c.launch + best


def _roofline(compute: float, memory: float) -> float:
    return (compute**_CORNER + memory**_CORNER) ** (1 / _CORNER)
