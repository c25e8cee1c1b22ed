"""A checkpoint, as the model that it is loaded into sees it."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.runtime.checkpoint.weights import Transforms, Wanted, Weights, matching
from explorer.training import adapters, plan_checks, ties
from explorer.training.extra_state import holders_of
from explorer.training.initializers import is_transformers
from explorer.training.module_copy import copy_modules, names_of, on_meta, place_of, state_of
from explorer.training.ranks import Ranks
from explorer.training.state import warn_once


def as_loaded(
    model: nn.Module,
    plan: Plan,
    ranks: Ranks,
    checkpoint: Any,
    transforms: Transforms | None,
    fresh: Sequence[str] | str,
) -> tuple[nn.Module, Plan, Weights | None]:
    """The model with the ties that its checkpoint leaves it, the plan for that, and the checkpoint's weights."""
    with ranks.together():
        if checkpoint is None and (transforms or fresh):
            raise ExplorerError("`transforms` and `fresh` say how to load a checkpoint. Pass checkpoint= too.")
        weights = None if checkpoint is None else _open(model, checkpoint, transforms, fresh)
        own = ties.planned_apart(model, plan.graph) if weights is None else ties.saved_apart(model, weights, ranks)
    apart = sorted(set().union(*ranks.gather(own)))
    with ranks.together():
        loose = [name for names in ties.config_ties(model).values() for name in names]
        model = ties.with_untied(model, apart)
        if apart and weights is not None:
            weights = _open(model, checkpoint, transforms, fresh)
        plan, changed = ties.with_ties_of(model, plan, loose)
        plan_checks.check_state(model, plan.graph)
    cautions = []
    if apart and weights is None:
        cautions.append(
            f"the config ties {', '.join(apart)}, but the plan is for a checkpoint that does not, so it is untied here "
            "too. Pass that as checkpoint=, or to train it tied, capture the model itself."
        )
    elif changed:
        name = changed[0]
        told = "was saved apart, and is tied in the plan" if name in apart else "is tied, but not in the plan"
        cautions.append(
            f"{name} {told}. It trains as it should, but the predicted time and memory are off by that weight. "
            "Solve again from capture_hf() of the checkpoint's folder, or capture() of the model with its weights."
        )
    warn_once(cautions, ranks)
    return model, plan, weights


def _open(model: nn.Module, checkpoint: Any, transforms: Transforms | None, fresh: Sequence[str] | str) -> Weights:
    inner: Any = model.get_base_model() if adapters.is_peft(model) else model  # type: ignore[operator]
    speller = copy_modules(inner, on_meta) if is_transformers(inner) else None
    never_saved = getattr(speller, "_keys_to_ignore_on_load_missing", None) or ()
    names, added = names_of(model), adapters.adapter_names(model)
    wanted, skipped = {}, set()
    for name, tensor in state_of(model).items():
        module, attribute = place_of(model, name)
        if attribute in module._non_persistent_buffers_set:
            skipped.add(name)
        optional = name in added or not (tensor.is_floating_point() or tensor.is_complex())
        is_fixed = not isinstance(tensor, nn.Parameter) or not (tensor.requires_grad or names[name][1:])
        optional |= is_fixed and any(re.search(pattern, name) for pattern in never_saved)
        wanted[name] = Wanted(tuple(tensor.shape), tensor.dtype, tuple(names[name][1:]), optional)
    for name, (_, aliases) in holders_of(model).items():
        wanted[name] = Wanted((), torch.uint8, aliases, optional=True)
    for glob in [fresh] if isinstance(fresh, str) else fresh:
        skipped.update(matching("fresh", glob, wanted))
    return Weights(checkpoint, wanted, transforms, speller, skipped)
