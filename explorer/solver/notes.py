"""What a plan's reader should be told: ops with no rule, and figures that were assumed."""

from collections import defaultdict
from collections.abc import Sequence

from explorer.caches import cached
from explorer.graph import Graph, Node, ops
from explorer.graph.chunked_loss import kept_note
from explorer.graph.heads import logits_of
from explorer.hardware import Cluster
from explorer.hardware.accuracy import extrapolations
from explorer.hardware.device_memory import default_budget, must_fit
from explorer.hardware.work import FLOP_COUNTS
from explorer.notes import Note
from explorer.pipeline.cuts import most_stages
from explorer.plan.candidate import Candidate
from explorer.plan.summary.accumulation import accumulation_notes
from explorer.plan.summary.sentence import listed
from explorer.program.accumulation import counted_events
from explorer.program.instructions import Compute, Convert
from explorer.program.settings import StepSettings
from explorer.program.simulator import Event, Simulation
from explorer.sharding.signature import rule_for
from explorer.solver.device_fit import DeviceFit
from explorer.solver.infeasible import unsearched_savings
from explorer.solver.loss_choice import are_notable
from explorer.units import format_bytes, format_time

_DOMINANT = 0.3  # of the step spent waiting for communication
_TIGHT = 0.9  # of the budget
_TF32_OPS = ops.CONVOLUTIONS | ops.EXPERT_MATMULS | ops.CHUNKED_LOSSES | {ops.MATMUL, ops.ATTENTION}


def notes_for(graph: Graph, device: DeviceFit, budget: int, candidate: Candidate, grad_accum: int) -> tuple[Note, ...]:
    cluster = device.cluster
    return (
        *_overflow_notes(device, candidate),
        *_unknown_ops(graph, candidate.simulation),
        *_graph_notes(graph, cluster),
        *dict.fromkeys((*candidate.notes, *_logits_notes(graph, cluster, candidate))),
        *accumulation_notes(graph, candidate.program, grad_accum),
        *_communication_notes(graph, cluster, device.first_limit(budget), candidate, grad_accum),
        *_hardware_notes(graph, cluster),
        *_budget_notes(cluster, budget),
    )


def job_notes(graph: Graph, cluster: Cluster, budget: int, stages: Sequence[Candidate], ranks: int) -> list[Note]:
    """Those that hold for a pipeline of so many ranks as for any plan."""
    unknown = {note.text.split()[0]: note for stage in stages for note in _unknown_ops(stage.graph, stage.simulation)}
    notes = [*unknown.values(), *_graph_notes(graph, cluster)]
    return notes + _hardware_notes(graph, cluster, ranks) + _budget_notes(cluster, budget)


def settings_notes(cluster: Cluster, settings: StepSettings, is_recipe: bool) -> list[Note]:
    notes = []
    if settings.fp8 and not settings.fp8_layers:
        why = "it takes an nn.Linear with features in multiples of 16, other than an output head or a router"
        why = why if cluster.gpu.fp8_tflops else f"the {cluster.gpu.name} has no float8 matmuls"
        notes.append(Note(f"fp8 changes nothing here: {why}.", "fp8_no_effect"))
    elif settings.fp8 and settings.fp8_caster(is_recipe) == "eager":
        text = "Without torch.compile, torchao's casts take longer than float8 saves. Pass compile=True."
        notes.append(Note(text, "fp8_eager"))
    if settings.software.changes:
        text = f"This is priced for {settings.software}. Replays, parallelize() and to_torch() do not run that."
        notes.append(Note(text, "other_software"))
    return notes


def _graph_notes(graph: Graph, cluster: Cluster) -> list[Note]:
    notes = {note.code: note for note in graph.notes}
    if cluster.n_gpus == 1:
        notes.pop("experts_not_searched", None)
    elif ops.GROUPED_MATMUL in _by_op(graph):  # an earlier release's graph does not say why
        text = "Expert parallelism is not searched for this graph: every GPU's experts see the whole batch."
        notes.setdefault("experts_not_searched", Note(f"{text} Capture the model again.", "experts_not_searched"))
    return list(notes.values())


def _logits_notes(graph: Graph, cluster: Cluster, candidate: Candidate) -> list[Note]:
    is_notable = are_notable(logits_of(graph).kept, cluster, candidate.peak)
    return [kept_note(graph)] if is_notable and candidate.estimate is not None else []


def _overflow_notes(device: DeviceFit, candidate: Candidate) -> list[Note]:
    if device.fits(candidate):
        return []
    fix = " Without memory_budget, solve() gives only a plan that fits." * must_fit(
        device.gpu, default_budget(device.gpu)
    )
    return [Note(f"This plan may run out of memory. {device.overflow_text(candidate)}{fix}", "device_over_gpu")]


@cached()
def _by_op(graph: Graph) -> dict[str, list[Node]]:
    nodes = defaultdict(list)
    for node in graph.nodes:
        nodes[node.op].append(node)
    return dict(nodes)


def _unknown_ops(graph: Graph, simulation: Simulation) -> list[Note]:
    notes = []
    for op, nodes in _by_op(graph).items():
        if rule_for(op) is not None:
            continue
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


@cached(keep=8, key=lambda cluster, ranks=1: (cluster, ranks, *cluster.doubts))
def _hardware_notes(graph: Graph, cluster: Cluster, ranks: int = 1) -> list[Note]:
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
    notes += extrapolations(graph, cluster, ranks)
    return notes


def _budget_notes(cluster: Cluster, budget: int) -> list[Note]:
    text = f"The budget is more than the {format_bytes(cluster.gpu.memory)} that this GPU has."
    return [Note(text, "budget_over_gpu")] * (budget > cluster.gpu.memory)


def _communication_notes(
    graph: Graph, cluster: Cluster, budget: int, candidate: Candidate, grad_accum: int
) -> list[Note]:
    """What most of the waiting is for, and what would cut just that."""
    if (share := candidate.simulation.exposed_comm_time / (candidate.time or 1)) < _DOMINANT:
        return []
    waits: dict[str, float] = defaultdict(float)
    network = wide = host = 0.0
    for event, repeats in counted_events(candidate.program, candidate.simulation, grad_accum):
        if event.task.link and (exposed := event.exposed * repeats):
            waits[cargo := _cargo(graph, candidate, event)] += exposed
            network += exposed * (event.task.link == "network")
            host += exposed * (event.task.link == "host")
            wide += exposed * (cargo == "gradients" and getattr(event.instruction, "wire_dtype", "") == "float32")
    whole = sum(waits.values())
    if host > whole / 2:
        text = f"The GPUs wait for {share:.0%} of the predicted step, mostly for copies to and from the host."
        return [Note(f"{text} A larger micro-batch may help, or a plan without offload=True.", "communication_bound")]
    crosses, of_activations = network > whole / 2, waits["activations"] > whole / 2
    cargoes = ["activations"] if of_activations else [c for c in ("weights", "gradients") if waits[c] >= whole / 10]
    fixes = ["less tensor or sequence parallelism" if of_activations else "a larger micro-batch"]
    fixes += ['reduce_dtype="bf16"'] * (wide >= whole / 4)
    is_tight = candidate.peak >= _TIGHT * budget
    fixes += ["a larger budget"] * (is_tight and candidate.gap is not None)
    fixes += ["a faster network" if crosses else "fewer GPUs"]
    text = (
        f"The GPUs wait for {share:.0%} of the predicted step, mostly for {listed(cargoes)} sent "
        f"{'across nodes' if crosses else 'inside a node'}. These may help: {', '.join(fixes)}."
    )
    if most_stages(graph) > 1:
        accum = f", grad_accum={grad_accum}" * (grad_accum > 1)
        text += f' To try pipeline stages, call explorer.compare_meshes(graph, cluster, pipeline="auto"{accum}).'
    if unsearched := unsearched_savings(graph, candidate) * is_tight:
        text += f" Not searched, and may help too: {', '.join(unsearched)}."
    return [Note(text, "communication_bound")]


def _cargo(graph: Graph, candidate: Candidate, event: Event) -> str:
    """What a collective sends: "weights", "gradients" or "activations"."""
    if not isinstance(convert := event.instruction, Convert):
        return "activations"
    if graph.nodes[convert.node].op == "gradient":
        return "gradients"
    source = graph.producer[candidate.program.buffers[convert.source].value]
    return "weights" if source.op == "parameter" else "activations"
