"""What a plan's reader should be told: ops with no rule, and figures that were assumed."""

from collections import defaultdict

from explorer.graph import Graph, Node, ops
from explorer.hardware import Cluster
from explorer.hardware.accuracy import extrapolations
from explorer.hardware.work import FLOP_COUNTS
from explorer.notes import Note
from explorer.plan.candidate import Candidate
from explorer.program.instructions import Compute, Convert
from explorer.program.simulator import Simulation
from explorer.sharding.signature import rule_for
from explorer.units import format_bytes, format_time

_DOMINANT = 0.3  # of the step spent waiting for communication
_TF32_OPS = ops.CONVOLUTIONS | {ops.MATMUL, ops.GROUPED_MATMUL, ops.ATTENTION}


def notes_for(graph: Graph, cluster: Cluster, budget: int, candidate: Candidate) -> tuple[Note, ...]:
    return (
        *_unknown_ops(graph, candidate.simulation),
        *candidate.notes,
        *_communication_notes(cluster, candidate),
        *_hardware_notes(graph, cluster, budget),
    )


def _unknown_ops(graph: Graph, simulation: Simulation) -> list[Note]:
    unknown: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if rule_for(node.op) is None:
            unknown[node.op].append(node)
    notes = []
    for op, nodes in unknown.items():
        ids = {node.id for node in nodes}
        events = [event for event in simulation.events if event.instruction.node in ids]
        own = sum(event.task.time for event in events if isinstance(event.instruction, Compute))
        gathers = sum(event.task.time for event in events if isinstance(event.instruction, Convert))
        notes.append(
            Note(
                f"{op} at {nodes[0].source or nodes[0].name} has no sharding rule, so it runs replicated. It costs "
                f"a predicted {format_time(own)} for its memory traffic (its FLOPs are unknown) and "
                f"{format_time(gathers)} to gather its inputs. Give it a rule with explorer.register_op().",
                "unknown_op",
            )
        )
    return notes


def _hardware_notes(graph: Graph, cluster: Cluster, budget: int) -> list[Note]:
    gpu, notes = cluster.gpu, []
    dtypes = {node.dtype for node in graph.nodes if node.op in _TF32_OPS or node.op in FLOP_COUNTS}
    if gpu.tf32_tflops in (None, gpu.fp32_tflops):
        notes.append(Note(f"tf32 changes nothing here: the {gpu.name} has no faster tf32 rate.", "tf32_no_effect"))
    elif "float32" not in dtypes:
        notes.append(
            Note("tf32 changes nothing here: no matmul, convolution or attention runs in float32.", "tf32_no_effect")
        )
    for dtype, rate in (("bfloat16", gpu.bf16_tflops), ("float16", gpu.fp16_tflops)):
        if dtype in dtypes and rate is None:
            notes.append(
                Note(f"The {gpu.name} has no fast {dtype}, so it is priced at the float32 rate.", "slow_dtype")
            )
    notes += extrapolations(graph, cluster)
    if cluster.n_gpus > 1 and any(node.op == ops.GROUPED_MATMUL for node in graph.nodes):
        notes.append(
            Note(
                "Expert parallelism is not searched: every GPU's experts see the whole batch, so a faster layout "
                "may exist.",
                "experts_not_searched",
            )
        )
    if budget > gpu.memory:
        notes.append(
            Note(f"The budget is more than the {format_bytes(gpu.memory)} that this GPU has.", "budget_over_gpu")
        )
    return notes


def _communication_notes(cluster: Cluster, candidate: Candidate) -> list[Note]:
    if (share := candidate.simulation.exposed_comm_time / (candidate.time or 1)) < _DOMINANT:
        return []
    where = "across nodes" if cluster.n_gpus > cluster.gpus_per_node else "between GPUs"
    text = (
        f"The GPUs wait for communication for {share:.0%} of the predicted step. These were not searched, and may "
        f"help: pipeline stages, which send only activations {where}; ring attention, which overlaps a split "
        "sequence's traffic; offloading or a chunked loss, which free memory for a larger batch or for less sharding."
    )
    return [Note(text, "communication_bound")]
