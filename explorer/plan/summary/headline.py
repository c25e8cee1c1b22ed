"""What to say first about a plan."""

from collections.abc import Sequence
from typing import NamedTuple

from explorer.graph import ops
from explorer.plan.baseline import Baseline
from explorer.plan.plan import Plan, Request
from explorer.plan.summary import rates
from explorer.plan.summary.batch import batch_text
from explorer.plan.summary.experts import expert_axes
from explorer.plan.summary.sentence import sentence
from explorer.plan.summary.verdict import error_of, verdict
from explorer.plan.summary.verdict import percent as percent
from explorer.units import format_bytes, format_time


class Figure(NamedTuple):
    """One headline number, as text."""

    label: str
    value: str
    detail: str


def figures(plan: Plan) -> list[Figure]:
    budget = format_bytes(plan.memory_budget)
    exposed = plan.exposed_comm_time / (plan.step_time or 1)
    fullest = ", on the fullest rank" if plan.pipeline else ""
    shown = [
        Figure("Step time", format_time(plan.step_time), error_text(plan)),
        Figure("Peak memory", format_bytes(plan.peak_memory), f"of a budget of {budget} per GPU{fullest}"),
        *_device_figures(plan),
        *_host_figures(plan),
        Figure("Exposed communication", format_time(plan.exposed_comm_time), f"{percent(exposed)} of the step"),
    ]
    if plan.pipeline:
        shown.append(
            Figure("Pipeline bubble", format_time(plan.bubble * plan.step_time), f"{percent(plan.bubble)} of the step")
        )
    unit, count = ("tokens", tokens) if (tokens := rates.tokens(plan)) else ("samples", rates.samples(plan))
    if count and plan.step_time:
        shown.append(Figure("Throughput", _rate(count / plan.step_time), f"{unit} a second, {count:,} a step"))
    if mfu := rates.mfu(plan):
        counted = " without fp8" * bool(plan.settings.fp8_layers) + ", for active weights" * bool(plan.graph.routes)
        shown.append(Figure("MFU", percent(mfu), f"of the dense peak{counted}"))
    return shown


def _device_figures(plan: Plan) -> list[Figure]:
    """A CPU has neither a caching allocator nor a context."""
    if (gpu := plan.cluster.gpu).synchronous:
        return []
    share = f"{'over' if plan.device_memory > gpu.memory else 'of'} the GPU's {format_bytes(gpu.memory)}"
    detail = f"{share}; the allocator reserves {format_bytes(plan.reserved_memory)}"
    return [Figure("Device memory", format_bytes(plan.device_memory), detail)]


def _host_figures(plan: Plan) -> list[Figure]:
    if not plan.settings.offload:
        return []
    have = plan.cluster.host_memory
    detail = "on each node" + (f", of its {format_bytes(have)}" if have else "")
    return [Figure("Host memory", format_bytes(plan.host_memory), detail)]


def error_text(*plans: Plan) -> str:
    fewest = min(len(plan.similar_runs) for plan in plans)
    basis = f"on {fewest} published run{'s' * (fewest > 1)} like it" if fewest else "assumed: no such work was measured"
    return f"typical error {error_of(*plans)}" + (f", {basis}" if len(plans) == 1 or not fewest else "")


def _rate(rate: float) -> str:
    if rate >= 1e6:
        return f"{rate / 1e6:,.{2 if rate < 1e7 else 1}f} M"
    return f"{rate:,.{0 if rate >= 100 else 2}f}"


def assumptions(plan: Plan) -> str:
    """The step's settings, and how the plan was found."""
    parts = [step_settings(plan)]
    if plan.request.target == "fsdp2":
        parts.append("stock PyTorch only")
    if plan.gap is None:
        parts.append(f"priced as {recipe_name(plan.request)}")
    elif plan.request.target != "fsdp2":
        parts.append(f"solver gap {plan.gap:.1%}{' within a stage' if plan.pipeline else ''}")
    elif plan.gap >= 5e-4:
        parts.append(f"more memory could save {percent(plan.gap)} of the step")
    return ", ".join(parts)


def step_settings(plan: Plan) -> str:
    graph, settings = plan.graph, plan.settings
    stored = graph.weight_formats
    matmuls = sorted({node.dtype for node in graph.nodes if node.op == ops.MATMUL or node.op in ops.CONVOLUTIONS})
    parts = [
        f"{what} in {' and '.join(dtypes)}" for what, dtypes in (("weights", stored), ("matmuls", matmuls)) if dtypes
    ]
    parts.append(f"tf32 {'on' if settings.tf32 else 'off'}")
    if count := len(settings.fp8_layers):
        parts.append(f"fp8 in {count:,} linear layer{'s' * (count > 1)}")
    parts.append(f"optimizer {settings.optimizer}" if graph.training else "forward only")
    if graph.training and settings.optimizer == "muon":
        parts[-1] += " for hidden matrices and adamw for the rest"
    if graph.training and settings.ema:
        parts.append("a moving average of the weights")
    if settings.offload:
        parts.append("offloaded to the host")
    if settings.reduce_dtype:
        parts.append(f"gradients reduced in {settings.reduce_dtype}")
    if expert_axes(plan):
        parts.append(f"expert imbalance {settings.expert_imbalance:g} assumed (the fullest GPU's tokens over the mean)")
    if lengths := {node.args["document_length"] for node in graph.nodes if "documents" in node.args}:
        parts.append(f"packed documents of {max(lengths):,} tokens")
    if settings.compile:
        parts.append("compiled")
    return ", ".join(parts)


def recipe_name(priced: Request | Baseline) -> str:
    how = priced.recompute
    return str(priced.recipe) + (f" with {how} recomputation" if how in ("selective", "full") else "")


def title(plan: Plan) -> str:
    return f"{plan.graph.name} on {plan.cluster}"


def headline_text(plan: Plan, baselines: Sequence[Baseline]) -> str:
    lines = [title(plan), sentence(plan), verdict(plan, baselines), f"Batch: {batch_text(plan)}"]
    lines = [*filter(None, lines), "Predicted, not measured:"]
    lines += [f"  {figure.label:<22} {figure.value} ({figure.detail})" for figure in figures(plan)]
    return "\n".join([*lines, f"Settings: {assumptions(plan)}", *(f"Note: {note}" for note in plan.notes)])
