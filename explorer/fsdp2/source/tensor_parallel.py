"""The calls of `parallelize_module` in generated source."""

import glob

from explorer.fsdp2.source.text import (
    Lines,
    by_block,
    call,
    dict_of,
    indented,
    loops,
    submodule,
    text,
    tuple_of,
    wrapped,
)
from explorer.fsdp2.structure import Layer
from explorer.fsdp2.tensor_parallel.styles import TensorParallel
from explorer.graph.module_tree import enclosing
from explorer.graph.modules import ModuleCall

_WHOLE, _FEATURES = "Replicate()", "Shard(-1)"


def tensor_parallel_lines(tp: TensorParallel) -> Lines:
    """They use the mesh `tensor_mesh`."""
    tree, sequence = tp.model.tree, f"Shard({tp.sequence_dim})"
    lines: Lines = []
    for scope, slot in tp.scopes.items():
        from_embedding = tp.feeds_a_scope(tp.scope_source(scope))
        if from_embedding or not tp.arrives_split(scope):
            given = sequence if from_embedding else _WHOLE
            style = _prepare_input(tree.modules[scope].calls[0], slot, given, sequence, use_local_output="True")
            lines += _applied(submodule("model", scope), style)

    styles: dict[str, Lines] = {}
    for entry in tp.entries:
        if entry.module not in tp.styles:
            given = sequence if entry.value.id in tp.sequence_values else _WHOLE
            styles[entry.module] = _prepare_input(tree.modules[entry.module].calls[0], entry.slot, given, _WHOLE)
    for path, kind in tp.styles.items():
        if kind == "sequence":
            dim = None if tp.sequence_dim == 1 else str(tp.sequence_dim)
            styles[path] = _style("SequenceParallel", sequence_dim=dim, use_local_output="True")
        elif tp.model.layers[path].has_torch_style:
            styles[path] = _torch_style(tp, tp.model.layers[path])
    for path, heads in tp.norms.items():
        styles[path] = _style("SequenceParallel", sequence_dim=str(heads), use_local_output="True")
    in_order = sorted({*styles, *tp.styles}, key=lambda path: (tree.modules[path].calls[0].start, path))
    bodies = {}
    for block, paths in by_block(in_order, set(tree.blocks)).items():
        root = "block" if block else "model"
        items = [_item(inner, styles[path]) for path, inner in paths.items() if path in styles and inner]
        body = _applied(root, ["{", *indented(line for item in items for line in item), "}"]) if items else []
        for path, inner in paths.items():
            if path not in styles:
                body += _own_style(tp, tp.model.layers[path], submodule(root, inner))
            elif not inner:
                body += _applied(root, styles[path])
        bodies[block] = body
    lines += loops(bodies)

    for scope, slot in tp.exits.items():
        count = tree.modules[scope].calls[0].returned
        before, after = (_at(count, slot, layout) if count else layout for layout in (sequence, _WHOLE))
        style = _style("PrepareModuleOutput", output_layouts=before, desired_output_layouts=after)
        lines += _applied(submodule("model", scope), style)
    if ties := _ties(tp):
        lines += ["# Splitting made new parameters, so tie them again.", *ties]
    if any(map(tp.ends_in_loss, tp.layers)):
        lines += [
            "# The cross entropy runs on split logits. This stays on, since the backward needs it too.",
            "model.split_loss = loss_parallel()",
            "model.split_loss.__enter__()",
            "model.register_forward_hook(plain_loss)",
        ]
    return lines


def _style(kind: str, **options: str | None) -> Lines:
    return wrapped(84, kind, (), options)


def _applied(module: str, style: Lines) -> Lines:
    if len(style) == 1:
        return call("parallelize_module", module, "tensor_mesh", *style)
    return [f"parallelize_module({module}, tensor_mesh, {style[0]}", *style[1:-1], f"{style[-1]})"]


def _item(path: str, style: Lines) -> Lines:
    """`parallelize_module` reads each part of a key as a glob."""
    lines = [f"{text(glob.escape(path))}: {style[0]}", *style[1:]]
    return [*lines[:-1], f"{lines[-1]},"]


def _at(count: int, slot: str, layout: str) -> str:
    return tuple_of(layout if str(index) == slot else "None" for index in range(count))


def _prepare_input(module: ModuleCall, slot: str, given: str, wanted: str, **options: str) -> Lines:
    if slot in map(str, range(module.positional)):
        before, after = (_at(module.positional, slot, layout) for layout in (given, wanted))
        return _style("PrepareModuleInput", input_layouts=before, desired_input_layouts=after, **options)
    before, after = (dict_of({slot: layout}) for layout in (given, wanted))
    return _style("PrepareModuleInput", input_kwarg_layouts=before, desired_input_kwarg_layouts=after, **options)


def _ends(tp: TensorParallel, layer: Layer) -> tuple[str, str]:
    """How a layer's input arrives, and how its output leaves."""
    style, sequence = tp.styles[layer.path], f"Shard({tp.sequence_dim})"
    if style == "row":
        split = enclosing(layer.path, tp.scopes) is not None or tp.feeds_a_scope(layer.node)
        return _FEATURES if tp.has_local_input(
            layer
        ) and not layer.is_embedding else _WHOLE, sequence if split else _WHOLE
    gathers = any(entry.module == layer.path and entry.value.id in tp.sequence_values for entry in tp.entries)
    return sequence if gathers else _WHOLE, _FEATURES if style == "column" else _WHOLE


def _torch_style(tp: TensorParallel, layer: Layer) -> Lines:
    is_row = tp.styles[layer.path] == "row"
    given, gives = _ends(tp, layer)
    usual_input, usual_output = (_FEATURES, _WHOLE) if is_row else (_WHOLE, _FEATURES)
    stays_dtensor = tp.ends_in_loss(layer) or tp.feeds_a_scope(layer.node)
    return _style(
        "RowwiseParallel" if is_row else "ColwiseParallel",
        input_layouts=None if given == usual_input else given,
        output_layouts=None if gives == usual_output else gives,
        use_local_output="False" if stays_dtensor else None,
    )


def _own_style(tp: TensorParallel, layer: Layer, module: str) -> Lines:
    is_row = tp.styles[layer.path] == "row"
    placements = {"weight": f"Shard({tp.weight_dims[layer.weight.id]})"}
    placements |= {"bias": _WHOLE if is_row else "Shard(0)"} if layer.bias else {}
    (given, gives), takes = _ends(tp, layer), _FEATURES if is_row else _WHOLE
    arguments = module, "tensor_mesh", dict_of(placements)
    return call("split_layer", *arguments, takes=takes, gives=gives, given=None if given == takes else given)


def _ties(tp: TensorParallel) -> Lines:
    graph, lines = tp.model.graph, []
    for name, parameter in graph.parameters.items():
        names = [name, *parameter.aliases]
        split = next((alias for alias in names if alias.rpartition(".")[0] in tp.styles), None)
        for alias in names if split else ():
            owner, _, attribute = alias.rpartition(".")
            if split and alias != split and owner in graph.modules:
                shared = f"model.get_parameter({text(split)})"
                lines += call(f"{submodule('model', owner)}.register_parameter", text(attribute), shared)
    return lines
