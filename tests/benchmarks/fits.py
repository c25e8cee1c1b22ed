"""The fits of the cost model to the published measurements. Each returns its part of fitted.json."""

from dataclasses import replace

import numpy as np

from explorer.hardware.catalogue import A100, CAPPED_H100, CATALOGUE, H100, build
from explorer.hardware.constants import FITTED, Kernels, Links
from explorer.hardware.fitting import MATMUL_CONSTANTS, fit, fit_matmuls
from tests.benchmarks import published
from tests.benchmarks.steps import MIXTURES, step_times

FOLDS = 5
_PER_FAMILY = ("base", "hop", "efficiency", "flush")
_NOT_SHARED = (*_PER_FAMILY, "switch_efficiency", "peer_link", "compute_slowdown", "overlap")
# Where the fit to whole steps starts. Only what describes a GPU is fitted: nothing for a run, a model or a framework.
_STEP_START = {
    "all:compiled_efficiency": 0.8,
    "all:host_collective": 200e-6,
    "all:fp8_casts": 1.0,
    "all:fp8_tensorwise": 1.1,
    "links:overlap": 0.6,
    f"like {A100}:sustained": 0.9,
    f"like {H100}:sustained": 0.9,
    "like B200:sustained": 0.9,
    "MI300X:sustained": 0.9,
    f"{CAPPED_H100}:clock": 0.8,
    "beside flash3:cudnn": 0.9,
    "beside flash3:flash2": 0.45,
    "beside flash3:flash1": 0.3,
}
_CEILINGS = {key: 1 for key in _STEP_START if "fp8" not in key}
_MIXTURE = 0.5  # a mixture's weight in the fit: one plan's published rate has risen by 77% between two releases


def kernels(rows):
    found = {}
    for name, own in rows.groupby("gpu"):
        matmuls = [((1, row.m, row.n, row.k), "bfloat16", False, row.time_us * 1e-6) for row in own.itertuples()]
        fitted = fit_matmuls(replace(CATALOGUE[name], kernels=Kernels()), matmuls).kernels
        found[name] = {constant: getattr(fitted, constant) for constant in MATMUL_CONSTANTS}
    return found


def _nested(flat):
    found = {}
    for key, value in flat.items():
        group, name = key.split(":")
        found.setdefault(group, {})[name] = value
    return found


def links(rows):
    start = {f"all:{name}": value for name, value in vars(Links()).items() if name not in _NOT_SHARED}
    start |= {f"{family}:{name}": getattr(Links(), name) for family in (A100, H100) for name in _PER_FAMILY}
    start[f"{H100}:switch_efficiency"] = 0.6

    def predict(values):
        return published.collective_times(rows, build(FITTED | {"links": _nested(values)}))

    return _nested(fit(start, predict, rows.time_us, ceilings={key: 1 for key in start if "efficiency" in key}))


def steps(rows):
    """A study's runs are alike, so together they count as the square root of their number."""

    def predict(values):
        return step_times(rows, build(FITTED | {"steps": _nested(values)}))

    weights = rows.groupby("study").id.transform("size") ** -0.25 * np.where(rows.group == MIXTURES, _MIXTURE, 1)
    weights *= ~rows.is_apart
    found = fit(_STEP_START, predict, rows.step_time_ms, ceilings=_CEILINGS, pull=0.25, weights=weights)
    return {name: {} for name in sorted(set(rows.entry))} | _nested(found)


def left_out(rows, part, predict, folds):
    """Each row's prediction by a fit to the rows of the other folds. `part` is one of the fits."""
    predicted = np.zeros(len(rows))
    for fold in np.unique(folds):
        catalogue = build(FITTED | {part.__name__: part(rows[folds != fold])})
        predicted[folds == fold] = predict(rows[folds == fold], catalogue)
    return predicted


def random_folds(rows):
    return np.random.default_rng(0).permutation(len(rows)) % FOLDS
