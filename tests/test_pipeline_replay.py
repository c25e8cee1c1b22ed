"""Pipelines replayed on CPU ranks, against the model on one device and against their predicted peaks."""

import copy
from functools import partial

import pytest
import torch

import explorer
from explorer.pipeline.cuts import cut_name, most_stages, possible_cuts
from explorer.runtime.launch.spawn import on_ranks
from explorer.runtime.replay.measure import Job, measure
from tests import models, pipelines
from tests.architectures import CORE, MORE, small_call
from tests.helpers import TOLERANCE, assert_matches, error_against, least_memory, one_device, replay_all
from tests.mixtures import family_call
from tests.pipelines import SCHEDULES, chain, cluster_of, pipelined
from tests.training import llama, tokens


def assert_all_match(cases):
    """Each case is a call, and its plans."""
    runs = iter(replay_all([plan for _, plans in cases.values() for plan in plans]))
    for name, (call, plans) in cases.items():
        loss, gradients, _ = one_device(*call)
        for plan in plans:
            model = copy.deepcopy(call[0])
            for _ in range(plan.settings.grad_accum):
                model(*call[1], **call[2])
            try:
                assert_matches((loss, gradients, dict(model.named_buffers())), next(runs))
            except AssertionError as error:
                raise AssertionError(f"{name} on {plan.cluster.mesh} with {plan.pipeline}") from error


def tied_llama(layers=5, batch=4):
    return llama(num_hidden_layers=layers, tie_word_embeddings=True), (), tokens(0, batch, padded=True)


@pytest.mark.slow
def test_every_schedule_matches_one_device():
    calls = {
        "tied": tied_llama(),
        "skips": pipelines.skipping(),
        "functional": pipelines.functional(),
        "batch norms": pipelines.with_batch_norms(),
        "frozen": pipelines.frozen_start(),
        "encoder and decoder": small_call("t5", batch=4, padded=True),
    }
    graphs = {name: explorer.capture(*call) for name, call in calls.items()}
    assert_all_match({n: (calls[n], [pipelined(g, {"pp": 2}, s, 3) for s in SCHEDULES]) for n, g in graphs.items()})


@pytest.mark.slow
def test_any_model_with_a_chain_can_be_cut_anywhere():
    cases = {}
    for name in models.MODELS:
        graph = explorer.capture(*(call := models.call(name)))
        cuts = [cut_name(graph, at) for at in possible_cuts(graph, 2)] if most_stages(graph) > 1 else []
        cases[name] = call, [pipelined(graph, {"pp": 2}, "zero_bubble", 1, cuts=cut, recipe="ddp") for cut in cuts]
    assert sum(len(plans) for _, plans in cases.values()) > 25
    assert_all_match(cases)


@pytest.mark.sweep
def test_stages_are_sharded_inside():
    call, mixture, skips = tied_llama(2), family_call("mixtral"), pipelines.skipping()
    graph, mesh = explorer.capture(*call), {"pp": 2, "dp": 2}
    plans = [
        pipelined(graph, mesh, s, recipe=r) for s, r in zip(SCHEDULES, ("ddp", "fsdp", "zero1", "fsdp"), strict=True)
    ]
    plans.append(pipelined(graph, {"tp": 2, "pp": 2}, "zero_bubble", recipe="fsdp+tp", recompute="full"))
    for context in ("ring", "all_gather"):
        recipe = explorer.Recipe(context_axis="dp", context=context, chunked_loss=True)
        plans.append(pipelined(graph, mesh, "zero_bubble", recipe=recipe))
    plans += [pipelined(graph, {"pp": 4}, "zero_bubble", 1), pipelined(graph, mesh, "1f1b", 1, recipe="fsdp")]
    routed = explorer.capture(*mixture)
    of_experts = [
        pipelined(routed, mesh, "zero_bubble", recipe=explorer.Recipe(expert_axis="dp")),
        pipelined(routed, mesh),
    ]
    of_skips = [pipelined(explorer.capture(*skips), each, "zero_bubble", recipe="fsdp") for each in (mesh, {"pp": 4})]
    assert_all_match({"llama": (call, plans), "mixture": (mixture, of_experts), "skips": (skips, of_skips)})


@pytest.mark.sweep
def test_searched_stages_in_the_least_memory():
    graph, mesh, plans = explorer.capture(*(call := tied_llama(4))), {"pp": 2, "dp": 2}, []
    for schedule in SCHEDULES:
        least = least_memory(graph, cluster_of(mesh), pipeline=explorer.Pipeline("pp", schedule), grad_accum=4)
        plans.append(pipelined(graph, mesh, schedule, memory_budget=least))
    assert_all_match({"llama": (call, plans)})


@pytest.mark.sweep
@pytest.mark.parametrize("name", CORE + MORE)
def test_architectures_match_one_device(name):
    graph = explorer.capture(*(call := small_call(name, batch=4, padded=True)))
    plans = [pipelined(graph, {"pp": 2, "dp": 2}, "zero_bubble", 1, recipe=recipe) for recipe in (None, "fsdp")]
    expected = one_device(*call)
    # A bias ahead of a batch norm has a gradient near zero, which is mostly rounding.
    tolerance = 2e-3 if "net" in name else 3e-4 if name == "segformer" else TOLERANCE
    for run in replay_all(plans):
        assert max(error_against(expected, run), run.max_error) <= tolerance


def _peaks(plans, device):
    return [getattr(measure(plan, Job("all_ranks", 1, False), device), "rank_peaks", None) for plan in plans]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"pp": 4}, {"pp": 2, "dp": 2}], ids=str)
def test_each_ranks_peak_is_as_predicted(mesh):
    graph = explorer.capture(chain(8, 64), torch.randn(512, 64))
    plans = [pipelined(graph, mesh, schedule, 8, recipe="fsdp") for schedule in SCHEDULES]
    plans += [pipelined(graph, mesh, schedule, 8, recompute="full") for schedule in SCHEDULES]
    for plan, peaks in zip(plans, on_ranks(partial(_peaks, plans), "cpu", 4, 4, preload=[__name__]), strict=True):
        predicted = plan.stages().groupby("rank").peak_memory.max().tolist()
        assert list(peaks) == pytest.approx(predicted, rel=0.05), plan.pipeline


def test_a_replay_is_checked_against_the_model_and_saved(tmp_path):
    """Dropout draws other numbers in each stage and micro-batch, and the same ones when it is recomputed."""
    graph = explorer.capture(chain(dropout=0.3), torch.randn(8, 16))
    plan = pipelined(graph, {"pp": 2}, "zero_bubble", recompute="full")
    run = explorer.run_on_gpus(plan, device="cpu", check=True, steps=2)
    assert (run.reference, run.max_error < TOLERANCE, max(run.rank_peaks)) == ("model", True, run.peak_memory)
    assert {span.node for span in run.timeline} <= {node.name for node in plan.stage_plans[0].graph.nodes}
    assert run.predicted.duration == plan.step_time and run.table().set_index("name").predicted["idle"] > 0
    loaded = explorer.load(run.save(tmp_path / "run.json"))
    assert (loaded.rank_peaks, repr(loaded)) == (run.rank_peaks, repr(run))
    assert "first rank" in run.to_html(tmp_path / "run.html").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::explorer.ExplorerWarning")
def test_one_device_plays_each_stage_in_turn():
    """The last stage has most of the work, and the first most of the memory."""
    graph = explorer.capture(chain(8, 128), torch.randn(512, 128))
    plan = pipelined(graph, {"pp": 3, "dp": 2}, count=24, cuts=["blocks.1", "blocks.2"], recipe="fsdp")
    run = explorer.run_on_gpus(plan, device="cpu", mode="one_rank", steps=2)
    assert run.measured == ("compute_time", "peak_memory") and run.loss is None and not run.rank_peaks
    assert 3 < run.step_time / run.compute_time < 15  # the first rank computes one block, and waits for six
    assert run.peak_memory == pytest.approx(plan.peak_memory, rel=0.05)


def test_a_forward_alone_replays():
    model, _, kwargs = tied_llama(4)
    plan = pipelined(explorer.capture(model, (), kwargs, training=False), {"pp": 2}, "auto")
    run = explorer.run_on_gpus(plan, device="cpu", check=True, steps=1)
    assert run.loss == pytest.approx(model(**kwargs).loss.item(), rel=1e-5) and run.max_error < TOLERANCE


def test_a_failed_stage_ends_a_replay():
    model, _, kwargs = tied_llama(2)
    kwargs["labels"] = kwargs["labels"].clamp(min=0) + 1000
    with pytest.raises(explorer.ExplorerError, match=r"(?s)all ranks were ended.*stage 1, on micro-batch 0"):
        explorer.run_on_gpus(pipelined(explorer.capture(model, (), kwargs), {"pp": 2}), device="cpu")
