"""Fitting the model's constants to measured times. Only this needs SciPy, and a replay never fits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from explorer.hardware.compute import matmul_time
from explorer.hardware.gpu import GPU

Matmul = tuple[tuple[int, ...], str, bool, float]  # batch, m, n and k; the dtype; tf32; seconds
MATMUL_CONSTANTS = (
    "launch efficiency memory_efficiency write_cost tile_penalty prologue wave split throttle throttle_after"
).split()
_NOISE = 0.07  # an error well above this counts as an outlier's


def fit(
    start: Mapping[str, float],
    predict: Callable[[dict[str, float]], Sequence[float]],
    measured: Sequence[float],
    *,
    ceilings: Mapping[str, float] | None = None,
    pull: float = 0.04,
    weights: Sequence[float] | float = 1.0,
) -> dict[str, float]:
    """Positive constants with the least relative error. `pull` holds those that the data leave open near `start`."""
    import numpy as np
    from scipy.optimize import least_squares

    top = np.log([(ceilings or {}).get(name, math.inf) for name in start])
    origin, target = np.minimum(np.log(list(start.values())), top), np.log(measured)

    # The unknowns are logarithms of ratios to `start`, so that all have one scale.
    def constants(x: np.ndarray) -> dict[str, float]:
        return dict(zip(start, np.exp(origin + x).tolist(), strict=True))

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.concatenate([np.multiply(weights, np.log(predict(constants(x))) - target), pull * x])

    bounds = (-12.0, np.minimum(top - origin, 12) + 1e-9)
    best = least_squares(residuals, 0 * origin, bounds=bounds, loss="soft_l1", f_scale=_NOISE, ftol=1e-4, max_nfev=40)
    return {name: float(f"{value:.4g}") for name, value in constants(best.x).items()}


def fit_matmuls(gpu: GPU, rows: Sequence[Matmul], rates: Sequence[str] = ()) -> GPU:
    """`gpu` with the matmul constants, and the peak `rates`, that explain the rows best."""

    def changed(values: dict[str, float]) -> GPU:
        kernels = replace(gpu.kernels, **{name: values[name] for name in MATMUL_CONSTANTS})  # type: ignore[arg-type]
        return replace(gpu, kernels=kernels, **{name: values[name] for name in rates})  # type: ignore[arg-type]

    def predict(values: dict[str, float]) -> list[float]:
        trial = changed(values)
        return [matmul_time.__wrapped__(trial, *row[:3]) for row in rows]

    start = {name: getattr(gpu.kernels, name) for name in MATMUL_CONSTANTS} | {r: getattr(gpu, r) for r in rates}
    return changed(fit(start, predict, [row[3] for row in rows], ceilings={"wave": 1, "efficiency": 1, "throttle": 1}))
