"""The kind of a GPU kernel, from its name or from the op that launched it."""

import re
from collections.abc import Sequence
from functools import cache

Table = Sequence[tuple[str, re.Pattern[str]]]


def _table(**patterns: str) -> Table:
    return [(kind, re.compile(pattern)) for kind, pattern in patterns.items()]


# NCCL has named its kernels ncclAllReduceRingLLKernel_*, ncclKernel_*, ncclDevKernel_* and ncclSymkDevKernel_*. RCCL
# adds rccl_main_kernel, rcclGenericKernel and mscclKernel_*. The rest are torch's own, on symmetric memory.
_COMMUNICATES = re.compile(r"(nccl|rccl|msccl)\w*kernel|(multimem|(one|two)_shot)_(all_|reduce_scatter)")
_COLLECTIVES = _table(
    all_reduce="allreduce|barrier",
    reduce_scatter="reducescatter",
    all_gather="allgather",
    all_to_all="alltoall",
    send_recv="send|recv|gather|scatter",
    broadcast="broadcast",
    reduce="reduce",
)
# The first match holds: attention and convolution kernels have "gemm" in their names too.
_KERNELS = _table(
    other=r"^triton_(poi|red|per)_",  # Inductor names these after any op that they touch
    attention=r"flash|fmha|attention|attn|sdpa|^bwd_kernel_d[kq]",
    convolution=r"conv(?!ert)|[dw]grad|fprop|winograd|scudnn|nchwtonhwc|nhwctonchw|^igemm_(fwd|bwd|wrw)",
    matmul=r"(?<!fb)gemm|gemv|matmul|nvjet|^cijk_|cublas|splitkreduce|^triton_tem_",
    optimizer=r"fused_?(adam|sgd|adagrad)|adamfunctor",
)
_OPS = _table(
    optimizer=r"^Optimizer\.step#",
    attention=r"^aten::_\w*attention_?(?!math)(forward|backward)?$",
    convolution=r"^aten::convolution(_backward)?$",
    matmul=r"^aten::(mm|addmm|bmm|baddbmm|_scaled_mm|_grouped_mm)$",
)


def _first(table: Table, text: str) -> str | None:
    return next((kind for kind, pattern in table if pattern.search(text)), None)


def _function(name: str) -> str:
    """Without its template arguments and parameters, whose types may be named after anything."""
    return re.split(r"[(<]", name.replace("(anonymous namespace)", ""))[0].lower()


@cache
def communicates(name: str) -> bool:
    return bool(_COMMUNICATES.search(_function(name)))


@cache
def collective_kind(name: str) -> str | None:
    """From a kernel's name, or from the profiler's name for a call, such as "nccl:all_to_all" or "_allgather_base"."""
    return _first(_COLLECTIVES, _function(name).replace("_", ""))


@cache
def kernel_kind(name: str) -> str:
    return _first(_KERNELS, name.lower().removeprefix("void ")) or "other"


@cache
def op_kind(name: str) -> str | None:
    """What all compute kernels under this op count as. cuDNN, for one, runs many convolutions as plain matmuls."""
    return _first(_OPS, name)
