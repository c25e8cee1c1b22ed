"""The figures of docs/experts.md: python -m tests.benchmarks.experts"""

import time

import transformers

import explorer
from explorer.plan.summary import rates
from explorer.plan.summary.sentence import sentence
from tests.benchmarks import speed
from tests.benchmarks.tables import markdown

JOBS = {
    "mixtral-8x7b": ("mixtral-8x7b", 64),
    "qwen3-30b-a3b": ("qwen3-30b-a3b", 64),
    "gpt-oss-120b": (transformers.GptOssConfig(), 128),
}


def jobs(unit):
    for name, (source, batch) in JOBS.items():
        start = time.perf_counter()
        graph = explorer.capture_hf(source, batch_size=batch, seq_len=4096, compute_dtype="bf16")
        plan = explorer.solve(graph, explorer.Cluster("h100", {"dp": batch // 8, "ep": 8}, network="3200Gb/s"))
        traces = (time.perf_counter() - start) / unit
        yield name, batch, f"{plan.step_time:.2f}", f"{rates.mfu(plan):.0%}", f"{traces:.1f}", sentence(plan)


if __name__ == "__main__":
    for _ in range(3):
        speed.plain_trace()
    header = "Model", "GPUs", "Step, s", "MFU", "Planning, in plain traces", "Plan"
    print(markdown(header, jobs(min(row["seconds"] for row in speed.rows))))
