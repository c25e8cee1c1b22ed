"""One case of the self-test, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from explorer.hardware import Cluster
from explorer.pipeline.options import Pipeline
from explorer.plan.recipe import Recipe
from explorer.program.settings import StepSettings
from explorer.runtime.collectives.communication import Communication
from explorer.selftest.models import Subject


class Finding(NamedTuple):
    """A row of the table. `passed` is None where nothing was judged."""

    name: str
    passed: bool | None
    text: str


@dataclass(frozen=True)
class Case:
    """A model, a way to shard it, and what to check.

    Attributes:
        check: Every rank calls it, and the first one's findings count.
        layout: A recipe, or the seed of a random strategy for each op. Those need every kind of conversion.
        dtype: The model's `compute_dtype`.
        needs_gpu: On CPU ranks it runs only if it is asked for by name.
        faked_ranks: One process plays the first of this many ranks. It is how one GPU can test the streams.
        pipeline: With cuts enough for two stages on each rank. `layout` is then a recipe.
    """

    name: str
    check: "Callable[[Case, Cluster, torch.device], list[Finding]]"
    model: Callable[[], Subject]
    layout: Recipe | str | int
    dtype: str | None = None
    settings: StepSettings = field(default_factory=StepSettings)
    recompute: str = "none"
    communication: Communication | None = None
    needs_gpu: bool = False
    faked_ranks: int = 0
    pipeline: Pipeline | None = None
