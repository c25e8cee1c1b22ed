"""`load_state_dict` and extra state, against the same calls on one device."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import explorer
from explorer import ExplorerError
from tests.cautions import warns
from tests.helpers import h100s
from tests.training import assert_same_state, assert_same_step, call, check_on

pytestmark = pytest.mark.slow

X = torch.linspace(-1, 1, 56).view(8, 7)


class Scaled(nn.Linear):
    scale = 1.0

    def __init__(self):
        super().__init__(7, 6)
        self.register_buffer("seen", torch.zeros(()))
        self.notes = {"best": torch.zeros(2), "names": ("a", "b")}

    def get_extra_state(self):
        return {"scale": self.scale, "notes": self.notes, "seen": self.seen.item()}

    def set_extra_state(self, state):
        self.scale, self.notes["names"] = state["scale"], state["notes"]["names"]
        self.notes["best"].copy_(state["notes"]["best"])

    def forward(self, x):
        return super().forward(x) * self.scale


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.second, self.third = Scaled(), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.third.weight = self.second.weight
        self.steps = torch.tensor([seed])
        self.first.scale += seed
        self.first.notes = {"best": torch.full((2,), float(seed)), "names": ("a", str(seed))}

    def get_extra_state(self):
        return self.steps

    def set_extra_state(self, state):
        self.steps.copy_(state)

    def forward(self, x):
        return self.third(self.second(self.norm(self.first(x)).tanh() + self.first(x))).square().mean()


def assert_same_model(model, reference):
    assert_same_state(model, reference)
    assert model.steps.tolist() == reference.steps.tolist()
    assert repr(model.first.get_extra_state()["notes"]) == repr(reference.first.notes)
    assert_same_step(model, reference, lambda m: call(m, X))


def whole_tensors_load(plan):
    for assign in (False, True):
        given, reference, hooked = Net(), Net(1), []
        given.second.register_load_state_dict_pre_hook(lambda module, *_, hooked=hooked: hooked.append(module))
        model = explorer.parallelize(given, plan)
        before, state = list(model.parameters()), reference.state_dict()
        assert not any(model.load_state_dict(state, assign=assign))
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True)) and hooked == [model.second]
        assert type(state["first.weight"]) is torch.Tensor
        assert_same_model(model, reference)
        assert given.steps.item() == 0 and not given.first.notes["best"].any()

    for each in (model, reference):
        each.second.load_state_dict({"weight": torch.eye(6, dtype=torch.float64)}, strict=False)
    assert_same_step(model, reference, lambda m: call(m, X))
    model.load_state_dict(explorer.parallelize(Net(2), plan).state_dict())
    assert_same_model(model, Net(2))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        model.second.load_state_dict(nn.Linear(5, 6).state_dict())
    with pytest.raises(ExplorerError, match=r"assign=True would make first\.weight torch\.float64"):
        model.load_state_dict(Net().double().state_dict(), assign=True)
    loss = call(model, X)
    model.load_state_dict(Net().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def extra_state_is_kept(plan, folder):
    model = explorer.parallelize(Net(3), plan)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, torch.optim.Adam(model.parameters())), strict=True))
    dcp.save(state, checkpoint_id=folder / "dcp")
    whole = explorer.export(model, folder / "whole", max_shard_size=200)
    one = explorer.export(model, folder / "one.safetensors")
    part = explorer.export(model, folder / "part", trainable_only=True)
    base = explorer.export(explorer.parallelize(Net(), plan), folder / "base")
    for checkpoint in (folder / "dcp", whole, one, [base, part]):
        with torch.device("meta"):
            empty = Net()
        empty.steps, empty.first.notes["best"] = torch.tensor([0]), torch.zeros(2)
        assert_same_model(explorer.parallelize(empty, plan, checkpoint=checkpoint), Net(3))
    assert load_file(one)["_extra_state"].tolist() == [3]

    bare = folder / f"bare-{dist.get_rank()}.safetensors"
    save_file({key: x for key, x in load_file(one).items() if key != "_extra_state"}, bare)
    with warns("has no _extra_state, first._extra_state"):
        explorer.parallelize(Net(), plan, checkpoint=bare)
    assert explorer.parallelize(Net(), plan, checkpoint=one, fresh="first._extra_state").first.scale == 1.0
    save_file(load_file(bare) | {"_extra_state": torch.zeros(5)}, bare)
    with pytest.raises(ExplorerError, match="can't load _extra_state"):
        explorer.parallelize(Net(), plan, checkpoint=bare, fresh="first._extra_state")
    model.first.notes["names"] = nn.Tanh()
    with warns("first._extra_state can't be exported"):
        explorer.export(model, one)


def test_state_dicts(tmp_path):
    plan = explorer.solve(explorer.capture(Net(), X), h100s(2, 2), recipe="fsdp+tp")
    check_on(4, partial(whole_tensors_load, plan), partial(extra_state_is_kept, plan, tmp_path))
