"""How far off the published runs were predicted, each by a fit that left its study out."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from explorer.hardware.cluster import Cluster
from explorer.hardware.constants import FITTED

_ENOUGH_STUDIES = 3  # on a plan's own GPU, to leave the other GPUs out


class PublishedRun(NamedTuple):
    """A row of the tables that docs/accuracy.md lists. `error` is predicted over measured, less one."""

    id: str
    study: int
    gpu: str
    gpus: int
    traits: tuple[str, ...]
    error: float


PUBLISHED = tuple(PublishedRun(**run | {"traits": tuple(run["traits"])}) for run in FITTED["runs"])


def runs_like(traits: tuple[str, ...], cluster: Cluster) -> tuple[PublishedRun, ...]:
    alike = tuple(run for run in PUBLISHED if run.traits == traits)
    own = tuple(run for run in alike if run.gpu == cluster.gpu.name.removesuffix(" (calibrated)"))
    return own if len({run.study for run in own}) >= _ENOUGH_STUDIES else alike


def typical_step_error(cluster: Cluster, runs: Sequence[PublishedRun]) -> float:
    """Their median. Unless both steps and matmuls were measured on the GPU, and the network is known, their 90th
    percentile. One or two studies may have been lucky, so their figure is at least that of all runs."""
    is_checked = {"steps", "matmul bfloat16"} <= set(cluster.gpu.measured) and not cluster.network_is_assumed
    decile = 5 if is_checked and runs else 9
    is_few = len({run.study for run in runs}) < _ENOUGH_STUDIES
    return max(_decile(each, decile) for each in (runs, PUBLISHED if is_few else ()))


def _decile(runs: Sequence[PublishedRun], decile: int) -> float:
    errors = [abs(run.error) for run in runs]
    return round(statistics.quantiles(errors, n=10, method="inclusive")[decile - 1], 3) if errors[1:] else sum(errors)
