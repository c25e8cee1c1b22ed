"""Techniques outside the search that might help, so that "no plan fits" does not read as "this can't be trained"."""

from explorer.graph import Graph, ops
from explorer.hardware import Cluster
from explorer.plan.candidate import Found
from explorer.program.instructions import Compute

_DOMINANT = 0.3  # of the step spent waiting for communication
_LONG_SEQUENCE = 2048


def when_nothing_fits(graph: Graph, smallest: Found) -> str:
    peak = smallest.simulation.peak
    state = sum(peak[kind] for kind in ("weights", "gradients", "optimizer")) / max(smallest.peak, 1)
    longest = max((n.operand("key").shape[2] for n in graph.nodes if n.op == ops.ATTENTION), default=0)
    techniques = [
        f"offloading (weights, gradients and optimizer state are {state:.0%} of the peak)",
        "pipeline stages",
        "ring attention" + (f" (sequences are {longest:,} long)" if longest >= _LONG_SEQUENCE else ""),
        "a chunked loss" + (" (the logits are the largest activation)" if _logits_are_largest(graph, smallest) else ""),
    ]
    listed = ", ".join(techniques if state > 0.5 else techniques[::-1])
    return f"This does not mean that the model can't run here. These were not searched, and may help: {listed}."


def when_communication_dominates(cluster: Cluster, found: Found) -> list[str]:
    if (share := found.simulation.exposed_comm_time / (found.time or 1)) < _DOMINANT:
        return []
    where = "across nodes" if cluster.n_gpus > cluster.gpus_per_node else "between GPUs"
    return [
        f"The GPUs wait for communication for {share:.0%} of the predicted step. These were not searched, and may "
        f"help: pipeline stages, which send only activations {where}; ring attention, which overlaps a split "
        "sequence's traffic; offloading or a chunked loss, which free memory for a larger batch or for less sharding."
    ]


def _logits_are_largest(graph: Graph, found: Found) -> bool:
    buffers = found.program.buffers
    sizes = [(buffers[i.outputs[0]].nbytes, i.node) for i in found.program.forward if isinstance(i, Compute)]
    largest = max(sizes, default=(0, 0))[0]
    return any(size == largest and "log_softmax" in graph.nodes[node].op for size, node in sizes)
