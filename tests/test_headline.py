"""The words of a printed plan, against the recipes as `solve` prices them and the models as they were built."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import explorer
from explorer.plan.summary import rates
from explorer.plan.summary.verdict import percent
from explorer.solver import baselines
from explorer.units import format_bytes, format_time
from tests.architectures import small_config
from tests.benchmarks import published
from tests.helpers import Step, h100s, least_memory, mlp_graph
from tests.test_stored_files import PLANS
from tests.view_models import transformer


def test_what_differs_follows_the_recipe():
    pins = {"first:embedding": {"tp": "S(2)"}, "stack.*.?.weight": {"dp": "S(0)", "tp": "S(0)"}}
    text = repr(explorer.solve(transformer(), h100s(2, 2), pins=pins)).splitlines()[1]
    assert text.startswith("FSDP over all 4 GPUs, but with tensor parallelism over dp and tp in the embeddings")
    kept = explorer.solve(transformer(), h100s(2), recipe=explorer.Recipe(reshard_after_forward=False))
    assert "FSDP over both GPUs, but with no resharding after the forward.\n" in repr(kept)
    assert "FSDP over both GPUs.\n" in repr(explorer.solve(transformer(), h100s(2), recipe=explorer.Recipe()))


def test_gpus_that_repeat_the_work_are_not_called_parallel():
    assert "\nCompute repeated over all 4 GPUs.\n" in repr(explorer.solve(mlp_graph(1, 8, 8), h100s(4), recipe="ddp"))
    plan = explorer.solve(mlp_graph(2, 8, 8), h100s(2, 4), recipe="ddp")
    assert "\n2-way DDP over dp, but with compute repeated over tp.\n" in repr(plan)
    positions = explorer.capture_hf(small_config("bert"), batch_size=4, seq_len=8)
    assert "\nDDP over both GPUs.\n" in repr(explorer.solve(positions, h100s(2), recipe="ddp"))


def test_a_gain_within_the_error_leaves_the_recipe_as_good():
    plan = explorer.solve(transformer(), h100s(4), recipe=explorer.Recipe(reshard_after_forward=False))
    gain = 1 - plan.step_time / explorer.solve(transformer(), h100s(4), recipe="fsdp").step_time
    assert 0 < gain < plan.typical_error
    assert f"The fsdp recipe is as good: the plan takes a predicted {percent(gain)} less time" in repr(plan)
    assert "The fsdp recipe is as good" in plan._repr_html_()


def test_a_large_gain_is_stated_and_a_recipe_that_does_not_fit_is_not_as_good():
    graph, cluster = mlp_graph(256, 8192, 32768, 8192), h100s(2, 4)
    plan, recipe = explorer.solve(graph, cluster), explorer.solve(graph, cluster, recipe="fsdp+tp")
    gain = percent(1 - plan.step_time / recipe.step_time)
    assert "\nTensor parallelism over all 8 GPUs.\n" in repr(plan) and "as good" not in repr(plan)
    assert f"{gain} less time than the fsdp+tp recipe ({format_time(recipe.step_time)})" in repr(plan)
    need = format_bytes(least_memory(graph, cluster, recipe="fsdp+tp", recompute="auto"), round_up=True)
    tight = repr(explorer.solve(graph, cluster, memory_budget=plan.peak_memory))
    assert f"recipe does not fit the budget: it needs at least {need}" in tight and "as good" not in tight


def test_printing_prices_only_the_nearest_recipe_and_says_what_the_saved_plan_does(monkeypatch, tmp_path):
    plan = explorer.solve(transformer(), h100s(2, 2), recipe=explorer.Recipe(reshard_after_forward=False))
    priced, price = [], baselines._recipe_plan
    monkeypatch.setattr(baselines, "_recipe_plan", lambda *args: priced.append(args[-2:]) or price(*args))
    text = repr(plan)
    assert priced == [("fsdp", "none")]
    assert repr(explorer.load(plan.save(tmp_path / "plan.json"))) == text


@pytest.mark.parametrize("name", ["searched", "recipe", "experts", "calibrated"])
def test_a_stored_plan_reads_the_same_with_its_baselines_and_without(name):
    old, new = (repr(explorer.load(PLANS[f"plan-v{version}-{name}"])) for version in (1, 2))
    assert old == new and re.search(r"\n.*(FSDP|HSDP|DDP).*\nThe \S+ recipe.*\nBatch: \d samples of 16 tokens", old)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((2, 2), {"recipe": "fsdp"}, "4 samples of 1,024 tokens on each GPU, 16 in all; no gradient accumulation"),
        ((2, 2), {"recipe": "fsdp+tp"}, "8 samples of 1,024 tokens on each GPU (shared along tp), 16 in all"),
        ((3,), {"recipe": "ddp"}, "up to 6 samples of 1,024 tokens on each GPU"),
        ((1,), {"recipe": "ddp", "grad_accum": 3}, "1,024 tokens; gradient accumulation over 3 micro-steps makes 48"),
    ],
)
def test_the_batch_on_each_gpu(shape, options, expected):
    plan = explorer.solve(transformer(), h100s(*shape), **options)
    assert expected in repr(plan) and expected in plan._repr_html_()


@pytest.mark.parametrize(
    ("model_type", "size", "unit"),
    [
        ("bert", "of 12 tokens", "tokens"),
        ("t5", "of 12 tokens", "tokens"),
        ("vit", "of shape 3×32×32", "samples"),
        ("whisper", "(input_features 8×16, labels 12)", "samples"),
    ],
)
def test_a_samples_size(model_type, size, unit):
    graph = explorer.capture_hf(small_config(model_type), batch_size=4, seq_len=12)
    text = repr(explorer.solve(graph, h100s(2), recipe="ddp"))
    assert f"2 samples {size} on each GPU" in text and f"({unit} a second" in text


def interactions(m, ids):
    fields = m.table(ids)
    return m.pairs((fields @ fields.transpose(1, 2)).flatten(1))


@pytest.mark.parametrize(
    ("forward", "tokens"),
    [
        (lambda m, ids: m.head(m.table(ids)), 30),
        (lambda m, ids: m.head(m.table(ids[:, :-1])), 24),
        (lambda m, ids: m.head(m.rnn(m.table(ids))[0][:, -1]), 30),
        (lambda m, ids: m.head(m.conv(m.table(ids).transpose(1, 2)).amax(-1)), 30),
        (lambda m, ids: m.wide(m.table(ids).flatten(1)), None),
        (lambda m, ids: m.head(m.table(ids).mean(1)), None),
        (lambda m, ids: m.head(m.table(ids[:, 0])), None),
        (interactions, None),
    ],
)
def test_only_sequences_are_counted_in_tokens(forward, tokens):
    layers = {"table": nn.Embedding(9, 8), "rnn": nn.GRU(8, 8, batch_first=True), "conv": nn.Conv1d(8, 8, 2)}
    layers |= {"head": nn.Linear(8, 2), "wide": nn.Linear(40, 1), "pairs": nn.Linear(25, 1)}
    graph = explorer.capture(Step(forward, **layers), (torch.zeros(6, 5, dtype=torch.long),), loss_fn=torch.mean)
    plan = explorer.solve(graph, h100s(1), recipe="ddp")
    assert rates.tokens(plan) == tokens and ("tokens" in repr(plan)) == bool(tokens)


def test_the_fitted_error_is_claimed_only_for_work_like_the_fitted():
    def plan_of(config, **options):
        graph = explorer.capture_hf(config, **{"batch_size": 16, "seq_len": 4096, "compute_dtype": "bf16"} | options)
        return explorer.solve(graph, h100s(8), recipe="fsdp")

    llama = transformers.LlamaConfig(num_hidden_layers=1)
    fitted = plan_of(llama)
    assert f"(typical error {fitted.typical_error:.0%}, on {len(fitted.similar_runs)} published runs" in repr(fitted)
    frozen = {name: replace(each, has_gradient="norm" in name) for name, each in fitted.graph.parameters.items()}
    for plan in (
        plan_of(llama, compute_dtype=None),
        plan_of(llama, training=False),
        plan_of(llama, seq_len=8),
        plan_of(llama, packed=512),
        plan_of(transformers.ResNetConfig(depths=[1, 1, 1, 1]), batch_size=2048),
        explorer.solve(mlp_graph(2**16, 4096, 4096, compute_dtype="bf16"), h100s(8), recipe="fsdp"),
        replace(fitted, graph=replace(fitted.graph, parameters=frozen, derived={})),
    ):
        assert plan.typical_error > 2 * fitted.typical_error and "no such work was measured" in repr(plan)


@pytest.mark.slow
def test_the_smallest_published_run_counts_as_fitted():
    (row,) = published.table("training_runs").nsmallest(1, "n_params").itertuples()
    assert "no such work" not in repr(published.rebuild(row))


def test_a_stock_plan_has_no_solver_gap():
    graph = mlp_graph(2**14, *[512, 2048] * 3, 512)
    roomy = explorer.solve(graph, h100s(2), target="fsdp2")
    assert repr(roomy).count("gap") == 0 and "solver gap" in repr(explorer.solve(graph, h100s(2)))
    assert "more memory could save 12% of the step" in repr(replace(roomy, gap=0.12))


def test_a_diff_charges_other_gpus_with_what_they_do_to_the_same_layout():
    graph, a100s = transformer(), explorer.Cluster("a100", {"dp": 4})
    plan = explorer.solve(graph, h100s(4), recipe="fsdp")
    moved, other = (explorer.solve(graph, a100s, recipe=recipe) for recipe in ("fsdp", "ddp"))
    *layout, hardware = plan.diff(other).changes
    assert "H100" in hardware.before and "A100" in hardware.after
    assert hardware.gain == pytest.approx(plan.step_time - moved.step_time)
    assert tuple(layout) == moved.diff(other).changes


def test_a_searched_layout_is_not_blamed_for_other_gpus_or_another_job():
    plan = explorer.solve(mlp_graph(4096, 4096, 4096, 4096), h100s(4))
    diff = plan.diff(explorer.solve(plan.graph, explorer.Cluster("a100", {"dp": 4}), recipe="fsdp"))
    pinned = explorer.solve(plan.graph, diff.after.cluster, pins=plan.placements)
    assert diff.changes[-1].gain == pytest.approx(plan.step_time - pinned.step_time, rel=0.02)
    assert sum(change.gain for change in diff.changes) == pytest.approx(diff.gain)
    for graph, cluster, cause in ((plan.graph, h100s(2), "2 GPUs"), (mlp_graph(8, 4096, 4096, 4096), h100s(4), "8×")):
        (change,) = (diff := plan.diff(explorer.solve(graph, cluster, recipe="ddp"))).changes
        assert cause in change.after and change.gain == diff.gain
