"""`parallelize`: a model that runs a plan, for any optimizer and loop."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from explorer.capture.arguments import digest
from explorer.capture.model_state import check_model
from explorer.errors import ExplorerError
from explorer.plan.pipelined import PipelinePlan
from explorer.plan.plan import Plan
from explorer.program.accumulation import conversions
from explorer.program.instructions import Program
from explorer.runtime.checkpoint.weights import Transforms
from explorer.runtime.collectives.communication import Communication
from explorer.runtime.host import check_host_room
from explorer.sharding.storable import storable
from explorer.training import plan_checks
from explorer.training.constructors import with_buffers
from explorer.training.extra_state import load_extra_state
from explorer.training.loading import as_loaded
from explorer.training.parallelized import Parallelized, as_parallelized
from explorer.training.ranks import Ranks
from explorer.training.state import sharded_copy
from explorer.training.submodules import record_origins


def parallelize(
    model: nn.Module,
    plan: Plan,
    *,
    mesh: DeviceMesh | None = None,
    checkpoint: Any = None,
    transforms: Transforms | None = None,
    fresh: Sequence[str] | str = (),
    communication: Communication | None = None,
) -> Any:
    """A module of the same class and parameter names that runs `plan`, with DTensors for parameters.

    Every rank calls it. `model` is left as it was. If it is real, the first rank's values are used; what is on `meta`
    is loaded from `checkpoint`, or initialized shard by shard. Under a pipeline a rank has only its own stages'
    parameters. The others stay on `meta`, and are not among `parameters()`.

    Args:
        mesh: A DeviceMesh with the plan's axes. By default one is made, and the process group is started if need be.
        checkpoint: A safetensors file, index or folder, a hub name, a distributed checkpoint, or a list of those.
            A dict loads each into a submodule, as in `{"policy": base, "reference": base}`.
        transforms: A glob of parameter names to functions, which are applied in turn to each as it loads.
        fresh: Globs of the parameters that are not to come from the checkpoint, such as a new head.
        communication: Your own collectives, or another allocator for their buffers.

    Example:
        >>> import explorer, torch
        >>> model, x = torch.nn.Linear(64, 32), torch.randn(16, 64)
        >>> plan = explorer.solve(explorer.capture(model, x, loss_fn=torch.mean), explorer.Cluster("h100", {"dp": 1}))
        >>> sharded = explorer.parallelize(model, plan)  # under torchrun, for a plan with more ranks
        >>> args, kwargs = sharded.shard_batch(x)
        >>> sharded(*args, **kwargs).mean().backward()
        >>> sharded.weight.grad.shape
        torch.Size([32, 64])
    """
    if not isinstance(plan, Plan) or not isinstance(model, nn.Module):
        raise ExplorerError("parallelize() takes a torch.nn.Module, and then a plan from solve() or explorer.load().")
    ranks = Ranks(plan.cluster, mesh, plan.pipeline.axis if plan.pipeline else None, plan.settings.offload)
    with ranks.together():
        if isinstance(model, Parallelized):
            raise ExplorerError("the model is already parallelized. Pass the one-device model.")
        model, communication = check_model(model), Communication.of(communication)
        model = with_buffers(model)
        plan_checks.check_tf32(plan.tf32)
        check_host_room(plan.programs[0].host_bytes)
    orders = plan.orders if isinstance(plan, PipelinePlan) else ()
    mark = f"the plan {digest((list(map(_outline, plan.programs)), orders, sorted(plan.settings.fp8_layers))):x}"
    ranks.require_same("the plan", mark, "Solve once, save the plan, and load that file on every rank.")
    model, plan, weights = as_loaded(model, plan, ranks, checkpoint, transforms, fresh)
    with ranks.together():
        plan_checks.check_frozen(model, plan.graph)

    layouts = {
        name: storable(plan.layout(parameter.node), plan.graph.nodes[parameter.node].shape, ranks.shape)
        for name, parameter in plan.graph.parameters.items()
    }
    result = sharded_copy(model, plan, ranks, layouts, weights)
    result = as_parallelized(result, model, plan, ranks, layouts, communication)
    record_origins(result)
    with ranks.together():
        if weights is not None:  # last, so that it counts as a change to the model that was captured
            load_extra_state(result, weights)
    return result


def _outline(program: Program) -> object:
    steps = [(type(step).__name__, getattr(step, "node", 0)) for step in program.forward + program.backward]
    once = [(part.resident, part.deferred) for part in conversions(program)]
    return steps, once, [buffer.layout for buffer in program.buffers]
