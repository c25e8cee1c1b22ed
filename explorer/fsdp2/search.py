"""The fastest recipe within a budget. Every candidate is priced as the program that stock PyTorch would run."""

import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from explorer.fsdp2.candidates import (
    Saving,
    checkpoint_choices,
    layouts,
    least_state,
    variations,
    with_savings,
)
from explorer.fsdp2.structure import ModelStructure
from explorer.hardware import Cluster
from explorer.plan.recipe import Recipe
from explorer.program.settings import StepSettings

_MIXES = 2  # pairs of savings that are tried block by block
_MARGIN = 1.02  # other units or styles may make a layout this much faster than it first seems
_ROOM = 1.25  # or its peak this much smaller


class Priced(NamedTuple):
    """A recipe with its step time and peak memory."""

    recipe: Recipe
    time: float
    peak: int


def _outdoes(one: Priced | None, other: Priced | None) -> bool:
    return other is None or (one is not None and one.time <= other.time and one.peak <= other.peak)


class RecipeSearch:
    """The search among recipes. One budget. `price` gives None for a recipe that does not apply."""

    def __init__(
        self,
        model: ModelStructure,
        cluster: Cluster,
        settings: StepSettings,
        price: Callable[[Recipe], Priced | None],
        budget: int,
        recompute: str,
        deadline: float,
    ) -> None:
        self.model, self.cluster, self.settings, self.tree = model, cluster, settings, model.tree
        self.budget, self.recompute, self.deadline, self._price = budget, recompute, deadline, price
        self.best: Priced | None = None  # the fastest that fits, or else the smallest
        self.least_time = math.inf
        self._ends: dict[Recipe, tuple[Priced | None, Priced | None]] = {}  # with the least and the most savings

    @property
    def _to_beat(self) -> float:
        return self.best.time if self.best and self.best.peak <= self.budget else math.inf

    def _rank(self, priced: Priced | None) -> tuple[float, float]:
        return (max(priced.peak, self.budget), priced.time) if priced else (math.inf, math.inf)

    def price(self, recipe: Recipe, smaller: Saving, faster: Saving | None = None, count: int = 0) -> Priced | None:
        if self.best and time.monotonic() >= self.deadline:
            return None
        priced = self._price(with_savings(self.tree, recipe, smaller, faster or smaller, count))
        self.best = min(self.best, priced, key=self._rank)
        self.least_time = min(self.least_time, priced.time if priced else math.inf)
        return priced

    def run(self) -> None:
        """Every use of the axes first. Then other styles and units, on those that come close to the best."""
        problem = self.model, self.cluster, self.settings
        states = {recipe: least_state(*problem, recipe) for recipe in layouts(*problem)}
        roomy = [recipe for recipe, state in states.items() if state <= self.budget]
        starts = {recipe: self.price(recipe, self._savings(recipe)[0]) for recipe in roomy}
        order = sorted(states, key=lambda r: (priced.time if (priced := starts.get(r)) else math.inf, states[r]))
        results = {recipe: self.fit(recipe) for recipe in order if states[recipe] <= self._rank(self.best)[0]}
        for recipe, result in sorted(results.items(), key=lambda item: self._rank(item[1])):
            for aspect in ("styles", "units"):
                if result and self._is_close(result):
                    recipe, result = self._vary(recipe, result, aspect)

    def _is_close(self, priced: Priced) -> bool:
        return priced.peak <= _ROOM * self._rank(self.best)[0] and priced.time <= _MARGIN**2 * self._to_beat

    def _vary(self, recipe: Recipe, result: Priced, aspect: str) -> tuple[Recipe, Priced]:
        """A variation is first priced at the end of its savings that is nearer the budget, and dropped if no better."""
        end = 0 if (first := self._ends[recipe][0]) and first.peak <= self.budget else -1
        for other in variations(self.model, self.cluster, recipe, aspect):
            before, after = self._ends[recipe][end], self.price(other, self._savings(other)[end])
            if before and after and (after.time < before.time or (end and after.peak < before.peak)):
                if (priced := self.fit(other)) and self._rank(priced) < self._rank(result):
                    recipe, result = other, priced
        return recipe, result

    def _savings(self, recipe: Recipe) -> list[Saving]:
        """From the fastest to the smallest, roughly."""
        choices = checkpoint_choices(self.tree, recipe, self.recompute)
        return [Saving(False, choices[0]), *(Saving(True, choice) for choice in choices)]

    def fit(self, recipe: Recipe, savings: list[Saving] | None = None) -> Priced | None:
        """The best that resharding and checkpoints make of one layout."""
        savings = savings or self._savings(recipe)
        first = None
        if least_state(self.model, self.cluster, self.settings, recipe) <= self.budget:
            first = self.price(recipe, savings[0])
        if first and (first.peak <= self.budget or first.time >= self._to_beat):
            self._ends[recipe] = first, None
            return first
        last = self.price(recipe, savings[-1])
        outdone = any(all(map(_outdoes, ends, (first, last))) for r, ends in self._ends.items() if r != recipe)
        self._ends[recipe] = first, last
        # Nothing else is much smaller than checkpoints on whole blocks, and nothing between two ends is far from both.
        if last is None or outdone or last.peak > _ROOM * self._rank(self.best)[0]:
            return last
        tried = {saving: self.price(recipe, saving) for saving in savings}
        keeping, resharding = (tried.get(saving) for saving in (savings * 2)[:2])
        is_costly = keeping and resharding and resharding.time > _MARGIN * keeping.time
        replicates = math.prod(self.cluster.mesh[axis] for axis in recipe.replicate) == self.cluster.n_gpus
        if savings[0].reshards is False and (is_costly or replicates):
            others = [saving._replace(reshards=False) for saving in savings[2:]]
            tried |= {saving: self.price(recipe, saving) for saving in others}
        corners = {saving: priced for saving, priced in tried.items() if priced}
        return min([*corners.values(), *self._mixes(recipe, corners)], key=self._rank)

    def _mixes(self, recipe: Recipe, corners: dict[Saving, Priced]) -> list[Priced]:
        """Between a saving that fits and a faster one that does not, time and memory are near linear in the blocks."""
        guesses = []
        for (smaller, small), (faster, large) in itertools.permutations(corners.items(), 2):
            if small.peak <= self.budget < large.peak and large.time < small.time:
                share = (large.peak - self.budget) / (large.peak - small.peak)
                guesses.append((large.time + share * (small.time - large.time), smaller, faster))
        mixes = []
        for guess, smaller, faster in sorted(guesses, key=lambda item: item[0])[:_MIXES]:
            (low, over), (high, under) = (0, corners[faster]), (len(self.tree.repeats), corners[smaller])
            while high - low > 1 and max(guess / _MARGIN, over.time) < self._to_beat:
                share = (over.peak - self.budget) / (over.peak - under.peak)
                count = min(max(low + math.ceil(share * (high - low)), low + 1), high - 1)
                if (mixed := self.price(recipe, smaller, faster, count)) is None:
                    break
                mixes.append(mixed)
                if mixed.peak <= self.budget:
                    high, under = count, mixed
                else:
                    low, over = count, mixed
        return mixes
