"""How collectives are called, and where their buffers come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from explorer.errors import ExplorerError


class Comm(Protocol):
    """FSDP2's `AllGather` and `ReduceScatter` interface, so an object that was written for it works here."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Communication:
    """Your own collectives, or another allocator for the buffers of the built-in ones.

    Attributes:
        all_gather: Called as `(output_tensor, input_tensor, group, async_op)`, by keyword, on flat tensors that its
            `allocate(size, dtype=, device=)` made. It may return a handle to wait for.
        reduce_scatter: The same, and with `op`.
        process_group_allocator: Take the buffers of the built-in gathers and reduce-scatters from the process group's
            allocator, so that NCCL can register them.

    Example:
        >>> import explorer, torch
        >>> class AllGather:
        ...     def allocate(self, size, *, dtype, device):
        ...         return torch.empty(size, dtype=dtype, device=device)
        ...     def __call__(self, output_tensor, input_tensor, group, async_op):
        ...         torch.distributed.all_gather(list(output_tensor.chunk(group.size())), input_tensor, group)
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> plan = explorer.solve(graph, explorer.Cluster("h100", {"dp": 2}), recipe="fsdp")
        >>> mine = explorer.Communication(all_gather=AllGather())
        >>> explorer.run_on_gpus(plan, device="cpu", check=True, communication=mine).max_error < 1e-4
        True
    """

    all_gather: Comm | None = None
    reduce_scatter: Comm | None = None
    process_group_allocator: bool = False

    def __post_init__(self) -> None:
        for name in ("all_gather", "reduce_scatter"):
            comm = getattr(self, name)
            usable = callable(comm) and callable(getattr(comm, "allocate", None)) and not isinstance(comm, type)
            if comm is not None and not usable:
                raise ExplorerError(
                    f"{name}={comm!r:.80} must be an object that can be called and has an `allocate` method, like an "
                    "instance of FSDP2's AllGather or ReduceScatter."
                )
        if not isinstance(self.process_group_allocator, bool):
            raise ExplorerError(f"process_group_allocator must be True or False, not {self.process_group_allocator!r}.")
        if self.process_group_allocator and (self.all_gather or self.reduce_scatter):
            raise ExplorerError(
                "process_group_allocator can't be combined with your own collectives, which allocate their own "
                "buffers. Drop it, and call the backend's allocate_tensor() in your `allocate`."
            )

    @classmethod
    def of(cls, given: object) -> "Communication":
        """The argument `communication`, checked."""
        if given is not None and not isinstance(given, cls):
            raise ExplorerError(f"communication must be an explorer.Communication(...), not {given!r:.80}.")
        return given or cls()
