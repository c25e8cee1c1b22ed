"""The fastest recipe within a budget. Every candidate is priced as the program that stock PyTorch would run."""

import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from explorer.hardware import Cluster
from explorer.plan.recipe import Recipe
from explorer.schedule.pricing import StepSettings
from explorer.solver.recipes.candidates import (
    Saving,
    checkpoint_choices,
    layouts,
    least_state,
    variations,
    with_savings,
)
from explorer.solver.recipes.layers import Model

_MIXES = 2  # pairs of savings that are tried block by block
_MARGIN = 1.02  # other units or styles may make a layout this much faster than it first seems


class Priced(NamedTuple):
    recipe: Recipe
    time: float
    peak: int


class StockSearch:
    """One budget. `price` gives None for a recipe that does not apply."""

    def __init__(
        self,
        model: Model,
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

    @property
    def _to_beat(self) -> float:
        return self.best.time if self.best and self.best.peak <= self.budget else math.inf

    def _rank(self, found: Priced | None) -> tuple[float, float]:
        return (max(found.peak, self.budget), found.time) if found else (math.inf, math.inf)

    def price(self, recipe: Recipe, lean: Saving, fast: Saving | None = None, count: int = 0) -> Priced | None:
        if self.best and time.monotonic() >= self.deadline:
            return None
        found = self._price(with_savings(self.tree, recipe, lean, fast or lean, count))
        self.best = min(self.best, found, key=self._rank)
        self.least_time = min(self.least_time, found.time if found else math.inf)
        return found

    def run(self) -> None:
        """Every use of the axes first. Then other styles and units, on those that come close to the best."""
        states = {r: least_state(self.model, self.cluster, self.settings, r) for r in layouts(self.model, self.cluster)}
        roomy = [recipe for recipe, state in states.items() if state <= self.budget]
        starts = {recipe: self.price(recipe, self._savings(recipe)[0]) for recipe in roomy}
        order = sorted(states, key=lambda r: (found.time if (found := starts.get(r)) else math.inf, states[r]))
        results = {}
        for recipe in order:
            if states[recipe] <= self._rank(self.best)[0]:
                results[recipe] = self.fit(recipe)
        ranked = sorted(results, key=lambda recipe: self._rank(results[recipe]))
        for place, recipe in enumerate(ranked):
            start, result = starts.get(recipe), results[recipe]
            # Where nothing of a layout fits yet, a variation of it may.
            close = start and start.time < _MARGIN * self._to_beat
            if place == 0 or close or self._to_beat == math.inf:
                for aspect in ("styles", "units"):
                    tried = {other: self.fit(other) for other in variations(self.model, self.cluster, recipe, aspect)}
                    recipe, result = min([(recipe, result), *tried.items()], key=lambda pair: self._rank(pair[1]))

    def _savings(self, recipe: Recipe) -> list[Saving]:
        """From the fastest to the smallest, roughly."""
        choices = checkpoint_choices(self.tree, recipe, self.recompute)
        return [Saving(False, choices[0]), *(Saving(True, choice) for choice in choices)]

    def fit(self, recipe: Recipe, savings: list[Saving] | None = None) -> Priced | None:
        """The best that resharding and checkpoints make of one layout."""
        savings = savings or self._savings(recipe)
        tried: dict[Saving, Priced | None] = {}
        if least_state(self.model, self.cluster, self.settings, recipe) <= self.budget:
            first = tried[savings[0]] = self.price(recipe, savings[0])
            if first is None or first.peak <= self.budget or first.time >= self._to_beat:
                return first
        last = tried[savings[-1]] = self.price(recipe, savings[-1])
        if last is None:
            return None
        # On a large graph nothing else is much smaller than checkpoints on whole blocks.
        if last.peak <= 1.25 * self.budget or self.best is last:
            tried |= {saving: self.price(recipe, saving) for saving in savings[1:-1]}
        keeping, resharding = (tried.get(saving) for saving in (savings * 2)[:2])
        if savings[0].reshards is False and keeping and resharding and resharding.time > _MARGIN * keeping.time:
            others = [saving._replace(reshards=False) for saving in savings[2:]]
            tried |= {saving: self.price(recipe, saving) for saving in others}
        corners = {saving: found for saving, found in tried.items() if found}
        return min([*corners.values(), *self._mixes(recipe, corners)], key=self._rank)

    def _mixes(self, recipe: Recipe, corners: dict[Saving, Priced]) -> list[Priced]:
        """Between a saving that fits and a faster one that does not, time and memory are near linear in the blocks."""
        guesses = []
        for (lean, small), (fast, large) in itertools.permutations(corners.items(), 2):
            if small.peak <= self.budget < large.peak and large.time < small.time:
                share = (large.peak - self.budget) / (large.peak - small.peak)
                guesses.append((large.time + share * (small.time - large.time), lean, fast))
        found = []
        for guess, lean, fast in sorted(guesses, key=lambda item: item[0])[:_MIXES]:
            (low, over), (high, under) = (0, corners[fast]), (len(self.tree.repeats), corners[lean])
            while high - low > 1 and max(guess / _MARGIN, over.time) < self._to_beat:
                share = (over.peak - self.budget) / (over.peak - under.peak)
                count = min(max(low + math.ceil(share * (high - low)), low + 1), high - 1)
                if (mixed := self.price(recipe, lean, fast, count)) is None:
                    break
                found.append(mixed)
                if mixed.peak <= self.budget:
                    high, under = count, mixed
                else:
                    low, over = count, mixed
        return found
