"""One rank's part in a replay: run the steps, and measure them."""

import statistics
import warnings

import torch
import torch.distributed as dist

from explorer.errors import ExplorerWarning
from explorer.graph import ops
from explorer.plan.pipelined import PipelinePlan
from explorer.plan.plan import Plan
from explorer.program.instructions import Store
from explorer.runtime.collectives.redistribute import gather_on_first
from explorer.runtime.devices import Clock, tf32_set_to
from explorer.runtime.replay.allocator import AllocatorWatcher, MemoryCounts
from explorer.runtime.replay.job import MOST_WATCHED, Job, Part, RankResult
from explorer.runtime.replay.one_rank import estimate
from explorer.runtime.replay.pipeline_measure import run_pipeline
from explorer.runtime.replay.reference import max_error, unsharded_step
from explorer.runtime.replay.run import Measured
from explorer.runtime.replay.stepper import Stepper
from explorer.runtime.replay.storage import StorageWatcher
from explorer.runtime.replay.watching import StepWatcher
from explorer.traces.timeline import Timeline


def measure(plan: Plan, job: Job, device: torch.device) -> Measured | None:
    """Every rank of the default process group calls this. The first gets the result."""
    one_rank = job.mode == "one_rank"
    with tf32_set_to(plan.tf32):
        with warnings.catch_warnings(record=True) as caught:  # no one sees a rank's output
            warnings.simplefilter("always", ExplorerWarning)
            own = run_pipeline(plan, job, device) if isinstance(plan, PipelinePlan) else _run(plan, job, device)
        figures = torch.tensor(
            [*own.memory, *(own.rank_peaks or ()), *own.step_times], dtype=torch.float64, device=device
        )
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        peak_memory, reserved, retries, *rest = figures.tolist()
        rank_peaks, step_times = rest[: len(own.rank_peaks or ())], rest[len(own.rank_peaks or ()) :]
        parts = gather_on_first(own.parts, device) if job.check else []
        if dist.get_rank():
            return None
        measured = Measured(
            mode=job.mode,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            step_time=own.timeline.duration if one_rank else statistics.median(step_times),
            step_times=() if one_rank else tuple(step_times),
            peak_memory=int(peak_memory),
            reserved_memory=int(reserved) if reserved else None,
            allocator_retries=int(retries) if reserved else None,
            rank_peaks=tuple(map(int, rank_peaks)),
            timeline=own.timeline,
            loss=None if one_rank else own.loss,
            warnings=tuple({str(w.message): None for w in caught if issubclass(w.category, ExplorerWarning)}),
            torch_version=str(torch.__version__),
        )
        if job.check:
            _check(plan, job, measured, [part for rank in parts for part in rank], device)
        return measured


def _run(plan: Plan, job: Job, device: torch.device) -> RankResult:
    one_rank, clock = job.mode == "one_rank", Clock(device)
    allocator = AllocatorWatcher(device) if device.type == "cuda" else None
    stepper = Stepper(
        plan, device, job.weights, communication=job.communication, draw_as_one_device=job.check, fake_peers=one_rank
    )
    stepper.watcher = storage = StorageWatcher(stepper) if device.type == "cpu" else None  # a GPU's allocator counts
    stepper.inside_kernel = storage.inside_kernel if storage else None
    stepper.forward_and_backward()  # also the warm-up
    losses = [float(tensor.real) for node, tensor in stepper.results.items() if plan.graph.nodes[node].op == "loss"]
    parts = _parts(stepper) if job.check else []
    stepper.update()
    stepper.watcher = stepper.inside_kernel = None
    if allocator:
        allocator.reset_peaks()
    times, watchers = [], []
    for _ in range(job.steps):
        dist.barrier()
        start = clock.mark()
        stepper.forward_and_backward()
        stepper.update()
        times.append(clock.between(start, clock.mark()))
    for _ in range(min(job.steps, MOST_WATCHED)):  # apart from the timed steps, since watching slows a step
        dist.barrier()
        with StepWatcher(stepper, clock) as watcher:
            stepper.forward_and_backward()
            stepper.update()
        watchers.append(watcher)
    memory = allocator.counts() if allocator else MemoryCounts(storage.peak if storage else 0)
    if one_rank:
        timeline = estimate(plan, statistics.median(times), [list(watcher.spans()) for watcher in watchers])
    else:
        watcher = sorted(watchers, key=lambda each: each.duration)[(len(watchers) - 1) // 2]
        spans = sorted((span for _, span in watcher.spans()), key=lambda span: span.start)
        timeline = Timeline(tuple(spans), watcher.duration)
    for held in (stepper.slots, stepper.gradients, stepper.results, stepper.optimizers):  # make room for the check
        held.clear()
    return RankResult(times, memory, parts, losses[0] if losses else None, timeline)


def _parts(stepper: Stepper) -> list[Part]:
    parts = []
    for store in stepper.program.forward + stepper.program.backward:
        if isinstance(store, Store):
            node = stepper.graph.nodes[store.node]
            tensor = stepper.results[node.id] if node.op in ops.RESULTS else stepper.gradients[node.args["target"]]
            parts.append((node.id, stepper.box(store.buffer), tensor.to("cpu", copy=True)))
    return parts


def _check(plan: Plan, job: Job, measured: Measured, parts: list[Part], device: torch.device) -> None:
    """Every rank's part is compared, so replicas that disagree show too."""
    graph = plan.graph
    expected = unsharded_step(graph, device, plan.settings.grad_accum, job.weights, fp8_layers=plan.settings.fp8_layers)
    measured.max_error = max_error(graph, {node: tensor.cpu() for node, tensor in expected.items()}, parts)
    complex_backward = any(n.op == ops.MATMUL and n.phase == "backward" and "complex" in n.dtype for n in graph.nodes)
    if complex_backward and "conjugate_number" not in (graph.call.rewrites or ()):  # which came with the correction
        measured.warnings += (
            "This plan was captured when a complex matmul's backward did not conjugate, so the replay's gradients are "
            "wrong. Capture the model again. parallelize() traces it anew, and is right.",
        )
    measured.reference, measured.gradients, measured.buffers, measured.outputs = "graph", {}, {}, {}
    tables = {"gradient": measured.gradients, "buffer_update": measured.buffers, "output": measured.outputs}
    for node_id, box, part in parts:
        if (node := graph.nodes[node_id]).op in tables:
            name = graph.nodes[node.args["target"]].name if "target" in node.args else node.name.lstrip(":")
            tables[node.op].setdefault(name, part.new_empty(node.shape))[box] = part
