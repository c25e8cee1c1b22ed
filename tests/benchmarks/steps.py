"""The published steps, each rebuilt and taken apart, so that a fit can try other constants without solving again."""

import sys
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

import pandas as pd

import explorer
from explorer.fsdp2.software import blocking_collectives
from explorer.graph import ops
from explorer.hardware.attention import choose_kernel, platform_of, rate_name
from explorer.hardware.catalogue import CATALOGUE, find_gpu
from explorer.hardware.compute import attention_rate
from explorer.hardware.fusion import fuse
from explorer.hardware.host import side_by_side
from explorer.hardware.work import attention_call
from explorer.program.decisions import by_node
from explorer.program.instructions import Compute, Convert
from explorer.program.pricing import Pricer
from tests.benchmarks import parallel_runs, published

OLDER, DENSE, MIXTURES = (
    "Steps in training_runs.csv and memory_runs.csv",
    "Dense steps in parallel_runs.csv",
    "Mixtures' steps",
)


def runs():
    """All of them, in common columns. Those that one commit of a source published for one GPU are a study."""
    older = pd.concat([published.table("training_runs"), published.table("memory_runs")], ignore_index=True)
    older = older.assign(group=OLDER, commit=older.source_commit.str[:9], live_gib=older.peak_active_gib)
    newer = published.table("parallel_runs")
    newer = newer.assign(
        group=newer.experts.isna().map({True: DENSE, False: MIXTURES}),
        commit=newer.source.str.extract(r"(?:@|message of )(\w{9})")[0],
        live_gib=newer.peak_gib.where(newer.peak_kind == "active"),
        n_gpus=newer.gpus,
    )
    rows = pd.concat([older, newer], ignore_index=True)
    rows = rows.assign(entry=[find_gpu(name).name for name in rows.gpu])
    # Nothing is fitted to a B200 under an unknown power limit, or to a run that its source calls faulty.
    remarks = rows.notes.fillna("") + rows.unknowns.fillna("")
    rows = rows.assign(is_apart=remarks.str.contains("power-limited|said to be limited|known slowness"))
    rows = rows.assign(study=rows.groupby(["commit", "entry"]).ngroup())
    return rows[["id", "group", "study", "entry", "is_apart", "n_gpus", "step_time_ms", "live_gib"]]


def rebuilt(name, catalogue=CATALOGUE):
    """A run's plan, and how many times a step runs that."""
    for row in parallel_runs.rows_in(published.FOLDER / "parallel_runs.csv"):
        if row.cells["id"] == name:
            return parallel_runs.rebuild(row, catalogue[find_gpu(row.cells["gpu"]).name]), row.flushes
    older = pd.concat([published.table("training_runs"), published.table("memory_runs")])
    return published.rebuild(next(older[older.id == name].itertuples()), catalogue), 1


def _taken_apart(catalogue, name):
    print(f"rebuilding {name}", file=sys.stderr, flush=True)
    with warnings.catch_warnings(action="ignore"):
        plan, repeats = rebuilt(name, catalogue)
    stages, busy = plan.stage_plans, plan.step_time
    if plan.pipeline:  # the rank with the most work sets the pace
        times = [rank.busy for rank in plan.schedule.ranks]
        stages, busy = stages[times.index(max(times)) :: len(times)], max(times)
    return {
        "predicted": 1e3 * plan.step_time * repeats,
        "peak_gib": plan.peak_memory / 2**30,
        "traits": plan.traits,
        "gpu": plan.cluster.gpu,
        "parts": sum(map(_parts, stages), Counter()),
        "scale": 1e3 * repeats * plan.settings.grad_accum * plan.step_time / busy,
    }


def _parts(stage):
    """The seconds of one micro-step, by what sets them. `collectives` is a count."""
    graph, gpu, software, decided = stage.graph, stage.cluster.gpu, stage.settings.software, by_node(stage.decisions)

    def pricer(**constants):
        cluster = explorer.Cluster(replace(gpu, kernels=replace(gpu.kernels, **constants)), stage.cluster.mesh)
        return Pricer(graph, cluster, stage.settings, is_stock=True)

    plain, uncast, fast = pricer(host=0), pricer(host=0, fp8_casts=0), pricer(host=0, fp8_casts=0, fp8_tensorwise=1e9)
    parts = Counter(host=pricer().kernels.wait.issuing, collectives=len(blocking_collectives(stage.program)))
    for item in stage.program.forward + stage.program.backward:
        if isinstance(item, Compute) and item.tasks:
            node, strategy = graph.nodes[item.node], decided[item.node].strategy
            whole, bare, rest = (
                sum(task.time for task in each.node(node, strategy) if not task.link) for each in (plain, uncast, fast)
            )
            kind = "matmul" if node.op in ops.CONTRACTIONS - {ops.EMBEDDING, ops.EMBEDDING_BACKWARD} else "stream"
            if stage.settings.compile and node.id in fuse(graph):
                kind = "compiled"
            if node.op in ops.ATTENTIONS:
                call = attention_call(node, node.packed_shapes[0], software.attention)
                kind = f"attention {rate_name(choose_kernel(platform_of(gpu), call), call)}"
            parts.update({"casts": whole - bare, "tensorwise": bare - rest, "stream" if rest < bare else kind: rest})
            parts["links"] += sum(task.time for task in item.tasks if task.link)
        elif isinstance(item, Convert):
            tasks = [task for task in item.tasks if not task.once]
            parts["stream"] += sum(task.time for task in tasks if task.kind == "copy")
            parts["links"] += sum(task.time + task.hidden for task in tasks if task.link and not item.background)
            parts["hidden"] += sum(task.hidden for task in tasks)
    return parts


def steps(catalogue=CATALOGUE, rows=None):
    """Every published run, with the parts of its prediction. This takes minutes."""
    rows = runs() if rows is None else rows
    found = parallel_runs.in_parallel(partial(_taken_apart, catalogue), rows.id)
    return rows.join(pd.DataFrame(found, index=rows.index))


def _micro_step(parts, old, new):
    """Each part scales with the rate that bounds it."""
    was, now = old.kernels, new.kernels
    clock = was.clock / now.clock
    matmuls = parts["matmul"] + parts["tensorwise"] * was.fp8_tensorwise / now.fp8_tensorwise
    device = matmuls * clock * was.sustained / now.sustained
    device += parts["stream"] + parts["compiled"] * was.compiled_efficiency / now.compiled_efficiency
    device += parts["casts"] * now.fp8_casts / was.fp8_casts
    device += parts["links"] - parts["hidden"] * new.links.overlap / old.links.overlap
    for name, time in parts.items():
        if name.startswith("attention"):
            rates = (attention_rate(gpu, name.split()[1]).forward for gpu in (old, new))
            device += time * clock * next(rates) / next(rates)
    return side_by_side(parts["host"] * now.host / was.host + parts["collectives"] * now.host_collective, device)


def step_times(rows, catalogue):
    """The rebuilt steps under other constants, in milliseconds and to first order."""
    return [
        row.predicted + row.scale * (after - before)
        for row in rows.itertuples()
        for after, before in [(_micro_step(row.parts, row.gpu, gpu) for gpu in (catalogue[row.entry], row.gpu))]
    ]
