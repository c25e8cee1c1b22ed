"""`Software`: what a training stack does otherwise than stock PyTorch, or than Explorer's runtime."""

from dataclasses import dataclass, fields

from explorer.errors import ExplorerError, one_of, shown

ATTENTIONS = ("auto", "cudnn", "flash1", "flash2", "flash3", "flex", "efficient", "math")
FP8_SCALINGS = ("tensorwise", "rowwise", "delayed", "mx")
# These change a recipe's schedule. A search makes its own.
_OF_RECIPES = ("overlap_data", "overlap_tensor", "overlap_experts", "flat_buffers", "regather", "fp8_gather")


@dataclass(frozen=True, kw_only=True)
class Software:
    """Another stack's kernels and overlap, to price a run of it. They change the prediction, not what Explorer runs.

    The defaults are what stock PyTorch runs for a recipe, and what Explorer's runtime runs for a searched plan.

    Attributes:
        attention: "cudnn", "flash1", "flash2", "flash3", "flex", "efficient" or "math". "auto" is torch's choice.
        fused_ops: Norms, activations and rotary embeddings are single kernels, which Python launches one by one.
        fused_loss: The cross entropy works in place, so that the logits exist once.
        fused_dispatch: Tokens go to their experts as with DeepEP: once to each node, and with no copies.
        fused_context: A split sequence arrives in zigzag order, and fused kernels merge attention's tiles.
        expert_streams: Each expert's matmul is a cuBLAS call, on several streams, in place of `torch._grouped_mm`.
        overlap_data: Weights are gathered, and gradients reduced, beside the compute.
        overlap_tensor: Tensor parallelism's collectives run beside their matmuls, as with async TP.
        overlap_experts: One micro-batch's tokens travel while another computes.
        flat_buffers: Weights and gradients live in their collectives' buffers, and matmuls add to the gradients there.
        regather: Megatron's sequence parallelism. The sequence is the first dim, a layer saves its own part of it, and
            its backward gathers that again beside a matmul.
        fp8_scaling: With `fp8=True`: "tensorwise", "rowwise", "delayed" (by earlier steps' scales) or "mx" (by blocks).
        fp8_gather: Weights and sequences are cast before they are gathered.
        fp8_experts: The experts' matmuls are in float8 too.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(4096, 4096), torch.randn(64, 4096), loss_fn=torch.mean)
        >>> cluster, blocking = explorer.Cluster("h100", {"dp": 8}), explorer.Software(overlap_data=False)
        >>> explorer.solve(graph, cluster, recipe="fsdp", software=blocking).settings.software
        Software(overlap_data=False)
    """

    attention: str = "auto"
    fused_ops: bool = False
    fused_loss: bool = False
    fused_dispatch: bool = False
    fused_context: bool = False
    expert_streams: bool = False
    overlap_data: bool = True
    overlap_tensor: bool = False
    overlap_experts: bool = False
    flat_buffers: bool = False
    regather: bool = False
    fp8_scaling: str = "tensorwise"
    fp8_gather: bool = False
    fp8_experts: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "attention", one_of("attention", self.attention, ATTENTIONS))
        object.__setattr__(self, "fp8_scaling", one_of("fp8_scaling", self.fp8_scaling, FP8_SCALINGS))
        for field in fields(self):
            if isinstance(field.default, bool) and not isinstance(given := getattr(self, field.name), bool):
                raise ExplorerError(f"a Software's {field.name} is True or False, not {shown(given)}.")

    @property
    def changes(self) -> dict[str, str | bool]:
        """The fields that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Software, name)}

    @property
    def needs_recipe(self) -> list[str]:
        """Those of them that a search can't follow."""
        return [name for name in self.changes if name in _OF_RECIPES]

    def __repr__(self) -> str:
        return f"Software({', '.join(f'{name}={value!r}' for name, value in self.changes.items())})"
