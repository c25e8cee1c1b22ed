"""Predicted steps beside two that pytorch/torchtitan published (benchmarks/llama3_h100_202412_torchtitan.md)."""

import explorer

MEASURED_MS = {8: 2843.5, 128: 2923.1}  # by the number of GPUs

if __name__ == "__main__":
    for gpus, measured in MEASURED_MS.items():
        graph = explorer.capture_hf("llama3-8b", batch_size=2 * gpus, seq_len=8192, compute_dtype="bf16")
        cluster = explorer.Cluster("H100-96GB-HBM2e-500W", {"dp": gpus}, network="3200Gb/s")
        plan = explorer.solve(graph, cluster, recipe="fsdp", recompute="selective", reduce_dtype="fp32")
        print(f"{gpus} GPUs: {plan.step_time * 1e3:.0f} ms predicted, {measured:.0f} ms measured")
