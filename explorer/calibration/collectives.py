"""Timing collectives. Every rank must make the same calls, so they agree on each time before they act on it."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from explorer.hardware.calibration_file import CollectiveTime
from explorer.hardware.network import COLLECTIVES, groups_along, span_of
from explorer.runtime.collectives.staging import all_gather_flat, reduce_scatter_flat

_KERNEL = 3e-3  # seconds, about those of a CPU's kernel in a step


def _call(kind: str, whole: Tensor, group: Any, **options: Any) -> Any:
    """The result is allocated each time, as it is in a step."""
    part = whole[: len(whole) // group.size()]
    if kind == "all_gather":
        return all_gather_flat(torch.empty_like(whole), part, group=group, **options)
    if kind == "reduce_scatter":
        return reduce_scatter_flat(torch.empty_like(part), whole, group=group, **options)
    if kind == "all_reduce":
        return dist.all_reduce(whole, group=group, **options)
    return dist.all_to_all_single(torch.empty_like(whole), whole, group=group, **options)


def _slowest(call: Callable[[], object], calls: int, device: torch.device) -> float:
    """Seconds for each call, on the slowest rank."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    dist.barrier()
    start = now()
    for _ in range(calls):
        call()
    seconds = torch.tensor([(now() - start) / calls], device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _between_kernels(call: Callable[[], object], calls: int) -> float:
    """Seconds for each call on a CPU, as in a step: gloo's threads have gone to sleep, and must win a core back."""
    x, total = torch.ones(128, 128), 0.0
    dist.barrier()
    for _ in range(calls):
        start = time.perf_counter()
        while (now := time.perf_counter()) < start + _KERNEL:
            x @ x
        call()
        total += time.perf_counter() - now
    dist.all_reduce(seconds := torch.tensor([total / calls]), dist.ReduceOp.MAX)
    return float(seconds)


def time_collectives(device: torch.device, per_node: int, seconds: float) -> Iterator[CollectiveTime]:
    """Over all ranks, over each node, across the nodes and in pairs, with all such groups running at once."""
    world = dist.get_world_size()
    layouts = [((world,), 0), ((world // per_node, per_node), 1), ((world // per_node, per_node), 0)]
    layouts += [((world // 2, 2), 1)] if per_node % 2 == 0 else []
    by_span = {span_of(mesh, (axis,), per_node): (mesh, axis) for mesh, axis in layouts if mesh[axis] > 1}
    powers = range(10, 29 if device.type == "cuda" else 25, 2)
    each = seconds / (len(by_span) * len(COLLECTIVES) * len(powers))
    for span, (mesh, axis) in by_span.items():
        group = dist.new_subgroups_by_enumeration(groups_along(mesh, (axis,)).tolist())[0]
        for kind in COLLECTIVES:
            for power in powers:
                whole = torch.zeros(-(-(2**power) // (4 * span.ranks)) * span.ranks, device=device)
                call = partial(_call, kind, whole, group)
                call()
                calls = max(1, min(20, int(each / 4 / _slowest(call, 1, device))))
                if device.type == "cpu":
                    took = _between_kernels(call, max(3, min(3 * calls, int(each / _KERNEL))))
                else:
                    took = statistics.median(_slowest(call, calls, device) for _ in range(3))
                yield CollectiveTime(kind, *span, whole.nbytes, took)
                if took > each:
                    break


def compute_slowdown(device: torch.device, dtype: torch.dtype) -> float:
    """The compute time that is lost for each second of a collective beside it."""
    cuda = device.type == "cuda"
    whole = torch.zeros((2**26 if cuda else 2**21) // dist.get_world_size() * dist.get_world_size(), device=device)
    x = torch.randn((4096 if cuda else 256,) * 2, dtype=dtype, device=device)
    gather = partial(_call, "all_gather", whole, dist.group.WORLD)
    _slowest(lambda: (gather(), x @ x), 1, device)
    alone = _slowest(gather, 3, device)
    count = min(1000, int(2 * alone / _slowest(lambda: x @ x, 3, device)) + 1)

    def compute(beside: bool) -> None:
        work = gather(async_op=True) if beside else None
        for _ in range(count):
            torch.mm(x, x)
        if work:
            work.wait()

    lost = [
        _slowest(partial(compute, True), 2, device) - _slowest(partial(compute, False), 2, device) for _ in range(5)
    ]
    return min(max(statistics.median(lost) / alone, 0.0), 0.9)
