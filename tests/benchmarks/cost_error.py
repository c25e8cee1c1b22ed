"""The cost model's error against published measurements.

    python -m tests.benchmarks.cost_error matmuls.csv collectives.csv

The columns are gpu, m, n, k, time_us; and gpu, nodes, ranks, network, collective, bytes, time_us.
"""

import re
import sys

import pandas as pd

import explorer


def matmul_time(row: pd.Series) -> float:
    return explorer.Cluster(row.gpu, {"x": 1}).matmul_time(row.m, row.n, row.k, "bfloat16")


def collective_time(row: pd.Series) -> float:
    nics = re.search(r"(\d+)x(\d+)Gb/s", row.network)
    cluster = explorer.Cluster(row.gpu, {"x": row.ranks}, network=nics and f"{int(nics[1]) * int(nics[2])}Gb/s")
    return cluster.collective_time(row.collective.replace("alltoall", "all_to_all"), row.bytes, "x")


if __name__ == "__main__":
    for path, predict in zip(sys.argv[1:], (matmul_time, collective_time), strict=True):
        rows = pd.read_csv(path)
        error = (rows.apply(predict, axis=1) * 1e6 / rows.time_us - 1).abs()
        median, high = error.quantile([0.5, 0.9])
        print(f"{predict.__name__}: {len(rows)} rows, median {median:.1%}, 90th percentile {high:.1%}")
