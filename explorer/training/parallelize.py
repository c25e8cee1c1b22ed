"""`parallelize`: a model that runs a plan, for any optimizer and loop."""

import functools
import types
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from explorer.capture.arguments import digest
from explorer.capture.model_state import check_model
from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.runtime.checkpoint.weights import Transforms
from explorer.runtime.collectives.communication import Communication
from explorer.sharding.storable import storable
from explorer.training import plan_checks
from explorer.training.batches import Arguments
from explorer.training.calls import Dispatcher, settings_of
from explorer.training.module_copy import copy_modules, on_meta
from explorer.training.ranks import Ranks
from explorer.training.state import sharded_copy

# What the root module does around its forward. It is part of the trace, and must not run a second time outside it.
_TRACED = (
    "forward",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
)


class Parallelized(nn.Module):
    """What `parallelize` adds to a model's own class."""

    _explorer: Dispatcher
    _one_device: tuple[type[nn.Module], dict[str, Any]]

    @property
    def data_rank(self) -> int:
        """Which share of the batch this rank takes. Ranks with the same number must be given the same samples."""
        return self._explorer.batches.rank

    @property
    def data_size(self) -> int:
        """Into how many shares the batch is cut."""
        return self._explorer.batches.size

    def shard_batch(self, /, *args: Any, **kwargs: Any) -> Arguments:
        """This rank's share of a global batch, as `(args, kwargs)`."""
        return self._explorer.batches.cut(self, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ExplorerError(
            "a parallelized model can't be pickled or copied. Save it with explorer.export() or "
            "torch.distributed.checkpoint, and call parallelize() again for a second model."
        )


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
    is loaded from `checkpoint`, or initialized shard by shard.

    Args:
        mesh: A DeviceMesh with the plan's axes. By default one is made, and the process group is started if need be.
        checkpoint: A safetensors file, index or folder, a hub name, a distributed checkpoint, or a list of those.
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
    ranks = Ranks(plan.cluster, mesh)
    with ranks.together():
        if isinstance(model, Parallelized):
            raise ExplorerError("the model is already parallelized. Pass the one-device model.")
        model, communication = check_model(model), Communication.of(communication)
        plan_checks.check_state(model, plan.graph)
        plan_checks.check_frozen(model, plan.graph)
        plan_checks.check_tf32(plan.tf32)
    steps = [(type(step).__name__, getattr(step, "node", 0)) for step in plan.program.forward + plan.program.backward]
    mark = f"the plan {digest((steps, [buffer.layout for buffer in plan.program.buffers])):x}"
    ranks.require_same("the plan", mark, "Solve once, save the plan, and load that file on every rank.")

    layouts = {
        name: storable(plan.layout(parameter.node), plan.graph.nodes[parameter.node].shape, ranks.shape)
        for name, parameter in plan.graph.parameters.items()
    }
    result = sharded_copy(model, plan.graph, ranks, layouts, checkpoint, transforms, fresh)
    kind, traced = type(result), {key: vars(result).pop(key) for key in _TRACED if key in vars(result)}
    vars(result).update({key: OrderedDict() for key in traced if key != "forward"})

    @functools.wraps(kind.forward)
    @torch.compiler.disable  # solve(compile=True) is what compiles the program
    def forward(self: Parallelized, /, *args: Any, **kwargs: Any) -> Any:
        return self._explorer(self, args, kwargs)

    members = {"forward": forward, "__module__": kind.__module__}
    result.__class__ = types.new_class(kind.__name__, (kind, Parallelized), exec_body=lambda body: body.update(members))
    # The captured tensors would keep the whole model alive.
    bare = replace(plan, graph=replace(plan.graph, tensors={}, derived={}, rerun=None))
    result._one_device, result._explorer = (kind, traced), Dispatcher(bare, ranks, layouts, one_device, communication)
    result._explorer.first_settings = settings_of(result)
    return result


def one_device(model: nn.Module) -> nn.Module:
    """On the meta device, the model that a parallelized one stands for, as it is now."""
    result = copy_modules(model, on_meta)
    kind, traced = vars(result).pop("_one_device")
    del vars(result)["_explorer"]
    result.__class__ = kind
    vars(result).update({key: item.copy() if isinstance(item, dict) else item for key, item in traced.items()})
    return result
