"""Being one of the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from explorer.errors import ExplorerError
from explorer.runtime.launch.interfaces import loopback_only, towards
from explorer.runtime.launch.launcher import TIMEOUT, join_group
from explorer.runtime.launch.watchdog import Watchdog, beat


class Rank:
    """This process, as one of torchrun's."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size

    def agree(self, what: str, value: str, fix: str) -> None:
        """Ranks that run different programs would hang, or mix unrelated tensors."""
        first = self.store.compare_set(f"explorer/agree/{what}", "", value).decode()
        if first != value:
            raise ExplorerError(f"the ranks differ in their {what}: {value} here, and {first} on another. {fix}")

    def join(self, device_type: str) -> torch.device:
        local_rank, here = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
        if device_type == "cuda" and here > torch.cuda.device_count():
            raise ExplorerError(
                f"torchrun started {here} ranks on a host with {torch.cuda.device_count()} GPUs. "
                "Lower --nproc-per-node, and raise --nnodes."
            )
        meeting_point = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        for name, value in (loopback_only() if here == self.world_size else towards(*meeting_point)).items():
            os.environ.setdefault(name, value)
        store = dist.PrefixStore("group", self.store)
        device = join_group(device_type, local_rank, store=store, rank=self.rank, world_size=self.world_size)
        beat()
        return device


def under_torchrun() -> bool:
    return dist.is_torchelastic_launched()


@contextmanager
def torchrun_rank(timeout: float) -> Iterator[Rank]:
    """Whatever fails or hangs inside ends the ranks of every host, with the first error."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # The store outlives a restart of the ranks, and holds the failure that caused it.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    with Watchdog(store, rank, world_size, timeout, in_shell=True):
        yield Rank(store, rank, world_size)
        if dist.is_initialized():
            dist.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()
