"""Fit the cost model's constants to the published measurements, and write explorer/hardware/fitted.json.

python -m tests.benchmarks.refit
"""

import json
from pathlib import Path

from explorer.files import write_atomically
from explorer.hardware import constants
from explorer.hardware.catalogue import build
from tests.benchmarks import fits, published

if __name__ == "__main__":
    fitted = constants.FITTED | {
        "kernels": fits.kernels(published.table("matmuls")),
        "links": fits.links(published.table("collectives")),
    }
    runs = published.steps(build(fitted))
    fitted["steps"] = fits.steps(runs)
    errors = abs(fits.left_out(runs, fits.steps, fits.step_times, fits.studies(runs)) / runs.step_time_ms - 1)
    median, high = errors.quantile([0.5, 0.9]).round(3)
    fitted["step_error"] = {"median": median, "p90": high, "most_gpus": int(runs.n_gpus.max())}
    path = write_atomically(Path(constants.__file__).with_name("fitted.json"), json.dumps(fitted, indent=1) + "\n")
    print(f"Wrote {path}. Now run: python -m tests.benchmarks.accuracy --write")
