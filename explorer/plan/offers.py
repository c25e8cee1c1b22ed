"""What one job would take on each of several clusters."""

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer import deferred
from explorer.frames import data_frame
from explorer.hardware import Cluster
from explorer.plan.plan import Plan
from explorer.plan.summary import rates
from explorer.plan.summary.batch import sample_size
from explorer.plan.summary.headline import step_settings
from explorer.plan.summary.sentence import listed
from explorer.plan.summary.stages import SCHEDULE_NAMES
from explorer.plan.summary.verdict import error_of, is_tie, percent
from explorer.units import format_bytes, format_time

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = (
    "step_time samples_per_second tokens_per_second mfu peak_memory headroom free_memory days gpu_hours cost".split()
)


@dataclass(frozen=True)
class Offer:
    """A cluster with its best plan, or the reason why it has none. `price` is for one GPU-hour."""

    cluster: Cluster
    plan: Plan | None
    reason: str
    price: float | None

    @property
    def name(self) -> str:
        cluster = self.cluster
        network = f", {cluster.node_network * 8e-9:g} Gb/s" if cluster.n_gpus > cluster.gpus_per_node else ""
        return f"{cluster.n_gpus} × {cluster.gpu.name}{network}"

    def per_step(self, measure: str) -> float | None:
        """A step's "step_time", "gpu_hours" or "cost", or None where that is unknown."""
        gpu_hours = self.cluster.n_gpus / 3600
        rate = {"step_time": 1, "gpu_hours": gpu_hours, "cost": self.price and self.price * gpu_hours}[measure]
        return self.plan.step_time * rate if self.plan and rate else None


# What may tell apart two offers of one name.
_DETAILS: tuple[Callable[[Offer], str], ...] = (
    lambda offer: f"{offer.cluster.gpus_per_node} a node",
    lambda offer: f"link {(offer.cluster.link or offer.cluster.gpu.link) / 1e9:g} GB/s",
    lambda offer: f"at {_price(offer.price)}" if offer.price else "no price",
)


@dataclass(frozen=True, eq=False, repr=False)
class ClusterComparison:
    """One job on several clusters.

    `offers` are in the order of the clusters. `tokens` or `samples` is the length of the whole run.
    """

    offers: tuple[Offer, ...]
    global_batch: int
    tokens: float | None = None
    samples: float | None = None

    @property
    def plans(self) -> list[Plan | None]:
        return [offer.plan for offer in self.offers]

    @property
    def names(self) -> list[str]:
        """A different one for each offer: its own, with what sets it apart from its namesakes, or else its number."""
        names = []
        for offer in self.offers:
            namesakes = [other for other in self.offers if other.name == offer.name]
            details = [detail(offer) for detail in _DETAILS if len(set(map(detail, namesakes))) > 1]
            names.append(", ".join([offer.name, *details]))
        counts = Counter(names)
        return [f"{name} (#{number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]

    @property
    def criterion(self) -> str:
        """What `chosen` is least in: "cost" if every cluster that fits has a price, and else "step_time"."""
        return "cost" if all(offer.price for offer in self.offers if offer.plan) else "step_time"

    @property
    def chosen(self) -> int | None:
        """The index of the cheapest offer, or of the fastest where a price is missing. None if none fits."""
        return next(iter(self.leaders(self.criterion)), None)

    def leaders(self, measure: str) -> list[int]:
        """The index of the offer with the least "step_time", "gpu_hours" or "cost", and then those tied with it.

        A tie is a difference within the typical error. Two offers of one cluster err alike, so they tie only if equal.
        """
        rows = [(offer.per_step(measure), index, offer.plan) for index, offer in enumerate(self.offers)]
        ranked = sorted((value, index, plan) for value, index, plan in rows if plan and value is not None)
        if not ranked:
            return []
        least, _, best = ranked[0]

        def error(plan: Plan) -> float:
            is_same = (plan.cluster.gpu, plan.step_time) == (best.cluster.gpu, best.step_time)
            return 0.0 if is_same else max(plan.typical_error, best.typical_error)

        return [index for value, index, plan in ranked if is_tie(value, least, error(plan))]

    @property
    def job(self) -> str:
        """What was compared: the batch, the length of a sample and of the run, and the dtypes."""
        plan = next(filter(None, self.plans), None)
        size = sample_size(plan.graph) if plan else ""
        text = f"a global batch of {self.global_batch:,} samples {size}".rstrip()
        if length := self.tokens or self.samples:
            text += f", in a run of {length:,.0f} {'tokens' if self.tokens else 'samples'}"
        return f"{text} ({step_settings(plan)})" if plan else text

    @property
    def verdicts(self) -> list[str]:
        """A sentence on the fastest offer and one on the cheapest, with their ties."""
        names, sentences = self.names, []
        for measure, word in (("step_time", "Fastest"), ("cost", "Cheapest")):
            if leaders := self.leaders(measure):
                first, *tied = (names[index] for index in leaders)
                error = error_of(*filter(None, (self.plans[index] for index in leaders)))
                tie = f" It is tied with {listed(tied)}, within the typical error of {error}." if tied else ""
                unpriced = " of those with a price" * (measure == "cost" != self.criterion)
                sentences.append(f"{word}{unpriced}: {first}.{tie}")
        return sentences

    def table(self) -> "pd.DataFrame":
        """A row of predictions for each cluster. `batch_size` is that of one micro-step over all GPUs. `headroom` is
        the GPU's memory less the peak, and `free_memory` less the plan's `device_memory`. What is unknown is NaN.
        `fastest` and `cheapest` are true of ties too."""
        table = data_frame([self._row(offer, name) for offer, name in zip(self.offers, self.names, strict=True)])
        for measure, column in (("step_time", "fastest"), ("cost", "cheapest")):
            table[column] = table.index.isin(self.leaders(measure))
        return table

    def _row(self, offer: Offer, name: str) -> dict[str, Any]:
        row: dict[str, Any] = {"cluster": name, "gpus": offer.cluster.n_gpus, "fits": offer.plan is not None}
        row |= {"mesh": None} | dict.fromkeys(["batch_size", "grad_accum", *_FIGURES], math.nan)
        if plan := offer.plan:
            accum, tokens = plan.settings.grad_accum, rates.tokens(plan) or math.nan
            steps = self.tokens / tokens if self.tokens else (self.samples or math.nan) / self.global_batch
            hours = steps * plan.step_time / 3600
            row |= {
                "mesh": plan.cluster.mesh,
                "batch_size": self.global_batch // accum,
                "grad_accum": accum,
                "step_time": plan.step_time,
                "samples_per_second": self.global_batch / plan.step_time,
                "tokens_per_second": tokens / plan.step_time,
                "mfu": rates.mfu(plan),
                "peak_memory": plan.peak_memory,
                "headroom": plan.cluster.gpu.memory - plan.peak_memory,
                "free_memory": plan.cluster.gpu.memory - plan.device_memory,
                "days": hours / 24,
                "gpu_hours": hours * plan.cluster.n_gpus,
                "cost": hours * plan.cluster.n_gpus * (offer.price or math.nan),
            }
        return row | {"reason": offer.reason, "price": offer.price or math.nan}

    def readable(self) -> "pd.DataFrame":
        """The table as text with units, less the columns that are empty."""
        table = self.table()
        rate = "tokens_per_second" if table.tokens_per_second.notna().any() else "samples_per_second"
        forms: dict[str, tuple[str, Any]] = {
            "batch_size": ("Micro-batch", "{:.0f}".format),
            "grad_accum": ("Micro-steps", "{:.0f}".format),
            "step_time": ("Step", format_time),
            rate: (f"{rate.split('_')[0].title()}/s", _number),
            "mfu": ("MFU", "{:.0%}".format),
            "headroom": ("Headroom", format_bytes),
            "free_memory": ("Free memory", _free),
            "days": ("Days", _number),
            "gpu_hours": ("GPU-hours", _number),
            "price": ("Price", _price),
            "cost": ("Cost", _number),
        }
        meshes = [", ".join(f"{a}={n}" for a, n in p.cluster.mesh.items()) if p else "does not fit" for p in self.plans]
        columns = {"Cluster": table.cluster, "Mesh": meshes}
        if any(plan and plan.pipeline for plan in self.plans):
            columns["Pipeline"] = [_pipeline(plan) if plan else "" for plan in self.plans]
        for name, (title, form) in forms.items():
            if table[name].notna().any():
                columns[title] = ["" if math.isnan(value) else form(value) for value in table[name]]
        for measure in ("step_time", "gpu_hours", "cost"):
            if len(tied := self.leaders(measure)) > 1 and (title := forms[measure][0]) in columns:
                columns[title] = [f"{text} (tie)" if row in tied else text for row, text in enumerate(columns[title])]
        return data_frame(columns)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        return deferred.offers_page(self).write(path)

    def _repr_html_(self) -> str:
        return deferred.offers_page(self).notebook_html()

    def __repr__(self) -> str:
        reasons = [
            f"{name}: {offer.reason}" for name, offer in zip(self.names, self.offers, strict=True) if offer.reason
        ]
        heading = f"Predicted, not measured, for {self.job}:"
        return "\n".join([heading, self.readable().to_string(index=False), *self.verdicts, *reasons])


def _pipeline(plan: Plan) -> str:
    return f"{SCHEDULE_NAMES[plan.pipeline.schedule]}, {percent(plan.bubble)} idle" if plan.pipeline else "none"


def _free(nbytes: float) -> str:
    return format_bytes(nbytes) if nbytes >= 0 else f"{format_bytes(-nbytes)} short"


def _price(price: float) -> str:
    return f"{price:,.2f}" if round(price, 2) == price else f"{price:,g}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
