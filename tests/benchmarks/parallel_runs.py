"""Predict each row of a table with the columns of parallel_runs.csv, and print CSV. No measured column is read.

python -m tests.benchmarks.parallel_runs FILE
"""

import argparse
import csv
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache

import torch

import explorer
from tests.benchmarks.decoder import Decoder
from tests.benchmarks.run_settings import Row, layout_of, options_of, shape_of

_MOST_WORKERS = 4  # each may take a few GiB


@lru_cache(maxsize=1)
def captured(shape, batch, length, dtype):
    with torch.device("meta"):
        model, ids = Decoder(shape), torch.zeros(batch, length, dtype=torch.int64)
    return explorer.capture(model, (ids, ids.clone()), compute_dtype=dtype)


def rebuild(row, gpu=None):
    """The plan of one run of the pipeline. A step has `row.flushes` of them."""
    shape, rate = shape_of(row), row.text("internode_gbit_per_node")
    (mesh, recipe), options = layout_of(row, shape), options_of(row, shape)
    placement = {"gpus_per_node": row.count("gpus_per_node", 8), "network": f"{rate}Gb/s" if rate else None}
    cluster = explorer.Cluster(gpu or row.cells.get("gpu"), mesh, **placement)
    dtype = row.text("matmul_dtype", "bf16")
    dtype = "bf16" if "fp8" in dtype else "fp32" if dtype == "tf32" else dtype
    return explorer.solve(captured(shape, row.batch, row.count("seq_len"), dtype), cluster, recipe=recipe, **options)


def predicted(row):
    try:
        with warnings.catch_warnings(action="ignore"):
            plan = rebuild(row)
    except Exception as error:  # one row must not cost the others
        return row.cells.get("id"), "", "", " ".join(str(error).split()) or repr(error)
    return row.cells.get("id"), f"{1e3 * plan.step_time * row.flushes:.1f}", f"{plan.peak_memory / 2**30:.2f}", ""


def in_parallel(function, items):
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS)) as pool:
        yield from pool.map(function, items)


def rows_in(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [row for row in map(Row, csv.DictReader(file)) if any(row.cells.values())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    try:
        rows = rows_in(path := parser.parse_args().file)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        return f"error: can't read {path} as CSV in UTF-8: {error}"
    if rows and "id" not in rows[0].cells:
        return f"error: {path} has no column `id`. It needs the columns of parallel_runs.csv, between commas."
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("id", "step_time_ms", "peak_gib", "reason"))
    sys.stdout.flush()  # or each worker would print it again
    for line in in_parallel(predicted, rows):
        writer.writerow(line)
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
