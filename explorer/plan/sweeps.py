"""Sequences of plans that belong together."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from explorer import deferred
from explorer.hardware import Cluster
from explorer.plan.baseline import Baseline
from explorer.plan.plan import Plan
from explorer.plan.summary.verdict import mesh_ties, tied_with_fastest
from explorer.progress import progress

if TYPE_CHECKING:
    import pandas as pd

Compared = tuple[Plan, tuple[Baseline, ...]]


def _with_baselines(plans: Iterable[Plan], count: int) -> list[Compared]:
    compared = []
    with progress("Comparing with the recipes", count) as bar:
        for plan in plans:
            compared.append((plan, plan.baselines))
            bar.advance()
    return compared


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Sequence[Plan]):
    """Plans of one graph, as a sequence with a table and a report."""

    plans: tuple[Plan, ...]

    @overload
    def __getitem__(self, index: int) -> Plan: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Plan, ...]: ...
    def __getitem__(self, index: Any) -> Any:
        return self.plans[index]

    def __len__(self) -> int:
        return len(self.plans)

    def table(self) -> "pd.DataFrame":
        """A row of predictions for each plan."""
        return deferred.sweep_table(self.plans)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        return deferred.report_page(self, self._compared(), framed=False).write(path)

    def _repr_html_(self) -> str:
        return deferred.report_page(self, self._compared(), framed=True).notebook_html()

    def _compared(self) -> list[list[Compared]]:
        """What a report shows: the plans with their baselines, in a row for each setting of the toggles."""
        return [_with_baselines(self.plans, len(self))]

    def __repr__(self) -> str:
        return f"Predicted, in seconds and bytes:\n{self.table().to_string()}"


class Frontier(Sweep):
    """Plans for rising budgets, from the least memory that any plan needs. None is slower than the one before."""

    def _compared(self) -> list[list[Compared]]:
        toggled = []
        with progress("Solving for the toggles", len(self)) as bar:
            for plan in self.plans:
                toggled.append(deferred.toggled(plan))
                bar.advance()
        return [_with_baselines(row, len(self)) for row in zip(*toggled, strict=True)]


@dataclass(frozen=True, eq=False, repr=False)
class MeshComparison(Sweep):
    """The best plan on each mesh of the same GPUs, fastest first. `rejected` has the meshes with none, and why."""

    rejected: tuple[tuple[Cluster, str], ...] = ()

    def table(self) -> "pd.DataFrame":
        """A row of predictions for each plan. `fastest` is true of all within the typical error of the fastest."""
        tied = tied_with_fastest(self.plans)
        return super().table().assign(fastest=[plan in tied for plan in self.plans])

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{mesh_ties(self.plans)}".rstrip()
