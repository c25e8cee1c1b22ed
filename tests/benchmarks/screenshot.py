"""The README's picture.

python -m tests.benchmarks.screenshot docs/report.png
"""

import sys
import tempfile
from pathlib import Path

import explorer
from tests.browser import chromium, part, watched_page


def main(path):
    graph = explorer.capture_hf("llama3-8b", batch_size=128, seq_len=8192, compute_dtype="bf16")
    plans = explorer.frontier(graph, explorer.Cluster("h100", {"dp": 8, "tp": 8}, network="3200Gb/s"), points=8)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        page = watched_page(browser)
        page.goto(plans.to_html(Path(folder) / "report.html").as_uri())
        box = part(page, "tree").bounding_box()
        page.screenshot(
            path=path, full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": box["y"] + box["height"] + 12}
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
