"""Choosing and checking a style for each module: Megatron's, wherever the model's own code allows it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from explorer.caches import cached
from explorer.errors import ExplorerError
from explorer.fsdp2.structure import Layer, ModelStructure
from explorer.fsdp2.tensor_parallel.probe import why_not_local
from explorer.fsdp2.tensor_parallel.regions import SplitRegion, region_of
from explorer.fsdp2.tensor_parallel.sequence import split_sequence
from explorer.fsdp2.tensor_parallel.styles import TensorParallel, Unsplittable
from explorer.graph.module_tree import enclosing, folded
from explorer.notes import Note

_SMALL = 1 / 16  # of the largest layer around it; a lone layer below this is not worth a collective
Styles = dict[str, str]


class Extent(NamedTuple):
    """What is split beside the pairs of column and row layers."""

    sequence: bool = True
    lone_layers: bool = True
    vocabulary: bool = True


@cached(key=lambda styles, ranks: (frozenset(styles.items()), ranks))
def tensor_parallel(model: ModelStructure, styles: Mapping[str, str], ranks: int) -> TensorParallel:
    """For styles whose columns have been checked. The sequence is split in each block that has a "sequence" module."""
    tp = TensorParallel(model, styles, ranks)
    given = [path for path, style in styles.items() if style == "sequence"]
    norms = split_sequence(tp, _scopes(model, given))
    if missing := [path for path in norms if path not in given]:
        raise Unsplittable(f"{missing[0]!r} would see a part of the sequence too, and needs that style")
    if extra := [path for path in given if path not in norms]:
        raise Unsplittable(f"{extra[0]!r} is not a norm between a row layer and a column layer")
    tp.find_entries()
    return tp


@cached()
def megatron(model: ModelStructure, ranks: int, extent: Extent) -> tuple[Styles, list[Note]]:
    """The styles, and notes on what could not be split as Megatron does."""
    paired: Styles = {}
    reasons: dict[str, str] = {}
    for layer in model.layers.values():
        if not layer.is_embedding and layer.path not in paired:
            region = region_of(model, layer)
            members = _members(region)
            if reason := _obstacle(model, region, ranks):
                reasons[layer.path] = reason
            elif paired.keys().isdisjoint(members) and (extent.vocabulary or not region.ends_in_loss):
                paired |= members
    styles = _surviving(model, paired, ranks, reasons)
    styles |= _lone_layers(model, styles, ranks, extent)
    notes = _gathered_notes(styles, reasons)
    if extent.sequence and "row" in styles.values():
        styles |= _sequence_styles(model, styles, ranks)
    if not styles:
        notes.append(
            Note(
                "No module can be split by tensor parallelism, so the ranks on its axis repeat the same work.",
                "nothing_split",
            )
        )
    return styles, notes


def checked(model: ModelStructure, given: Styles, ranks: int) -> tuple[Styles, list[Note]]:
    """A user's styles. A column layer whose output can't stay split is gathered, with a note."""
    reasons: dict[str, str] = {}
    paired: Styles = {}
    for path, style in given.items():
        if style != "sequence" and (reason := model.why_not_split(path, style, ranks) or _untied(model, path, given)):
            raise ExplorerError(f"{path!r} can't be split by {style}: {reason}. Take it out of tensor_parallel.")
    for path in (path for path, style in given.items() if style == "column"):
        region = region_of(model, model.layers[path])
        unlike = [f"{other!r} is not split by {s}" for other, s in _members(region).items() if given.get(other) != s]
        if reason := _obstacle(model, region, ranks) or next(iter(unlike), None):
            reasons[path] = reason
        else:
            paired |= _members(region)
    paired = _surviving(model, paired, ranks, reasons)
    styles = {path: "column_gathered" if s == "column" and path not in paired else s for path, s in given.items()}
    for path in TensorParallel(model, styles, ranks).norms:  # they get their style from the layers around them
        styles.pop(path, None)
    try:
        reason = why_not_local(tensor_parallel(model, styles, ranks))
    except Unsplittable as error:
        reason = str(error)
    if reason:
        raise ExplorerError(
            f"the sequence can't be split: {reason}. Take the 'sequence' styles out of tensor_parallel."
        )
    return styles, _gathered_notes(styles, reasons)


def _members(region: SplitRegion) -> Styles:
    return dict.fromkeys(region.columns, "column") | dict.fromkeys(region.rows, "row")


def _obstacle(model: ModelStructure, region: SplitRegion, ranks: int) -> str | None:
    if region.obstacle:
        return region.obstacle
    if region.pieces % ranks:
        return f"they come in {region.pieces} parts, which {ranks} ranks do not divide"
    for path, style in _members(region).items():
        if reason := model.why_not_split(path, style, ranks):
            return f"{path!r} can't be split, since {reason}"
    return None


def _sharing(model: ModelStructure, layer: Layer) -> list[Layer]:
    return [model.layer_of[node.id] for node in model.tree.weight_users(layer.weight.name)]


def _untied(model: ModelStructure, path: str, styles: Styles) -> str | None:
    layer = model.layers[path]
    for other in _sharing(model, layer):
        if other.path not in styles or other.dim(styles[other.path]) != layer.dim(styles[path]):
            return f"it shares its weight with {other.path!r}, which is not split on the same dim"
    return None


def _surviving(model: ModelStructure, paired: Styles, ranks: int, reasons: dict[str, str]) -> Styles:
    """The regions whose code runs on local shards. They are tried all at once, and then kind by kind."""
    if not paired or why_not_local(tensor_parallel(model, paired, ranks)) is None:
        return dict(paired)
    kinds: dict[str, Styles] = defaultdict(dict)
    for path in (path for path, style in paired.items() if style == "column"):
        region = region_of(model, model.layers[path])
        kinds[folded(region.columns[0])] |= _members(region)
    surviving: Styles = {}
    for members in kinds.values():
        if reason := why_not_local(tensor_parallel(model, surviving | members, ranks)):
            reasons.update(dict.fromkeys(members, reason))
        else:
            surviving |= members
    return surviving


def _lone_layers(model: ModelStructure, paired: Styles, ranks: int, extent: Extent) -> Styles:
    """Any layer can be split with whole tensors on both sides. By rows, its input needs no gather."""
    blocks = set(model.tree.blocks)
    largest: dict[str | None, int] = defaultdict(int)
    for layer in model.layers.values():
        for around in (enclosing(layer.path, blocks), None):
            largest[around] = max(largest[around], layer.weight.outputs[0].numel)
    styles: Styles = {}
    for layer in model.layers.values():
        block = enclosing(layer.path, blocks)
        if layer.path in paired or layer.path in styles:
            continue
        is_vocabulary = layer.is_embedding or (block is None and region_of(model, layer).ends_in_loss)
        if not (extent.vocabulary if is_vocabulary else extent.lone_layers):
            continue
        has_samples = model.dims.batch_size == 1 or model.dims.factor(layer.node, model.dims.batch)
        if layer.weight.outputs[0].numel < _SMALL * largest[block] or not has_samples:
            continue
        inputs, outputs = (layer.weight.shape[layer.dim(style)] for style in ("row", "column"))
        # A square layer that writes to the residual stream ends a pair, as an attention's output projection does.
        ends = inputs > outputs or (inputs == outputs and model.dims.of_dim(layer.node.outputs[0], -1) in model.streams)
        style = "row" if layer.is_embedding or ends else "column_gathered"
        if model.why_not_split(layer.path, style, ranks) is None:
            tied = {
                o.path: "row" if o.dim("row") == layer.dim(style) else "column_gathered" for o in _sharing(model, layer)
            }
            if not any(path in paired or model.why_not_split(path, s, ranks) for path, s in tied.items()):
                styles |= tied
    return styles


def _scopes(model: ModelStructure, modules: list[str]) -> list[str]:
    tree, blocks = model.tree, set(model.tree.blocks)
    scopes = {enclosing(path, blocks) or path for path in modules}
    return sorted(scopes, key=lambda path: ([call.start for call in tree.modules[path].calls], path))


def _sequence_styles(model: ModelStructure, styles: Styles, ranks: int) -> Styles:
    """In every block and the norm after the last, or else in the blocks alone, or else nowhere."""
    tree = model.tree
    blocks = _scopes(model, [path for path in tree.blocks if tree.children[path]])
    results = {value for block in blocks for value in tree.modules[block].calls[0].outputs.values()}
    after = [
        path
        for path in tree.modules
        if (call := tree.call(path))
        and call.inputs.get("0") in results
        and tree.weights[path]
        and not tree.children[path]
        if path not in model.layers and enclosing(path, blocks) is None
    ]
    for scopes in [blocks + after, blocks] if after else [blocks]:
        try:
            norms = split_sequence(TensorParallel(model, styles, ranks), _scopes(model, scopes))
            on_sequence = dict.fromkeys(norms, "sequence")
            if on_sequence and why_not_local(tensor_parallel(model, styles | on_sequence, ranks)) is None:
                return on_sequence
        except Unsplittable:
            continue
    return {}


def _gathered_notes(styles: Styles, reasons: dict[str, str]) -> list[Note]:
    kinds = {folded(path): reasons[path] for path in styles if styles[path] == "column_gathered" and path in reasons}
    by_reason = defaultdict(list)
    for kind, reason in kinds.items():
        by_reason[reason].append(kind)
    return [
        Note(f"The output features of {', '.join(layers)} are gathered: {reason}.", "output_gathered")
        for reason, layers in by_reason.items()
    ]
