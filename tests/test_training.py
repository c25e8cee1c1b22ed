"""`parallelize` on CPU ranks, against one-device PyTorch."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import explorer
from explorer import ExplorerError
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
    tokens,
    whole,
)

CLUSTER = h100s(2, 2)


def tied_and_frozen():
    model = llama(tie_word_embeddings=True)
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
    ((step, *_),) = model._explorer.compiled.values()
    assert step.plan.program is plan.program  # what was predicted is what runs


def other_shapes_and_modes(plan, shapes):
    reference = tied_and_frozen()
    model = explorer.parallelize(reference, plan)
    places = [p.to_local().data_ptr() for p in model.parameters()]
    for batch, length in [*shapes, shapes[0]]:
        assert_same_step(model, reference, lambda m: call(m, **tokens(1, batch, length, padded=True)).loss)  # noqa: B023
    assert model._explorer.traces == len(shapes)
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
    assert all(
        sum(c.step.plan.simulation.peak.values()) <= plan.peak_memory for c in [*model._explorer.compiled.values()][:-1]
    )


def test_twenty_steps_and_then_other_shapes(tmp_path):
    graph = explorer.capture(tied_and_frozen(), (), tokens(0, padded=True) | {"use_cache": False})
    plan = from_file(explorer.solve(graph, CLUSTER, recipe="fsdp+tp", grad_accum=2), tmp_path)
    check_on(4, partial(follows_one_device, plan, 20), partial(other_shapes_and_modes, plan, [(5, 7), (1, 10)]))


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["free", "tight", "ddp", "fsdp", "hsdp", 1, 2, 3])
def test_any_plan_trains_at_any_shape(how):
    graph = explorer.capture(tied_and_frozen(), (), tokens(0, padded=True) | {"use_cache": False})
    if isinstance(how, int):
        plan = random_plan(graph, CLUSTER, random.Random(how))
    elif how == "tight":
        plan = tight_plan(graph, CLUSTER)
    else:
        plan = explorer.solve(graph, CLUSTER, recipe=None if how == "free" else how)
    shapes = [(7, 10), (8, 9), (3, 3), (1, 2), (6, 6)]
    check_on(4, partial(follows_one_device, plan, 3), partial(other_shapes_and_modes, plan, shapes))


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
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for attempt in (lambda: model.train()(own_x, own_y), lambda: explorer.parallelize(WithLoss(), plan)):
        with pytest.raises(ExplorerError, match="tf32=False, but torch has tf32 turned on"):
            attempt()
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert_same_step(model, WithLoss(), lambda m: call(m, x, y))  # and nothing was lost


def ranks_seeded_apart_train_one_model(plan):
    model = WithLoss()
    with torch.no_grad():
        model.net[0].weight += dist.get_rank()
    assert_same_state(explorer.parallelize(model, plan), WithLoss())


def test_outputs_autograd_dropout_and_errors(tmp_path):
    x, y = samples()
    graph = explorer.capture(WithLoss(), (x, y))
    fsdp = from_file(explorer.solve(graph, CLUSTER, recipe="fsdp"), tmp_path)
    outside = explorer.capture(classifier(), x, loss_fn=lambda out: F.cross_entropy(out, y))
    check_on(
        4,
        partial(a_loss_outside_the_model, from_file(explorer.solve(outside, CLUSTER, recipe="fsdp+tp"), tmp_path)),
        partial(autograd_as_usual, fsdp),
        partial(
            dropout_follows_the_seed,
            explorer.solve(explorer.capture(WithLoss(dropout=0.5), (x, y)), CLUSTER, recipe="hsdp"),
        ),
        partial(errors_reach_every_rank, fsdp, explorer.solve(graph, h100s(2))),
        partial(ranks_seeded_apart_train_one_model, fsdp),
    )
