"""Programs that do some of their work once a step: their replays, their recipes, and what is said of them."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import explorer
from explorer import Recipe
from explorer.plan.summary.charges import charges
from explorer.plan.summary.sentence import sentence
from explorer.program.accumulation import conversions, needs_no_sync
from explorer.traces.predicted import simulated_timeline
from tests.accumulating import once_a_step, random_accumulating_plan
from tests.helpers import assert_matches, h100s, least_memory, mlp_graph, one_device, replay_all
from tests.training import from_file, llama, tokens

CLUSTER = h100s(2, 2, gpus_per_node=2)
WIDE = {"hidden_size": 96, "intermediate_size": 250, "vocab_size": 301, "tie_word_embeddings": True}


def example(dtype=None, **changes):
    model, batch = llama(**changes), tokens(0)
    return explorer.capture(model, (), batch, compute_dtype=dtype), one_device(model, (), batch)


def check_replays(plans, expected, tolerance=1e-4, memory=0.02):
    for (name, plan), run in zip(plans.items(), replay_all(list(plans.values())), strict=True):
        print(f"{name}: measured peak / predicted {run.peak_memory / plan.peak_memory:.3f}")
        assert_matches(expected, run, tolerance)
        # FSDP2's schedule is priced without the copies that pad uneven shards.
        assert run.peak_memory == pytest.approx(plan.peak_memory, rel=0.08 if plan.recipe else memory), name
        planned = Counter()
        for row in plan.collectives().itertuples():
            planned[row.kind, row.bytes] += row.calls
        measured, simulated = (
            Counter((span.kind, span.nbytes) for span in timeline if span.nbytes)
            for timeline in (run.timeline, simulated_timeline(plan, plan.simulation))
        )
        assert simulated == planned, name
        # A split sequence's sends are priced tensor by tensor for the busiest rank, and a rank makes them in batches.
        assert all(kind == "send_recv" for kind, _ in (measured - planned) + (planned - measured)), name


def recipes(graph, **options):
    given = {
        "zero1": "zero1",
        "zero2": "zero2",
        "ddp": Recipe(replicate=("dp", "tp"), reshard_after_forward=False, reshard_after_backward=False, no_sync=True),
        "fsdp": Recipe(no_sync=True, checkpoint="model.layers.0"),
        "hsdp": Recipe(replicate="dp", no_sync="all_reduce", reshard_after_backward=False),
        "tp": Recipe(tensor_axis="tp", no_sync=True, reshard_after_forward=False, reshard_after_backward=False),
    }
    return {name: explorer.solve(graph, CLUSTER, recipe=r, grad_accum=3, **options) for name, r in given.items()}


@pytest.mark.slow
def test_replays_match_one_device_and_their_predictions(tmp_path):
    graph, expected = example(**WIDE, num_hidden_layers=1)
    given = {"zero1": "zero1", "hsdp": Recipe(replicate="dp", no_sync="all_reduce")}
    plans = {name: explorer.solve(graph, CLUSTER, recipe=recipe, grad_accum=2) for name, recipe in given.items()}
    plans["own hsdp"] = once_a_step(plans["hsdp"], deferred=1)
    assert all(needs_no_sync(plan.program) for plan in plans.values())
    assert from_file(plans["hsdp"], tmp_path).program == plans["hsdp"].program
    check_replays(plans, expected)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "reduce_dtype"), [(None, None), (torch.bfloat16, None), (torch.bfloat16, "float32")])
def test_any_mix_of_decisions_replays(dtype, reduce_dtype):
    graph, expected = example(dtype, **WIDE)
    plans = recipes(graph, reduce_dtype=reduce_dtype)
    plans |= {f"own {name}": once_a_step(plan, deferred=1 if name == "hsdp" else 9) for name, plan in plans.items()}
    for seed in range(3):
        plans[seed] = random_accumulating_plan(
            graph, CLUSTER, random.Random(seed), grad_accum=2 + seed % 2, reduce_dtype=reduce_dtype
        )
    check_replays(plans, expected, 0.08 if dtype else 1e-4, memory=0.03)


@pytest.mark.sweep
def test_a_compiled_replay_matches_one_device():
    graph, expected = example(num_hidden_layers=1)
    plan = once_a_step(explorer.solve(graph, h100s(2), recipe="fsdp", grad_accum=2, compile=True))
    assert_matches(expected, replay_all([plan])[0])


@pytest.fixture(scope="module")
def graph():
    return mlp_graph(256, *[4096] * 5)


def slow(graph, **options):
    return explorer.solve(graph, h100s(2, 8, network="100Gb/s"), **{"grad_accum": 8} | options)


def test_zero_moves_and_holds_what_its_paper_says(graph):
    weights = 4 * 4096 * 4096 * 4

    def figures(recipe):
        plan = slow(graph, recipe=recipe)
        table, held = plan.collectives(), plan.memory().iloc[0]
        moved = (table.bytes * table.calls).groupby(table.kind).sum() / weights
        return round(moved.all_gather), round(moved.reduce_scatter), held.weights / weights, held.gradients / weights

    assert figures("zero1") == (1, 1, 1 + 1 / 16, 1)
    assert figures("zero2") == (1, 8, 1 + 1 / 16, 1 / 16)
    assert figures(Recipe(no_sync=True, reshard_after_forward=False)) == (8, 1, 1 / 16, 1)


def test_without_accumulation_nothing_waits(graph):
    plan = slow(graph, recipe="zero1", grad_accum=1)
    assert plan.program == slow(graph, recipe=Recipe(reshard_after_forward=False), grad_accum=1).program
    assert "no_sync" not in plan.to_torch() + repr(plan)


@pytest.mark.parametrize("recipe", ["zero1", "zero2", Recipe(replicate="dp", no_sync="all_reduce")])
def test_the_parts_of_a_step_add_up(graph, recipe):
    plan = slow(graph, recipe=recipe)
    by_kind = Counter()
    for charge in charges(plan):
        by_kind[charge.kind] += charge.time
    assert (by_kind.total(), by_kind["exposed"]) == pytest.approx((plan.step_time, plan.exposed_comm_time))
    timeline = simulated_timeline(plan, plan.simulation)
    assert max(span.end for span in timeline) == pytest.approx(plan.step_time)
    matmuls = timeline.by_kind["matmul"]
    assert all(a.end <= b.start + 1e-12 for a, b in pairwise(matmuls))
    assert plan.before_overlap.step_time >= plan.step_time


@pytest.mark.sweep
def test_one_rank_counts_what_runs_once_only_once():
    plan = explorer.solve(mlp_graph(64, 256, 256, 256), h100s(2, 8, network="1Mb/s"), recipe="zero1", grad_accum=4)
    with pytest.warns(explorer.ExplorerWarning, match="measured on CPU"):
        run = explorer.run_on_gpus(plan, device="cpu", mode="one_rank", steps=1)
    assert run.step_time == pytest.approx(plan.step_time, rel=0.1)  # the network takes nearly all of it


def test_a_plan_says_what_it_does_once_a_step(graph, tmp_path):
    zero1, fsdp = from_file(slow(graph, recipe="zero1"), tmp_path), slow(graph, recipe="fsdp")
    assert sentence(zero1) == "ZeRO-1 over all 16 GPUs. Once a step, it gathers the weights and reduces the gradients."
    assert sentence(slow(graph, recipe="zero2")) == "ZeRO-2 over all 16 GPUs. Once a step, it gathers the weights."
    assert sentence(once_a_step(fsdp, resident=False)).endswith("GPUs. Once a step, it reduces the gradients.")
    assert [note.code for note in zero1.notes].count("needs_no_sync") == 1
    assert "needs_no_sync" not in [note.code for note in fsdp.notes]
    assert (zero1.recipe.no_sync, zero1.recipe.reshard_after_backward) == (True, False)
    assert "reduced once a step" in repr(fsdp.diff(zero1)) and "once a step" in " ".join(zero1.recipe.describe())
    assert "once a step" in zero1.to_html(tmp_path / "plan.html").read_text()


def test_the_search_for_stock_pytorch_defers_where_there_is_room(graph):
    best = slow(graph, target="fsdp2")
    assert best.recipe.no_sync and best.step_time <= slow(graph, recipe="zero1").step_time
    assert best.step_time < slow(graph, recipe=replace(best.recipe, no_sync=False)).step_time
    least = least_memory(graph, best.cluster, target="fsdp2", grad_accum=8)
    assert not any(part.deferred for part in conversions(slow(graph, target="fsdp2", memory_budget=least).program))


def test_stock_pytorch_adds_gradients_up_in_the_weights_dtype():
    graph = mlp_graph(256, 512, 512, compute_dtype=torch.bfloat16)
    assert "reduce_dtype=torch.float32" in slow(graph, recipe="zero1").to_torch()
    with pytest.warns(explorer.ExplorerWarning, match="up in bfloat16"):
        slow(graph, recipe="zero1", reduce_dtype="bf16").to_torch()


@pytest.mark.parametrize("options", [{"no_sync": "yes"}, {"no_sync": 1}, {"reshard_after_backward": "block"}])
def test_a_bad_recipe_is_refused(options):
    with pytest.raises(explorer.ExplorerError, match=next(iter(options))):
        Recipe(**options)
