"""GPUs arranged as a mesh."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from explorer.errors import ExplorerError, nearest, one_of, positive_int
from explorer.graph.dtypes import dtype_name, parse_dtype
from explorer.hardware import network as net
from explorer.hardware.compute import kernel_time
from explorer.hardware.gpu import GPU, find_gpu
from explorer.hardware.work import Work
from explorer.units import parse_bandwidth

MAX_GPUS = 2**20


@dataclass(frozen=True, init=False, eq=False)
class Cluster:
    """
    Args:
        gpu: A catalogue name, such as "H100-SXM-80GB" or "h100", or a `GPU`.
        mesh: Axis name to size, outermost first. The names carry no meaning.
        network: The bandwidth of one node's network, such as "3200Gb/s". By default the GPU's usual one.
        link: The bandwidth of one GPU inside a node, in one direction, where it is not the GPU's usual one.
    """

    gpu: GPU
    mesh: dict[str, int]
    gpus_per_node: int
    network: float | None
    link: float | None

    def __init__(
        self,
        gpu: str | GPU,
        mesh: Mapping[str, int],
        *,
        gpus_per_node: int = 8,
        network: float | str | None = None,
        link: float | str | None = None,
    ) -> None:
        if not isinstance(mesh, Mapping) or not 1 <= len(mesh) <= 3 or not all(isinstance(n, str) and n for n in mesh):
            raise ExplorerError(f"mesh must name one to three axes, as in {{'dp': 4, 'tp': 2}}, not {mesh!r}.")
        vars(self).update(
            gpu=find_gpu(gpu),
            mesh={name: positive_int(f"the size of the axis {name!r}", size) for name, size in mesh.items()},
            gpus_per_node=positive_int("gpus_per_node", gpus_per_node),
            network=None if network is None else parse_bandwidth("network", network),
            link=None if link is None else parse_bandwidth("link", link),
        )
        if self.n_gpus > MAX_GPUS:
            raise ExplorerError(f"the mesh has {self.n_gpus:,} GPUs. Use at most {MAX_GPUS:,}.")

    def _key(self) -> tuple[object, ...]:
        """Unlike a dict's, its equality minds the order of the axes."""
        return self.gpu, tuple(self.mesh.items()), self.gpus_per_node, self.network, self.link

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cluster) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mesh.values())

    @property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(self.mesh)

    @property
    def n_gpus(self) -> int:
        return math.prod(self.shape)

    @property
    def node_network(self) -> float:
        return self.network or self.gpu.network * self.gpus_per_node

    @property
    def compute_slowdown(self) -> float:
        """The share of a GPU that a collective takes from the compute that hides it."""
        return net.COMPUTE_SLOWDOWN

    def axis_index(self, name: object) -> int:
        if not isinstance(name, str) or name not in self.mesh:
            raise ExplorerError(f"the mesh has no axis {name!r}. Use one of: {nearest(name, self.mesh)}.")
        return self.axis_names.index(name)

    def span(self, axes: Sequence[int]) -> net.Span:
        return net.span_of(self.shape, tuple(axes), self.gpus_per_node)

    def matmul_time(self, m: int, n: int, k: int, dtype: torch.dtype | str, tf32: bool = False) -> float:
        """Predicted seconds for an m×k matrix times a k×n one."""
        m, n, k = positive_int("m", m), positive_int("n", n), positive_int("k", k)
        parsed = parse_dtype("dtype", dtype)
        work = Work("matmul", 2 * m * n * k, (m * k + k * n + m * n) * parsed.itemsize, dtype_name(parsed))
        return kernel_time(self.gpu, work, tf32)

    def collective_time(self, kind: str, nbytes: float, axis: str | Sequence[str]) -> float:
        """Predicted seconds for a collective along one axis, or several at once. `nbytes` is the larger buffer."""
        if not isinstance(nbytes, numbers.Real) or not 0 <= float(nbytes) < math.inf:
            raise ExplorerError(f"nbytes must be a number of bytes, not {nbytes!r}.")
        axes = sorted({self.axis_index(name) for name in (axis if isinstance(axis, list | tuple) else [axis])})
        per_gpu = self.node_network / self.gpus_per_node
        kind = one_of("kind", kind, net.COLLECTIVES)
        return net.collective_time(kind, nbytes, self.span(axes), self.link or self.gpu.link, per_gpu)

    def __str__(self) -> str:
        return f"{self.n_gpus} × {self.gpu.name} ({', '.join(f'{name}={size}' for name, size in self.mesh.items())})"
