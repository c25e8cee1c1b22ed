"""The time and scratch of a matmul in float8, with the casts of its operands."""

import math
from typing import Literal, NamedTuple

from explorer.graph.dtypes import itemsize
from explorer.graph.fp8 import Role
from explorer.hardware.compute import streamed_experts_time, streaming_time
from explorer.hardware.gpu import FP8, GPU
from explorer.hardware.software import Software

# Who casts: torchao without torch.compile, `runtime/kernels/fp8.py`, or a compiler or a library.
Caster = Literal["eager", "runtime", "fused"]
# Which operands are in the wrong order for the tensor cores, which need the summed dim last in both.
_TRANSPOSED = {"forward": (False, False), "input": (False, True), "weight": (True, True)}
_WIDE_BYTES = 4 + 8 + 8 + 4  # an element in float32 is written, scaled, clamped and read
_KERNELS = {"eager": 12, "runtime": 7, "fused": 2}  # for one operand, with those that work out its scale
# How often a fused cast reads a tensor, for each of the two matmuls that it serves.
_READS = {"tensorwise": 1.0, "rowwise": 2.0, "delayed": 0.5, "mx": 1.0}


class Fp8Matmul(NamedTuple):
    """One rank's part. `numels` is of its two operands, and `shares` is how much of each the rank casts itself."""

    role: Role
    dims: tuple[int, ...]
    dtype: str
    numels: tuple[int, ...]
    shares: tuple[float, ...]
    caster: Caster

    def matmul_time(self, gpu: GPU, software: Software) -> float:
        speed = 1 if software.fp8_scaling == "rowwise" else gpu.kernels.fp8_tensorwise
        return streamed_experts_time(gpu, self.dims, FP8, False, True) / speed

    def casts_time(self, gpu: GPU, software: Software) -> float:
        size, traffic = itemsize(self.dtype), 0.0
        for numel, share, transposed in zip(self.numels, self.shares, _TRANSPOSED[self.role], strict=True):
            if self.caster == "fused":
                cast, reorder = gpu.kernels.fp8_casts * (_READS[software.fp8_scaling] * size + 1), share < 1
            else:  # eagerly, a tensor of absolute values is made too
                cast, reorder = 2 * size + 1 + (2 * size + _WIDE_BYTES) * (self.caster == "eager"), True
            traffic += numel * (share * cast + 2 * (transposed and reorder))
        launches = 2 * _KERNELS[self.caster]
        device = streaming_time(gpu, traffic) + (launches - 1) * gpu.kernels.launch
        return device if self.caster == "fused" else max(device, launches * gpu.kernels.host)

    def scratch(self) -> int:
        """Both operands in float8, and what one cast holds for a while."""
        passing = {"eager": 8, "runtime": any(_TRANSPOSED[self.role]), "fused": 0}[self.caster]
        return math.ceil(sum(self.numels) + passing * max(self.numels))
