"""Python's side of a step under a plan, against the same model on one device."""

import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import random
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import explorer
from explorer import ExplorerError, ExplorerWarning
from explorer.graph import Node
from tests.helpers import Step, h100s
from tests.training import assert_close, assert_same_step, call, check_on, each_case, programs_of, sharded

X = torch.linspace(-2, 2, 24).view(4, 6).sin()
SCALE = 1.0


class Net(nn.Module):
    """`inner(self, h)` runs between two layers."""

    rate = 1.0

    def __init__(self, inner, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.inner = nn.Linear(6, 8), nn.Linear(8, 5), inner
        for name, value in copy.deepcopy(attributes).items():
            setattr(self, name, value)

    def forward(self, x):
        return self.b(self.inner(self, self.a(x).tanh())).square().mean()


@dataclasses.dataclass
class Settings:
    scale: float = 1.0
    unread: int = 0


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float = 1.0


def scale_of_the_module():
    return SCALE


def with_buffer(net, value):
    net.register_buffer("kept", value)
    return net


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -Reversed.strength * grad


def changed_by_the_loop():
    def set_global(m, i):
        globals()["SCALE"] = i + 2.0

    def held(holder, read=lambda holder: holder.value, target=None):
        """By a closure, since these can't be copied."""
        (target := target or holder).value = 1.0
        return Net(lambda m, h: h * read(holder)), lambda m, i: setattr(target, "value", i + 1.0)

    trainer, variable = Settings(), contextvars.ContextVar("scale", default=1.0)
    return {
        "weak reference": held(weakref.ref(trainer), lambda ref: ref().value, trainer),
        "proxy": held(weakref.proxy(trainer := Settings()), target=trainer),
        "shared memory": held(multiprocessing.Value("d")),
        "thread's own": held(threading.local()),
        "context": (Net(lambda m, h: h * variable.get()), lambda m, i: variable.set(i + 1.0)),
        "bytes": (Net(lambda m, h: h * m.t[0], t=bytearray([1])), lambda m, i: m.t.insert(0, i + 1)),
        "series": (Net(lambda m, h: h * m.t["a"], t=pd.Series({"a": 1.0})), lambda m, i: m.t.update({"a": i + 2.0})),
        "set": (Net(lambda m, h: h * len(m.t), t={0}), lambda m, i: m.t.add(i + 1)),
        "backward": (Net(lambda m, h: Reversed.apply(h)), lambda m, i: setattr(Reversed, "strength", i + 1.0)),
        "numpy number": (Net(lambda m, h: h / m.t, t=np.float64(1)), lambda m, i: setattr(m, "t", np.cos(i + 0.5))),
        "tuple": (Net(lambda m, h: h * m.t[0], t=(1.0,)), lambda m, i: setattr(m, "t", (i + 2.0,))),
        "function": (Net(lambda m, h: m.f(h), f=torch.tanh), lambda m, i: setattr(m, "f", [torch.sin, F.gelu][i % 2])),
        "closure": (Net(lambda m, h: m.f(h), f=abs), lambda m, i: setattr(m, "f", lambda h: h * (i + 1))),
        "nested": (Net(lambda m, h: h * m.t["a"][0], t={"a": [1.0]}), lambda m, i: m.t["a"].insert(0, i + 2.0)),
        "record": (Net(lambda m, h: h * m.t.scale, t=Settings()), lambda m, i: setattr(m.t, "scale", i + 2.0)),
        "slots": (Net(lambda m, h: h * m.t.scale, t=Slots()), lambda m, i: setattr(m.t, "scale", i + 2.0)),
        "namespace": (Net(lambda m, h: h * m.t.s, t=SimpleNamespace(s=1)), lambda m, i: setattr(m.t, "s", i + 2)),
        "array": (Net(lambda m, h: h * float(m.t[0]), t=np.ones(2)), lambda m, i: m.t.fill(i + 2)),
        "tensor's data": (Net(lambda m, h: h * m.t, t=torch.ones(8)), lambda m, i: m.t.data.fill_(i + 2)),
        "absent": (Net(lambda m, h: h * getattr(m, "t", 1)), lambda m, i: i and setattr(m, "t", i + 2)),
        "vars": (Net(lambda m, h: h * vars(m)["t"], t=1), lambda m, i: setattr(m, "t", i + 2)),
        "class": (Net(lambda m, h: h * m.rate), lambda m, i: i and setattr(Net, "rate", i + 2.0)),
        "global": (Net(lambda m, h: h * scale_of_the_module()), lambda m, i: i and set_global(m, i)),
        "submodule": (Net(lambda m, h: m.f(h), f=nn.ReLU()), lambda m, i: i == 1 and setattr(m, "f", nn.SiLU())),
    }


def counts(m, h):
    m.t += 1
    return h * min(m.t / 3, 1)


def counts_in_a_record(m, h):
    m.t.scale *= 2
    return h * m.t.scale


def counts_in_an_array(m, h):
    m.t += 1
    return h * torch.tensor(m.t, dtype=torch.float32)


def remembers(m, h):
    m.t.append(len(m.t) + 1)
    return h * sum(m.t)


def averages(m, h):
    m.t = 0.5 * m.t + h.detach().mean(0)
    return h - m.t


def averages_in_place(m, h):
    m.t.mul_(0.5).add_(h.detach().mean(0))
    return h - m.t


def carries_its_state(m, h):
    m.t = h if m.t is None else h + m.t.detach()
    return m.t


def uses_the_last_step_later(m, h):
    m.steps += 1
    out = h + m.t if m.steps > 2 else h
    m.t = h.detach()
    return out


def queues(m, h):
    m.t.append(h.detach().mean(0))
    return h + torch.stack(list(m.t)).sum(0)


def caches_a_table(m, h):
    if m.t is None:
        m.t = torch.arange(8.0).cos()
    return h * m.t


@functools.cache
def table_of(size):
    return torch.arange(size).float().cos()


def grows_a_buffer(m, h):
    new = h.detach().mean(0, keepdim=True)
    m.kept = new if m.kept is None else torch.cat([m.kept, new])
    return h + m.kept.sum(0)


def keeps_the_old_buffer(m, h):
    m.t, m.kept = m.kept, h.detach().mean(0)
    return h * (1 + m.t)


def assigns_a_buffers_data(m, h):
    m.kept.data = 0.9 * m.kept + h.detach().mean(0)
    return h - m.kept


def freezes_a_layer(m, h):
    m.t += 1
    m.b.requires_grad_(m.t < 3)
    return h


def changed_by_the_forward():
    return {
        "counter": Net(counts, t=0),
        "record": Net(counts_in_a_record, t=Settings()),
        "array": Net(counts_in_an_array, t=np.zeros(8)),
        "list": Net(remembers, t=[]),
        "tensor": Net(averages, t=torch.zeros(8)),
        "tensor in place": Net(averages_in_place, t=torch.zeros(8)),
        "state": Net(carries_its_state, t=None),
        "state that is read later": Net(uses_the_last_step_later, t=None, steps=0),
        "queue": Net(queues, t=deque(maxlen=2)),
        "memoized table": Net(lambda m, h: h * table_of(8)),
        "table": Net(caches_a_table, t=None),
        "buffer that grows": with_buffer(Net(grows_a_buffer), torch.zeros(1, 8)),
        "buffer that is None": with_buffer(Net(grows_a_buffer), None),
        "old buffer": with_buffer(Net(keeps_the_old_buffer), torch.zeros(8)),
        "buffer's data": with_buffer(Net(assigns_a_buffers_data), torch.zeros(8)),
        "requires_grad": Net(freezes_a_layer, t=0),
        "random": Net(lambda m, h: h * random.random()),
        "numpy": Net(lambda m, h: h * torch.from_numpy(np.random.rand(8)).float()),
        "own generator": Net(lambda m, h: h * m.t.uniform(), t=np.random.default_rng(0)),
    }


def follows_one_device(reference, change=lambda model, step: None):
    model = sharded(reference, X)
    for step in range(4):

        def loss_of(each, step=step):
            random.seed(step), np.random.seed(step), change(each, step)
            return call(each, X + step)

        assert_same_step(model, reference, loss_of)
    if isinstance(kept := getattr(reference, "t", None), torch.Tensor):
        assert_close(model.t, kept)
    elif isinstance(kept, int | list | Settings):
        assert model.t == kept


def attributes_follow_one_device():
    each_case(changed_by_the_loop(), follows_one_device)
    each_case(changed_by_the_forward(), follows_one_device)


def sums_its_own_terms(m, h):
    m.t.clear()
    m.t.append(h.abs().mean())
    m.last, m.shape = h, h.shape
    return h * (1 + sum(m.t))


def what_is_not_read_costs_no_trace():
    reference = Net(sums_its_own_terms, t=[], log=[], settings=Settings(), rnn=nn.LSTM(8, 8))
    reference.b.register_forward_pre_hook(lambda _, args: (args[0],))
    reference.inner = lambda m, h: sums_its_own_terms(m, m.rnn(h)[0]) * m.settings.scale
    model = sharded(reference, X)
    for step in range(8):
        model.log.append(step)
        model.settings.unread = model.step = step
        assert_same_step(model, reference, lambda m: call(m, X[: 4 - step % 2]))  # noqa: B023
        assert model.shape == reference.shape == model.last.shape
    assert len(programs_of(model)) <= 3
    assert programs_of(model)[-2].plan.program is model._explorer.plan.program


def a_table_that_the_user_holds_is_shared():
    table, reference = {"scale": 1.0}, Net(lambda m, h: remembers(m, h) * m.table["scale"], t=[])
    reference.table = table
    plan = explorer.solve(explorer.capture(reference, X), h100s(2), recipe="fsdp")
    model = explorer.parallelize(reference, plan)
    for table["scale"] in (1.0, 3.0):
        assert_same_step(model, reference, lambda m: call(m, X))


def stashes(m, h):
    m.t, m.logged = h.abs().mean(), h.detach().max()
    return h


def stashes_in_a_buffer(m, h):
    m.kept = h.abs().mean()
    return h


def stashed_tensors_are_right_or_refused():
    reference = Net(stashes)
    model = sharded(reference, X)
    for step in range(2):
        loss, _ = call(model, X + step), reference(X + step)
        assert_close(model.logged, reference.logged)
        for use in (lambda: loss + model.t, lambda: model.t.item(), lambda: torch.stack([model.t])):  # noqa: B023
            with pytest.raises(ExplorerError, match="was stashed by a layer or a hook"):
                use()
    features = []
    model.a.register_forward_hook(lambda module, args, output: features.append(output.detach()))
    for step in range(2):
        call(model, X + step)
        assert_close(features.pop(), reference.a(X + step))
    model = sharded(with_buffer(Net(stashes_in_a_buffer), torch.zeros(())), X)
    for _ in range(2):
        call(model, X).backward()
        with pytest.raises(ExplorerError, match="left in an attribute or a buffer"):
            (call(model, X) + model.kept).backward()


def assigns_data(m, h):
    h.data = h.data.sign()
    return h


def renormalizes(m, h):
    m.b.weight.data = torch.renorm(m.b.weight.data, 2, 0, 0.3)
    return h


def goes_backward(m, h):
    h.sum().backward(retain_graph=True)
    return h


def counts_in_the_backward(m, h):
    h.register_hook(lambda grad: m.kept.add_(1) * 0 + grad)
    return h


def reseeds(m, h):
    torch.manual_seed(5)
    return h + torch.randn_like(h)


def what_no_graph_can_do_is_refused():
    def refused(net, message):
        with pytest.raises(ExplorerError, match=message):
            call(sharded(net, X), X)

    cases = {
        "activation's data": (Net(assigns_data), r"assigns to a tensor's \.data"),
        "weight's data": (Net(renormalizes), r"assigns to a tensor's \.data"),
        "backward": (Net(goes_backward), r"calls backward\(\)"),
        "hook": (with_buffer(Net(counts_in_the_backward), torch.zeros(())), "custom backward changes a buffer"),
        "iterator": (Net(lambda m, h: h * next(m.t), t=itertools.count(1)), r"the iterator model\.t"),
        "seed": (Net(reseeds), "seeds a torch generator"),
        "generator": (Net(lambda m, h: h + torch.rand(8, generator=torch.Generator())), "seeds a torch generator"),
        "entropy": (Net(lambda m, h: h * np.random.default_rng().uniform()), "seed those alike"),
        "ranks apart": (Net(lambda m, h: h * m.t, t=torch.full((8,), 1.0 + dist.get_rank())), "the model's graph"),
    }
    each_case(cases, refused)
    model = sharded(Net(lambda m, h: h if m.a.weight.grad is None else 2 * h), X)
    call(model, X).backward()
    with pytest.raises(ExplorerError, match=r"reads the gradient of 'a\.weight'"):
        call(model, X)


def penalizes_a_slope(m, h):
    (slope,) = torch.autograd.grad(m.b(h).tanh().sum(), h, create_graph=True)
    return h * (1 + slope.square().sum())


def second_derivatives():
    for inner in (penalizes_a_slope, lambda m, h: torch.func.grad(lambda v: m.b(v).tanh().sum())(h)):
        reference = Net(inner)
        assert_same_step(sharded(reference, X), reference, lambda m: call(m, X))
    for inner in (lambda h: F.rms_norm(h, (8,)), lambda h: F.scaled_dot_product_attention(*[h[None]] * 3)):
        net = Net(lambda m, h: h + torch.autograd.grad(inner(h).sin().sum(), h, create_graph=True)[0])  # noqa: B023
        with pytest.raises(ExplorerError, match="second derivative"):
            sharded(net, X)
    reference = Net(lambda m, h: h)
    model = sharded(reference, X.clone().requires_grad_())
    points = [X.clone().requires_grad_() for _ in range(2)]
    (point,), _ = model.distribute_batch(points[0])
    (slope,) = torch.autograd.grad(model(point), point, create_graph=True)
    assert_close(slope, torch.autograd.grad(reference(points[1]), points[1])[0])
    for differentiate in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, model.a.weight)):
        with pytest.raises(ExplorerError, match="no second derivative"):
            differentiate(slope.square().sum())
    share = X.chunk(2)[model.data_rank]
    for transformed in (torch.func.grad(model), torch.func.vmap(model), torch.func.jacrev(model)):
        with pytest.raises(ExplorerError, match=r"torch\.func"):
            transformed(share)


def drawn_effects_match_or_are_refused(seeds):
    """Chains of layers with effects, in changing modes, while the loop changes one of them."""
    for seed in seeds:
        draw = random.Random(seed)
        layers = [*changed_by_the_forward().values(), Net(stashes), Net(sums_its_own_terms, t=[])]
        layers = draw.sample(layers, draw.randint(1, 2))
        changed, change = draw.choice([*changed_by_the_loop().values()])
        layers += [changed, Net(assigns_data)][: 1 + (draw.random() < 0.15)]
        reference = Step(lambda m, x: sum(layer(x) for layer in m.layers), layers=nn.ModuleList(layers))
        try:
            model = sharded(reference, X)
            for step in range(4):
                scale, evaluates, changes = draw.choice((1, 2)), draw.random() < 0.25, step and draw.random() < 0.5

                def loss_of(each):
                    random.seed(step), np.random.seed(step)  # noqa: B023
                    if changes:  # noqa: B023
                        change(each.layers[layers.index(changed)], step)  # noqa: B023
                    return call(each, scale * X)  # noqa: B023

                if evaluates:
                    with torch.no_grad():
                        assert_close(loss_of(model), loss_of(reference))
                else:
                    assert_same_step(model, reference, loss_of)
        except ExplorerError as error:
            assert layers[-1].inner is assigns_data, f"seed {seed}: {error}"
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def a_few_drawn_effects():
    drawn_effects_match_or_are_refused(range(10))


def many_drawn_effects():
    drawn_effects_match_or_are_refused(range(10, 150))


@pytest.mark.sweep
def test_many_drawn_effects():
    check_on(2, many_drawn_effects)


def traces_are_freed():
    model = sharded(Net(lambda m, h: F.rms_norm(h, (8,))), torch.ones(2, 200, 6))
    explorer.training.traces._PROGRAMS_KEPT = 2

    def nodes_after(lengths):
        for length in lengths:
            call(model, torch.ones(2, length, 6)).backward()
        gc.collect()
        return sum(type(item) is Node for item in gc.get_objects())

    assert nodes_after(range(2, 6)) == nodes_after(range(6, 12))


class Doubles(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


def a_write_to_an_input_warns_once():
    reference = Doubles(lambda self, h: h)
    model = sharded(reference, X.clone())
    with pytest.warns(ExplorerWarning, match="writes to its input 'x' in place"):
        assert_same_step(model, reference, lambda each: call(each, X.clone()))
    assert_same_step(model, reference, lambda each: call(each, X[:2].clone()))


@pytest.mark.slow
def test_effects_on_two_ranks():
    check_on(
        2,
        a_write_to_an_input_warns_once,
        attributes_follow_one_device,
        what_is_not_read_costs_no_trace,
        a_table_that_the_user_holds_is_shared,
        stashed_tensors_are_right_or_refused,
        what_no_graph_can_do_is_refused,
        second_derivatives,
        a_few_drawn_effects,
        traces_are_freed,
    )


class Frozen(dict):
    def update(self, *args, **kwargs):
        raise TypeError("read-only")

    __setitem__ = clear = update


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_leaves_every_kind_of_attribute_as_it_was(fails):
    def inner(m, h):
        m.nested["a"].append(m.config["width"])
        m.settings.scale, m.slots.scale, Net.rate = 2.0, 2.0, 2.0
        m.array += m.generator.uniform() + random.random() + np.random.rand()
        m.total += h.sum()
        vars(m)["new"] = h
        m.b.register_forward_hook(lambda *_: None)
        return h * (h.sum().item() if fails else 1)

    attributes = {"nested": {"a": []}, "settings": Settings(), "slots": Slots()}
    model = Net(inner, array=np.zeros(2), generator=np.random.default_rng(0), total=torch.zeros(()), **attributes)
    model.config, states = Frozen(width=6), repr((random.getstate(), np.random.get_state()))
    try:
        explorer.capture(model, X)
    except ExplorerError:
        assert fails
    assert {name: getattr(model, name) for name in attributes} == attributes and Net.rate == 1
    assert model.config == {"width": 6} and not hasattr(model, "new") and not model.b._forward_hooks
    assert not model.array.any() and model.generator.uniform() == np.random.default_rng(0).uniform()
    assert model.total == 0 and not model.total.requires_grad and type(model.a.weight) is nn.Parameter
    assert states == repr((random.getstate(), np.random.get_state()))
    assert "__getattribute__" not in vars(Net) | vars(nn.Linear)


@pytest.mark.slow
def test_a_diffusers_model_is_captured_and_left_as_it_was():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4, "norm_num_groups": 2}
    model = diffusers.DiTTransformer2DModel(**sizes).eval()
    args, config = (torch.randn(2, 4, 4, 4), torch.tensor([1, 2]), torch.tensor([3, 4])), dict(model.config)
    before = model(*args).sample
    assert explorer.capture(model, args, loss_fn=lambda output: output.sample.square().mean()).training
    assert dict(model.config) == config and torch.equal(model(*args).sample, before)
