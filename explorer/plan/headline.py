"""A plan in the field's words, derived from its program."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from explorer.graph import ops
from explorer.schedule.program import Compute
from explorer.sharding.layout import Layout
from explorer.units import format_bytes, format_time

if TYPE_CHECKING:
    from explorer.plan.plan import Plan

_WORTH_SAYING = 0.1  # of the weights


class Figure(NamedTuple):
    label: str
    value: str
    detail: str


def sentence(plan: "Plan") -> str:
    graph, program, names = plan.graph, plan.program, plan.cluster.axis_names
    weights = {graph.nodes[parameter.node].outputs[0]: parameter.node for parameter in graph.parameters.values()}
    batches = {graph.nodes[i.node].shape[i.batch_dim] for i in graph.inputs.values() if i.batch_dim is not None}
    # For each axis, the weights that are stored split; that are used split; and that are used whole, on a split batch
    # or on a split sequence.
    stored: Counter[int] = Counter()
    tensor: Counter[int] = Counter()
    data: Counter[int] = Counter()
    sequence: Counter[int] = Counter()
    for value, node in weights.items():
        stored.update(dict.fromkeys(_split_axes(plan.layout(node)), value.numel))
    uses = 0
    for run in (instruction for instruction in program.forward if isinstance(instruction, Compute)):
        for value, buffer in zip(graph.nodes[run.node].inputs, run.inputs, strict=True):
            if value in weights:
                uses += value.numel
                split = _split_axes(program.buffers[buffer].layout)
                tensor.update(dict.fromkeys(split, value.numel))
                shape = graph.nodes[run.node].shape
                for size, axes in zip(shape, program.buffers[run.outputs[0]].layout.dims, strict=True):
                    kind = data if size in batches or len(shape) < 3 else sequence
                    kind.update(dict.fromkeys(set(axes) - split, value.numel))

    def clause(what: str, sizes: Counter[int], whole: int) -> list[str]:
        by_share: dict[str, list[str]] = {}
        for axis, size in sorted(sizes.items()):
            if (share := size / whole) >= _WORTH_SAYING:
                how_much = "" if share > 1 - _WORTH_SAYING else f" ({share:.0%} of the weights)"
                by_share.setdefault(how_much, []).append(names[axis])
        where = " and ".join(f"over {' and '.join(axes)}{share}" for share, axes in by_share.items())
        return [f"{what} {where}"] if where else []

    parts = clause("data parallel", data, uses) + clause("sequence split", sequence, uses)
    parts += clause("tensor parallel", tensor, uses)
    # Tensor parallelism already says that its weights are split.
    sharded = Counter({axis: size for axis, size in stored.items() if tensor[axis] <= (1 - _WORTH_SAYING) * uses})
    parts += clause("weights sharded", sharded, graph.n_parameters)
    if not clause("", stored, graph.n_parameters):
        parts.append("weights replicated")
    if again := sum(t.time for i in program.backward if isinstance(i, Compute) and i.recomputed for t in i.tasks):
        share = again / sum(t.time for i in program.forward if isinstance(i, Compute) for t in i.tasks)
        parts.append(f"{f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the forward recomputed")
    text = ", ".join(parts)
    return f"{text[:1].upper()}{text[1:]}."


def _split_axes(layout: Layout) -> set[int]:
    return {axis for axes in layout.dims for axis in axes}


def figures(plan: "Plan") -> list[Figure]:
    found = [
        Figure("Step time", format_time(plan.step_time), f"{format_time(plan.compute_time)} of compute"),
        Figure(
            "Peak memory", format_bytes(plan.peak_memory), f"of a budget of {format_bytes(plan.memory_budget)} per GPU"
        ),
        Figure(
            "Exposed communication",
            format_time(plan.exposed_comm_time),
            f"{plan.exposed_comm_time / (plan.step_time or 1):.0%} of the step",
        ),
    ]
    for given in plan.graph.inputs.values():
        if given.batch_dim is not None and plan.step_time:
            samples = plan.graph.nodes[given.node].shape[given.batch_dim] * plan.settings.grad_accum
            rate = samples / plan.step_time
            return [
                *found,
                Figure("Throughput", f"{rate:,.{0 if rate >= 100 else 2}f}", f"samples a second, {samples:,} a step"),
            ]
    return found


def assumptions(plan: "Plan") -> str:
    graph, settings = plan.graph, plan.settings
    stored = sorted({parameter.dtype for parameter in graph.parameters.values()})
    matmuls = sorted({node.dtype for node in graph.nodes if node.op == ops.MATMUL or node.op in ops.CONVOLUTIONS})
    parts = [
        f"{what} in {' and '.join(dtypes)}" for what, dtypes in (("weights", stored), ("matmuls", matmuls)) if dtypes
    ]
    parts.append(f"tf32 {'on' if settings.tf32 else 'off'}")
    parts.append(f"optimizer {settings.optimizer}" if graph.training else "forward only")
    if settings.reduce_dtype:
        parts.append(f"gradients reduced in {settings.reduce_dtype}")
    if settings.grad_accum > 1:
        parts.append(f"{settings.grad_accum} micro-steps")
    parts.append(f"recipe {plan.request.recipe}" if plan.gap is None else f"solver gap {plan.gap:.1%}")
    return ", ".join(parts)


def title(plan: "Plan") -> str:
    return f"{plan.graph.name} on {plan.cluster}"


def headline_text(plan: "Plan") -> str:
    lines = [title(plan), sentence(plan), "Predicted, not measured:"]
    lines += [f"  {figure.label:<22} {figure.value} ({figure.detail})" for figure in figures(plan)]
    return "\n".join([*lines, f"Settings: {assumptions(plan)}", *(f"Note: {note}" for note in plan.notes)])
