import pytest
import torch
from torch import nn

import explorer
from explorer.graph import ops
from explorer.hardware.work import FLOP_COUNTS
from explorer.sharding.signature import RULES
from tests.helpers import Step, assert_matches, h100s, one_device

pytestmark = pytest.mark.slow

OP = "explorer_tests.project.default"


@torch.library.custom_op("explorer_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.t()


project.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))
project.register_autograd(
    lambda ctx, grad: (grad @ ctx.saved_tensors[1], grad.flatten(0, -2).t() @ ctx.saved_tensors[0].flatten(0, -2)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.fixture
def example():
    torch.manual_seed(0)
    model = Step(
        lambda m, x: project(m.fc(x), m.weight).square().mean(),
        fc=nn.Linear(8, 8),
        weight=nn.Parameter(torch.randn(6, 8)),
    )
    yield model, (torch.randn(4, 3, 8),), {}
    RULES.pop(OP, None), FLOP_COUNTS.pop(OP, None)


def test_an_op_with_no_rule_runs_replicated_with_a_warning(example):
    with pytest.warns(
        explorer.ExplorerWarning,
        match=r"explorer_tests.project.* at test_custom_ops.py:\d+ .*replicated.* µs to gather",
    ):
        plan = explorer.solve(explorer.capture(*example), h100s(2), recipe="fsdp")
    assert plan.nodes().set_index("op").placement[OP] == {"dp": "R"}
    assert_matches(one_device(*example), explorer.run_on_gpus(plan, device="cpu", check=True, steps=1))


@pytest.mark.filterwarnings("error")
def test_a_rule_shards_and_prices_it(example):
    explorer.register_op(project, "...k,nk->...n", flops=lambda x, weight: 1e9 * x[0] * x[2])
    plan = explorer.solve(explorer.capture(*example), h100s(2, 2), pins={":project": {"dp": "S(0)", "tp": "P"}})
    assert 8e9 / 67e12 < plan.nodes().set_index("op").time[OP] < 3 * 8e9 / 67e12
    assert_matches(one_device(*example), explorer.run_on_gpus(plan, device="cpu", check=True, steps=1))


@pytest.mark.filterwarnings("ignore::explorer.ExplorerWarning")
def test_a_file_may_call_it_only_once_it_is_registered(example, tmp_path):
    loaded = explorer.load(explorer.solve(explorer.capture(*example), h100s(1)).save(tmp_path / "plan.json"))
    ops.TRUSTED.remove(OP)  # as in a new process
    with pytest.raises(explorer.ExplorerError, match="register_op"):
        explorer.run_on_gpus(loaded, device="cpu")
    explorer.register_op("explorer_tests::project")
    assert explorer.run_on_gpus(loaded, device="cpu", check=True, steps=1).max_error < 1e-5


def test_bad_rules_are_named(example):
    for arguments, message in ((("no::such",), "torch has no op"), ((project, "x y"), "not an einsum")):
        with pytest.raises(explorer.ExplorerError, match=message):
            explorer.register_op(*arguments)
    explorer.register_op(project, "mk,nk->mn")
    with pytest.raises(explorer.ExplorerError, match=r"does not fit .* \[4, 3, 8\], \[6, 8\] -> \[4, 3, 6\]"):
        explorer.solve(explorer.capture(*example), h100s(2))
