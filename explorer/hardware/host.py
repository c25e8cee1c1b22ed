"""The time for which the GPU waits for Python to issue its next op."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from explorer.caches import cached
from explorer.graph import Graph, Node
from explorer.hardware.compute import kernel_time
from explorer.hardware.fusion import fuse
from explorer.hardware.gpu import GPU
from explorer.hardware.work import Work, work_of

VIEW_COST = 0.4  # a view launches no kernel, but is still dispatched
_CORNER = 3


class HostWait(NamedTuple):
    """How long the GPU waits for the host."""

    per_kernel: float
    share: float  # of the time that the kernels take with it
    issuing: float = 0.0  # all of the host's own time
    kernels: int = 0


def host_ops(nodes: Iterable[Node]) -> float:
    return sum(VIEW_COST if node.is_view else 1 for node in nodes if node.is_op)


@cached()
def whole_work(graph: Graph, compile: bool) -> tuple[Counter[Work], int]:
    """The graph's work on one device, and the kernels that it launches."""
    fused, works, kernels, known = fuse(graph) if compile else {}, Counter[Work](), 0, {}
    for node in graph.nodes:
        if node.is_op and not node.is_view:
            part = fused.get(node.id)
            if (form := (node.form(), part)) not in known:
                shapes = node.packed_shapes
                known[form] = part.work(node, *shapes) if part else work_of(node, *shapes)
            works[known[form]] += 1
            kernels += part is None or part.launches
    return works, kernels


def host_wait(graph: Graph, gpu: GPU, n_gpus: int, compile: bool, fused_ops: bool = False) -> HostWait:
    """The host runs ahead of the GPU, so a step takes the longer of their totals, not the longer for each op.

    The solver needs a price for each node, so the excess is shared among the kernels. It is that of an even split of
    the work, and with tf32 on, which keeps it the same for all the plans that a user compares.
    """
    works, kernels = whole_work(graph, compile or fused_ops)
    if not kernels:
        return HostWait(0.0, 0.0)
    launch = gpu.kernels.launch
    host = gpu.kernels.host * (kernels if compile else host_ops(graph.nodes))
    device = kernels * launch + sum(n * (kernel_time(gpu, work, True) - launch) for work, n in works.items()) / n_gpus
    total = host + device if gpu.synchronous else side_by_side(host, device)
    return HostWait(max(total - device, 0) / kernels, 1 - device / total, host, kernels)


def side_by_side(host: float, device: float) -> float:
    """A little over the longer, since neither has its work evenly spread."""
    return (host**_CORNER + device**_CORNER) ** (1 / _CORNER)
