"""What changes from one plan to another, and what each change gains."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from explorer import deferred
from explorer.errors import ExplorerError
from explorer.frames import data_frame
from explorer.graph.heads import chunkable_heads
from explorer.plan.baseline import Baseline, Change
from explorer.plan.plan import Plan
from explorer.plan.summary.choices import Aspect, ModuleChoice, choices
from explorer.plan.summary.outline import Branch, outline_of
from explorer.plan.summary.stages import SCHEDULE_NAMES
from explorer.plan.summary.verdict import error_of, is_tie, percent
from explorer.units import format_bytes, format_time

if TYPE_CHECKING:
    import pandas as pd

_ABSENT = ModuleChoice(frozenset(), "", 0.0)
_MOST_NAMED = 4


@dataclass(frozen=True, repr=False)
class Diff:
    """What changes from one plan to another.

    `changes` has the largest gain first, and their gains add up to `gain`. It is false where there are none.

    A gain is the predicted time of the modules that changed. A change made alone may gain more or less, or not fit.
    Other GPUs or settings are one change, which gains what they do with the first plan's layout.

    In a pipeline, a module's time is a mean over the ranks, and the bubble is a change of its own. From a pipeline to
    other GPUs or settings, one change has the whole difference.
    """

    before: Plan
    after: Plan
    changes: tuple[Change, ...]

    @property
    def gain(self) -> float:
        return self.before.step_time - self.after.step_time

    @property
    def typical_error(self) -> float:
        return max(self.before.typical_error, self.after.typical_error)

    @property
    def within_error(self) -> bool:
        return is_tie(self.after.step_time, self.before.step_time, self.typical_error)

    @property
    def summary(self) -> str:
        return summary_of(self.before, self.after, self.changes, self.typical_error)

    def table(self) -> "pd.DataFrame":
        return data_frame(self.changes, columns=list(Change._fields))

    def __len__(self) -> int:
        return len(self.changes)

    def __repr__(self) -> str:
        lines = [f"  {saving(c.gain):<16} {c.what} of {c.where}: {c.how}" for c in self.changes]
        return "\n".join([self.summary, *lines])

    def _repr_html_(self) -> str:
        return deferred.styled(deferred.changes_html(self.summary, self.changes))


def summary_of(before: Plan | Baseline, after: Plan | Baseline, changes: Sequence[Change], typical_error: float) -> str:
    if not changes:
        return f"No changes. Predicted: {format_time(after.step_time)} in {format_bytes(after.peak_memory)}."
    gain = before.step_time - after.step_time
    text = (
        f"Predicted step time {format_time(before.step_time)} → {format_time(after.step_time)} "
        f"({percent(abs(gain) / (before.step_time or 1))} {'less' if gain >= 0 else 'more'}), "
        f"peak memory {format_bytes(before.peak_memory)} → {format_bytes(after.peak_memory)}."
    )
    if is_tie(after.step_time, before.step_time, typical_error):
        error = error_of(*(each for each in (before, after) if isinstance(each, Plan)))
        text += f" The difference is within the typical error of {error}, so measure both."
    return text


def saving(gain: float) -> str:
    return f"{'saves' if gain > 0 else 'costs'} {format_time(abs(gain))}" if abs(gain) >= 5e-8 else "no time"


def diff(plan: Plan, other: Plan) -> Diff:
    """Other hardware or settings are charged what they do to the first plan's layout, and the layout only the rest."""
    if not isinstance(other, Plan):
        raise ExplorerError(f"diff() takes another plan, from solve() or load(), not {type(other).__name__}.")
    moved = _on_hardware_of(other, plan)
    changes, rest = _by_module(moved or plan, other)
    if moved is None:  # nothing tells the layout's part from that of the job
        modules = tuple(dict.fromkeys(module for change in changes for module in change.modules))
        whole = _settings_change(plan, other, plan.step_time - other.step_time)
        if plan.pipeline != other.pipeline:
            old, new = _pipeline(plan, other), _pipeline(other, plan)
            whole = whole._replace(before=f"{whole.before}, {old}", after=f"{whole.after}, {new}")
        changes = [whole._replace(after=whole.after + ", and another layout" * bool(modules), modules=modules)]
        return Diff(plan, other, tuple(changes))
    if plan.pipeline or other.pipeline:
        changes += _pipeline_changes(moved, other)
        rest = moved.step_time - other.step_time - sum(change.gain for change in changes)
    if moved is not plan and not changes:
        changes, rest = [_settings_change(plan, other, plan.step_time - other.step_time)], 0.0
    elif moved is not plan:
        changes.append(_settings_change(plan, moved, plan.step_time - moved.step_time))
    if abs(rest) > 1e-6 * plan.step_time and _mesh(plan) == _mesh(other):
        text = "the same layouts, with other buckets, overlap or neighbours"
        changes.append(Change("schedule", "the rest", text, text, rest))
    elif _mesh(plan) != _mesh(other):
        changes.append(Change("settings", "the rest", _mesh(plan), _mesh(other), rest))
    return Diff(plan, other, tuple(sorted(changes, key=lambda change: -change.gain)))


def _on_hardware_of(other: Plan, plan: Plan) -> Plan | None:
    """`plan`'s own mesh and layout, with the GPUs and settings of `other`. None where that can't be priced."""
    if _job(plan) != _job(other):
        return None
    cluster = copy.copy(other.cluster)
    vars(cluster)["mesh"] = plan.cluster.mesh
    if (cluster, other.settings) == (plan.cluster, plan.settings):
        return plan
    with suppress(ImportError, ExplorerError):
        return deferred.reprice(plan, cluster, other.settings)
    return None


def _by_module(plan: Plan, other: Plan) -> tuple[list[Change], float]:
    """The changes of layout, and the gain of the modules that have none."""
    before, after = choices(plan), choices(other)
    groups: dict[tuple[Aspect, str, str], dict[str, float]] = defaultdict(dict)
    rest, of_loss = 0.0, _chunked_in_one(plan, other)
    losses = ["a chunked loss" if each.graph.unchunked else "all logits at once" for each in (plan, other)]
    for module, aspect in before | after:
        old, new = before.get((module, aspect), _ABSENT), after.get((module, aspect), _ABSENT)
        if module in of_loss and aspect != "weights":
            gains = groups["compute", losses[0], losses[1]]
            gains[module] = gains.get(module, 0.0) + old.time - new.time
        elif (old.facts, old.text) == (new.facts, new.text):
            rest += old.time - new.time
        else:
            texts = (old.text or "absent", new.text or "absent") if old.text != new.text else (_ALIKE[aspect],) * 2
            groups[aspect, *texts][module] = old.time - new.time
    changes = [
        Change(aspect, _where(list(gains), other), old, new, sum(gains.values()), tuple(gains))
        for (aspect, old, new), gains in groups.items()
    ]
    return changes, rest


def _chunked_in_one(plan: Plan, other: Plan) -> set[str]:
    """The modules of the heads and losses that only one plan chunks. Chunking moves a head's work into its loss."""
    captured = [each.graph.unchunked for each in (plan, other) if each.graph.unchunked]
    heads = chunkable_heads(captured[0]) if len(captured) == 1 else ()
    return {node.module for head in heads for node in (head.matmul, head.pick)}


# Where two choices differ only in what their words leave out.
_ALIKE = {
    "compute": "some tensors lie another way",
    "weights": "smaller weights lie another way",
    "recompute": "other ops are recomputed",
}


def _pipeline_changes(plan: Plan, other: Plan) -> list[Change]:
    """The change of the bubble, with the schedules and with the cuts that only one of them has."""
    old, new = (each.bubble * each.step_time for each in (plan, other))
    if plan.pipeline == other.pipeline and abs(old - new) <= 1e-6 * plan.step_time:
        return []
    texts = (
        _pipeline(own, rival) + f", with a bubble of {format_time(idle)}" * bool(own.pipeline)
        for own, rival, idle in ((plan, other, old), (other, plan, new))
    )
    return [Change("schedule", "the pipeline", next(texts), next(texts), old - new)]


def _pipeline(plan: Plan, other: Plan) -> str:
    if not (pipeline := plan.pipeline):
        return "no pipeline"
    text = f"{len(plan.stage_plans)} stages over {pipeline.axis}"
    text += f" under {SCHEDULE_NAMES[pipeline.schedule]}" * plan.graph.training
    if other.pipeline and (cuts := [cut for cut in pipeline.cuts or () if cut not in (other.pipeline.cuts or ())]):
        text += f", cut at {', '.join(cuts[:_MOST_NAMED])}" + ", …" * (len(cuts) > _MOST_NAMED)
    return text


def _mesh(plan: Plan) -> str:
    return f"the mesh {', '.join(f'{name}={size}' for name, size in plan.cluster.mesh.items())}"


def _job(plan: Plan) -> list[str]:
    graph = plan.graph
    inputs = ", ".join("×".join(map(str, graph.nodes[given.node].shape)) for given in graph.inputs.values())
    return [
        f"{graph.n_parameters:,} parameters",
        f"inputs {inputs}",
        f"weights in {' and '.join(graph.weight_formats)}",
        f"compute in {graph.call.compute_dtype or 'its own dtypes'}",
        "training" if graph.training else "forward only",
        f"{len((graph.unchunked or graph).nodes):,} nodes",
        f"{plan.cluster.n_gpus:,} GPU{'s' * (plan.cluster.n_gpus > 1)}",
    ]


def _settings_change(plan: Plan, other: Plan, gain: float) -> Change:
    has_network = any(each.cluster.n_gpus > each.cluster.gpus_per_node for each in (plan, other))

    def settings(each: Plan) -> list[str]:
        cluster = each.cluster
        return [
            each.graph.name,
            *_job(each),
            cluster.gpu.name,
            f"{cluster.gpus_per_node} GPUs a node",
            f"network {cluster.node_network * 8e-9:g} Gb/s" * has_network,
            f"link {(cluster.link or cluster.gpu.link) / 1e9:g} GB/s",
            *(f"{name}={value}" for name, value in (each.settings.options | cluster.host).items()),
        ]

    pairs = [(old, new) for old, new in zip(settings(plan), settings(other), strict=True) if old != new]
    old, new = map(", ".join, zip(*pairs or [("other rates for the same hardware",) * 2], strict=True))
    return Change("settings", "the step", old, new, gain)


def _where(modules: list[str], plan: Plan) -> str:
    """Repeats are named once with their number, and a module after its sibling by its own name."""
    outline = outline_of(plan.graph)
    counts: Counter[Branch | str] = Counter(outline.branch_of.get(module, module) for module in modules)
    if len(modules) <= _MOST_NAMED and all(modules) and not any(_is_whole(*pair) for pair in counts.items()):
        return ", ".join(modules)
    names, stem = [], ""
    for branch, count in counts.items():
        name = branch if isinstance(branch, str) else branch.name or "the model's own ops"
        if isinstance(branch, Branch) and len(branch.paths) > 1:
            name += f" ×{count}" if _is_whole(branch, count) else f" in {count} of {len(branch.paths)}"
        names.append(name.removeprefix(stem))
        block = None if isinstance(branch, str) else branch.block
        stem = f"{block.name}." if block else ""
    rest = len(names) - _MOST_NAMED
    return ", ".join(names) if rest < 2 else f"{', '.join(names[:_MOST_NAMED])} and {rest} more"


def _is_whole(branch: Branch | str, count: int) -> bool:
    """Whether these are all the repeats of a module."""
    return isinstance(branch, Branch) and count == len(branch.paths) > 1
