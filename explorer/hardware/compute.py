"""The time of one kernel in a step. docs/costs.md says where each constant comes from."""

import math
from functools import lru_cache

from explorer.graph import ops
from explorer.graph.dtypes import itemsize
from explorer.hardware.attention import AttentionCall, choose_kernel, platform_of, rate_name, runs_forward_again
from explorer.hardware.constants import AttentionRate
from explorer.hardware.curves import interpolate
from explorer.hardware.experts import has_grouped_kernel, leaves_idle_experts_unwritten
from explorer.hardware.gpu import FP8, GPU, precision
from explorer.hardware.work import Work, backward_flops

_TILES = ((256, 128), (128, 256), (128, 128), (64, 128), (64, 64))
_SPLITS = (1, 4, 16)
_CORNER = 5  # the roofline's corner is rounded: a kernel near it reaches neither limit
# The kernels for shapes too thin to tile reach these shares of the plain rate and of the tensor cores'.
_THIN_PLAIN, _THIN_FAST = 0.1, 0.01
_PLAIN_ATTENTION_EFFICIENCY = 0.5  # without tensor cores
_BESIDE_FLASH2 = {"flash1": 0.65, "efficient": 0.5}  # assumed, for a kernel that a GPU has no rate for
_TF32_PASSES = 3  # for each float32 product of the memory-efficient kernel
_MATH_PASSES = 9  # over the scores, in the math kernel's forward. Its backward has half as many more.
_CONVOLUTION_EFFICIENCY = 0.5
_OPS_FOR_AN_EXPERT = 2  # a matmul and its operands' slices
_MATMULS_IN_A_LAYER = 6  # of experts, forward and backward, which share one read of the sizes
_READ_BACK = 20e-6  # a few numbers from the GPU, and waking the host
_OPS_TO_RESTART = 10  # that the host issues after it has the sizes, before the GPU has long work again
_IN_PLACE = ("adamw", "adam", "sgd")


def kernel_time(gpu: GPU, work: Work, tf32: bool) -> float:
    if work.op == ops.short_name(ops.EXPERT_MATMUL):
        return expert_matmul_time(gpu, work, tf32, True)
    if work.kind == "matmul" and work.dims:
        return matmul_time(gpu, work.dims, work.dtype, tf32, True)
    time = body_time(gpu, work, tf32)
    if (corrections := dict(gpu.corrections)) and _is_as_calibrated(gpu, work):
        time *= corrections.get(correction_key(work, tf32), 1.0 if work.flops else corrections.get("add", 1.0))
    if gpu.stream_times and work.op not in _IN_PLACE:  # a CPU is slow to get large fresh tensors from its system
        time = max(time, interpolate(gpu.stream_times, work.nbytes))
    return gpu.kernels.launch + time


def expert_matmul_time(gpu: GPU, work: Work, tf32: bool, in_step: bool = False) -> float:
    """One grouped kernel, or else a launch for each expert, by a host that has just waited for their sizes."""
    (experts, *each), platform = work.dims, platform_of(gpu)
    if has_grouped_kernel(platform, work.dtype, experts, *work.widths):
        time = matmul_time(gpu, work.dims, work.dtype, tf32, in_step) / gpu.kernels.grouped_efficiency
        if work.of_weights and leaves_idle_experts_unwritten(platform):
            time += streaming_time(gpu, 2 * experts * math.prod(work.widths) * itemsize(work.dtype))
        return time
    alone = matmul_time(gpu, (1, *each), work.dtype, tf32, in_step)
    if experts <= 1:
        return alone
    issue = _OPS_FOR_AN_EXPERT * gpu.kernels.host
    return experts * (alone + issue if gpu.synchronous else max(alone, issue)) + sync_time(gpu) / _MATMULS_IN_A_LAYER


def streamed_experts_time(gpu: GPU, dims: tuple[int, ...], dtype: str, tf32: bool, in_step: bool = False) -> float:
    """A library's loop over the experts, with no host in between. Their launches overlap."""
    alone = matmul_time(gpu, (1, *dims[1:]), dtype, tf32, in_step)
    return alone if dims[0] <= 1 else dims[0] * alone / gpu.kernels.streams_efficiency


def accumulating_time(gpu: GPU, numel: int, dtype: str) -> float:
    """What it adds to a 16-bit matmul to add its result to a tensor in this dtype."""
    return streaming_time(gpu, numel * (2 * itemsize(dtype) - 2)) - gpu.kernels.launch


def sync_time(gpu: GPU) -> float:
    """How long the GPU idles when the host has to read sizes from it, and so has nothing queued."""
    return _READ_BACK * (not gpu.synchronous) + _OPS_TO_RESTART * gpu.kernels.host


def streaming_time(gpu: GPU, nbytes: float, op: str = "") -> float:
    """A copy, a cast or an update that reads and writes this many bytes in all."""
    return kernel_time(gpu, Work("stream", 0, nbytes, "float32", op), False)


def correction_key(work: Work, tf32: bool) -> str:
    return work.op if work.kind == "stream" else f"{work.op} {precision(work.dtype, tf32 and work.kind != 'attention')}"


def _is_as_calibrated(gpu: GPU, work: Work) -> bool:
    """A calibration times one attention kernel for each dtype, which says nothing of a GPU's others."""
    if work.attention is None or gpu.synchronous:
        return True
    calls = work.attention, AttentionCall(work.dtype)
    return len({rate_name(choose_kernel(platform_of(gpu), call), call) for call in calls}) == 1


def body_time(gpu: GPU, work: Work, tf32: bool) -> float:
    """Less the launch, and before any correction."""
    constants = gpu.kernels
    memory = work.nbytes / (gpu.memory_bandwidth * constants.stream_efficiency)
    if not work.flops:
        return memory
    if work.kind == "attention":
        return attention_time(gpu, work, tf32, in_step=True)
    efficiency = constants.sustained * constants.efficiency / (1 + constants.throttle)
    if work.kind == "convolution":
        efficiency = _CONVOLUTION_EFFICIENCY
    return _roofline(work.flops / (gpu.peak_flops(work.dtype, tf32) * constants.clock * efficiency), memory)


def attention_time(gpu: GPU, work: Work, tf32: bool, in_step: bool = False) -> float:
    """Less the launch. No fused kernel heeds the tf32 switch."""
    (blocks, keys), platform, call = work.dims, platform_of(gpu), work.attention or AttentionCall(work.dtype)
    kernel, flops, backward = choose_kernel(platform, call), work.flops, work.op.endswith("backward")
    memory = work.nbytes / (gpu.memory_bandwidth * gpu.kernels.stream_efficiency)
    if backward:
        counted = backward_flops(call.dropout or call.mask_gradient)
        flops *= backward_flops(runs_forward_again(platform, kernel, call)) / counted
    if kernel == "math" and work.attention:
        return _math_attention_time(gpu, call, tf32, backward, flops) + memory
    peak, rate = gpu.peak_flops(call.dtype, False), attention_rate(gpu, rate_name(kernel, call))
    if call.dtype == "float32" and gpu.tf32_tflops and platform.kind == "cuda":
        peak, rate = gpu.peak_flops(call.dtype, True) / _TF32_PASSES, attention_rate(gpu, "flash2")
    elif peak <= 1e12 * gpu.fp32_tflops:
        rate = _assumed_rate(gpu, _PLAIN_ATTENTION_EFFICIENCY)._replace(wide=1.0)
    narrowness = min(max(128 - call.width, 0) / 64, 1)
    share = rate.forward * (rate.wide if call.width > 128 else rate.narrow**narrowness) * rate.backward**backward
    share *= _clock(gpu, flops / peak, not gpu.synchronous, in_step) * keys / (keys + rate.prologue)
    waves = max(blocks, 1) / gpu.sms
    return rate.latency + _roofline(flops / (peak * share) * (max(waves, 1) + rate.tail) / waves, memory)


def attention_rate(gpu: GPU, kernel: str) -> AttentionRate:
    """A kernel that the GPU has no rate for goes by FlashAttention-2's."""
    rates = dict(gpu.kernels.attention)
    flash2 = rates.get("flash2") or _assumed_rate(gpu, gpu.kernels.attention_efficiency)
    return rates.get(kernel) or flash2._replace(forward=flash2.forward * _BESIDE_FLASH2.get(kernel, 1))


def _assumed_rate(gpu: GPU, in_step: float) -> AttentionRate:
    return AttentionRate(in_step * (1 + gpu.kernels.throttle), backward=0.92, narrow=1.0, tail=0.0, latency=0.0)


def _math_attention_time(gpu: GPU, call: AttentionCall, tf32: bool, backward: bool, flops: float) -> float:
    """Plain matmuls in at least float32, and passes over all scores, also those that a causal mask hides."""
    dtype = "float64" if call.dtype == "float64" else "float32"
    calls = 1.0
    if not call.is_causal:  # under a band it runs once for each block
        calls = flops / (2 * call.heads * call.rows * call.columns * (call.width + call.value_width))
        calls /= backward_flops(True) if backward else 1
    scores = matmul_time(gpu, (call.heads, call.rows, call.columns, call.width), dtype, tf32, True)
    values = matmul_time(gpu, (call.heads, call.rows, call.value_width, call.columns), dtype, tf32, True)
    traffic = call.heads * call.rows * call.columns * itemsize(dtype) * (_MATH_PASSES + 2 * call.dropout)
    passes = traffic / (gpu.memory_bandwidth * gpu.kernels.stream_efficiency)
    return calls * (3 * (scores + values) + 1.5 * passes if backward else scores + values + passes)


@lru_cache(maxsize=2**16)
def matmul_time(gpu: GPU, dims: tuple[int, ...], dtype: str, tf32: bool, in_step: bool = False) -> float:
    """The best of the kernels that a library chooses from. None is faster for a larger shape, so the best is not.

    `dims` is the batch, m, n and k. A kernel cuts the result into tiles, which the SMs work through in waves. With
    few tiles it also splits k, and adds up the parts afterwards.
    """
    (batch, m, n, k), size, c = dims, itemsize(dtype), gpu.kernels
    peak = gpu.peak_flops(dtype, tf32)
    flops = 2 * batch * m * n * k
    traffic = batch * ((m * k + k * n) * size + c.write_cost * m * n * max(size, 2))  # float8 gives 16 bits
    memory = traffic / (gpu.memory_bandwidth * c.memory_efficiency)
    # The constants are for the fastest type. A slower one leaves more time for its loads.
    hunger = min(1, peak * size / (2 * max(gpu.peak_flops("float16", False), gpu.peak_flops("bfloat16", False))))
    efficiency = c.efficiency * (c.sustained if in_step else 1) * (c.fp8_efficiency if dtype == FP8 else 1)
    rate = peak * _clock(gpu, flops / peak, hunger, in_step) * efficiency / gpu.sms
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


def _clock(gpu: GPU, seconds_at_peak: float, hunger: float, in_step: bool) -> float:
    """Timed alone, a short kernel ends before the clock falls. In a step it has fallen for all of them."""
    c = gpu.kernels
    burst = 0 if in_step and not gpu.synchronous else hunger / (1 + seconds_at_peak / c.throttle_after)
    return c.clock / (1 + c.throttle * (1 - burst))


def _roofline(compute: float, memory: float) -> float:
    return (compute**_CORNER + memory**_CORNER) ** (1 / _CORNER)
