"""A usual FSDP2 script, the best one, and the unrestricted search: python -m tests.benchmarks.stock"""

import explorer

CLUSTER = explorer.Cluster("H100-SXM-80GB", {"dp": 8, "tp": 8}, network="3200Gb/s")
TODAY = explorer.Recipe(units="model.layers.*", checkpoint="model.layers.*")


def main():
    graph = explorer.capture_hf("llama3-8b", batch_size=128, seq_len=8192, compute_dtype="bf16")
    print("| Plan | Step, ms | Peak, GiB |\n| --- | --- | --- |")
    plans = []
    for name, options in {
        "Every block checkpointed": {"recipe": TODAY},
        '`"fsdp"`, `recompute="selective"`': {"recipe": "fsdp", "recompute": "selective"},
        '`target="fsdp2"`': {"target": "fsdp2"},
        "The unrestricted search": {},
    }.items():
        plan = explorer.solve(graph, CLUSTER, **options)
        print(f"| {name} | {plan.step_time * 1e3:,.0f} | {plan.peak_memory / 2**30:.1f} |")
        plans.append(plan)
    print(f"\n{plans[0].diff(plans[2])}\n\n{plans[2].to_torch()}")


if __name__ == "__main__":
    main()
