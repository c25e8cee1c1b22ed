"""One sentence that names a plan in the field's words, derived from its program."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from explorer.caches import cached
from explorer.plan.plan import Plan
from explorer.plan.summary.outline import outline_of
from explorer.plan.summary.roles import (
    CHEAP,
    DATA,
    REPLICATED,
    SEQUENCE,
    TENSOR,
    WeightUse,
    anatomy_of,
    split_axes,
    weight_uses,
)
from explorer.program.instructions import Compute

_WORTH_SAYING = 0.1  # of the weights, or of a part's
_MINOR_PART = 0.01  # of the weights


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


@cached()
def sentence(plan: Plan) -> str:
    uses = list(weight_uses(plan))
    clauses = [*_parallelism(plan, uses), _storage(plan, uses), *_recomputation(plan)]
    text = ", ".join(clauses) if plan.cluster.n_gpus > 1 else ", ".join(["one GPU", *_recomputation(plan)])
    return f"{text[:1].upper()}{text[1:]}."


def _over(plan: Plan, what: str, where: Mapping[int, str]) -> str:
    """Axes of which the same is said are said together."""
    axes = defaultdict(list)
    for axis, text in sorted(where.items(), key=lambda item: (bool(item[1]), item[0])):
        axes[text].append(plan.cluster.axis_names[axis])
    first, *others = (f"over {listed(names)}{text}" for text, names in axes.items())
    return f"{what} {first}" + (f" (and {' and '.join(others)})" if others else "")


def _parallelism(plan: Plan, uses: list[WeightUse]) -> list[str]:
    parts = anatomy_of(plan.graph).parts
    uses = [use for use in uses if use.node.id in parts] or uses
    by_part: dict[str, list[WeightUse]] = defaultdict(list)
    for use in uses:
        by_part[parts.get(use.node.id, "the layers")].append(use)
    whole = sum(use.size for use in uses)
    by_part = {part: in_part for part, in_part in by_part.items() if sum(u.size for u in in_part) > _MINOR_PART * whole}
    clauses = []
    for role in (DATA, SEQUENCE, TENSOR, REPLICATED):
        where = {}
        for axis in (axis for axis, size in enumerate(plan.cluster.shape) if size > 1):
            shares = {part: _share(in_part, axis, role) for part, in_part in by_part.items()}
            named = {part: share for part, share in shares.items() if share >= _WORTH_SAYING}
            if not named or (role == REPLICATED and _share(uses, axis, role) < 0.5):
                continue
            # Data parallelism is the rule, and the other clauses give its exceptions.
            if min(shares.values()) > 1 - _WORTH_SAYING or (role == DATA and _share(uses, axis, role) > 0.5):
                where[axis] = ""
            elif len(shares) == 1:
                where[axis] = f" in {sum(use.roles[axis] == role for use in uses)} of {len(uses)} layers"
            else:
                where[axis] = f" in {listed(p if s > 1 - _WORTH_SAYING else f'part of {p}' for p, s in named.items())}"
        if where:
            clauses.append(_over(plan, "compute repeated" if role == REPLICATED else role, where))
    return clauses


def _share(uses: list[WeightUse], axis: int, role: str) -> float:
    return sum(use.size for use in uses if use.roles[axis] == role) / (sum(use.size for use in uses) or 1)


def _storage(plan: Plan, uses: list[WeightUse]) -> str:
    """Tensor parallelism already says that its weights are split, so this is about those that are gathered."""
    graph = plan.graph
    in_place = {(use.parameter.id, axis) for use in uses for axis, role in enumerate(use.roles) if role == TENSOR}
    gathered: Counter[int] = Counter()
    others: Counter[int] = Counter()
    for parameter in graph.parameters.values():
        size, stored = graph.nodes[parameter.node].outputs[0].numel, split_axes(plan.layout(parameter.node))
        for axis, ranks in enumerate(plan.cluster.shape):
            if ranks > 1 and (parameter.node, axis) not in in_place:
                others[axis] += size
                gathered[axis] += size if axis in stored else 0
    if not (whole := graph.n_parameters):
        return "no weights"
    where = {
        axis: "" if size > (1 - _WORTH_SAYING) * others[axis] else f" for {size / whole:.0%} of them"
        for axis, size in gathered.items()
        if size >= _WORTH_SAYING * whole
    }
    if where:
        return _over(plan, "weights sharded", where)
    copies = [axis for axis, size in others.items() if size > whole / 2]
    if len(copies) == sum(ranks > 1 for ranks in plan.cluster.shape):
        return "weights replicated"
    return _over(plan, "weights replicated", dict.fromkeys(copies, "")) if copies else "no weights gathered"


def _recomputation(plan: Plan) -> list[str]:
    graph, program = plan.graph, plan.program
    recomputed = [run for run in program.backward if isinstance(run, Compute) and run.recomputed and run.tasks]
    if not recomputed:
        return []
    share = _time(recomputed) / (_time(run for run in program.forward if isinstance(run, Compute)) or 1)
    cost = f"{f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the forward"
    outline, parts = outline_of(graph), anatomy_of(graph).parts

    def by_block(runs: Iterable[object]) -> dict[str, dict[str, float]]:
        times: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for run in runs:
            if isinstance(run, Compute) and (block := outline.block_of(graph.nodes[run.node].module)):
                times[parts.get(run.node, CHEAP)][block] += _time([run])
        return times

    forward, repeats = by_block(program.forward), {}
    for part, times in by_block(recomputed).items():
        whole = sum(times.values()) > (1 - _WORTH_SAYING) * sum(forward[part][block] for block in times)
        repeats[part if whole or part == CHEAP else f"part of {part}"] = times
    if not repeats:
        return [f"{cost} recomputed"]
    # The cheap ops between costly ones go without saying.
    if len(repeats.get(CHEAP, ())) <= max(
        (len(in_blocks) for part, in_blocks in repeats.items() if part != CHEAP), default=0
    ):
        repeats.pop(CHEAP, None)
    blocks = sum(len(branch.paths) for branch in outline.root.walk() if branch.block is branch)
    by_count = defaultdict(list)
    for part, found_in in sorted(repeats.items(), key=lambda item: (item[0] == CHEAP, -len(item[1]))):
        by_count[len(found_in)].append(part)
    (count, first), *rest = by_count.items()
    where = f"{count} of {blocks}" if count < blocks else "both" if blocks == 2 else f"all {blocks}"
    clauses = [f"{listed(first)} recomputed in {where} blocks"]
    clauses += [f"{listed(names)} in {'all' if count == blocks else count}" for count, names in rest]
    return [f"{listed(clauses)} ({cost})"]


def _time(runs: Iterable[Compute]) -> float:
    return sum(task.time for run in runs for task in run.tasks)
