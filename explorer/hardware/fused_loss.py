"""A cross entropy that works in place: its kernel turns the logits into their gradient."""

from explorer.caches import cached
from explorer.graph import Graph, ops
from explorer.graph.dtypes import itemsize
from explorer.graph.heads import chunkable_heads
from explorer.hardware.fusion import Fused, fuse


@cached()
def fused_loss(graph: Graph) -> tuple[dict[int, Fused], dict[int, float]]:
    """By node, its part in that kernel; and by value, the share of its bytes that counts.

    The softmax lasts from the forward to the backward, so it stands for the one buffer.
    """
    parts: dict[int, Fused] = {}
    shares, fused = {}, fuse(graph)
    for head in chunkable_heads(graph):
        nodes, logits = [*(node for node, _ in head.forward), *head.backward], head.matmul.value
        parts |= {node.id: fused[node.id] for node in nodes if node.id in fused}
        shares[logits.id] = 0.0
        for node in (node for node in nodes if not node.is_view):
            is_buffer = ops.short_name(node.op) == "log_softmax"
            shares[node.value.id] = is_buffer * itemsize(logits.dtype) / itemsize(node.dtype)
    return parts, shares
