"""`Software`: each option moves the figure that it should, and leaves a program that runs right."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import explorer
from explorer import Recipe, Software
from explorer.graph import ops
from explorer.program.instructions import Compute
from explorer.views.call import solve_call
from tests.benchmarks.decoder import Decoder, Shape
from tests.helpers import assert_matches, h100s, one_device, replay_all
from tests.training import from_file

DENSE = Shape(layers=2, hidden=4096, ffn=14336, heads=32, kv_heads=8, head_dim=128, vocab=32000, plain_torch=True)
MIXTURE = replace(DENSE, experts=32, top_k=8, expert_ffn=1024)
SMALL = Shape(layers=2, hidden=16, ffn=24, heads=4, kv_heads=2, head_dim=4, vocab=32)
TP, RING, EP = Recipe(tensor_axis="tp"), Recipe(context_axis="tp", context="ring"), Recipe(expert_axis=["dp", "tp"])
CLUSTER, GIB = h100s(4, 8), 2**30


@cache
def graph_of(shape):
    with torch.device("meta"):
        model, ids = Decoder(shape), torch.zeros(32, 8192, dtype=torch.int64)
    return explorer.capture(model, (ids, ids.clone()), compute_dtype="bf16")


def priced(recipe="fsdp", shape=DENSE, cluster=CLUSTER, options=None, **software):
    options = {"recipe": recipe, "memory_budget": "1TiB", "software": Software(**software)} | (options or {})
    return explorer.solve(graph_of(shape), cluster, **options)


def attention_time(plan):
    events = (event for event in plan.simulation.events if isinstance(event.instruction, Compute))
    return sum(event.task.time for event in events if plan.graph.nodes[event.instruction.node].op in ops.ATTENTIONS)


def test_attention_kernels_rank_as_published_and_the_default_is_torchs():
    names = ["flash3", "flex", "flash2", "flash1", "efficient", "math"]
    times = {name: attention_time(priced(attention=name)) for name in ("auto", "cudnn", *names)}
    assert sorted(names, key=times.get) == names and times["auto"] == times["cudnn"] < times["flash2"] / 1.5
    ampere = explorer.Cluster("a100", CLUSTER.mesh)
    assert len({attention_time(priced(cluster=ampere, attention=name)) for name in ("auto", "flash2", "flash3")}) == 1
    scores = 32 * 8192**2 * 4
    assert priced(attention="math").peak_memory > priced().peak_memory + scores


@pytest.mark.parametrize(
    "option, job",
    [
        ("fused_ops", {}),
        ("fused_loss", {}),
        ("fused_context", {"recipe": RING}),
        ("overlap_tensor", {"recipe": TP}),
        ("flat_buffers", {"recipe": "zero1", "options": {"grad_accum": 8}}),
        ("fused_dispatch", {"recipe": EP, "shape": MIXTURE}),
        ("overlap_experts", {"recipe": EP, "shape": MIXTURE}),
        ("fp8_gather", {"recipe": TP, "options": {"fp8": True, "compile": True}}),
        ("fp8_experts", {"recipe": EP, "shape": MIXTURE, "options": {"fp8": True, "compile": True}}),
    ],
)
def test_an_option_shortens_the_step_and_says_that_it_is_not_run(option, job):
    plain, plan = priced(**job), priced(**job, **{option: True})
    assert plain.step_time / 3 < plan.step_time < plain.step_time
    assert f"Software({option}=True)" in next(note for note in plan.notes if note.code == "other_software")
    assert not any(note.code == "other_software" for note in plain.notes)


def test_with_no_overlap_every_collective_is_exposed():
    plan = priced(overlap_data=False)
    assert plan.exposed_comm_time == pytest.approx(sum(e.task.time for e in plan.simulation.events if e.task.link))
    assert plan.step_time > priced().step_time


def test_megatrons_state_takes_its_documented_bytes():
    """Six for each weight, and twelve over the data ranks."""
    plan = priced("zero1", options={"grad_accum": 8}, flat_buffers=True)
    state = sum(plan.simulation.peak[kind] for kind in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(plan.graph.n_parameters * (6 + 12 / 32), rel=1e-3)


def test_a_fused_loss_holds_the_logits_once_and_regathering_holds_no_whole_sequence():
    wide = replace(DENSE, vocab=256000)
    logits = 8192 * wide.vocab
    fused, plain = (priced(shape=wide, fused_loss=flag).simulation.peak["activations"] for flag in (True, False))
    assert plain > 12 * logits and 2 * logits < fused < 2 * logits + 4 * GIB
    held, regathered = (priced(TP, regather=flag).simulation.peak["activations"] for flag in (False, True))
    assert held - regathered == 2 * DENSE.layers * 7 * 8192 * DENSE.hidden * 2  # 7/8 of two inputs a layer, 8 samples


def test_small_tensor_parallel_layers_wait_for_the_host():
    def waiting(length):
        with torch.device("meta"):
            model, ids = Decoder(DENSE), torch.zeros(1, length, dtype=torch.int64)
        plan = explorer.solve(explorer.capture(model, (ids, ids.clone()), compute_dtype="bf16"), h100s(1, 8), recipe=TP)
        assert plan.placements["embedding.weight"]["tp"] == "S(0)"  # though one sample has no batch dim to find it by
        return sum(e.task.time for e in plan.simulation.events if e.task.kind == "host_wait") / plan.step_time

    assert waiting(512) > 0.2 and waiting(2**16) < 0.01


def test_it_is_saved_and_written_as_it_was_given(tmp_path):
    plan = priced(TP, attention="flash3", regather=True)
    assert from_file(plan, tmp_path).options == plan.options
    scope = {"explorer": explorer, "graph": plan.graph}
    exec(solve_call(plan), scope)
    assert scope["plan"].step_time == plan.step_time and "Software(attention=" in plan.to_torch()


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Software(attention="flash4"), "attention"),
        (lambda: Software(regather="no"), "True or False"),
        (lambda: priced(None, overlap_tensor=True), "Pass a recipe"),
        (lambda: priced(options={"software": "megatron"}), "explorer.Software"),
        (lambda: Recipe(expert_tensor_parallel=True, tensor_axis="tp"), "needs an expert_axis"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        make()


def test_tensor_parallelism_around_experts_shares_out_their_work():
    def experts(recipe):
        plan = priced(recipe, MIXTURE, options={"expert_imbalance": 1})
        events = (e for e in plan.simulation.events if isinstance(e.instruction, Compute))
        return plan, sum(e.task.time for e in events if plan.graph.nodes[e.instruction.node].op == ops.EXPERT_MATMUL)

    (_, alone), (folded, by_token) = experts(EP), experts(replace(EP, tensor_axis="tp"))
    split, by_feature = experts(Recipe(expert_axis="dp", tensor_axis="tp", expert_tensor_parallel=True))
    assert by_token == alone and alone <= by_feature < 3 * alone  # narrow matmuls, and not 8 ranks' repeats
    name = "layers.0.experts.down"
    assert (folded.placements[name], split.placements[name]) == (
        {"dp": "S(0)", "tp": "S(0)"},
        {"dp": "S(0)", "tp": "S(1)"},
    )
    assert folded.step_time < 1.5 * priced(EP, MIXTURE, options={"expert_imbalance": 1}).step_time


@pytest.mark.sweep
def test_such_plans_still_match_one_device():
    torch.manual_seed(0)
    model = Decoder(replace(SMALL, experts=4, top_k=2, expert_ffn=8, shared_ffn=8, dense_layers=1))
    batch = tuple(torch.randint(SMALL.vocab, (4, 8)) for _ in range(2))
    graph, split = (
        explorer.capture(model, batch),
        Recipe(expert_axis="dp", tensor_axis="tp", expert_tensor_parallel=True),
    )
    every = {name: not value for name, value in vars(Software()).items() if isinstance(value, bool)}
    plans = [
        explorer.solve(graph, h100s(2, 2), recipe=recipe, software=software, grad_accum=2)
        for recipe in (split, replace(EP, tensor_axis="tp", no_sync=True), TP)
        for software in (None, Software(**every))
    ]
    for run in replay_all(plans):
        assert_matches(one_device(model, batch, {}), run)
