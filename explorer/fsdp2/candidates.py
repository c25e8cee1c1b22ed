"""The recipes that the search for stock PyTorch chooses among."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from explorer.fsdp2.resolve import checkpointable, compute_dtype_of
from explorer.fsdp2.structure import ModelStructure
from explorer.fsdp2.tensor_parallel.megatron import Extent, megatron
from explorer.graph import ops
from explorer.graph.dtypes import itemsize
from explorer.graph.module_tree import ModuleTree, enclosing, folded
from explorer.hardware import Cluster
from explorer.plan.recipe import Recipe
from explorer.program.pricing import lasting_bytes
from explorer.program.settings import StepSettings

_EXTENTS = (Extent(sequence=False), Extent(lone_layers=False), Extent(vocabulary=False))
_OWN_UNIT = 0.25  # of the largest block's weights: a layer outside the blocks that is larger may be a unit
_MOST_PARTS = 3


class Saving(NamedTuple):
    """What is done to spare memory. `checkpoints` has modules, each with whether it is selective."""

    reshards: bool | None  # None leaves that as the recipe has it
    checkpoints: tuple[tuple[str, bool], ...]


def layouts(model: ModelStructure, cluster: Cluster, settings: StepSettings) -> Iterator[Recipe]:
    """Each use of the axes: any one may be the tensor axis, and the outermost of the others may replicate.

    With accumulation, each comes again with more and more left to be done once a step.
    """
    accumulates, casts = model.graph.training and settings.grad_accum > 1, compute_dtype_of(model.graph) is not None
    casts |= settings.offload  # a copy from the host may be held too
    axes = [name for name, size in cluster.mesh.items() if size > 1]
    for tensor in [None, *axes[::-1]]:
        if tensor is None or megatron(model, cluster.mesh[tensor], Extent())[0]:
            data = [name for name in axes if name != tensor]
            for count in range(len(data) + 1):
                yield (recipe := Recipe(replicate=tuple(data[:count]), tensor_axis=tensor))
                if accumulates and (count < len(data) or casts):
                    yield (recipe := replace(recipe, reshard_after_backward=False))
                if accumulates and 0 < count < len(data):
                    yield replace(recipe, no_sync="all_reduce")
                if accumulates and data:
                    yield replace(recipe, no_sync=True)


def variations(model: ModelStructure, cluster: Cluster, recipe: Recipe, aspect: str) -> list[Recipe]:
    """The recipe with other "units", or with other "styles"."""
    tree = model.tree
    if aspect == "styles":
        ranks = 1 if recipe.tensor_axis is None else cluster.mesh[recipe.tensor_axis]
        every = [megatron(model, ranks, extent)[0] for extent in (Extent(), *_EXTENTS) if ranks > 1]
        distinct = [styles for index, styles in enumerate(every) if index and styles and styles not in every[:index]]
        return [replace(recipe, tensor_parallel=tree.style_globs(styles)) for styles in distinct]
    blocks = [path for path in tree.blocks if tree.why_not_unit(path) is None]
    least = _OWN_UNIT * max(map(tree.size, blocks), default=0)
    leaves = tree.outermost("", lambda path: path in blocks or not tree.children[path])
    large = [path for path in leaves if path not in blocks and tree.size(path) >= least]
    parts = [part for block in blocks for part in tree.outermost(block, lambda path: tree.size(path) >= least / 2)]
    choices = [blocks + large, [], blocks + large + parts]
    units = dict.fromkeys(tree.globs([p for p in paths if tree.why_not_unit(p) is None]) for paths in choices)
    return [replace(recipe, units=globs) for globs in units if globs != tree.globs(blocks)]


def checkpoint_choices(tree: ModuleTree, recipe: Recipe, recompute: str) -> list[tuple[tuple[str, bool], ...]]:
    """From none to whole blocks. In between are a block's cheap modules, alone and with each of its larger parts."""
    if recompute == "none" or not tree.graph.training:
        return [()]
    units = tree.select("units", recipe.units or ())
    around = {outer for unit in units if (outer := enclosing(unit.rpartition(".")[0], tree.repeats)) is not None}

    def choice(paths: list[str], selective: bool = False) -> tuple[tuple[str, bool], ...]:
        # A second forward would update running statistics again. That is for the user to ask for.
        safe = [path for path in paths if recompute != "auto" or not tree.updates_buffers(path)]
        return tuple(checkpointable(tree, safe, selective).items())

    def inside(block: str) -> list[str]:
        return [
            path for child in tree.children[block] for path in ([child] if tree.modules[child].calls else inside(child))
        ]

    whole = [path for block in tree.repeats for path in (inside(block) if block in around else [block])]
    if recompute != "auto":
        return [choice(whole, recompute == "selective")]
    cheap: list[str] = []
    parts: dict[str, list[str]] = defaultdict(list)
    for path in (path for block in tree.repeats for path in inside(block)):
        work = [node for node in tree.nodes(path) if not node.is_view]
        if any(node.op in ops.CONTRACTIONS for node in work):
            parts[folded(path)] += [path] if tree.children[path] else []
        elif len(work) > 1:
            cheap.append(path)
    largest = sorted(filter(None, parts.values()), key=lambda paths: -sum(map(tree.size, paths)))[:_MOST_PARTS]
    choices = [(), choice(cheap), *(choice(cheap + paths) for paths in largest), choice(whole, True), choice(whole)]
    return list(dict.fromkeys(choices))


def with_savings(tree: ModuleTree, recipe: Recipe, smaller: Saving, faster: Saving, count: int) -> Recipe:
    """The first `count` blocks, whose memory is held the longest, do as `smaller` does. The others do as `faster`."""
    if count >= len(tree.repeats):
        faster = smaller
    first = set(tree.repeats[:count])
    modules = [item for item in smaller.checkpoints if enclosing(item[0], first) is not None]
    modules += [item for item in faster.checkpoints if enclosing(item[0], first) is None]
    recipe = replace(
        recipe,
        checkpoint=tree.globs([path for path, selective in modules if not selective]),
        selective_checkpoint=tree.globs([path for path, selective in modules if selective]),
    )
    if smaller.reshards is None or smaller.reshards == faster.reshards:
        return recipe if smaller.reshards is None else replace(recipe, reshard_after_forward=smaller.reshards)
    units = tree.blocks if recipe.units is None else tree.select("units", recipe.units)
    boundary = tree.modules[tree.repeats[count]].calls[0].start
    chosen = [path for path in units if (smaller if tree.modules[path].calls[0].start < boundary else faster).reshards]
    return replace(recipe, reshard_after_forward=tree.globs(chosen))


def least_state(model: ModelStructure, cluster: Cluster, settings: StepSettings, recipe: Recipe) -> float:
    """A bound from below on the weights, gradients and optimizer state of one GPU."""
    graph, copies = model.graph, 0
    if recipe.no_sync is True and settings.grad_accum > 1:  # gradients are whole
        others = (*recipe.replicate, recipe.tensor_axis)
        copies += math.prod(size for axis, size in cluster.mesh.items() if axis not in others) - 1
    sizes = (
        lasting_bytes(graph, p, settings)
        + copies * p.has_gradient * math.prod(graph.nodes[p.node].shape) * itemsize(p.dtype)
        for p in graph.parameters.values()
    )
    return sum(sizes) * math.prod(cluster.mesh[axis] for axis in recipe.replicate) / cluster.n_gpus
