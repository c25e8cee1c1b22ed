"""Vision-language models, constant inputs, unused weights and unrolled loops."""

import copy
import warnings
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import explorer
from tests.helpers import Step, assert_matches, h100s, one_device, replay_all, tight_plan
from tests.trainers import Case, assert_as_in_one_process, run_on_ranks, trained
from tests.training import assert_same_step, call, check_on, each_case, from_file, programs_of
from tests.vision_models import FAMILIES, IMAGE, batch_of, config_of, model_of

ROWS, LENGTH, SIDE = 4, 48, (16, 16)
MAIN = ("llava", "gemma3", "qwen2_5_vl")


def graph_of(family, **options):
    usual = {"batch_size": ROWS, "seq_len": LENGTH, "images": 1, "image_size": SIDE}
    return explorer.capture_hf(config_of(family), **usual | options)


def codes(plan):
    return [note.code for note in plan.notes]


def _trains(family, plan, layouts):
    reference = model_of(family)
    model = explorer.parallelize(copy.deepcopy(reference), plan)
    traces = []
    warnings.filterwarnings("ignore", "this call is not the captured one")  # uneven rows exceed a tight budget
    for seed, sizes in enumerate([EVEN, EVEN, EVEN, *layouts]):
        batch = batch_of(reference, plan.graph.inputs, sizes, LENGTH, seed)
        assert_same_step(model, reference, lambda each, batch=batch: call(each, **batch, use_cache=False).loss)
        traces.append(len(programs_of(model)))
    assert traces[1] == traces[2] <= 2  # wherever the images lie in their rows; CLIP's first call installs hooks
    batch["input_ids"][0, -1] = IMAGE
    with pytest.raises(explorer.ExplorerError, match=r"[Ii]mage"):
        call(model, **batch, use_cache=False)


EVEN, UNEVEN = [[SIDE]] * ROWS, [[SIDE, SIDE], [], [SIDE], [SIDE]]


@pytest.mark.slow
def test_training_matches_one_device(tmp_path):
    plans = {
        name: from_file(explorer.solve(graph_of(name, padded=True), h100s(2), recipe="fsdp"), tmp_path) for name in MAIN
    }
    check_on(2, partial(each_case, {name: (name, plan, []) for name, plan in plans.items()}, _trains))


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["fsdp", "fsdp+tp", "searched"])
def test_every_family_with_images_in_any_rows(family, kind, tmp_path):
    graph = graph_of(family, padded=kind == "fsdp")
    plan = tight_plan(graph, h100s(2)) if kind == "searched" else explorer.solve(graph, h100s(2), recipe=kind)
    layouts = [UNEVEN]
    if "image_grid_thw" in graph.inputs:
        layouts.append([[(8, 24)], [], [(8, 8), (24, 16)], [(32, 8)]])
    check_on(2, partial(_trains, family, from_file(plan, tmp_path), layouts))


@pytest.mark.sweep
def test_replays_of_a_model_with_its_own_batch_match_one_device():
    cases = []
    for family in MAIN:
        batch = batch_of(model := model_of(family), graph_of(family).inputs, EVEN, LENGTH) | {"use_cache": False}
        graph = explorer.capture(model, kwargs=batch, constants=batch.keys() & {"image_grid_thw"})
        cases.append((one_device(model, (), batch), tight_plan(graph, h100s(2))))
    for (expected, _), run in zip(cases, replay_all([plan for _, plan in cases]), strict=True):
        assert_matches(expected, run)


@pytest.mark.parametrize("family", MAIN)
def test_each_rank_is_priced_for_its_own_images(family):
    plans = [explorer.solve(graph_of(family, batch_size=2 * n), h100s(n), recipe="ddp") for n in (1, 4)]
    one, four = (plan.nodes().query("op.str.contains('matmul|attention|convolution')")["time"].sum() for plan in plans)
    assert four == pytest.approx(one, rel=0.02) and not {"batch_mixed", "unknown_op"} & set(codes(plans[1]))


def test_the_tower_trains_unless_it_is_frozen_and_is_named_if_it_is_unused():
    def trained(graph):
        return {name.split(".")[1] for name, parameter in graph.parameters.items() if parameter.has_gradient}

    whole, text = graph_of("gemma3"), graph_of("gemma3", images=None, image_size=None)
    assert trained(whole) - trained(graph_of("gemma3", frozen="*.vision_tower")) == {"vision_tower"}
    (note,) = (note for note in explorer.solve(text, h100s(2), recipe="fsdp").notes if note.code == "unused_weights")
    assert "model.vision_tower, model.multi_modal_projector (" in note and trained(text) == {"language_model"}
    assert all("lora_" in name for name, p in graph_of("llava", lora=2).parameters.items() if p.has_gradient)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 8}, "16 tokens.*at least 18"),
        ({"images": -1}, "whole number"),
        ({"images": None}, "image_size is for"),
        ({"frozen": "*.vision_towr"}, "vision_tower"),
        ({"packed": 8}, "packed"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        graph_of("llava", **options)


def test_a_text_model_takes_no_images():
    with pytest.raises(explorer.ExplorerError, match="vision-language"):
        explorer.capture_hf("llama3-8b", batch_size=1, seq_len=8, images=1)


def cropped(m, x, size):
    return m.layer(x[:, : int(size[0])]).square().mean()


def _is_traced_again(plan):
    torch.manual_seed(0)
    reference, x = Step(cropped, layer=nn.Linear(4, 4)), torch.randn(4, 6, 4)
    model = explorer.parallelize(copy.deepcopy(reference), plan)
    for size in (3, 5, 3):
        assert_same_step(model, reference, partial(call, x=x, size=torch.tensor([size])))
    assert len(programs_of(model)) == 2


@pytest.mark.slow
def test_a_call_with_other_constants_is_traced_again(tmp_path):
    model, inputs = Step(cropped, layer=nn.Linear(4, 4)), {"x": torch.zeros(4, 6, 4), "size": torch.tensor([5])}
    for constants, message in {(): "constants=", "sise": "Nearest: 'size'"}.items():
        with pytest.raises(explorer.ExplorerError, match=message):
            explorer.capture(model, kwargs=inputs, constants=constants)
    plan = explorer.solve(explorer.capture(model, kwargs=inputs, constants="size"), h100s(2), recipe="fsdp")
    check_on(2, partial(_is_traced_again, from_file(plan, tmp_path)))


def test_a_scan_is_stopped_in_its_first_layer_unless_it_is_short():
    def scanned(layers, length):
        config = transformers.MambaConfig(hidden_size=16, num_hidden_layers=layers, vocab_size=32)
        return explorer.capture_hf(config, batch_size=2, seq_len=length)

    with warnings.catch_warnings(action="error", category=explorer.ExplorerWarning):
        with pytest.raises(explorer.ExplorerWarning, match=r"layers\.0\.mixer.*unrolled"):
            scanned(48, 2048)
        assert len(scanned(1, 16).nodes) < 2000


def tuned(family, setting):
    """Its collator joins the samples' patches, as a processor does."""
    model, names = model_of(family), graph_of(family, padded=True).inputs
    samples = [batch_of(model, names, [[SIDE]], LENGTH, seed) for seed in range(8)]
    parts = {
        "train_dataset": samples,
        "data_collator": lambda rows: {n: torch.cat([x[n] for x in rows]) for n in names},
    }
    return trained(setting.trainer(given=model, changes={"remove_unused_columns": False}, **parts))


def plan_of(family):
    return explorer.solve(graph_of(family, padded=True), h100s(2), recipe="fsdp")


@pytest.mark.sweep
def test_a_trainer_takes_images(tmp_path):
    cases = {family: Case(partial(tuned, family), partial(plan_of, family), 1e-3) for family in MAIN}
    for family, result in run_on_ranks(cases, tmp_path).items():
        assert_as_in_one_process(cases[family], *result)
