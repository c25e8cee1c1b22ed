"""A plan as pandas frames."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from explorer.frames import data_frame
from explorer.graph import ops
from explorer.plan.plan import Plan
from explorer.plan.summary.batch import samples_in
from explorer.plan.summary.roles import node_layouts
from explorer.program.instructions import MEMORY_KINDS, Compute, Convert, Wait
from explorer.sharding.routed import fullest_shape

_COLLECTIVE_COLUMNS = (
    "kind axes bytes time exposed_before exposed limited_by moves start phase tensor node tensors calls".split()
)


def node_table(plan: Plan) -> pd.DataFrame:
    """`time` is the node's own kernel, casts and copies; a parameter's is its optimizer step."""
    layouts, names = node_layouts(plan), plan.cluster.axis_names
    times: dict[tuple[int, str], float] = defaultdict(float)
    collectives: dict[int, dict[str, None]] = defaultdict(dict)
    for event in plan.simulation.events:
        at, task = event.instruction.node, event.task
        if task.link:
            times[at, "comm_time"] += task.time + task.hidden
            times[at, "exposed_comm_time"] += event.exposed
            label = f"{task.kind}({', '.join(names[axis] for axis in task.axes)})" if task.axes else task.kind
            collectives[at][label] = None
            for subject in plan.subjects(event):
                if subject.op == "parameter":
                    collectives[subject.id][label] = None
        else:
            recomputed = isinstance(event.instruction, Compute) and event.instruction.recomputed
            times[at, "recompute_time" if recomputed else "time"] += task.time
    rows = []
    for node in plan.graph.nodes:
        layout = layouts[node.id]
        rows.append(
            {
                "name": node.name,
                "op": node.op,
                "phase": node.phase,
                "module": node.module,
                "source": node.source,
                "shape": node.shape,
                "local_shape": fullest_shape(node.value, layout, plan.cluster.shape, plan.settings.expert_imbalance),
                "dtype": plan.graph.parameters[node.name].dtype if node.op == "parameter" else node.dtype,
                "placement": layout.placements(names),
                **{
                    key: times.get((node.id, key), 0.0)
                    for key in ("time", "recompute_time", "comm_time", "exposed_comm_time")
                },
                "collectives": ", ".join(collectives.get(node.id, ())),
            }
        )
    return data_frame(rows)


def collective_table(plan: Plan) -> pd.DataFrame:
    """`exposed_before` is what a blocking call would expose. `moves` is how many ops run between its start and wait."""
    graph, program = plan.graph, plan.program
    moves: dict[int, int] = {}
    for instructions in program.sections.values():
        count = 0
        for instruction in instructions:
            if isinstance(instruction, Convert) and instruction.background:
                moves[instruction.target] = -count
            elif isinstance(instruction, Wait):
                moves[instruction.buffer] += count
            count += isinstance(instruction, Compute) and graph.nodes[instruction.node].op not in ops.VIEWS
    rows = []
    for event in plan.simulation.events:
        if (task := event.task).link:
            convert = event.instruction if isinstance(event.instruction, Convert) else None
            moved = moves.get(convert.target, 0) if convert else 0
            limit = "hidden" if not event.exposed else convert.limit if convert else "dependency"
            axes = tuple(plan.cluster.axis_names[axis] for axis in task.axes)
            rows.append(
                (
                    task.kind,
                    axes,
                    task.nbytes,
                    task.time + task.hidden,
                    task.time + task.hidden,
                    event.exposed,
                    limit,
                    moved,
                    event.start,
                    event.section,
                    plan.subject(event).name,
                    graph.nodes[event.instruction.node].name,
                    len(convert.parts) if convert else 1,
                    1 if task.once or event.section == "optimizer" else plan.settings.grad_accum,
                )
            )
    return data_frame(rows, columns=_COLLECTIVE_COLUMNS)


def memory_table(plan: Plan) -> pd.DataFrame:
    rows = [(time, *sizes, sum(sizes)) for time, sizes in plan.simulation.memory]
    return data_frame(rows, columns=["time", *MEMORY_KINDS, "total"])


def sweep_table(plans: Sequence[Plan]) -> pd.DataFrame:
    figures = ("memory_budget", "peak_memory", "step_time", "exposed_comm_time", "gap")
    table = data_frame([{"mesh": p.cluster.mesh} | {name: getattr(p, name) for name in figures} for p in plans])
    if not any(plan.pipeline for plan in plans):
        return table
    return table.assign(
        schedule=[plan.pipeline.schedule if plan.pipeline else "" for plan in plans],
        bubble=[plan.bubble for plan in plans],
        batch_size=[samples_in(plan.graph) for plan in plans],
        grad_accum=[plan.settings.grad_accum for plan in plans],
    )
