"""The solved plan against the best recipe that fits, over the feasible budgets: python -m tests.benchmarks.recipes"""

import transformers

import explorer
from explorer.solver.baselines import recipe_plans
from explorer.solver.solve import estimate, least_memory

GIB = 2**30
CLUSTER = explorer.Cluster("H100-SXM-80GB", {"dp": 8, "tp": 8}, network="3200Gb/s")
# The sizes of T5-11B (Raffel et al., 2020).
T5 = transformers.T5Config(d_model=1024, d_ff=65536, d_kv=128, num_heads=128, num_layers=24, decoder_start_token_id=0)
MODELS = {"llama3-8b": ("llama3-8b", 128, 8192), "llama3-70b": ("llama3-70b", 64, 8192), "T5-11B": (T5, 256, 512)}


def main():
    print("| Model | Budget, GiB | Solved, ms | Best recipe that fits, ms | Gain | LP ÷ simulated |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, (source, batch, length) in MODELS.items():
        graph = explorer.capture_hf(source, batch_size=batch, seq_len=length, compute_dtype="bf16")
        loosest = explorer.solve(graph, CLUSTER)
        recipes, least = list(recipe_plans(loosest)), least_memory(graph, CLUSTER)
        # A recipe is at its best when the budget is just its own peak.
        budgets = {plan.peak_memory for plan in recipes} | {1.01 * least, *range(20 * GIB, 80 * GIB, 10 * GIB)}
        for budget in sorted(b for b in budgets if least <= b <= loosest.memory_budget):
            plan = explorer.solve(graph, CLUSTER, memory_budget=budget)
            best = min((r for r in recipes if r.peak_memory <= budget), key=lambda r: r.step_time, default=None)
            rival = "none fits | "
            if best:
                assert plan.step_time <= best.step_time
                rival = f"{best.step_time * 1e3:,.0f} ({best.request.recipe}, {best.request.recompute})"
                rival += f" | {1 - plan.step_time / best.step_time:.1%}"
            ratio = estimate(graph, CLUSTER, memory_budget=budget) / plan.step_time
            print(f"| {name} | {budget / GIB:.1f} | {plan.step_time * 1e3:,.0f} | {rival} | {ratio:.2f} |", flush=True)
        if name == "llama3-8b":
            fsdp = explorer.solve(graph, CLUSTER, recipe="fsdp", memory_budget="1TiB").collectives()
    print(f'\n"fsdp" for llama3-8b hides {1 - fsdp.exposed.sum() / fsdp.time.sum():.1%} of its communication.')


if __name__ == "__main__":
    main()
