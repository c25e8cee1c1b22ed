"""`plan.reserved_memory` against the allocator's peak in published runs.

    python -m tests.benchmarks.memory [--write]

With --write the table in docs/accuracy.md is replaced.
"""

import argparse
import sys

from tests.benchmarks import published
from tests.benchmarks.tables import markdown, write_table

TARGET = (0.06, 0.12)  # the median and the 90th percentile


def predictions():
    rows, plans = published.memory_runs(), []
    for row in rows.itertuples():
        print(f"rebuilding {row.id}", file=sys.stderr, flush=True)
        plan = published.rebuild(row)
        plans.append((plan.peak_memory / 2**30, plan.reserved_memory / 2**30))
    rows[["live", "reserved"]] = plans
    return rows.assign(error=rows.reserved / rows.peak_reserved_gib - 1)


def quantiles(rows):
    return tuple(rows.error.abs().quantile([0.5, 0.9]))


def tables(rows):
    in_training_runs = rows.id.isin(published.table("training_runs").id)
    groups = {
        "All": rows,
        "Grade A": rows[rows.grade == "A"],
        "`training_runs.csv`": rows[in_training_runs],
        "`memory_runs.csv`": rows[~in_training_runs],
    }
    summary = [[name, len(own), *(f"{share:.1%}" for share in quantiles(own))] for name, own in groups.items()]
    runs = [
        [row.id, f"{row.live:.1f}", f"{row.reserved:.1f}", f"{row.peak_reserved_gib:.1f}", f"{row.error:+.1%}"]
        for row in rows.itertuples()
    ]
    header = ["Run", "Predicted live, GiB", "Predicted reserved, GiB", "Measured reserved, GiB", "Error"]
    return f"{markdown(['Runs', 'Rows', 'Median', '90th percentile'], summary)}\n\n{markdown(header, runs)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    args, rows = parser.parse_args(), predictions()
    print(text := tables(rows))
    if args.write:
        write_table("reserved", text)
    missed = any(error > target for error, target in zip(quantiles(rows), TARGET, strict=True))
    return "Over the target." if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
