"""How large a report is, and how long it takes beside the solve.

python -m tests.benchmarks.reports
"""

import tempfile
import time
from pathlib import Path

import explorer

CASES = (
    ("llama3-405b", explorer.solve, 128, {"batch_size": 128, "seq_len": 8192, "compute_dtype": "bf16"}),
    ("llama3-70b", explorer.frontier, 8, {"batch_size": 64, "seq_len": 2048}),  # in float32, so tf32 doubles its plans
)


def main():
    for name, solver, outer, sizes in CASES:
        graph, cluster = explorer.capture_hf(name, **sizes), explorer.Cluster("h100", {"dp": outer, "tp": 8})
        began = time.process_time()
        found = solver(graph, cluster, tf32=True)
        solved = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            size = found.to_html(Path(folder) / "report.html").stat().st_size
        ratio = (time.process_time() - solved) / (solved - began)
        print(
            f"{solver.__name__} of {name}: {size / 1e6:.1f} MB, in {ratio:.1f} times the solve's CPU time", flush=True
        )


if __name__ == "__main__":
    main()
