"""What a capture makes of a mixture of experts, and the kernels that run it."""

import copy
import textwrap

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import explorer
from explorer.capture.experts.routing import TRACEABLE_FORM
from explorer.capture.recording import Recording
from explorer.graph import ops
from explorer.runtime.kernels import experts as kernels
from explorer.runtime.replay.reference import unsharded_step
from tests import mixtures
from tests.helpers import Step, h100s, one_device
from tests.mixtures import FAMILIES, FORMS, OFFSETS, family_call, mixture_call


def assert_the_graph_is_the_model(graph, call):
    loss, gradients, _ = one_device(*call)
    results = {graph.nodes[node].name: x for node, x in unsharded_step(graph, torch.device("cpu")).items()}
    assert results.pop(":loss").item() == pytest.approx(loss, rel=1e-5)
    found = {name.removesuffix(":gradient"): x for name, x in results.items() if name.endswith(":gradient")}
    torch.testing.assert_close(found, gradients, rtol=1e-4, atol=1e-5 * max(g.abs().max() for g in gradients.values()))


def assert_routed(call, layers=1):
    graph = explorer.capture(*call)
    kinds = {node.op for node in graph.nodes}
    assert len(graph.routes) == layers and {note.code for note in graph.notes} <= {"unused_weights"}
    assert {ops.DISPATCH, ops.EXPERT_MATMUL, ops.COMBINE} <= kinds and ops.GROUPED_MATMUL not in kinds
    assert_the_graph_is_the_model(graph, call)
    return graph


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_mixtures_are_routed(name):
    assert_routed(family_call(name, padded=True), layers=1 if name in ("qwen3_moe", "deepseek_v3") else 2)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_any_of_transformers_own_implementations_is(implementation):
    model, args, kwargs = family_call("mixtral")
    model.set_experts_implementation(implementation)
    assert_routed((model, args, kwargs), layers=2)
    assert model.config._experts_implementation == implementation


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_put_rows_back_is_recognized(form):
    assert_routed(mixture_call(form=FORMS[form]))


@pytest.mark.parametrize("choices", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_no_form_makes_data_parallelism_send_activations(form, choices):
    graph = explorer.capture(*mixture_call(form=FORMS[form], choices=choices))
    assert set(explorer.solve(graph, h100s(2), recipe="ddp").collectives().kind) == {"all_reduce"}


def twice_each(rows):
    return torch.arange(2 * rows) // 2


BY_INDEX = {  # and whether each row of the result needs only its own
    "picked": (lambda x: x[twice_each(8)], True),
    "selected": (lambda x: x.index_select(0, twice_each(8).int()), True),
    "added": (lambda x: x.index_add(0, twice_each(8), x.repeat_interleave(2, 0).sin(), alpha=3), True),
    "put": (lambda x: x.index_put((twice_each(8),), x.repeat_interleave(2, 0).sin(), accumulate=True), True),
    "in place": (lambda x: x.clone().index_add_(0, twice_each(8), x[twice_each(8)].sin()), True),
    "transposed": (lambda x: x.T.index_select(0, twice_each(8)).view(8, 16), True),
    "one row put": (lambda x: x.index_put((twice_each(8),), x[0], accumulate=True), False),
    "overwritten": (lambda x: x.index_put((torch.arange(8),), x.sin()), False),
    "tiled": (lambda x: x[torch.arange(16) % 8], False),
    "some rows": (lambda x: x[twice_each(4)], False),
    "columns": (lambda x: x[:, twice_each(8)] + x.index_select(1, twice_each(8)), False),
    "none": (lambda x: torch.cat([x[twice_each(0)], x]), False),
}


@pytest.mark.parametrize("name", BY_INDEX)
def test_an_index_that_repeats_each_row_is_traced_as_a_repeat(name):
    function, is_repeat = BY_INDEX[name]
    model = Step(lambda m, x: function(m.net(x)).cumsum(1).square().mean(), net=nn.Linear(8, 8))
    graph = explorer.capture(*(call := (model, (torch.randn(8, 8),), {})))
    assert is_repeat != any("index" in node.op for node in graph.nodes)
    assert_the_graph_is_the_model(graph, call)


@pytest.mark.parametrize("offsets", OFFSETS)
def test_each_way_to_count_is_recognized(offsets):
    assert_routed(mixture_call(offsets=OFFSETS[offsets], experts=5, choices=3))


def test_experts_may_share_weights():
    assert_routed(mixture_call(inside=mixtures.with_common_weights))


def with_a_capacity(ids, experts):
    return torch.bincount(ids.flatten(), minlength=experts).clamp(max=48).cumsum(0).int()


def by_position(layer, x, ids, weights, experts):
    """Rows go back in another order than they came in."""
    owners, order = ids.flatten().sort()
    return (experts(x[order // 2], owners)[order].view(*ids.shape, -1) * weights[..., None]).sum(1)


NOT_ROUTED = {
    "not the running count": {"offsets": with_a_capacity},
    "cumsum at": {"inside": lambda layer, rows: rows.cumsum(0)},
    "roll at": {"inside": lambda layer, rows: rows.roll(1, 0)},
    "mul at": {"inside": lambda layer, rows: rows * torch.arange(len(rows))[:, None]},
    "softmax at": {"inside": lambda layer, rows: rows.softmax(0)},
    "slice at": {"inside": lambda layer, rows: rows + rows[:1]},
    "index at": {"form": by_position},
}


@pytest.mark.parametrize("why", NOT_ROUTED)
def test_what_sees_the_order_of_rows_stays_on_the_whole_batch(why):
    graph = explorer.capture(*(call := mixture_call(**NOT_ROUTED[why])))
    assert not graph.routes
    assert_the_graph_is_the_model(graph, call)
    (note,) = (n for n in explorer.solve(graph, h100s(2), recipe="fsdp").notes if n.code == "experts_not_searched")
    assert why in note
    with pytest.raises(explorer.ExplorerError, match=f"routes no tokens.*{why}"):
        explorer.solve(graph, h100s(2), recipe=explorer.Recipe(expert_axis="dp"))


def test_tokens_that_are_dropped_by_a_sentinel_are_not_routed():
    def forward(m, x):
        scores, ids = m.router(x).max(1)
        owners, order = ids.masked_fill(scores < 0, 4).sort()
        ends = torch.histc(owners.float(), 4, 0, 3).cumsum(0).int()
        return torch.zeros_like(x).index_copy(0, order, torch._grouped_mm(x[order], m.w, ends)).sum()

    graph = explorer.capture(
        Step(forward, router=nn.Linear(8, 4), w=nn.Parameter(torch.ones(4, 8, 8))), torch.ones(6, 8)
    )
    assert not graph.routes and "masked_fill" in graph.notes[0]


def test_llama4s_experts_stay_dense_where_a_hook_watches_them():
    model, args, kwargs = family_call("llama4_text")
    model.model.layers[0].feed_forward.experts.register_forward_hook(lambda module, args, output: output + 1)
    graph = explorer.capture(model, args, kwargs)
    assert len(graph.routes) == 1
    assert_the_graph_is_the_model(graph, (model, args, kwargs))


def loop_by_where(m, x, ids, weights):
    y = torch.zeros_like(x)
    for index, (w1, w2) in enumerate(zip(m.w1, m.w2, strict=True)):
        tokens, choice = torch.where(ids == index)
        y = y.index_add(0, tokens, (x[tokens] @ w1).relu() @ w2 * weights[tokens, choice, None])
    return y


def loop_by_sizes(m, x, ids, weights):
    return x.repeat(2, 1).split(F.one_hot(ids, 4).sum((0, 1)).tolist())


def as_the_error_shows(m, x, ids, weights):
    exec(textwrap.dedent(TRACEABLE_FORM), names := {"torch": torch, "w1": m.w1, "w2": m.w2} | locals())
    return names["y"]


def by_hand(routing):
    def forward(m, x):
        weights, ids = m.router(x).softmax(-1).topk(2)
        return routing(m, x, ids, weights).square().mean()

    torch.manual_seed(0)
    w1, w2 = nn.Parameter(torch.randn(4, 8, 16)), nn.Parameter(torch.randn(4, 16, 8))
    return Step(forward, router=nn.Linear(8, 4), w1=w1, w2=w2), (torch.randn(12, 8),), {}


@pytest.mark.parametrize("loop", [loop_by_where, loop_by_sizes])
def test_a_loop_over_experts_is_shown_the_form_that_can_be_traced(loop):
    with pytest.raises(explorer.ExplorerError, match=r"test_routing.py:\d+") as caught:
        explorer.capture(*by_hand(loop))
    assert TRACEABLE_FORM in str(caught.value)


def test_the_form_that_is_shown_is_routed_and_computes_the_loop():
    assert_the_graph_is_the_model(assert_routed(by_hand(as_the_error_shows)), by_hand(loop_by_where))


def test_another_dynamic_shape_is_not_blamed_on_experts():
    with pytest.raises(explorer.ExplorerError, match="depends on the data") as caught:
        explorer.capture(Step(lambda m, x: m.fc(x)[x > 0].sum(), fc=nn.Linear(4, 4)), torch.ones(2, 4))
    assert "experts" not in str(caught.value)


def test_torchs_grouped_kernel_is_called_with_no_read_by_the_host(monkeypatch):
    """As on Blackwell, it leaves garbage in the gradient of an expert that has no rows."""
    call = mixture_call(ids=torch.tensor([3, 1]).expand(4, 6, 2).clone())
    graph, expected, calls, usual = explorer.capture(*call), one_device(*call)[1], [], torch._grouped_mm

    def grouped_mm(a, b, offsets):
        calls.append(result := usual(a, b, offsets))
        assert (a.stride(0) if b.ndim == 2 else a.stride(1)) == b.stride(1) ** (b.ndim == 2) == 1  # no ragged last dim
        if b.ndim == 2:
            result[[0, 2]] = torch.nan
        return result

    monkeypatch.setattr(kernels, "has_grouped_kernel", lambda *_: True)
    monkeypatch.setattr(torch, "_grouped_mm", grouped_mm)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    results = {graph.nodes[node].name: x for node, x in unsharded_step(graph, torch.device("cpu")).items()}
    monkeypatch.undo()
    assert len(calls) == 9
    torch.testing.assert_close({name: results[f"{name}:gradient"] for name in expected}, expected, rtol=1e-4, atol=1e-5)


def test_without_that_kernel_the_host_reads_a_layers_offsets_once(monkeypatch):
    graph, reads, usual = explorer.capture(*mixture_call()), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or usual(tensor))
    unsharded_step(graph, torch.device("cpu"))
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("options", "stored"), [({}, "bfloat16"), ({"training": False}, "bfloat16"), ({"compute_dtype": "bf16"}, "float32")]
)
def test_a_model_that_is_published_only_quantized_is_planned_in_bfloat16(options, stored, tmp_path):
    config = transformers.GptOssConfig(num_hidden_layers=1, num_local_experts=4)
    config.quantization_config = {"quant_method": "mxfp4"}
    before = copy.deepcopy(config)
    with pytest.warns(explorer.ExplorerWarning, match=r"published quantized \(mxfp4\)"):
        graph = explorer.capture_hf(config, batch_size=2, seq_len=8, **options)
    assert config == before and {parameter.dtype for parameter in graph.parameters.values()} == {stored}
    assert {node.dtype for node in graph.nodes if node.op == ops.EXPERT_MATMUL} == {"bfloat16"}
    loaded = explorer.load(explorer.solve(graph, h100s(1), recipe="ddp").save(tmp_path / "plan.json"))
    assert "dequantized" in {note.code for note in explorer.solve(loaded.graph, h100s(2), recipe="fsdp").notes}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "billions"), [("mixtral-8x7b", 46.7), ("qwen3-30b-a3b", 30.5)])
def test_the_built_in_mixtures_have_their_published_sizes(name, billions):
    graph = explorer.capture_hf(name, batch_size=1, seq_len=8, training=False)
    assert round(graph.n_parameters / 1e9, 1) == billions and graph.routes


def test_a_trace_leaves_llama4s_classes_as_they_were_and_does_not_guard_its_own_patches():
    model, args, kwargs = family_call("llama4_text")
    layer = type(model.model.layers[0].feed_forward)
    forward, recording = layer.forward, Recording(model, None)
    recording.record(args, kwargs, None, True, False)
    assert layer.forward is forward and not [place for place, _ in recording.state.writes if "forward" in place.name]
