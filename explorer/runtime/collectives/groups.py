"""The process groups and background streams that all programs in a process share."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from explorer.hardware.network import groups_along
from explorer.runtime.devices import Background
from explorer.runtime.launch.watchdog import beat
from explorer.sharding.layout import Mesh

_SHARED: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()  # by default process group


def group_along(mesh: Mesh, axes: Sequence[int], stream: int) -> Any:
    """This rank's group. Every rank must ask for the same ones, in the same order.

    Each stream has its own, so that a blocking collective never queues behind a prefetch.
    """
    shared = _SHARED.setdefault(dist.group.WORLD, {})
    if (key := (mesh, tuple(axes), stream)) not in shared:
        for ranks in groups_along(mesh, tuple(axes)).tolist():
            group = dist.new_group(ranks)
            beat()
            if dist.get_rank() in ranks:
                shared[key] = group
    return shared[key]


def background(device: torch.device, stream: int) -> Background:
    shared = _SHARED.setdefault(dist.group.WORLD, {})
    if (key := (device, stream)) not in shared:
        shared[key] = Background(device)
    return shared[key]
