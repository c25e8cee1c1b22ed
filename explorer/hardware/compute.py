"""The time of one kernel. docs/costs.md says where each constant comes from."""

import math

from explorer.hardware.gpu import GPU
from explorer.hardware.work import Work

LAUNCH = 3e-6
MEMORY_EFFICIENCY = 0.85
EFFICIENCY = {"matmul": 0.78, "attention": 0.35, "convolution": 0.5}  # of the peak rate


def kernel_time(gpu: GPU, work: Work, tf32: bool) -> float:
    """A roofline with a rounded corner: a kernel near it reaches neither limit."""
    memory = work.nbytes / (gpu.memory_bandwidth * MEMORY_EFFICIENCY)
    if work.kind == "stream":
        return LAUNCH + memory
    return LAUNCH + math.hypot(memory, work.flops / (gpu.peak_flops(work.dtype, tf32) * EFFICIENCY[work.kind]))


def streaming_time(gpu: GPU, nbytes: float) -> float:
    """A copy, a cast or an update that reads and writes this many bytes in all."""
    return kernel_time(gpu, Work("stream", 0, nbytes, "float32"), False)
