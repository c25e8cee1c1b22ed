"""A `Recipe`, worked out for one graph on one cluster."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from explorer.errors import ExplorerError
from explorer.fsdp2.structure import ModelStructure, structure_of
from explorer.fsdp2.tensor_parallel.megatron import Extent, checked, megatron, tensor_parallel
from explorer.fsdp2.tensor_parallel.styles import TensorParallel
from explorer.graph import Graph
from explorer.graph.chunked_loss import chunked, kept_note
from explorer.graph.dtypes import itemsize
from explorer.graph.heads import logits_of
from explorer.graph.module_tree import ModuleTree, enclosing
from explorer.hardware import Cluster
from explorer.notes import Note
from explorer.plan.recipe import Recipe
from explorer.program.settings import StepSettings

_UNCHECKED = Note(
    "The graph came from a file, so the model's code was not tried on local shards, and may not suit this tensor "
    "parallelism. Capture the model again to have that checked.",
    "tensor_parallel_unchecked",
)


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe as module paths and mesh axes.

    Axes are known by their index, and those of size 1 are left out.

    Attributes:
        recipe: The same, with no default left in it.
        batch_axes: The replicated and sharded axes, as far as the batch has samples for them.
        checkpoints: For each checkpointed module, whether it is selective.
        is_ddp: Whether DistributedDataParallel runs it, and not `fully_shard`.
        no_sync: The recipe's, where it makes a difference, and else False.
        holds_weights: Whether those that are not resharded after the forward stay gathered across micro-steps.
        reduce_dtype: The settings', or for `no_sync` by default the weights' own, as FSDP2 adds gradients up in it.
    """

    model: ModelStructure
    recipe: Recipe
    replicate: tuple[int, ...]
    shard: tuple[int, ...]
    batch_axes: tuple[int, ...]
    expert_axes: tuple[int, ...]
    context_axis: int | None
    tensor_axis: int | None
    tensor_parallel: TensorParallel | None
    units: list[str]
    resharded: set[str]
    checkpoints: dict[str, bool]
    is_ddp: bool
    no_sync: bool | Literal["all_reduce"]
    holds_weights: bool
    reduce_dtype: str | None
    notes: tuple[Note, ...]

    @property
    def data_axes(self) -> tuple[int, ...]:
        return tuple(sorted(self.replicate + self.shard))


def compute_dtype_of(graph: Graph) -> str | None:
    """The dtype that weights are cast to, if any is."""
    used = (graph.nodes[p.node].dtype for p in graph.parameters.values() if graph.nodes[p.node].dtype != p.dtype)
    return next(used, None)


def master_dtype_of(graph: Graph) -> str | None:
    """The dtype of the trained weights that are cast to a narrower one, if any is."""
    trained = (p for p in graph.parameters.values() if p.has_gradient)
    return next((p.dtype for p in trained if itemsize(p.dtype) > itemsize(graph.nodes[p.node].dtype)), None)


def resolve(
    graph: Graph, cluster: Cluster, settings: StepSettings, recipe: Recipe | str, recompute: str
) -> ResolvedRecipe:
    recipe = Recipe.named(recipe, cluster) if isinstance(recipe, str) else recipe
    model = structure_of(graph)
    tree, mesh, names = model.tree, cluster.shape, cluster.axis_names
    replicate = sorted(map(cluster.axis_index, recipe.replicate))
    tensor = [] if recipe.tensor_axis is None else [cluster.axis_index(recipe.tensor_axis)]
    rest = [axis for axis in range(len(mesh)) if axis not in replicate + tensor]
    shard = rest if recipe.shard is None else sorted(map(cluster.axis_index, recipe.shard))
    context = None if recipe.context_axis is None else cluster.axis_index(recipe.context_axis)
    if context is not None and context not in replicate + shard:
        shard = sorted([*shard, context])
    if idle := [names[axis] for axis in rest if axis not in shard and mesh[axis] > 1]:
        raise ExplorerError(f"the Recipe has no use for the axis {idle[0]!r}. Add it to replicate or to shard.")

    ranks = mesh[tensor[0]] if tensor else 1
    styles, notes = _styles(model, recipe, ranks)
    batch_axes, batch_notes = _batch_axes(
        cluster, [a for a in replicate + shard if a != context], model.dims.batch_size
    )
    if context is not None and not model.sequences:
        raise ExplorerError(
            f"the Recipe has a context_axis, and no layer of {graph.name} runs on a sequence. Leave it out."
        )
    context = context if context is not None and mesh[context] > 1 else None

    experts = _expert_axes(graph, cluster, recipe)

    is_ddp = not (
        styles
        or experts
        or context is not None
        or recipe.units
        or any(mesh[axis] > 1 for axis in shard)
        or compute_dtype_of(graph)
        or settings.offload
    )
    is_ddp &= {settings.reduce_dtype} <= {None, *(parameter.dtype for parameter in graph.parameters.values())}
    checkpoints = _checkpoints(tree, recipe, recompute) if graph.training else {}
    units = [] if is_ddp else _units(tree, recipe, checkpoints)
    reshard = recipe.reshard_after_forward
    resharded = set(units if reshard is True else tree.select("reshard_after_forward", reshard or ()))
    if recipe.units is not None and (strays := sorted(resharded.difference(units))):
        raise ExplorerError(f"reshard_after_forward names {strays[0]!r}, which is not a unit. Add it to units.")
    resharded.intersection_update(units)

    accumulates = graph.training and settings.grad_accum > 1
    replicates, shards = (any(mesh[axis] > 1 for axis in axes) for axes in (replicate, shard))
    no_sync = accumulates and (replicates or (shards and recipe.no_sync is True)) and recipe.no_sync
    casts_or_gathers = shards or settings.offload or compute_dtype_of(graph) is not None

    explicit = replace(
        recipe,
        units=tree.globs(units),
        reshard_after_forward=bool(resharded) if len(resharded) in (0, len(units)) else tree.globs(resharded),
        replicate=tuple(names[axis] for axis in replicate),
        shard=tuple(names[axis] for axis in shard),
        tensor_parallel=tree.style_globs(styles),
        checkpoint=tree.globs([path for path, selective in checkpoints.items() if not selective]),
        selective_checkpoint=tree.globs([path for path, selective in checkpoints.items() if selective]),
    )
    return ResolvedRecipe(
        model=model,
        recipe=explicit,
        replicate=tuple(axis for axis in replicate if mesh[axis] > 1),
        shard=tuple(axis for axis in shard if mesh[axis] > 1),
        batch_axes=tuple(batch_axes),
        expert_axes=experts,
        context_axis=context,
        tensor_axis=tensor[0] if styles else None,
        tensor_parallel=tensor_parallel(model, styles, ranks) if styles else None,
        units=units,
        resharded=resharded,
        checkpoints=checkpoints,
        is_ddp=is_ddp,
        no_sync=no_sync if shards else bool(no_sync),
        holds_weights=accumulates and casts_or_gathers and not recipe.reshard_after_backward,
        reduce_dtype=settings.reduce_dtype or (master_dtype_of(graph) if no_sync else None),
        notes=(*(Note(text, "config_differs") for text in recipe.caveats), *notes, *batch_notes),
    )


def with_chunked_loss(resolved: ResolvedRecipe) -> ResolvedRecipe:
    """On the graph that has the head and its loss as one op, with the same tensor parallelism."""
    graph = resolved.model.graph
    if rewritten := chunked(graph):
        return replace(resolved, model=structure_of(rewritten))
    if not logits_of(graph).kept:
        raise ExplorerError(
            f"the Recipe has chunked_loss=True, and no linear layer of {graph.name} feeds a cross entropy through "
            "only casts, slices, scaling and tanh. Leave it out."
        )
    return replace(
        resolved, recipe=replace(resolved.recipe, chunked_loss=False), notes=(*resolved.notes, kept_note(graph))
    )


def _styles(model: ModelStructure, recipe: Recipe, ranks: int) -> tuple[dict[str, str], list[Note]]:
    """Each split module's style, by path: the recipe's own, or else Megatron's."""
    select = partial(model.tree.select, "tensor_parallel")
    given = {path: style for name, style in (recipe.tensor_parallel or {}).items() for path in select([name])}
    if ranks == 1:
        return {}, []
    styles, notes = megatron(model, ranks, Extent()) if recipe.tensor_parallel is None else checked(model, given, ranks)
    return styles, [*notes, _UNCHECKED] if styles and model.graph.rerun is None else notes


def _expert_axes(graph: Graph, cluster: Cluster, recipe: Recipe) -> tuple[int, ...]:
    axes = sorted(map(cluster.axis_index, recipe.expert_axis))
    if axes and not graph.routes:
        why = next((note for note in graph.notes if note.code == "experts_not_searched"), "")
        raise ExplorerError(
            f"the Recipe has an expert_axis, and {graph.name} routes no tokens to experts that can be split. "
            f"Leave it out. {why}".strip()
        )
    return tuple(axis for axis in axes if cluster.shape[axis] > 1)


def _batch_axes(cluster: Cluster, data_axes: list[int], samples: int) -> tuple[list[int], list[Note]]:
    """Those of the axes, outermost first, that the batch has samples enough for."""
    axes, notes = [], []
    for axis in sorted(data_axes):
        name, size = cluster.axis_names[axis], cluster.shape[axis]
        if 1 < size <= samples:
            axes.append(axis)
            samples //= size
        elif size > 1:
            text = f"The batch is too small to split over {name!r}, whose ranks repeat the same work."
            notes.append(Note(text, "batch_too_small"))
    return axes, notes


def _checkpoints(tree: ModuleTree, recipe: Recipe, recompute: str) -> dict[str, bool]:
    checkpoints = dict.fromkeys(tree.select("checkpoint", recipe.checkpoint), False)
    checkpoints |= dict.fromkeys(tree.select("selective_checkpoint", recipe.selective_checkpoint), True)
    if recompute in ("selective", "full"):
        if checkpoints:
            raise ExplorerError(f"the Recipe says what to checkpoint, and so does recompute={recompute!r}. Drop one.")
        return checkpointable(tree, tree.repeats, recompute == "selective")
    for path, selective in checkpoints.items():
        outer = enclosing(path.rpartition(".")[0], checkpoints) if path else None
        reason = tree.why_not_checkpointed(path, selective) if outer is None else f"{outer!r} around it is already"
        if reason:
            raise ExplorerError(f"{path!r} can't be checkpointed: {reason}. Take it out of the Recipe.")
    return checkpoints


def checkpointable(tree: ModuleTree, paths: Collection[str], selective: bool) -> dict[str, bool]:
    """Those of the modules that can be checkpointed, and whether selectively. One that can't be that is so fully."""
    return {
        path: selective and tree.why_not_checkpointed(path, True) is None
        for path in paths
        if tree.why_not_checkpointed(path, False) is None
    }


def _units(tree: ModuleTree, recipe: Recipe, checkpoints: Collection[str]) -> list[str]:
    def why_not(path: str) -> str | None:
        if (outer := enclosing(path.rpartition(".")[0], checkpoints)) is not None:
            return f"it is inside the checkpointed {outer!r}, and the gathers of a second forward are not priced"
        return tree.why_not_unit(path)

    if recipe.units is None:
        return [path for path in tree.blocks if why_not(path) is None]
    units = [path for path in tree.select("units", recipe.units) if path and tree.weights[path]]
    for path in units:
        if reason := why_not(path):
            raise ExplorerError(f"{path!r} can't be an FSDP unit: {reason}. Leave its weights to the unit around it.")
    return units
