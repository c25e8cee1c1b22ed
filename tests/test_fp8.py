"""`solve(fp8=True)`: which layers it takes, what it costs, and its numbers beside torchao's emulation."""

import copy
import random
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import explorer
from explorer.graph.fp8 import fp8_layers
from explorer.runtime.kernels import fp8
from tests import training
from tests.helpers import TOLERANCE, Step, h100s, mlp_graph, one_device, random_plan, replay_all
from tests.stock_models import build
from tests.test_torch_source import on_torchrun

ALIGNED = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
ALIGNED |= {"num_key_value_heads": 2}


def in_torchao(model, layers):
    config = Float8LinearConfig(emulate=True)
    return convert_to_float8_training(copy.deepcopy(model), config=config, module_filter_fn=lambda _, n: n in layers)


def distance(found, wanted):
    """Over all gradients. One entry that rounds the other way moves its own by several percent, and this by little."""
    assert found.keys() == wanted.keys()
    apart, whole = (
        torch.cat([each(name).flatten() for name in wanted]) for each in (lambda n: found[n] - wanted[n], wanted.get)
    )
    return float(apart.norm() / whole.norm())


def assert_as_torchao(found, emulated, plain):
    assert distance(emulated, plain) > 0.02 and distance(found, emulated) < distance(emulated, plain) / 10


def shares_mean(model, batch, ranks):
    """The gradients of data parallelism, in which each rank has scales of its own."""
    shares = [{name: x.chunk(ranks)[rank] for name, x in batch.items()} for rank in range(ranks)]
    gradients = [one_device(model, (), share)[1] for share in shares]
    return {name: sum(each[name] for each in gradients) / ranks for name in gradients[0]}


def large(**options):
    config = transformers.LlamaConfig(num_hidden_layers=2)
    return explorer.capture_hf(config, **{"batch_size": 8, "seq_len": 8192, "compute_dtype": "bf16"} | options)


def test_it_takes_aligned_linear_layers_but_no_head_or_router():
    config = transformers.Qwen3MoeConfig(
        **ALIGNED, num_hidden_layers=1, head_dim=24, num_experts=16, num_experts_per_tok=2, moe_intermediate_size=32
    )
    for trains in (True, False):  # with no loss, the head is known by its vocabulary
        layers = fp8_layers(explorer.capture_hf(config, batch_size=2, seq_len=8, training=trains))
        assert layers == {f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"}
    assert fp8_layers(mlp_graph(8, 32, 24, 32, 48, 16)) == {"net.4", "net.6"}
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    classifier = Step(lambda m, x, y: nn.functional.cross_entropy(m.net(x), y), net=net)
    assert fp8_layers(explorer.capture(classifier, (torch.randn(4, 16), torch.arange(4)))) == {"net.0"}


@pytest.mark.parametrize(
    "role, equation", [("forward", "abk,nk->abn"), ("input", "abn,nk->abk"), ("weight", "abn,abk->nk")]
)
@pytest.mark.parametrize("sizes", [(2, 8, 32, 48), (3, 5, 24, 40), (0, 5, 16, 16)])
def test_the_tensor_cores_kernel_gives_the_emulations_result(role, equation, sizes):
    """torch has `_scaled_mm` for a CPU too."""
    size, terms = dict(zip("abkn", sizes, strict=True)), equation.split("->")[0].split(",")
    a, b = (torch.randn([size[letter] for letter in term]) for term in terms)
    (native,), (emulated,) = (fp8.matmul(fp8.Fp8(role, flag), None, a, b, None, equation) for flag in (False, True))
    torch.testing.assert_close(native, emulated, rtol=1e-4, atol=1e-4)
    exact = torch.einsum(equation, a, b)
    assert (emulated - exact).norm() <= 0.1 * exact.norm()


def test_zeros_stay_zeros_and_an_overflow_shows():
    run = partial(fp8.matmul, fp8.Fp8("forward", True), None, b=torch.ones(16, 16), bias=None, equation="ak,nk->an")
    assert not run(a=torch.zeros(4, 16))[0].any()
    assert not run(a=torch.full((4, 16), torch.inf))[0].isfinite().any()


@pytest.mark.slow
def test_checked_replays_match_torchao_on_one_device():
    model, batch = training.llama(**ALIGNED, attention_bias=True), training.tokens(0, batch=4, length=12)
    graph, cluster = explorer.capture(model, (), batch), h100s(2, 2)
    layers = fp8_layers(graph)
    plans = [
        explorer.solve(graph, cluster, fp8=True),
        explorer.solve(graph, cluster, fp8=True, recipe="fsdp+tp", recompute="full"),
        explorer.solve(graph, cluster, fp8=True, recipe=explorer.Recipe(chunked_loss=True), grad_accum=2),
        explorer.solve(graph, cluster, fp8=True, recipe="fsdp", pipeline="dp", grad_accum=2),
        random_plan(graph, cluster, random.Random(0), fp8=True, fp8_layers=layers),
    ]
    emulated, plain = (one_device(each, (), batch)[1] for each in (in_torchao(model, layers), model))
    for plan, run in zip(plans, replay_all(plans), strict=True):
        assert plan.settings.fp8_layers == layers and len(layers) == 14
        assert_as_torchao(run.gradients, emulated, plain)
        assert run.max_error < 0.05 and run.peak_memory == pytest.approx(plan.peak_memory, rel=0.1)


def _trains_as_torchao(plan):
    model = training.llama(**ALIGNED)
    sharded, emulating = explorer.parallelize(copy.deepcopy(model), plan), in_torchao(model, plan.settings.fp8_layers)
    for length in (16, 7):  # the second is traced anew
        batch = training.tokens(length, batch=4, length=length)
        sharded.zero_grad()
        training.call(sharded, **batch).loss.backward()
        found = {name: training.whole(weight.grad) for name, weight in sharded.named_parameters()}
        assert_as_torchao(found, shares_mean(emulating, batch, 2), one_device(model, (), batch)[1])


@pytest.mark.slow
def test_training_has_each_ranks_own_scales_as_torchao_does(tmp_path):
    graph = explorer.capture(training.llama(**ALIGNED), (), training.tokens(0, batch=4, length=16))
    plan = training.from_file(explorer.solve(graph, h100s(2), fp8=True, recipe="fsdp"), tmp_path)
    training.check_on(2, partial(_trains_as_torchao, plan))


@pytest.mark.sweep
def test_the_source_converts_the_same_layers(tmp_path):
    model, batch = build("llama", **ALIGNED, num_hidden_layers=1)
    graph, cases = explorer.capture(model, (), batch), {}
    for name, options in {"fsdp": {}, "fsdp+tp": {"recompute": "selective"}}.items():
        plan = explorer.solve(graph, h100s(2), fp8=True, recipe=name, **options)
        emulating, ranks = in_torchao(model, plan.settings.fp8_layers), 1 if "tp" in name else 2
        expected = one_device(emulating, (), batch)[0], shares_mean(emulating, batch, ranks), {}
        job = {"model": model, "batch": batch, "one_device": expected, "sums": False, "mesh": dict(plan.cluster.mesh)}
        cases[name] = plan, job | {"source": plan.to_torch()}
    assert all(result["error"] < 0.02 for result in on_torchrun(cases, tmp_path).values())


@pytest.mark.sweep
def test_deep_source_under_tensor_parallelism_differs_only_where_an_entry_rounds_the_other_way(tmp_path):
    """A sum in another order can do that. A wrong gradient would show on every batch."""
    model, batch = build("llama", **ALIGNED, num_hidden_layers=4)
    plan = explorer.solve(explorer.capture(model, (), batch), h100s(2), fp8=True, recipe="fsdp+tp")
    job = {"model": model, "sums": False, "mesh": dict(plan.cluster.mesh), "source": plan.to_torch()}
    emulating, cases = in_torchao(model, plan.settings.fp8_layers), {}
    for index in range(12):
        own = batch | {name: torch.randint_like(batch[name], ALIGNED["vocab_size"]) for name in ("input_ids", "labels")}
        cases[str(index)] = plan, job | {"batch": own, "one_device": one_device(emulating, (), own)}
    errors = [result["error"] for result in on_torchrun(cases, tmp_path).values()]
    assert min(errors) < TOLERANCE and max(errors) < 0.3


def test_the_source_is_refused_where_torchao_would_fail():
    graph = explorer.capture(training.llama(**ALIGNED), (), training.tokens(0, length=16))
    with pytest.raises(explorer.ExplorerError, match="multiples of 16"):
        explorer.solve(graph, h100s(4), fp8=True, recipe="fsdp+tp").to_torch()


def test_it_pays_for_large_matmuls_and_only_with_fused_casts():
    def speedup(graph, **options):
        plain, plan = (explorer.solve(graph, h100s(8), fp8=flag, **options) for flag in (False, True))
        return plain.step_time / plan.step_time, plan

    graph = large()
    gain, plan = speedup(graph, recipe="fsdp", compile=True)
    assert 1.1 < gain < 1.5 and "fp8 in 14 linear layers" in repr(plan)  # torchao publishes 1.25 for llama3-8b
    assert explorer.solve(graph, plan.cluster, **plan.options).step_time == plan.step_time
    gain, plan = speedup(graph, recipe="fsdp")
    assert gain < 1 and "fp8_eager" in [note.code for note in plan.notes]
    assert speedup(large(seq_len=16), recipe="fsdp", compile=True)[0] < 1


def test_it_saves_what_torchao_saves():
    """The inputs in their own dtype, which the backward casts again. So it takes a little more memory, not less."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        in_torchao(nn.Sequential(nn.Linear(16, 16)), {"0"})(torch.randn(16, 16, requires_grad=True))
    assert saved == [torch.float32] * 2
    graph = mlp_graph(2**16, 1024, 1024, 1024, compute_dtype="bf16")
    plain, plan = (explorer.solve(graph, h100s(1), fp8=flag) for flag in (False, True))
    assert plain.peak_memory < plan.peak_memory <= plain.peak_memory + 3 * 2**16 * 1024


@pytest.mark.parametrize(
    "gpu, widths, why", [("a100", (64, 64), "has no float8"), ("h100", (60, 64), "multiples of 16")]
)
def test_elsewhere_it_changes_nothing_and_says_so(gpu, widths, why):
    graph, cluster = mlp_graph(64, *widths), explorer.Cluster(gpu, {"dp": 2})
    plain, plan = (explorer.solve(graph, cluster, fp8=flag, recipe="fsdp") for flag in (False, True))
    assert (plan.step_time, plan.peak_memory, plan.fp8) == (plain.step_time, plain.peak_memory, True)
    assert why in next(note for note in plan.notes if note.code == "fp8_no_effect")
    assert "torchao" not in plan.to_torch()


def test_the_widgets_toggle_solves_again():
    view = explorer.explore(mlp_graph(2**14, 8192, 8192, 8192, compute_dtype="bf16"), h100s(1))
    plain, view.controls.fp8.value = view.plan, True
    assert view.plan.fp8 and view.plan.step_time < plain.step_time and "fp8=True" in view.solve_call
    view.gpu = "a100"
    assert not view.plan.settings.fp8_layers
    with pytest.raises(explorer.ExplorerError, match="fp8 must be True or False"):
        view.fp8 = "yes"
