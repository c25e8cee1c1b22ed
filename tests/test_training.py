"""`parallelize` on CPU ranks, against one-device PyTorch."""

import copy
import itertools
import math
import os
import random
import subprocess
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

import explorer
from explorer import ExplorerError
from explorer.runtime.collectives.communication import Communication
from explorer.runtime.launch.spawn import loopback_only
from explorer.sharding.layout import Layout
from explorer.sharding.storable import storable
from explorer.training.dtensors import placements_of
from explorer.training.plan_checks import check_forward
from tests.helpers import h100s, random_plan, tight_plan
from tests.training import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    call,
    check_on,
    from_file,
    llama,
    programs_of,
    tokens,
    whole,
)

CLUSTER = h100s(2, 2)


def tied_and_frozen():
    model = llama(tie_word_embeddings=True, num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    return model


def train(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    history = []
    for step in range(steps):
        for micro in range(2):
            loss = call(model, **tokens((2 * step + micro) % 6, padded=True)).loss
            history.append(loss.item())
            loss /= 2
            (128 * loss).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= 128
        history.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)).item())
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(history)


def follows_one_device(plan, steps):
    reference = tied_and_frozen()
    model = explorer.parallelize(reference, plan)
    assert isinstance(model, type(reference))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(isinstance(p, DTensor) for p in model.parameters())
    assert_same_state(model, reference)
    assert_close(train(model, steps), train(reference, steps), 3e-4)
    (step,) = programs_of(model)
    assert step.plan.program is plan.program  # what was predicted is what runs


def other_shapes_and_modes(plan, shapes):
    reference = tied_and_frozen()
    model = explorer.parallelize(reference, plan)
    places = [p.to_local().data_ptr() for p in model.parameters()]
    for batch, length in [*shapes, shapes[0]]:
        assert_same_step(model, reference, lambda m: call(m, **tokens(1, batch, length, padded=True)).loss)  # noqa: B023
    assert model._explorer.traces.counts.total() == len(shapes)
    batch = tokens(2, 5, 8)
    with torch.no_grad():
        output = call(model.eval(), **batch)
        assert output.logits is None and output.past_key_values is None
        assert_close(output.loss, reference.eval()(**batch).loss)
    with torch.inference_mode():
        logits = call(model, batch["input_ids"].clone()).logits
        assert isinstance(logits, DTensor)
        assert_close(logits, reference(batch["input_ids"]).logits)
    assert places == [p.to_local().data_ptr() for p in model.parameters()]


def allow_going_over_the_budget():
    """A tight plan has no room to accumulate gradients, or to return logits."""
    warnings.filterwarnings("ignore", ".*over the plan's budget")


@pytest.mark.sweep
def test_any_plan_trains_at_any_shape():
    graph = explorer.capture(tied_and_frozen(), (), tokens(0, padded=True) | {"use_cache": False})
    plans = [explorer.solve(graph, CLUSTER, recipe=recipe) for recipe in (None, "ddp", "hsdp")]
    plans += [tight_plan(graph, CLUSTER), *(random_plan(graph, CLUSTER, random.Random(seed)) for seed in range(3))]
    shapes = [(7, 10), (8, 9), (3, 3), (1, 2)]
    checks = [(partial(follows_one_device, plan, 2), partial(other_shapes_and_modes, plan, shapes)) for plan in plans]
    check_on(4, allow_going_over_the_budget, *itertools.chain(*checks))


def classifier(dropout=0.0, activation=nn.ReLU, width=12):
    torch.manual_seed(0)
    layers = (
        nn.Linear(6, width, bias=False),
        nn.BatchNorm1d(width),
        activation(),
        nn.Dropout(dropout),
        nn.Linear(width, 5),
    )
    return nn.Sequential(*layers)


class WithLoss(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = classifier(**options)

    def forward(self, x, y, scale=1.0):
        return scale * F.cross_entropy(self.net(x), y)


def samples(rows=8):
    generator = torch.Generator().manual_seed(rows)
    labels = torch.randint(5, (rows,), generator=generator)
    labels[:3] = -100
    return torch.randn(rows, 6, generator=generator), labels


def a_loss_outside_the_model(plan):
    reference = classifier()
    model = explorer.parallelize(reference, plan)
    for rows in (8, 7):
        x, y = samples(rows)
        (_, own), _ = model.shard_batch(x, y)
        for labels in (y, own):  # the global labels, or this rank's
            assert_same_step(model, reference, lambda m: F.cross_entropy(call(m, x), labels if m is model else y))  # noqa: B023
    losses = [
        lambda out: out.square().mean() + out.flatten().logsumexp(0),
        lambda out: F.mse_loss(out * torch.arange(5.0), torch.ones(7, 5)) + (out @ out.t()).std(),
        lambda out: out[out > 0].sum() / len(out),  # no graph describes this one
    ]
    for loss in losses:
        assert_same_step(model, reference, lambda m: loss(call(m, x)))  # noqa: B023
    with torch.no_grad():
        output, expected = call(model.eval(), x), reference.eval()(x)
    assert output.to_local().shape[0] < 7
    assert (output.argmax(-1) == y).sum().item() == (expected.argmax(-1) == y).sum().item()
    assert f"{output.mean():.3f}" == f"{expected.mean():.3f}"


def autograd_as_usual(plan):
    reference = WithLoss()
    model = explorer.parallelize(reference, plan, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")))
    x, y = samples()
    share = x.chunk(model.data_size)[model.data_rank]
    assert model.data_size == 4 and torch.equal(model.shard_batch(x, y=y)[0][0], share)
    assert_same_step(model, reference, lambda m: call(m, x, y) + call(m, -x[:5], y=y[:5], scale=0.5))
    assert_same_step(model, reference, lambda m: call(m, x, y) + sum(p.square().sum() for p in m.parameters()))
    before = model.net[0].weight.grad.clone()
    ours, theirs = (torch.autograd.grad(call(m, x, y), m.net[0].weight)[0] for m in (model, reference))
    assert_close(ours, theirs)
    assert_close(model.net[0].weight.grad, before.full_tensor())
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for each, given in zip((model, reference), inputs, strict=True):
        call(each, given, y).backward()
    assert_same_gradients(model, reference)
    assert_close(*(given.grad.chunk(4)[model.data_rank] for given in inputs))
    for each in (model, reference):
        each.net[4].requires_grad_(False)
        each.net[1].eps = 0.5
    assert_same_step(model, reference, lambda m: call(m, x, y))


def dropout_follows_the_seed(plan):
    model = explorer.parallelize(WithLoss(dropout=0.5), plan)

    def losses(seed):
        torch.manual_seed(seed)
        return [call(model, *samples()).item() for _ in range(2)], torch.rand(()).item()

    first, after = losses(dist.get_rank())
    assert first[0] != first[1] and (first, after) == losses(dist.get_rank()) and first != losses(9)[0]
    everyone = [None] * 4
    dist.all_gather_object(everyone, (tuple(first), after))
    assert [len(set(column)) for column in zip(*everyone, strict=True)] == [1, 4]


def errors_reach_every_rank(plan, for_two):
    rank, (x, y) = dist.get_rank(), samples()
    model = explorer.parallelize(WithLoss(), plan)
    (own_x, own_y), _ = model.shard_batch(x, y)
    calls = {
        r"'x' has the shape \[32, 6\] over all ranks, larger than the captured \[8, 6\]": lambda: model(x, y),
        "'scale' was not captured": lambda: model(own_x, own_y, scale=torch.ones(())),
        r"disagree on the input 'x'.*\[batch, 6\], and rank 2 has .*\[batch, 5\]": lambda: model(
            own_x[:, : 6 - (rank == 2)], own_y
        ),
        r"\[1, 2, 2, 2\] rows": lambda: model(own_x[rank == 0 :], own_y[rank == 0 :]),
        "disagree on the argument 'scale'": lambda: model(own_x, own_y, scale=rank),
        "'x' is float64, but was captured as float32": lambda: model(own_x.double(), own_y),
        "the batch is empty": lambda: model(own_x[:0], own_y[:0]),
        "disagree on train": lambda: model.train(rank != 3)(own_x, own_y),
        r"net.0.weight has the shape \[10, 6\], and \[12, 6\] in the plan": lambda: explorer.parallelize(
            WithLoss(width=10 if rank == 1 else 12), plan
        ),
        "it runs net.2:gelu.*and the plan net.2:relu": lambda: call(
            explorer.parallelize(WithLoss(activation=nn.GELU), plan), x, y
        ),
        "is frozen, but trains in the plan": lambda: explorer.parallelize(WithLoss().requires_grad_(False), plan),
        "the plan is for 2 ranks.*the world size is 4": lambda: explorer.parallelize(WithLoss(), for_two),
        "disagree on the plan": lambda: explorer.parallelize(WithLoss(), for_two if rank else plan),
        r"the mesh is \(4,\)": lambda: explorer.parallelize(WithLoss(), plan, mesh=init_device_mesh("cpu", (4,))),
        "already parallelized": lambda: explorer.parallelize(model, plan),
        "can't be pickled or copied": lambda: copy.deepcopy(model),
    }
    for message, attempt in calls.items():
        with pytest.raises(ExplorerError, match=message):
            attempt()
            pytest.fail(f"no error for: {message}")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for attempt in (lambda: model.train()(own_x, own_y), lambda: explorer.parallelize(WithLoss(), plan)):
        with pytest.raises(ExplorerError, match="tf32=False, but torch has tf32 turned on"):
            attempt()
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert_same_step(model, WithLoss(), lambda m: call(m, x, y))  # and nothing was lost


class Numbered(nn.Linear):
    def __init__(self, *bounds):
        super().__init__(4, 4)
        self.bounds = bounds

    def forward(self, x):
        return (super().forward(x) * torch.arange(*self.bounds)).sum()


def test_a_forward_that_runs_another_overload_is_told_which():
    traced, planned = (explorer.capture(Numbered(*bounds), (torch.ones(2, 4),)) for bounds in ((4,), (0, 4)))
    with pytest.raises(ExplorerError, match=r"(?s)runs aten.arange.default.*the plan aten.arange.start.*same version"):
        check_forward(traced, planned)


def optimizers_and_a_gradient_scaler(plan):
    for options in ({"foreach": True}, {"fused": True}):
        reference = WithLoss()
        histories = []
        for each in (explorer.parallelize(reference, plan), reference):
            optimizer, scaler = torch.optim.AdamW(each.parameters(), lr=0.01, **options), torch.amp.GradScaler("cpu")
            histories.append([])
            for step in range(4):
                loss = call(each, *samples())
                scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()  # a step to skip
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(each.parameters(), 0.1, foreach=True)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=False)
                histories[-1] += [loss.item(), scaler.get_scale()]
        assert histories[0] == pytest.approx(histories[1], rel=1e-4)


class Twice(nn.Module):
    """Two weights with one gradient, and a result that is a view of what the backward reads."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.linspace(-end, 1, 30).view(6, 5)) for end in (1, 2))
        self.register_forward_hook(lambda module, args, output: output | {"loss": 2 * output["loss"]})

    def forward(self, x):
        hidden = (x @ (self.a + self.b)).tanh()
        return {"loss": hidden.square().mean(), "extra": SimpleNamespace(hidden=hidden.t(), note="kept")}


def kept_outputs_hooks_and_shared_gradients(plan):
    reference, (x, _) = Twice(), samples()
    model = explorer.parallelize(reference, plan)
    assert_same_step(model, reference, lambda m: call(m, x)["loss"])
    for each in (model, reference):
        nn.utils.clip_grad_norm_(each.parameters(), 0.01)
    assert_same_gradients(model, reference)
    output = call(model, x)
    assert output["extra"].note == "kept"
    torch.testing.assert_close(output["extra"].hidden.full_tensor(), reference(x)["extra"].hidden)
    with pytest.raises(ExplorerError, match=r"a gradient reached output\.extra\.hidden"):
        (output["loss"] + output["extra"].hidden.sum()).backward()
    loss = call(model, x)["loss"]
    loss.backward(retain_graph=True)
    with pytest.raises(ExplorerError, match="the backward has already run"):
        loss.backward()


def ranks_seeded_apart_train_one_model(plan):
    model = WithLoss()
    with torch.no_grad():
        model.net[0].weight += dist.get_rank()
    assert_same_state(explorer.parallelize(model, plan), WithLoss())


def test_training_on_four_ranks(tmp_path):
    graph = explorer.capture(tied_and_frozen(), (), tokens(0, padded=True) | {"use_cache": False})
    language = from_file(explorer.solve(graph, CLUSTER, recipe="fsdp+tp", grad_accum=2), tmp_path)
    x, y = samples()
    graph = explorer.capture(WithLoss(), (x, y))
    fsdp = from_file(explorer.solve(graph, CLUSTER, recipe="fsdp"), tmp_path)
    outside = explorer.capture(classifier(), x, loss_fn=lambda out: F.cross_entropy(out, y))
    check_on(
        4,
        partial(follows_one_device, language, 20),
        partial(other_shapes_and_modes, language, [(5, 7), (1, 10)]),
        partial(a_loss_outside_the_model, from_file(explorer.solve(outside, CLUSTER, recipe="fsdp+tp"), tmp_path)),
        partial(autograd_as_usual, fsdp),
        partial(
            dropout_follows_the_seed,
            explorer.solve(explorer.capture(WithLoss(dropout=0.5), (x, y)), CLUSTER, recipe="hsdp"),
        ),
        partial(errors_reach_every_rank, fsdp, explorer.solve(graph, h100s(2))),
        partial(ranks_seeded_apart_train_one_model, fsdp),
        partial(optimizers_and_a_gradient_scaler, explorer.solve(graph, CLUSTER, recipe="fsdp+tp")),
        partial(
            kept_outputs_hooks_and_shared_gradients,
            explorer.solve(explorer.capture(Twice(), x, keep_outputs=True), CLUSTER, recipe="ddp"),
        ),
    )


@pytest.mark.parametrize("mesh", [(2, 2), (4, 2), (3, 2), (2, 2, 2)])
def test_weights_are_stored_where_dtensor_expects_them(mesh):
    changed = 0
    for axes, size in itertools.product(itertools.permutations(range(len(mesh))), range(1, 20)):
        planned = Layout((axes,), (1,))
        layout = storable(planned, (size,), mesh)
        changed += layout != planned
        for at in itertools.product(*map(range, mesh)):
            (rows,) = layout.box((size,), mesh, at)
            (length,), (start,) = _compute_local_shape_and_global_offset((size,), mesh, at, placements_of(layout, mesh))
            assert range(start, start + length) == range(rows.start, rows.stop)
    assert bool(changed) == (mesh != (2, 2))


def test_a_plan_for_several_ranks_says_how_to_start_them():
    plan = explorer.solve(explorer.capture(WithLoss(), samples()), CLUSTER, recipe="ddp")
    with pytest.raises(ExplorerError, match="torchrun --nproc-per-node 4"):
        explorer.parallelize(WithLoss(), plan)


class CountedGather:
    calls = 0

    def allocate(self, size, *, dtype, device):
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op):
        self.calls += 1
        dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor, group=group)


def with_own_collectives(plan):
    gather, reference = CountedGather(), WithLoss()
    model = explorer.parallelize(reference, plan, communication=Communication(all_gather=gather))
    assert_same_step(model, reference, lambda m: call(m, *samples()))
    assert gather.calls
    assert_close(call(torch.compile(model), *samples()), reference(*samples()))


def in_mixed_precision(plan):
    reference = llama()
    model = explorer.parallelize(reference, plan)
    for batch in (tokens(0), tokens(1, 3, 5)):
        assert_same_step(model, reference, lambda m: call(m, **batch).loss, 5e-2)  # noqa: B023
    for step in programs_of(model):
        assert {node.dtype for node in step.sources.values() if node.op == "parameter"} == {"bfloat16"}


@pytest.mark.sweep
def test_compiled_plans_own_collectives_and_mixed_precision():
    compiled = explorer.solve(explorer.capture(WithLoss(), samples()), h100s(2), recipe="fsdp", compile=True)
    graph = explorer.capture_hf(llama().config, batch_size=8, seq_len=10, compute_dtype="bf16")
    mixed = explorer.solve(graph, h100s(2), recipe="fsdp", reduce_dtype="fp32")
    check_on(2, partial(with_own_collectives, compiled), partial(in_mixed_precision, mixed))


SCRIPT = """
import sys, torch, explorer
from torch import nn
sys.modules["cvxpy"] = sys.modules["transformers"] = None
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 7))
x = torch.randn(11, 6)
sharded = explorer.parallelize(model, explorer.load("plan.json"))
for each, batch in ((sharded, sharded.shard_batch(x)[0][0]), (model, x)):
    each(batch).square().mean().backward()
for ours, theirs in zip(sharded.parameters(), model.parameters()):
    torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
print("matched")
"""


@pytest.mark.sweep
@pytest.mark.parametrize("mesh", [(1,), (3, 2)])
def test_a_script_with_no_solver_and_no_process_group_of_its_own(tmp_path, mesh):
    """Seven rows on 3×2 are a strided shard that DTensor would cut elsewhere."""
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 7))
    graph = explorer.capture(model, torch.ones(12, 6), loss_fn=lambda out: out.square().mean())
    explorer.solve(graph, h100s(*mesh), recipe="fsdp+tp" if mesh[1:] else None).save(tmp_path / "plan.json")
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=6"]
    command = [sys.executable, *torchrun * len(mesh[1:]), "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | loopback_only())
    assert done.returncode == 0 and done.stdout.count("matched") == math.prod(mesh), done.stderr[-3000:]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_training_over_nccl():
    graph = explorer.capture(tied_and_frozen(), (), tokens(0, padded=True) | {"use_cache": False})
    plan = explorer.solve(graph, h100s(2), recipe="fsdp", tf32=False)
    check_on(2, partial(follows_one_device, plan, 5), partial(other_shapes_and_modes, plan, [(5, 7)]), device="cuda")
