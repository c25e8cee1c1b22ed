"""What a plan gains on the recipes, and which predictions are too close to tell apart."""

from collections.abc import Sequence

from explorer.plan.baseline import Baseline
from explorer.plan.plan import Plan
from explorer.plan.summary.nearest import nearest_of
from explorer.plan.summary.sentence import differences
from explorer.units import format_bytes, format_time

PLAIN_RECIPES = ("ddp", "fsdp", "hsdp", "zero1", "zero2")
_SAME = 5e-4  # of a step: it would print as 0.0%


def percent(share: float) -> str:
    return f"{share:.{0 if abs(share) >= 0.1 else 1}%}"


def error_of(*plans: Plan) -> str:
    """The largest of their typical errors. For work unlike the measured steps, that is only a floor."""
    fitted = all(plan.similar_runs for plan in plans)
    return f"{max(plan.typical_error for plan in plans):.0%}{'' if fitted else ' or more'}"


def is_tie(value: float, reference: float, error: float) -> bool:
    return abs(value - reference) <= error * reference


def tied_with_fastest(plans: Sequence[Plan]) -> list[Plan]:
    """The fastest first."""
    ranked = sorted(plans, key=lambda plan: plan.step_time)
    return [
        p for p in ranked if is_tie(p.step_time, ranked[0].step_time, max(p.typical_error, ranked[0].typical_error))
    ]


def mesh_ties(plans: Sequence[Plan]) -> str:
    """A sentence on the meshes that are tied for the fastest, if some are."""
    if len(tied := tied_with_fastest(plans)) < 2:
        return ""
    meshes = (", ".join(f"{name}={size}" for name, size in plan.cluster.mesh.items()) for plan in tied)
    return f"Tied for the fastest, within the typical error of {error_of(*tied)}: {'; '.join(meshes)}."


def is_as_good(recipe: Baseline, plan: Plan) -> bool:
    """Whether it fits, and is faster than the plan or tied with it."""
    is_quick = recipe.step_time <= plan.step_time or is_tie(plan.step_time, recipe.step_time, plan.typical_error)
    return is_quick and recipe.fits(plan.memory_budget)


def is_compared(plan: Plan) -> bool:
    """False for a named recipe as it stands, for a pipeline, and where there was nothing to choose."""
    if plan.pipeline:
        return False
    if plan.cluster.n_gpus == 1:
        return plan.request.recompute == "auto" and _recomputes(plan)
    return plan.gap is not None or not isinstance(plan.request.recipe, str) or bool(plan.request.pins)


def verdict(plan: Plan, baselines: Sequence[Baseline]) -> str:
    """The plan against its nearest recipe, and if that falls short, against a plain one that does not.

    Each recipe's `baselines` go from the least recomputation to the most, and the first that fits counts.
    """
    if not is_compared(plan):
        return ""
    own = [recipe for recipe in baselines if recipe.recipe == nearest_of(plan).recipe]
    sentences = []
    if nearest := next((recipe for recipe in own if recipe.fits(plan.memory_budget)), None):
        sentences.append(_against(plan, nearest))
    elif any(recipe.peak_memory <= plan.memory_budget for recipe in own):
        sentences.append(f"{_named(plan, own[0])} does not fit the GPU, with the allocator's cache, CUDA and NCCL.")
    elif own:
        need = format_bytes(min(recipe.peak_memory for recipe in own), round_up=True)
        sentences.append(f"{_named(plan, own[0])} does not fit the budget: it needs at least {need}.")
    if not (nearest and is_as_good(nearest, plan)):
        if other := next(
            (recipe for recipe in baselines if recipe.recipe in PLAIN_RECIPES and is_as_good(recipe, plan)), None
        ):
            sentences.append(_against(plan, other))
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def _against(plan: Plan, recipe: Baseline) -> str:
    name, gain = _named(plan, recipe), 1 - plan.step_time / recipe.step_time if recipe.step_time else 0.0
    if abs(gain) < _SAME:
        return f"{name} is as good: its predicted step is the same."
    change = f"{percent(abs(gain))} {'less' if gain > 0 else 'more'} time"
    if is_tie(plan.step_time, recipe.step_time, plan.typical_error):
        return f"{name} is as good: the plan takes a predicted {change}, which is within the typical error."
    text = f"the plan takes a predicted {change} than {name} ({format_time(recipe.step_time)})"
    # These two use all axes alike, so nothing that the sentence has said explains the gain.
    is_plain = recipe.recipe in {"ddp", "fsdp"} & {nearest_of(plan).recipe}
    if gain > 0 and is_plain and not differences(plan) and not _recomputes(plan):
        text += ", by its own schedule and smaller changes of layout"
    return f"{text}."


def _recomputes(plan: Plan) -> bool:
    return any(node.recomputed for block in plan.decisions for node in block.nodes)


def _named(plan: Plan, recipe: Baseline) -> str:
    name = f"the {recipe.recipe} recipe" if plan.cluster.n_gpus > 1 else "plain PyTorch"
    return name + (f" with {recipe.recompute} recomputation" if recipe.recompute != "none" else "")
