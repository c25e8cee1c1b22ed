"""What one job would take on each of several clusters."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer import deferred
from explorer.hardware import Cluster
from explorer.plan.plan import Plan
from explorer.plan.summary import rates
from explorer.units import format_bytes, format_time

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = "step_time samples_per_second tokens_per_second mfu peak_memory headroom days gpu_hours cost".split()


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

    def table(self) -> "pd.DataFrame":
        """A row of predictions for each cluster. `batch_size` is that of one micro-step over all GPUs, and `headroom`
        is the GPU's memory less the peak. What is unknown is NaN."""
        import pandas as pd

        return pd.DataFrame([self._row(offer) for offer in self.offers])

    def _row(self, offer: Offer) -> dict[str, Any]:
        row: dict[str, Any] = {"cluster": offer.name, "gpus": offer.cluster.n_gpus, "fits": offer.plan is not None}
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
                "days": hours / 24,
                "gpu_hours": hours * plan.cluster.n_gpus,
                "cost": hours * plan.cluster.n_gpus * (offer.price or math.nan),
            }
        return row | {"reason": offer.reason}

    def readable(self) -> "pd.DataFrame":
        """The table as text with units, less the columns that are empty."""
        import pandas as pd

        table = self.table()
        rate = "tokens_per_second" if table.tokens_per_second.notna().any() else "samples_per_second"
        forms: dict[str, tuple[str, Any]] = {
            "batch_size": ("Micro-batch", "{:.0f}".format),
            "grad_accum": ("Micro-steps", "{:.0f}".format),
            "step_time": ("Step", format_time),
            rate: (f"{rate.split('_')[0].title()}/s", _number),
            "mfu": ("MFU", "{:.0%}".format),
            "headroom": ("Headroom", format_bytes),
            "days": ("Days", _number),
            "gpu_hours": ("GPU-hours", _number),
            "cost": ("Cost", _number),
        }
        meshes = [", ".join(f"{a}={n}" for a, n in p.cluster.mesh.items()) if p else "does not fit" for p in self.plans]
        columns = {"Cluster": table.cluster, "Mesh": meshes}
        for name, (title, form) in forms.items():
            if table[name].notna().any():
                columns[title] = ["" if math.isnan(value) else form(value) for value in table[name]]
        return pd.DataFrame(columns)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        return deferred.offers_page(self).write(path)

    def _repr_html_(self) -> str:
        return deferred.offers_page(self).notebook_html()

    def __repr__(self) -> str:
        reasons = [f"{offer.name}: {offer.reason}" for offer in self.offers if offer.reason]
        heading = f"Predicted, not measured, for a global batch of {self.global_batch:,}:"
        return "\n".join([heading, self.readable().to_string(index=False), *reasons])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
