"""Fit the cost model's constants to the published measurements, and write explorer/hardware/fitted.json.

python -m tests.benchmarks.refit

Whole steps are fitted to first order, so run it again if it has moved a constant far.
"""

import json
from pathlib import Path

from explorer.files import write_atomically
from explorer.hardware import constants
from explorer.hardware.catalogue import build
from tests.benchmarks import fits, kernel_fits, published, steps


def text_of(fitted):
    """With a line for each run."""
    runs = ",\n".join(f"  {json.dumps(run)}" for run in fitted["runs"])
    return json.dumps(fitted | {"runs": None}, indent=1).replace('"runs": null', f'"runs": [\n{runs}\n ]') + "\n"


def with_steps(fitted, rows):
    errors = fits.left_out(rows, fits.steps, steps.step_times, rows.study.to_numpy()) / rows.step_time_ms - 1
    runs = [
        {"id": row.id, "study": row.study, "gpu": row.entry, "gpus": int(row.n_gpus), "traits": row.traits}
        | {"error": round(error, 3)}
        for row, error in zip(rows.itertuples(), errors, strict=True)
    ]
    return fitted | {"steps": fits.steps(rows), "runs": runs}


if __name__ == "__main__":
    fitted = constants.FITTED  # each fit builds on those before it
    fitted["kernels"] = fits.kernels(published.table("matmuls"))
    fitted["links"] = fits.links(published.table("collectives"))
    fitted["attention"] = kernel_fits.attention(kernel_fits.rows_of("attention"))
    fitted["others"] = kernel_fits.others(kernel_fits.rows_of(*kernel_fits.OTHERS))
    text = text_of(with_steps(fitted, steps.steps(build(fitted))))
    path = write_atomically(Path(constants.__file__).with_name("fitted.json"), text)
    print(f"Wrote {path}. Now run: python -m tests.benchmarks.accuracy --write")
