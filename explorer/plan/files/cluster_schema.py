"""A cluster in a plan file, with every constant that the plan was priced by."""

from collections.abc import Callable
from typing import Any

from explorer.hardware import GPU, Cluster
from explorer.hardware.constants import AttentionRate, Kernels, Links
from explorer.hardware.network import COLLECTIVES, GroupSpan
from explorer.hardware.timings import Timings
from explorer.schema import (
    AMOUNT,
    FLAG,
    INTEGER,
    TEXT,
    Field,
    Schema,
    choice,
    mapping,
    nullable,
    number,
    pair,
    record,
    sequence,
)

_POSITIVE = number(1e-15)


def _constants(make: Callable[..., Any], keys: str, *, divisors: str, **later: Field) -> Schema:
    fields: dict[str, Any] = {key: _POSITIVE if key in divisors.split() else AMOUNT for key in keys.split()}
    fields.update(later)
    return record(make, **fields)


_ATTENTION_RATE = _constants(
    AttentionRate, "forward backward narrow wide prologue tail latency", divisors="forward backward narrow wide"
)
_KERNELS = _constants(
    Kernels,
    """launch clock sustained efficiency memory_efficiency write_cost tile_penalty prologue wave split throttle
    throttle_after attention_efficiency stream_efficiency host""",
    divisors="clock sustained efficiency memory_efficiency throttle_after attention_efficiency stream_efficiency",
    fp8_efficiency=Field(_POSITIVE, default=0.85),
    fp8_tensorwise=Field(_POSITIVE, default=1.15),
    fp8_casts=Field(AMOUNT, default=1.0),
    grouped_efficiency=Field(_POSITIVE, default=1.0),
    streams_efficiency=Field(_POSITIVE, default=0.85),
    chunk_efficiency=Field(_POSITIVE, default=1.0),
    attention=Field(sequence(pair(TEXT, _ATTENTION_RATE)), default=()),
    compiled_efficiency=Field(_POSITIVE, default=1.0),
    host_collective=Field(AMOUNT, default=0.0),
)
_LINKS = _constants(
    Links,
    """base hop efficiency flush switch_efficiency gather_copy reduce_copy small_penalty direct_hop network_efficiency
    network_hop network_chunk network_flush network_flush_chunk network_small_penalty network_tiny_penalty
    tree_efficiency tree_hops compute_slowdown""",
    divisors="efficiency network_efficiency tree_efficiency",
    peer_link=Field(AMOUNT, default=0.0),
    overlap=Field(number(0, 1), default=0.6),
)
_POINTS = sequence(pair(_POSITIVE, _POSITIVE))
_TIMINGS = record(
    Timings,
    kind=choice(*COLLECTIVES),
    span=record(GroupSpan, ranks=INTEGER, nodes=INTEGER),
    points=_POINTS,
    link=_POSITIVE,
    network=_POSITIVE,
    other_gpu=Field(TEXT, default=""),
)
_GPU = record(
    GPU,
    name=TEXT,
    memory=INTEGER,
    memory_bandwidth=AMOUNT,
    fp32_tflops=AMOUNT,
    tf32_tflops=nullable(AMOUNT),
    fp16_tflops=nullable(AMOUNT),
    bf16_tflops=nullable(AMOUNT),
    fp8_tflops=Field(nullable(AMOUNT), default=None),
    link=AMOUNT,
    network=AMOUNT,
    sms=INTEGER,
    gpus_per_rack=Field(nullable(INTEGER), default=None),
    kernels=_KERNELS,
    links=_LINKS,
    measured=sequence(TEXT),
    corrections=sequence(pair(TEXT, AMOUNT)),
    stream_times=_POINTS,
    timings=sequence(_TIMINGS),
    synchronous=FLAG,
)
CLUSTER = record(
    Cluster,
    gpu=_GPU,
    mesh=mapping(TEXT, INTEGER),
    gpus_per_node=INTEGER,
    network=nullable(AMOUNT),
    link=nullable(AMOUNT),
    host_memory=Field(nullable(INTEGER), default=None),
    host_link=Field(nullable(AMOUNT), default=None),
    host_bandwidth=Field(nullable(AMOUNT), default=None),
)
