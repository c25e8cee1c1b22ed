"""What a plan's reader should be told, with a code for a program to tell notes apart by."""

from typing import Literal

# Plan files hold these, and docs/solving.md says what each means. Add to them, and rename none.
Code = Literal[
    "batch_mixed",
    "batch_too_small",
    "budget_over_gpu",
    "communication_bound",
    "config_differs",
    "dequantized",
    "device_over_gpu",
    "experts_not_searched",
    "fp8_eager",
    "fp8_no_effect",
    "fp8_unsolved",
    "gpu_unmeasured",
    "host_bound",
    "kernels_extrapolated",
    "link_extrapolated",
    "logits_kept",
    "needs_no_sync",
    "network_assumed",
    "not_quantized",
    "nothing_split",
    "offload_assumed",
    "other",
    "other_software",
    "output_gathered",
    "pipeline_bubble",
    "scale_extrapolated",
    "slow_dtype",
    "tensor_parallel_unchecked",
    "tf32_no_effect",
    "tf32_unsolved",
    "unaligned_matmul",
    "unknown_op",
    "unused_weights",
]


class Note(str):
    """One of `plan.notes`: a string with a `code`. A release may reword the text, and keeps the code.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> plan = explorer.solve(graph, explorer.Cluster("h100", {"dp": 16}), recipe="fsdp")
        >>> next(note for note in plan.notes if note.code == "network_assumed")
        'The network is assumed to be 3200 Gb/s per node. Pass Cluster(..., network=) to set yours.'
    """

    code: Code

    def __new__(cls, text: str, code: Code = "other") -> "Note":
        note = super().__new__(cls, text)
        note.code = code
        return note

    @property
    def text(self) -> str:
        return str(self)
