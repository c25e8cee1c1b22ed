import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.graph import ops
from explorer.hardware.work import work_of
from tests.architectures import small_call
from tests.helpers import Step, mlp_graph
from tests.models import call


def test_a_node_knows_where_it_came_from():
    def step(m, x):
        return m.block(x).sin().sum()

    graph = explorer.capture(Step(step, block=nn.Sequential(nn.Linear(4, 6))), (torch.randn(3, 4, requires_grad=True),))
    line = f"test_capture.py:{inspect.getsourcelines(step)[1] + 1}"
    assert [(n.phase, n.module, n.shape, n.dtype, n.source) for n in graph.nodes if n.op == ops.MATMUL] == [
        ("forward", "block.0", (3, 6), "float32", line),
        ("backward", "block.0", (6, 4), "float32", line),
        ("backward", "block.0", (3, 4), "float32", line),
    ]
    assert len({node.name for node in graph.nodes}) == len(graph.nodes)


@pytest.mark.parametrize("use_cache", [True, False])
def test_attention_is_one_causal_op_with_no_square_tensor(use_cache):
    model, _, kwargs = small_call("llama", attention_dropout=0.1)
    graph = explorer.capture(model, (), kwargs | {"use_cache": use_cache})
    attention = [node for node in graph.nodes if "attention" in node.op]
    assert [node.op for node in attention] == [ops.ATTENTION] * 2 + [ops.ATTENTION_BACKWARD] * 2
    assert all(node.args["is_causal"] and node.operand("key").shape[1] == 2 for node in attention)
    assert not any(node.shape[-2:] == (12, 12) for node in graph.nodes)
    assert [node.op for node in graph.nodes if node.op in ops.RESULTS] == ["loss"]


def test_a_mask_of_ones_stays_an_input():
    model, _, kwargs = small_call("llama")
    graph = explorer.capture(model, (), kwargs | {"attention_mask": torch.ones(8, 12, dtype=torch.long)})
    assert graph.consumers[graph.nodes[graph.inputs["attention_mask"].node].outputs[0].id]
    assert all(node.args["mask"] for node in graph.nodes if node.op == ops.ATTENTION)


@pytest.mark.parametrize("name", ["seven_rows", "batch_norms", "called_twice"])
def test_flops_are_those_that_torch_counts(name):
    model, args, _ = call(name)
    graph = explorer.capture(model, args)
    with FlopCounterMode(display=False) as counter:
        model(*args).backward()
    works = [work_of(n, [v.shape for v in n.inputs], [v.shape for v in n.outputs]) for n in graph.nodes if n.is_op]
    assert sum(work.flops for work in works) == counter.get_total_flops()


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_torch_are_left_as_they_were(fails):
    def step(m, x):
        m.cache = m.net(x)
        m.history.append(m.cache)
        return m.cache.sum() if not fails else m.cache.sum().item()

    model = Step(step, net=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), history=[])
    x, before, parameters = torch.randn(5, 4), copy.deepcopy(model.state_dict()), list(model.parameters())
    random_state = torch.get_rng_state()
    try:
        explorer.capture(model, (x,), compute_dtype="bf16")
    except explorer.ExplorerError:
        assert fails
    torch.testing.assert_close(model.state_dict(), before)
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True))
    assert not hasattr(model, "cache") and model.history == [] and not model.net._forward_hooks
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(F.linear(x, parameters[0]).grad_fn).__name__ == "MmBackward0"


def test_which_outputs_are_kept():
    model, _, kwargs = small_call("gpt2")

    def results(**options):
        return [
            n.name
            for n in explorer.capture(model, (), kwargs | {"use_cache": True}, **options).nodes
            if n.op in ops.RESULTS
        ]

    assert results() == [":loss"]
    assert results(keep_outputs=True) == [":output.logits", ":loss"]
    assert results(loss_fn=lambda output: output.logits.mean()) == [":loss"]
    assert not explorer.capture(model, (), kwargs, training=False).training


def test_mixed_precision_stores_wide_and_computes_narrow():
    graph = mlp_graph(4, 8, 8, 8, compute_dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in graph.parameters.values()} == {"float32"}
    assert {node.dtype for node in graph.nodes if node.op == ops.MATMUL} == {"bfloat16"}
    assert graph.tensors == {}


def test_cuda_autocast_around_the_capture_is_kept():
    torch.set_autocast_enabled("cuda", True)  # what `with torch.autocast("cuda")` does where there is a GPU
    try:
        graph = mlp_graph(4, 8, 8, 8)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert {node.dtype for node in graph.nodes if node.op == ops.MATMUL} == {"float16"}


def test_batch_dims_and_index_ranges():
    model = Step(lambda m, ids, scale: (m.table(ids.t()) * scale).sum(), table=nn.Embedding(11, 3))
    inputs = {"ids": torch.empty(5, 4, dtype=torch.long, device="meta"), "scale": torch.ones(3)}
    graph = explorer.capture(model, (), inputs, batch_dims={"ids": 1})
    assert [(i.batch_dim, i.low, i.high) for i in graph.inputs.values()] == [(1, 0, 10), (None, 0, 0)]


def test_code_that_names_cuda_or_is_compiled_captures():
    model = Step(
        lambda m, x: (m.held[0](x.cuda()) + torch.ones(4, device="cuda")).to("cuda:0").sum(), fc=nn.Linear(4, 4)
    )
    model.held = [lambda x, weight=model.fc.weight: x @ weight]
    assert explorer.capture(torch.compile(model), (torch.randn(2, 4),)).parameters["fc.weight"].has_gradient


def branches(m, x):
    h = m.fc(x)
    if h.sum() > 0:
        h = -h
    return h.sum()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            branches,
            rf"test_capture.py:{inspect.getsourcelines(branches)[1] + 2}: Python reads a tensor's value.*torch.where",
        ),
        (lambda m, x: m.fc(x).sum() * len(x.tolist()), "Python reads a tensor's value"),
        (lambda m, x: m.fc(x)[x > 0].sum(), r"test_capture.py:\d+: the shape .* depends on the data"),
        (lambda m, x: m.fc(x).sum() + x.nonzero().sum(), "depends on the data"),
        (lambda m, x: m.fc(x).sum() if torch.rand([]) < 0.5 else 0, "branches on a random number"),
        (lambda m, x: m.fc(x[:, :3]).sum(), "cannot be multiplied"),
        (lambda m, x: m.fc(x).detach().sum(), "training=False"),
        (lambda m, x: m.fc(x).sum() + m.plain[0].add_(1), "register_buffer"),
        (lambda m, x: m.fc(x).sum() + m.fc.bias.data.mul_(2).sum(), "changes the parameter 'fc.bias'"),
        (lambda m, x: None, "returns no tensor"),
    ],
)
def test_what_has_no_graph_is_named(step, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.capture(Step(step, fc=nn.Linear(4, 4), plain=[torch.zeros(())]), (torch.randn(2, 4),))


def test_models_that_are_not_plain_are_refused():
    quantized = nn.Linear(4, 4)
    quantized.weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.int8), requires_grad=False)
    refusals = {
        "is quantized": quantized,
        "already wrapped": nn.DataParallel(nn.Linear(4, 4)),
        "lazy": nn.LazyLinear(4),
        "takes a torch.nn.Module": torch.sin,
    }
    for message, model in refusals.items():
        with pytest.raises(explorer.ExplorerError, match=message):
            explorer.capture(model, (torch.randn(2, 4),))


def test_a_sharded_model_is_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from explorer.runtime.launch.launcher import join_group

    join_group("cpu", 0, fake=True, rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        for model in (
            fully_shard(nn.Linear(4, 4), mesh=mesh),
            parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel()),
        ):
            with pytest.raises(explorer.ExplorerError, match=r"already (wrapped|sharded)"):
                explorer.capture(model, (torch.randn(2, 4),))
    finally:
        torch.distributed.destroy_process_group()
