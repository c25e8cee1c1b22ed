"""The recipe of a file, which knows the sizes of its axes and learns their names from a cluster."""

import math
from dataclasses import dataclass, field, fields
from itertools import compress
from typing import Any

from explorer.errors import ExplorerError
from explorer.fsdp2.resolve import checkpointable, compute_dtype_of
from explorer.fsdp2.structure import structure_of
from explorer.graph import Graph, ops
from explorer.hardware import Cluster
from explorer.plan.recipe import Recipe
from explorer.program.settings import StepSettings

AXES = REPLICATE, SHARD, CONTEXT, TENSOR = "dp_replicate", "dp_shard", "cp", "tp"  # accelerate's, outermost first
BLOCKS = "each repeated block"
NODE = -1  # as a size: the GPUs of one node
# For what a file says of the job: how a plan is given it.
_ARGUMENTS = {
    "n_gpus": "a mesh of {} GPUs",
    "nodes": "a cluster of {} nodes",
    "compute_dtype": "compute_dtype={!r} in the capture",
    "micro_batch": "a batch_size of {} for each data-parallel rank in the capture",
    "step_batch": "a batch_size times grad_accum of {}",
}
_NO_SYNC = (
    "The price is for a loop that reduces gradients in each micro-step. accelerate's accumulate() and transformers' "
    "Trainer do so only with sync_each_batch=True, and otherwise hold whole gradients. For that, solve with "
    "dataclasses.replace(recipe, no_sync=True)."
)


@dataclass(frozen=True, kw_only=True)
class ConfigRecipe(Recipe):
    """From `Recipe.from_config`. Its axes have accelerate's names.

    Attributes:
        sizes: Of those axes that the file gives a size.
        job: What it says that is an argument of `capture`, `Cluster` or `solve`: the value, and the setting's text.
        loop_decides_sync: Whether `no_sync` is up to the training loop.
    """

    sizes: dict[str, int] = field(default_factory=dict, hash=False)
    job: dict[str, tuple[Any, str]] = field(default_factory=dict, compare=False, repr=False)
    loop_decides_sync: bool = field(default=False, repr=False)

    def bound(self, graph: Graph, cluster: Cluster, settings: StepSettings, pipeline_axis: str | None) -> Recipe:
        """With this cluster's axes and this graph's modules, and a caveat where the job is not the file's."""
        mesh = {name: size for name, size in cluster.mesh.items() if name != pipeline_axis}
        axes = self._axes(mesh, cluster.gpus_per_node)
        checkpoint = self.checkpoint
        if checkpoint == (BLOCKS,):
            tree = structure_of(graph.unchunked or graph).tree
            checkpoint = tree.globs(checkpointable(tree, tree.repeats, selective=False))
        data_ranks = math.prod(mesh[name] for name in axes[REPLICATE] + axes[SHARD])
        caveats = [*self.caveats, *self._differences(graph, cluster, settings, data_ranks)]
        if self.loop_decides_sync and not self.no_sync and settings.grad_accum > 1 and data_ranks > 1:
            caveats.append(_NO_SYNC)
        context_axis, tensor_axis = (next(iter(axes[role]), None) for role in (CONTEXT, TENSOR))
        own: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(Recipe)}
        own |= {"replicate": axes[REPLICATE], "shard": None, "context_axis": context_axis, "tensor_axis": tensor_axis}
        own |= {"checkpoint": checkpoint, "caveats": tuple(caveats)}
        return Recipe(**own)

    def _axes(self, mesh: dict[str, int], gpus_per_node: int) -> dict[str, tuple[str, ...]]:
        """From the innermost, each takes its size. The outermost in use takes all that are left."""
        outermost, *inner = compress(AXES, (self.replicate, self.shard != (), self.context_axis, self.tensor_axis))
        gpus, left = math.prod(mesh.values()), [name for name, size in mesh.items() if size > 1]
        sizes = {role: min(gpus_per_node, gpus) if self.sizes[role] == NODE else self.sizes[role] for role in inner}
        axes: dict[str, tuple[str, ...]] = dict.fromkeys(AXES, ())
        for role in reversed(inner):
            while left and math.prod(mesh[name] for name in axes[role]) < sizes[role]:
                axes[role] = (left.pop(), *axes[role])
            if math.prod(mesh[name] for name in axes[role]) != sizes[role] or (role != SHARD and axes[role][1:]):
                wanted = {outermost: max(gpus // math.prod(sizes.values()), 1)} | sizes
                raise ExplorerError(
                    f"the file's {role} has {sizes[role]} ranks, and the mesh {mesh} has no such axis in its place. "
                    f"Use Cluster(mesh={wanted})."
                )
        return axes | {outermost: tuple(name for name in mesh if name in left or mesh[name] == 1)}

    def _differences(self, graph: Graph, cluster: Cluster, settings: StepSettings, data_ranks: int) -> list[str]:
        samples = structure_of(graph.unchunked or graph).dims.batch_size
        dtypes = {node.dtype for node in graph.nodes if node.op in ops.CONTRACTIONS and node.phase == "forward"}
        dtype = self.job.get("compute_dtype", (None,))[0]
        planned = vars(settings) | {
            "n_gpus": cluster.n_gpus,
            "nodes": math.ceil(cluster.n_gpus / cluster.gpus_per_node),
            "compute_dtype": dtype if dtype in dtypes else compute_dtype_of(graph),
            "micro_batch": math.ceil(samples / data_ranks),
            "step_batch": samples * settings.grad_accum,
        }
        return [
            f"The file has {said}, which is {_ARGUMENTS.get(name, name + '={!r} in solve()').format(value)}. "
            f"This plan has {planned[name]!r}."
            for name, (value, said) in self.job.items()
            if planned[name] != value
        ]


@dataclass
class Reading:
    """What has been found in a file so far.

    Attributes:
        recipe: The arguments of its `ConfigRecipe`.
        unpriced: The settings that the price leaves out, as a message quotes them.
    """

    recipe: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    job: dict[str, tuple[Any, str]] = field(default_factory=dict)
    unpriced: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    def replicate(self) -> None:
        """As DDP does."""
        self.recipe |= {"replicate": REPLICATE, "shard": (), "reshard_after_forward": False}

    def shard_within(self, size: int) -> None:
        self.recipe["replicate"], self.sizes[SHARD] = REPLICATE, size
