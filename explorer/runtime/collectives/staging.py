"""Gathers and reduce-scatters through buffers that are not ours: a user's, or the process group's."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.runtime.collectives.communication import Comm, Communication

# torch 2.13 renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """Collectives that only move data take any dtype this way."""
    return tensor.view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _FromGroup:
    """torch's own collectives, on buffers from a backend's allocator."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.backend.allocate_tensor(math.prod(size), dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool, op: Any = None) -> None:
        if op is None:
            all_gather_flat(as_bytes(output_tensor), as_bytes(input_tensor), group=group)
        else:
            reduce_scatter_flat(output_tensor, input_tensor, op=op, group=group)


def for_group(communication: Communication, group: Any, device: torch.device) -> Communication:
    """With the process group's allocator turned into collectives that use it, if it has one."""
    if not communication.process_group_allocator:
        return communication
    backend = group._get_backend(device)
    if backend.supports_tensor_alloc(device):
        return Communication(all_gather=_FromGroup(backend), reduce_scatter=_FromGroup(backend))
    warnings.warn(
        f"process_group_allocator has no effect: the {dist.get_backend(group)} backend has no allocator on this "
        f"{device.type} device, so the buffers are ordinary ones. It needs NCCL, on GPUs that support multicast.",
        ExplorerWarning,
        stacklevel=2,
    )
    return Communication()


def staged_all_gather(comm: Comm, group: Any, output: Tensor, tensor: Tensor) -> None:
    """As in FSDP2, the input is this rank's slice of the output. The result is copied out, so buffers can be reused."""
    buffer = _allocate(comm, output)
    own = buffer.view(group.size(), -1)[group.rank()].copy_(tensor.view(-1))
    _wait(comm(output_tensor=buffer, input_tensor=own, group=group, async_op=False))
    output.view(-1).copy_(buffer)


def staged_reduce_scatter(comm: Comm, group: Any, output: Tensor, tensor: Tensor) -> None:
    sent, received = _allocate(comm, tensor).copy_(tensor.view(-1)), _allocate(comm, output)
    _wait(comm(output_tensor=received, input_tensor=sent, group=group, op=dist.ReduceOp.SUM, async_op=False))
    output.view(-1).copy_(received)


def _allocate(comm: Comm, like: Tensor) -> Tensor:
    buffer = comm.allocate((like.numel(),), dtype=like.dtype, device=like.device)
    given = (tuple(buffer.shape), buffer.dtype, buffer.device) if isinstance(buffer, Tensor) else type(buffer).__name__
    if given != (wanted := ((like.numel(),), like.dtype, like.device)) or not buffer.is_contiguous():
        raise ExplorerError(
            f"{type(comm).__name__}.allocate was asked for {wanted} and gave {given}. "
            "Return a contiguous tensor of that size, dtype and device."
        )
    return buffer


def _wait(handle: Any) -> None:
    if hasattr(handle, "wait"):
        handle.wait()
