"""The constants of the cost model. The defaults are assumed, and are where a fit starts; fitted.json has the fits."""

import json
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

FITTED: dict[str, Any] = json.loads(resources.files(__package__).joinpath("fitted.json").read_text("utf-8"))


class AttentionRate(NamedTuple):
    """How near to the tensor cores' peak one attention kernel runs."""

    forward: float  # for long sequences and heads of 128, before the clock falls
    backward: float = 0.85  # beside the forward, as are the next two
    narrow: float = 0.85  # with heads of 64 or less
    wide: float = 0.85  # with heads of over 128
    prologue: float = 128.0  # what starting and storing a block of queries takes, in keys
    tail: float = 0.3  # the waves of blocks that are lost at the end, where SMs run out of work
    latency: float = 5e-6  # beyond the launch


@dataclass(frozen=True)
class Kernels:
    """How near to its peak rates a GPU runs. Times are seconds, and efficiencies are shares of a peak."""

    launch: float = 3e-6
    clock: float = 1.0  # the share of the peak FLOP/s that a limit on power leaves
    # Matmuls.
    sustained: float = 0.9  # their rate in a training step, over that of a long one that is timed alone
    efficiency: float = 0.85  # of the largest tile
    memory_efficiency: float = 0.8
    write_cost: float = 1.0  # of a byte of the result, beside a byte that is read
    tile_penalty: float = 28.0  # what a smaller tile loses by loading more for each FLOP
    prologue: float = 170.0  # what starting and storing a tile takes, in steps along k
    wave: float = 0.3  # how much of the idle part of the last wave of tiles is lost
    split: float = 2.5e-6  # the second kernel of a matmul that is split along k
    throttle: float = 0.2  # how much longer each FLOP of a long kernel takes, as the clock falls
    throttle_after: float = 8e-4
    # Beside a bfloat16 matmul's share of its peak.
    fp8_efficiency: float = 0.85  # with a scale for each row
    fp8_tensorwise: float = 1.15  # and beside that, with one scale
    grouped_efficiency: float = 0.8  # of `torch._grouped_mm`
    streams_efficiency: float = 0.85  # of a matmul for each expert, on several streams
    chunk_efficiency: float = 1.0  # of the kernels of a chunked loss
    # Everything else.
    attention: tuple[tuple[str, AttentionRate], ...] = ()  # by kernel
    attention_efficiency: float = 0.55  # FlashAttention-2's in a step, where that table is empty
    fp8_casts: float = 1.0  # the traffic of fused casts, over the least that they need
    stream_efficiency: float = 0.85
    compiled_efficiency: float = 1.0  # of the kernels that torch.compile writes, beside that
    host: float = 10e-6  # to issue one op from Python
    host_collective: float = 200e-6  # and a collective of activations, through the wrappers of a parallel layer


@dataclass(frozen=True)
class Links:
    """How NCCL uses the links inside a node, and the network between nodes."""

    base: float = 6e-6
    hop: float = 1e-6
    efficiency: float = 0.75
    flush: float = 30e-6  # the latency that the protocol for large messages adds
    switch_efficiency: float = 0.0  # of an all-reduce that the NVSwitch sums, or 0 where it can't
    peer_link: float = 0.0  # the bytes a second between two GPUs that no switch joins, or 0 where one does
    gather_copy: float = 0.4  # what a rank's own part costs, beside a part that is sent
    reduce_copy: float = 0.25
    small_penalty: float = 1.7  # the time that the protocols for small messages add, for each unit of wire time
    direct_hop: float = 0.7  # of an all-to-all, beside a ring's hop
    network_efficiency: float = 0.93
    network_hop: float = 20e-6
    network_chunk: float = 2e5  # bytes that must cross before a hop is done
    network_flush: float = 35e-6
    network_flush_chunk: float = 1e6
    network_small_penalty: float = 1.0
    network_tiny_penalty: float = 100.0
    tree_efficiency: float = 0.88
    tree_hops: float = 4.0  # for each doubling of the nodes
    compute_slowdown: float = 0.1  # the share of the GPU that a collective takes from the compute that hides it
    overlap: float = 0.6  # the share of a collective of activations that is hidden, where software overlaps it
