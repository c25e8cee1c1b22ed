"""What a step does, apart from its sharding."""

from dataclasses import dataclass, field, replace
from typing import Any

from explorer.graph import Graph
from explorer.graph.fp8 import fp8_layers
from explorer.hardware.fp8 import Caster
from explorer.hardware.gpu import GPU
from explorer.hardware.software import Software

EXPERT_IMBALANCE = 1.2  # assumed


@dataclass(frozen=True)
class StepSettings:
    """The arguments of `solve` of these names.

    `fp8_layers` has the paths of the layers that `fp8` applies to. They are found once, in the whole captured graph,
    so that a pipeline's stages and every later trace agree.
    """

    tf32: bool = False
    optimizer: str = "adamw"
    reduce_dtype: str | None = None
    grad_accum: int = 1
    compile: bool = False
    expert_imbalance: float = EXPERT_IMBALANCE
    ema: bool = False
    offload: bool = False
    fp8: bool = False
    software: Software = field(default_factory=Software)
    fp8_layers: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def options(self) -> dict[str, Any]:
        """As `solve` takes them."""
        return {name: value for name, value in vars(self).items() if name != "fp8_layers"}

    @property
    def fuses(self) -> bool:
        """Whether the ops between matmuls run as few kernels."""
        return self.compile or self.software.fused_ops

    def fp8_caster(self, is_stock: bool) -> Caster:
        """Whose kernels cast to float8, in stock PyTorch or else in Explorer's runtime."""
        if self.software.fused_ops or self.software.fp8_scaling == "delayed" or (is_stock and self.compile):
            return "fused"
        return "eager" if is_stock else "runtime"

    def for_job(self, graph: Graph, gpu: GPU) -> "StepSettings":
        layers = fp8_layers(graph.unchunked or graph) if self.fp8 and gpu.fp8_tflops else frozenset()
        return replace(self, fp8_layers=layers)
