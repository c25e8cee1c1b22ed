"""The checks of a plan's numbers: a replay and a few training steps against eager PyTorch, and the streams."""

import copy
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from explorer.graph.dtypes import torch_dtype
from explorer.hardware import Cluster
from explorer.plan.plan import Plan
from explorer.program.instructions import BLOCKING, Compute, Convert
from explorer.runtime.devices import tf32_set_to
from explorer.runtime.replay.measure import Job, measure
from explorer.runtime.replay.model_check import against_model
from explorer.runtime.replay.reference import relative_error, scales_of
from explorer.runtime.replay.stepper import Stepper
from explorer.selftest.case import Case, Finding
from explorer.selftest.plans import batch_for, planned
from explorer.training.parallelize import parallelize

_EXACT = 1e-4
_ROUNDED = {"bfloat16": 1e-1, "float16": 2e-2, "tf32": 2e-2, "fp8": 2e-1}  # both sides round, in another order
_FEW_RANKS = 4
_STEPS = 3


def collectives_of(plan: Plan) -> set[tuple[str, int]]:
    """Each kind that the program has, with its stream."""
    return {
        (task.kind, item.stream if isinstance(item, Convert) else BLOCKING)
        for program in plan.programs
        for section in program.sections.values()
        for item in section
        if isinstance(item, Compute | Convert)
        for task in item.tasks
        if task.link
    }


def _judged(case: Case, plan: Plan, device: torch.device, error: float) -> list[Finding]:
    types = {node.dtype for node in plan.graph.nodes} | {plan.settings.reduce_dtype}
    types |= {"tf32"} if plan.tf32 and device.type == "cuda" else set()
    types |= {"fp8"} if plan.fp8 else set()
    growth = max(plan.cluster.n_gpus / _FEW_RANKS, 1) ** 0.5  # a sum over ranks is rounded at each of them
    limit = max(growth * _ROUNDED[name] if name in _ROUNDED else _EXACT for name in types)
    used = collectives_of(plan)
    kinds, streams = sorted({kind for kind, _ in used}), len({stream for _, stream in used} | {BLOCKING})
    ran = f"; {', '.join(kinds)} on {streams} stream{'s' * (streams > 1)}" if used else ""
    return [Finding(case.name, error <= limit, f"error {error:.1e}, limit {limit:.1e}{ran}")]


def replay(case: Case, cluster: Cluster, device: torch.device) -> list[Finding]:
    """The loss, gradients and buffers of every rank, against the model's own step."""
    _model, plan = planned(case, cluster)
    job = Job("all_ranks", steps=1, check=True, communication=case.communication)
    if (measured := measure(plan, job, device)) is None:
        return []
    measured = against_model(plan, measured, None, device)
    if measured.reference != "model" or measured.max_error is None:
        return [Finding(case.name, False, "\n".join(["eager PyTorch gave no result", *measured.warnings]))]
    (finding,) = _judged(case, plan, device, measured.max_error)
    return [finding._replace(text="\n".join([finding.text, *measured.warnings]))]


def train(case: Case, cluster: Cluster, device: torch.device) -> list[Finding]:
    """Each step's losses and gradients under `parallelize`. The later ones show that it has the updated weights."""
    model, plan = planned(case, cluster)
    micro_steps, errors = case.settings.grad_accum, []
    with tf32_set_to(plan.tf32):
        sharded, eager = parallelize(model, plan, communication=case.communication), copy.deepcopy(model).to(device)
        ours, theirs = dict(sharded.named_parameters()), dict(eager.named_parameters())
        # With the usual eps, Adam would blow up the rounding of a gradient near zero to a whole step.
        optimizers = [torch.optim.AdamW(side.parameters(), lr=0.01, eps=1.0) for side in (sharded, eager)]
        for _ in range(_STEPS):
            batches = [[tensor.to(device) for tensor in batch_for(model, cluster)] for _ in range(micro_steps)]
            loss = sharded.forward_backward([sharded.shard_batch(*batch) for batch in batches])
            expected = torch.stack([_eager_loss(eager, batch, case.dtype) for batch in batches]).mean()
            expected.backward()
            errors.append(abs(loss.item() / expected.item() - 1))
            gradients = {name: weight.grad.full_tensor() for name, weight in ours.items()}
            errors.append(_error(gradients, {name: theirs[name].grad for name in ours}))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    worst = torch.tensor(errors, device=device).nan_to_num(torch.inf, torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return _judged(case, plan, device, float(worst))


def _eager_loss(model: torch.nn.Module, batch: list[Tensor], dtype: str | None) -> Tensor:
    """Mixed precision as in FSDP2: each weight and floating-point input is cast for its use."""
    compute = torch_dtype(dtype or "float32")
    weights = {name: weight.to(compute) for name, weight in model.named_parameters()}
    return torch.func.functional_call(
        model, weights, tuple(x.to(compute) if x.is_floating_point() else x for x in batch)
    )


def streams(case: Case, cluster: Cluster, device: torch.device) -> list[Finding]:
    """With no peers, the gradients from background streams against those from the same work in line."""
    _, plan = planned(case, cluster)
    results = []
    with tf32_set_to(plan.tf32):
        for in_line in (False, True):
            stepper = Stepper(plan, device, communication=case.communication, fake_peers=in_line)
            for _ in range(_STEPS):  # later steps reuse the memory of earlier ones
                stepper.forward_and_backward()
                stepper.update()
            results.append({str(node): gradient.cpu() for node, gradient in stepper.gradients.items()})
    return _judged(case, plan, device, _error(*results))


def _error(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor | None]) -> float:
    expected = {name: tensor for name, tensor in wanted.items() if tensor is not None}
    scales = scales_of(expected, list(expected))
    return max(relative_error(found[name], tensor, scales[name]) for name, tensor in expected.items())
