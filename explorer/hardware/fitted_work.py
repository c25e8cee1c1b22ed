"""Whether a step is like the published ones that the cost model was fitted to."""

from collections import defaultdict

from explorer.caches import cached
from explorer.graph import Graph, ops
from explorer.hardware.cluster import Cluster
from explorer.hardware.compute import kernel_time
from explorer.hardware.host import host_wait, whole_work

_MATMULS = {ops.short_name(op) for op in (ops.MATMUL, ops.EXPERT_MATMUL)}
_LEAST_FITTED = 0.25  # of the kernels' time, in bfloat16 matmuls and attention
_MOST_OTHER = 0.05  # in other arithmetic
_MOST_HOST_WAIT = 0.2


@cached(keep=8)
def is_like_fitted(graph: Graph, cluster: Cluster) -> bool:
    """They train all weights of a transformer in bfloat16, with fused attention and work enough for each GPU."""
    trained = sum(graph.nodes[p.node].outputs[0].numel for p in graph.parameters.values() if p.has_gradient)
    if not graph.training or trained <= graph.n_parameters / 2:
        return False
    times: dict[str, float] = defaultdict(float)
    for work, count in whole_work(graph, False)[0].items():
        fitted = work.dtype == "bfloat16" and (work.kind == "attention" or work.op in _MATMULS)
        times[work.kind if fitted or not work.flops else "other"] += count * kernel_time(cluster.gpu, work, True)
    whole = sum(times.values())
    return (
        times["attention"] > 0
        and times["attention"] + times["matmul"] >= _LEAST_FITTED * whole
        and times["other"] <= _MOST_OTHER * whole
        and host_wait(graph, cluster.gpu, cluster.n_gpus, False).share <= _MOST_HOST_WAIT
    )
