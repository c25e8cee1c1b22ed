"""Which kernel runs an attention, and what that allocates. The price and the runtime both ask here.

The conditions are those of torch's sdp_utils.cpp.
"""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from explorer.graph.dtypes import itemsize
from explorer.hardware.gpu import GPU

AttentionKernel = Literal["cudnn", "flash", "efficient", "math", "cpu", "cpu_dropout"]
_LIKE_FLASH = ("flash1", "flash2", "flash3", "flex")  # they allocate as torch's flash kernel does, at their own rates
_ALIGNMENT = 16  # the bytes of a head that the fused kernels load at once
# A `GPU` has no compute capability. Its rates tell Ampere from what came before, and its name tells these.
_CAPABILITIES = {(10, 0): r"G?B[123]00", (9, 0): r"G?H[128]00|H20", (8, 0): r"A[18]00|A30"}


class Platform(NamedTuple):
    """What the choice needs to know of a device. `cudnn` says that torch prefers cuDNN's attention there."""

    kind: Literal["cuda", "rocm", "cpu"]
    capability: tuple[int, int] = (0, 0)
    cudnn: bool = False


class AttentionCall(NamedTuple):
    """One call's sizes and options. The defaults are those of the attention that a calibration times.

    Attributes:
        heads, key_heads: Over the whole batch.
        rows, columns: The queries and keys that one kernel gets, which under a band are those of the largest block.
        mask_planes: The mask's matrices of that size, or 0 with no mask.
        mask_is_row: Each of them is one row, for all queries.
    """

    dtype: str
    width: int = 128
    value_width: int = 128
    heads: int = 1
    key_heads: int = 1
    rows: int = 2
    columns: int = 2
    mask_planes: int = 0
    mask_is_row: bool = False
    is_causal: bool = True
    dropout: bool = False
    mask_gradient: bool = False
    is_tile: bool = False  # it must give its log-sum-exp, and take another for its backward
    varies: bool = False  # its lengths change from step to step, and cuDNN would build a kernel for each
    asked: str = "auto"  # `Software.attention`


@lru_cache(maxsize=64)
def platform_of(gpu: GPU) -> Platform:
    def named(pattern: str) -> bool:
        return bool(re.search(rf"(?<![a-z0-9])({pattern})(?!\d)", gpu.name, re.IGNORECASE))

    if gpu.synchronous:
        return Platform("cpu")
    if named(r"MI\d+"):
        return Platform("rocm")
    if not (gpu.bf16_tflops or gpu.tf32_tflops):
        return Platform("cuda", (7, 0))
    capability = next((capability for capability, pattern in _CAPABILITIES.items() if named(pattern)), (8, 6))
    return Platform("cuda", capability, capability[0] in (9, 10))


def choose_kernel(platform: Platform, call: AttentionCall) -> AttentionKernel:
    """As torch chooses, except that a mask or dropout never goes to cuDNN.

    cuDNN has no gradient for a mask, and rounds the rate of dropout.
    """
    if call.varies:
        platform = platform._replace(cudnn=False)
    if call.is_tile:
        kernel = choose_kernel(platform, call._replace(is_tile=False))
        return "math" if runs_forward_again(platform, kernel, call) else kernel
    if platform.kind == "cpu":
        return "cpu_dropout" if call.dropout else "cpu" if call.width == call.value_width else "math"
    ampere, size = platform.kind == "rocm" or platform.capability >= (8, 0), itemsize(call.dtype)
    if size > 4 or (call.dtype == "bfloat16" and not ampere):
        return "math"
    if call.asked in ("math", "efficient"):
        return "efficient" if call.asked == "efficient" and _is_aligned(call) else "math"
    if call.asked in _LIKE_FLASH and ampere and size == 2 and max(call.width, call.value_width) <= 256:
        if call.asked == "flex" or not call.mask_planes:
            return "flash"
    if ampere and size == 2 and not call.mask_planes and (call.rows == call.columns or not call.is_causal):
        narrow = max(call.width, call.value_width) <= 128 or (call.width, call.value_width) == (192, 128)
        if platform.cudnn and narrow and _is_aligned(call) and min(call.rows, call.columns) > 1 and not call.dropout:
            return "cudnn"
        # These have too little shared memory for the backward of some wide heads.
        small = platform.kind == "cuda" and (platform.capability in ((8, 6), (8, 9)) or platform.capability[0] == 12)
        too_wide = call.width > 256 or (small and call.width > 192 and (call.dropout or call.width <= 224))
        if call.width == call.value_width and not too_wide:
            return "flash"
    return "efficient" if _is_aligned(call) or (size == 4 and not ampere) else "math"


def rate_name(kernel: AttentionKernel, call: AttentionCall) -> str:
    """The name in `Kernels.attention` for a fused kernel. torch's flash kernel is FlashAttention-2."""
    return kernel if kernel != "flash" else call.asked if call.asked in _LIKE_FLASH else "flash2"


def has_packed_kernel(platform: Platform, call: AttentionCall) -> bool:
    """Whether FlashAttention can take all documents of a batch in one launch."""
    return choose_kernel(platform, call._replace(is_tile=True, varies=True)) == "flash"


def _is_aligned(call: AttentionCall) -> bool:
    return not any(width * itemsize(call.dtype) % _ALIGNMENT for width in (call.width, call.value_width))


def runs_forward_again(platform: Platform, kernel: AttentionKernel, call: AttentionCall) -> bool:
    """Whether the backward does, because the kernel's own backward needs more than the output and log-sum-exp.

    On ROCm that is assumed. Heads that flash attention takes only with padding go through torch's own call.
    """
    padded = kernel == "flash" and not _is_aligned(call)
    return kernel == "math" or call.dropout or call.mask_gradient or padded or platform.kind == "rocm"


def scratch_bytes(platform: Platform, call: AttentionCall, backward: bool) -> int:
    """What the call allocates beyond its results, until it returns."""
    kernel, size = choose_kernel(platform, call), itemsize(call.dtype)
    wide, pairs = max(size, 4), call.rows * call.columns
    queries, keys = call.heads * call.rows * call.width, call.heads * call.columns * (call.width + call.value_width)
    again = runs_forward_again(platform, kernel, call)
    nbytes = call.mask_planes * (call.columns if call.mask_is_row else pairs) * size  # the mask, as something to add
    if kernel in ("math", "cpu_dropout"):
        # The scores, their softmax, and a flag for each or their gradient. Dropout adds a tensor.
        scores = (3 * wide if backward else 2 * wide + 1) + (wide if call.dropout and kernel == "math" else 0)
        operands = (queries + keys) * wide * (1 + backward) if size < wide else (queries + backward * keys) * wide
        return nbytes + call.heads * pairs * scores + operands + (call.heads > call.key_heads) * keys * size
    if kernel == "cpu":
        return nbytes
    if call.heads > call.key_heads:  # a key and a value for each query head, and their gradients
        nbytes += keys * size * ((kernel == "efficient" or again) + backward)
    if backward:
        nbytes += queries * wide  # the sum for the query's gradient
        nbytes += (
            again * call.heads * call.rows * call.value_width * size + call.mask_gradient * call.heads * pairs * size
        )
    return nbytes
