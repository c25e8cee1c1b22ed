"""The fits of the cost model to the published measurements. Each returns its part of fitted.json."""

from dataclasses import replace

import numpy as np

from explorer.hardware.catalogue import A100, CATALOGUE, H100, build
from explorer.hardware.constants import FITTED, Kernels, Links
from explorer.hardware.fitting import MATMUL_CONSTANTS, fit, fit_matmuls
from tests.benchmarks import published

FOLDS = 5
_PER_FAMILY = ("base", "hop", "efficiency", "flush")
_NOT_SHARED = (*_PER_FAMILY, "switch_efficiency", "compute_slowdown")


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


def left_out(rows, part, predict, folds):
    """Each row's prediction by a fit to the rows of the other folds. `part` is `kernels` or `links`."""
    predicted = np.zeros(len(rows))
    for fold in np.unique(folds):
        catalogue = build(FITTED | {part.__name__: part(rows[folds != fold])})
        predicted[folds == fold] = predict(rows[folds == fold], catalogue)
    return predicted


def random_folds(rows):
    return np.random.default_rng(0).permutation(len(rows)) % FOLDS
