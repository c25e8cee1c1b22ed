"""Sequences of plans that belong together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from explorer.hardware import Cluster
from explorer.plan.plan import Plan

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Sequence[Plan]):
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
        from explorer.plan.summary.tables import sweep_table

        return sweep_table(self.plans)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        from explorer.views.report import write_report

        return write_report(self, path)

    def _repr_html_(self) -> str:
        from explorer.views.report import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        return f"Predicted, in seconds and bytes:\n{self.table().to_string()}"


class Frontier(Sweep):
    """Plans for rising budgets, from the least memory that any plan needs. None is slower than the one before."""


@dataclass(frozen=True, eq=False, repr=False)
class MeshComparison(Sweep):
    """The best plan on each mesh of the same GPUs, fastest first. `rejected` has the meshes with none, and why."""

    rejected: tuple[tuple[Cluster, str], ...] = ()
