"""The class of a parallelized model: the user's own, with a forward that runs a plan."""

import functools
import types
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.runtime.collectives.communication import Communication
from explorer.sharding.layout import Layout
from explorer.training.batches import Arguments
from explorer.training.calls import Dispatcher, settings_of
from explorer.training.module_copy import copy_modules, on_meta
from explorer.training.ranks import Ranks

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


def as_parallelized(
    result: Any, plan: Plan, ranks: Ranks, layouts: dict[str, Layout], communication: Communication
) -> Any:
    """Make a sharded copy of a model run `plan`."""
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
