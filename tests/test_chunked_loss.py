"""The output head and its cross entropy in chunks: what is found, and that it matches one device."""

import copy
import random
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import explorer
from explorer import Recipe
from explorer.graph import ops
from explorer.graph.chunked_loss import chunked
from explorer.graph.heads import logits_of
from explorer.plan.summary.headline import headline_text
from explorer.program.instructions import Compute
from explorer.solver.loss_choice import are_notable
from tests.helpers import Step, assert_matches, h100s, least_memory, milp_only, one_device, random_plan, replay_all
from tests.problems import PROBLEMS
from tests.test_context import decoder
from tests.test_routing import assert_the_graph_is_the_model
from tests.training import assert_same_step, call, check_on, from_file

CHUNKED = Recipe(chunked_loss=True)
CLASSES = 43


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def hooked(m, h, y):
    (logits := m.head(h)).register_hook(lambda gradient: 2 * gradient)
    return flat(logits, y)


LOSSES = {
    "plain": lambda m, h, y: flat(m.head(h), y),
    "shifted": lambda m, h, y: flat(m.head(h)[:, :-1].contiguous(), y[:, 1:]),
    "every second": lambda m, h, y: flat(m.head(h)[1:, 1::2], y[1:, 1::2]),
    "classes second": lambda m, h, y: F.cross_entropy(m.head(h).transpose(1, 2), y),
    "time first": lambda m, h, y: flat(m.head(h).transpose(0, 1), y.T),
    "classes second, no bias": lambda m, h, y: F.cross_entropy((h @ m.columns).permute(0, 2, 1), y),
    "rotated": lambda m, h, y: F.cross_entropy(m.head(h).permute(1, 2, 0), y.T),
    "scaled, classes second": lambda m, h, y: F.cross_entropy((m.head(h) / 2).transpose(1, 2), y),
    "soft-capped": lambda m, h, y: flat((torch.tanh(m.head(h) / 0.7) * 3).double(), y).float(),
    "padded vocabulary": lambda m, h, y: flat(m.head(h)[..., :30], y.clamp(max=29)),
    "tied": lambda m, h, y: flat(h @ m.embed.weight.T * 0.5, y),
    "stored transposed": lambda m, h, y: flat(h @ m.columns, y),
    "addmm": lambda m, h, y: flat(torch.addmm(m.head.bias, h.flatten(0, 1), m.head.weight.T), y),
    "flat input": lambda m, h, y: flat(m.head(h.flatten(0, 1)), y),
    "a given count": lambda m, h, y: flat(m.head(h), y, reduction="sum") / 17,
    "weighted": lambda m, h, y: (flat(m.head(h), y, reduction="none", weight=m.weights) * h.flatten(0, 1)[:, 0]).sum(),
    "another ignored": lambda m, h, y: flat(m.head(h), y.clamp(min=3), ignore_index=3),
    "frozen": lambda m, h, y: flat(F.linear(h, m.head.weight.detach()), y),
    "probe": lambda m, h, y: flat(m.head(h.detach()), y),
    "two heads": lambda m, h, y: flat(m.head(h), y) + flat(h.roll(1, 1) @ m.columns, y),
}
KEPT = {
    "smoothed": lambda m, h, y: flat(m.head(h), y, label_smoothing=0.1),
    "z-loss": lambda m, h, y: flat(logits := m.head(h), y) + logits.logsumexp(-1).mean(),
    "hooked": hooked,
}
NO_HEAD = {
    "classes from 3": lambda m, h, y: flat(m.head(h)[..., 3:], y.clamp(max=9)),
    "scaled after": lambda m, h, y: F.nll_loss(2 * m.head(h).log_softmax(-1).flatten(0, 1), y.flatten()),
    "softmax over time": lambda m, h, y: F.nll_loss(m.head(h).log_softmax(1).flatten(0, 1), y.flatten()),
}


def example(loss, batch=3, length=7):
    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(CLASSES, 8), "fc": nn.Linear(8, 8), "head": nn.Linear(8, CLASSES)}
    parts |= {"columns": nn.Parameter(torch.randn(8, CLASSES)), "weights": torch.rand(CLASSES)}
    labels = torch.randint(CLASSES, (batch, length)).masked_fill(torch.rand(batch, length) < 0.3, -100)
    model = Step(lambda m, x, y: loss(m, m.fc(m.embed(x)).tanh(), y), **parts)
    return model, (torch.randint(CLASSES, (batch, length)), labels), {}


def has_logits(graph, tokens, classes):
    return any(value.numel >= tokens * classes for node in graph.nodes for value in node.outputs)


@pytest.mark.parametrize("name", LOSSES)
def test_the_chunked_graph_is_the_model_with_no_logits(name):
    graph = chunked(explorer.capture(*(each := example(LOSSES[name]))))
    assert not has_logits(graph, 3 * 7, CLASSES) and len({node.name for node in graph.nodes}) == len(graph.nodes)
    assert_the_graph_is_the_model(graph, each)


@pytest.mark.parametrize("name", ["time first", "rotated"])
def test_dims_of_one_size_are_told_apart(name):
    assert_the_graph_is_the_model(chunked(explorer.capture(*(each := example(LOSSES[name], 5, 5)))), each)


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite", "cohere", "gpt2", "bert", "t5", "mixtral"])
def test_transformers_heads_are_found(name):
    graph = chunked(explorer.capture(*(each := decoder(name))))
    assert not any("log_softmax" in node.op for node in graph.nodes)
    assert_the_graph_is_the_model(graph, each)


def codes(plan):
    return {note.code: note for note in plan.notes}


@pytest.mark.parametrize("name", KEPT)
def test_logits_that_something_else_reads_turn_it_off_with_a_note(name):
    plan = explorer.solve(explorer.capture(*example(KEPT[name])), h100s(2), recipe=CHUNKED)
    assert plan.graph.unchunked is None and "reads them too" in codes(plan)["logits_kept"]


def test_so_do_logits_that_the_user_keeps():
    model, _, inputs = decoder(vocab_size=20000)
    graphs = {
        "kept as an output": explorer.capture(model, (), inputs, keep_outputs=True),
        "loss_fn": explorer.capture(model, inputs["input_ids"], loss_fn=lambda out: flat(out.logits, inputs["labels"])),
    }
    for why, graph in graphs.items():
        assert why in codes(explorer.solve(graph, h100s(2), recipe=CHUNKED))["logits_kept"]
    assert "kept as an output" in codes(explorer.solve(llama(keep_outputs=True), h100s(8)))["logits_kept"]


@pytest.mark.parametrize("name", NO_HEAD)
def test_a_recipe_needs_a_head_to_chunk(name):
    with pytest.raises(explorer.ExplorerError, match="no linear layer of Step feeds a cross entropy"):
        explorer.solve(explorer.capture(*example(NO_HEAD[name])), h100s(2), recipe=CHUNKED)


def under(each, mesh, **fields):
    return each, explorer.solve(explorer.capture(*each), h100s(*mesh), recipe=Recipe(chunked_loss=True, **fields))


def splits_classes(plan):
    exchanging = (item for item in plan.program.forward if isinstance(item, Compute) and item.exchange)
    return any(plan.graph.nodes[item.node].op == ops.CHUNKED_LOSS for item in exchanging)


@pytest.mark.slow
def test_a_replay_matches_one_device():
    parallel = under(decoder(vocab_size=102, tie_word_embeddings=True, padded=True), (2, 2), tensor_axis="tp")
    assert splits_classes(parallel[1])
    cases = [parallel, under(decoder("gemma2"), (2, 2), context_axis="tp", context="ring")]
    for seed, name in enumerate(["shifted", "soft-capped", "padded vocabulary", "stored transposed", "two heads"]):
        each = example(LOSSES[name])
        cases.append((each, random_plan(chunked(explorer.capture(*each)), h100s(2, 2), random.Random(seed))))
    for (each, _), run in zip(cases, replay_all([plan for _, plan in cases]), strict=True):
        assert_matches(one_device(*each), run)


def trains(plan):
    reference, _, inputs = decoder(vocab_size=102)
    model = explorer.parallelize(copy.deepcopy(reference), plan)
    for batch in (
        inputs | {"num_items_in_batch": torch.tensor(9)},
        decoder(length=9)[2] | {"num_items_in_batch": torch.tensor(5)},
    ):
        assert_same_step(model, reference, lambda each, batch=batch: call(each, **batch).loss)
    assert all(traced.step.plan.graph.unchunked for *_, traced in model._explorer.traces.calls.values())
    with pytest.raises(IndexError, match="label 102 is out of range for 102 classes"):
        call(model, **batch | {"labels": torch.full_like(batch["labels"], 102)})
    with torch.no_grad():  # with no labels there are logits again
        logits = [call(each, input_ids=inputs["input_ids"], use_cache=False).logits for each in (model, reference)]
    torch.testing.assert_close(logits[0].full_tensor(), logits[1], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_training_matches_one_device(tmp_path):
    model, _, inputs = decoder(vocab_size=102)
    each = model, (), inputs | {"num_items_in_batch": torch.tensor(9)}
    plans = (from_file(under(each, (2,), **fields)[1], tmp_path) for fields in ({}, {"tensor_axis": "dp"}))
    check_on(2, *(partial(trains, plan) for plan in plans))


@pytest.mark.slow
def test_a_replays_peak_is_the_plans():
    each = decoder("gemma2", length=512, vocab_size=8000, num_hidden_layers=1)
    plans = [
        under(each, (2,))[1],
        under(each, (2,), tensor_axis="dp")[1],
        under(decoder(length=512, vocab_size=8000), (2,))[1],
    ]
    whole = explorer.solve(plans[0].graph, plans[0].cluster, recipe="fsdp")
    assert whole.graph.unchunked is None and plans[0].peak_memory < whole.peak_memory / 3
    ratios = [run.peak_memory / plan.peak_memory for plan, run in zip(plans, replay_all(plans), strict=True)]
    assert ratios == pytest.approx([1] * len(plans), abs=0.05)


@cache
def llama(keep_outputs=False):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, vocab_size=128256))
        ids = torch.zeros(8, 8192, dtype=torch.int64)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    return explorer.capture(model, (), inputs, compute_dtype="bf16", keep_outputs=keep_outputs)


@pytest.mark.slow
def test_a_diff_gives_chunking_as_one_change():
    whole, in_chunks = (explorer.solve(llama(), h100s(8), recipe=recipe) for recipe in (Recipe(), CHUNKED))
    for before, after in ((whole, in_chunks), (in_chunks, whole)):
        diff = before.diff(after)
        (change,) = (change for change in diff.changes if change.what == "compute")
        assert set(change.modules) == {"lm_head", ""} and (change.after == "a chunked loss") == (after is in_chunks)
        assert change.gain == pytest.approx(before.compute_time - after.compute_time, rel=0.05)
        assert sum(change.gain for change in diff.changes) == pytest.approx(diff.gain)


@pytest.mark.slow
def test_the_search_chunks_where_memory_is_short(tmp_path):
    roomy, tight = (explorer.solve(llama(), h100s(8), memory_budget=budget) for budget in ("60GiB", "12GiB"))
    assert roomy.graph is llama() and tight.graph.unchunked is llama() and roomy.step_time < tight.step_time
    assert "a chunked loss" in headline_text(tight, ()) and "chunked" not in headline_text(roomy, ())
    assert least_memory(llama(), h100s(8)) < 0.5 * least_memory(llama(), h100s(8), recipe="fsdp", recompute="full")
    loaded = from_file(tight, tmp_path)
    assert loaded.program == tight.program and "lm_head" in str(roomy.diff(loaded))
    assert "all logits at once → a chunked loss" in str(roomy.diff(loaded))
    assert explorer.solve(loaded.graph, h100s(8), **loaded.options).step_time == tight.step_time
    assert explorer.solve(loaded.graph, h100s(8), memory_budget="60GiB").step_time == roomy.step_time
    assert any(each.chosen for each in tight.explain(":chunked_loss").alternatives)
    with pytest.raises(explorer.ExplorerError, match="a chunked loss, which would replace"):
        tight.to_torch()


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["2.15GiB", "2.79GiB"])
def test_the_search_is_no_slower_than_either_loss_where_the_head_is_much_of_the_model(budget):
    graph, cluster = PROBLEMS[7].graph(), PROBLEMS[7].cluster()
    fastest = min(milp_only(each, cluster, memory_budget=budget).time for each in (graph, chunked(graph)))
    assert explorer.solve(graph, cluster, memory_budget=budget).step_time <= 1.005 * fastest


@pytest.mark.slow
def test_chunks_are_searched_where_the_memory_of_modest_logits_is_worth_it():
    graph, cluster = PROBLEMS[25].graph(), PROBLEMS[25].cluster()
    whole, chunks = (milp_only(each, cluster, memory_budget="20.2GiB") for each in (graph, chunked(graph)))
    plan = explorer.solve(graph, cluster, memory_budget="20.2GiB")
    assert plan.step_time <= 1.005 * chunks.time < 0.99 * whole.time


def test_a_recipe_that_does_not_fit_is_told_of_it():
    with pytest.raises(explorer.InfeasibleError, match=r"Recipe\(chunked_loss=True\)") as caught:
        explorer.solve(llama(), h100s(8), recipe="fsdp", memory_budget="12GiB")
    assert "not searched" not in str(caught.value).replace("not searched, and may make it fit: offloading", "")


def test_the_least_memory_solves_where_it_needs_chunks_and_the_logits_are_small_beside_it():
    layers = torch.nn.Sequential(*(part for _ in range(64) for part in (torch.nn.Linear(16, 16), torch.nn.Tanh())))
    model = Step(lambda m, x, y: F.cross_entropy(m.head(m.body(x)), y), body=layers, head=torch.nn.Linear(16, 32))
    graph = explorer.capture(model, (torch.zeros(2048, 16), torch.zeros(2048, dtype=torch.long)))
    least = least_memory(graph, h100s(1), recompute="none")
    assert not are_notable(logits_of(graph).chunkable, h100s(1), least)
    plan = explorer.solve(graph, h100s(1), memory_budget=least, recompute="none")
    assert plan.peak_memory == least and plan.graph.unchunked
