"""What a plan's reader should be told: ops with no rule, and figures that were assumed."""

from collections import defaultdict

from explorer.graph import Graph, Node, ops
from explorer.hardware import Cluster
from explorer.hardware.accuracy import extrapolations
from explorer.hardware.work import FLOP_COUNTS
from explorer.program.instructions import Compute, Convert
from explorer.program.simulator import Simulation
from explorer.sharding.signature import rule_for
from explorer.units import format_bytes, format_time

_TF32_OPS = ops.CONVOLUTIONS | {ops.MATMUL, ops.GROUPED_MATMUL, ops.ATTENTION}


def unknown_ops(graph: Graph, simulation: Simulation) -> list[str]:
    found: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if rule_for(node.op) is None:
            found[node.op].append(node)
    notes = []
    for op, nodes in found.items():
        ids = {node.id for node in nodes}
        events = [event for event in simulation.events if event.instruction.node in ids]
        own = sum(event.task.time for event in events if isinstance(event.instruction, Compute))
        gathers = sum(event.task.time for event in events if isinstance(event.instruction, Convert))
        notes.append(
            f"{op} at {nodes[0].source or nodes[0].name} has no sharding rule, so it runs replicated. It costs a "
            f"predicted {format_time(own)} for its memory traffic (its FLOPs are unknown) and {format_time(gathers)} "
            "to gather its inputs. Give it a rule with explorer.register_op()."
        )
    return notes


def hardware_notes(graph: Graph, cluster: Cluster, budget: int) -> list[str]:
    gpu, notes = cluster.gpu, []
    dtypes = {node.dtype for node in graph.nodes if node.op in _TF32_OPS or node.op in FLOP_COUNTS}
    if gpu.tf32_tflops in (None, gpu.fp32_tflops):
        notes.append(f"tf32 changes nothing here: the {gpu.name} has no faster tf32 rate.")
    elif "float32" not in dtypes:
        notes.append("tf32 changes nothing here: no matmul, convolution or attention runs in float32.")
    for dtype, rate in (("bfloat16", gpu.bf16_tflops), ("float16", gpu.fp16_tflops)):
        if dtype in dtypes and rate is None:
            notes.append(f"The {gpu.name} has no fast {dtype}, so it is priced at the float32 rate.")
    notes += extrapolations(graph, cluster)
    if cluster.n_gpus > 1 and any(node.op == ops.GROUPED_MATMUL for node in graph.nodes):
        notes.append(
            "Expert parallelism is not searched: every GPU's experts see the whole batch, so a faster layout may exist."
        )
    if budget > gpu.memory:
        notes.append(f"The budget is more than the {format_bytes(gpu.memory)} that this GPU has.")
    return notes
