"""`plan.to_torch()`: a recipe's plan as source that needs only torch."""

import ast
import math
import textwrap
import warnings

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.plan.plan import Plan
from explorer.solver.recipes.layout import UNCHECKED, StockLayout, compute_dtype_of, resolve
from explorer.solver.recipes.loss import sums_over_batch
from explorer.solver.recipes.pricing import MIXING
from explorer.units import format_bytes, format_time
from explorer.views.torch_refusal import refusal
from explorer.views.torch_tensor_parallel import tensor_parallel_lines
from explorer.views.torch_text import (
    HELPERS,
    IMPORTS,
    Lines,
    by_block,
    call,
    dict_of,
    indented,
    loops,
    submodule,
    text,
    tuple_of,
)


def to_torch(plan: Plan) -> str:
    if plan.recipe is None:
        raise ExplorerError(refusal(plan))
    layout = resolve(plan.graph, plan.cluster, plan.settings, plan.recipe, "none")
    for caveat in _caveats(plan):
        warnings.warn(caveat, ExplorerWarning, stacklevel=3)
    steps = [
        _meshes(plan, layout),
        _model_settings(plan, layout),
        tensor_parallel_lines(layout.tensor_parallel) if layout.tensor_parallel else [],
        _checkpoints(plan, layout),
        _ddp(plan, layout) if layout.is_ddp else _fsdp(plan, layout),
    ]
    body = [line for step in steps if step for line in (*step, "")][:-1]
    function = "\n".join(["def parallelize(model, mesh):", *indented([*body, "return model"])])
    helpers = [helper.strip() for name, helper in HELPERS.items() if name in _names(function)]
    code = "\n\n\n".join([function, *helpers])
    used = _names(code)
    imports = ["import torch"] if "torch" in used else []
    for module, names in IMPORTS.items():
        if wanted := [name for name in names if name in used]:
            line = f"from {module} import {', '.join(wanted)}"
            imports += [line] if len(line) <= 120 else [f"from {module} import (", *(f"    {n}," for n in wanted), ")"]
    axes = plan.cluster.axis_names
    constants = [
        f"MESH = {dict_of({name: str(size) for name, size in plan.cluster.mesh.items()})}",
        f"DATA_AXES = {tuple_of(text(axes[axis]) for axis in layout.batch_axes)}  # split each batch over these",
    ]
    top = "\n\n".join("\n".join(part) for part in (_header(plan, layout), imports, constants) if part)
    return f"{top}\n\n\n{code}\n"


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _caveats(plan: Plan) -> list[str]:
    """The notes that say that the source may not compute what one device does."""
    return [note for note in plan.notes if note == UNCHECKED or note.startswith(MIXING)]


def _header(plan: Plan, layout: StockLayout) -> Lines:
    """The docstring has none of the user's text, and keeps it off the two lines where Python looks for an encoding."""
    advice = ["Pass parallelize() the one-device model, and make the optimizer afterwards, with fused=True."]
    if layout.batch_axes:
        advice.append("Each rank's loss is that of its own samples; the gradients are those of the whole batch.")
    if len(layout.batch_axes) < sum(size > 1 for size in plan.cluster.shape):
        advice.append("Ranks that share a part of the batch need the same samples, and the same random seed.")
    prediction = f"{format_time(plan.step_time).replace('µ', 'u')} a step, {format_bytes(plan.peak_memory)} at the peak"
    remarks = [f"Predicted for {text(plan.graph.name)} on {text(plan.cluster.gpu.name)}: {prediction}."]
    remarks += [ascii(note)[1:-1].replace("\\'", "'") for note in _caveats(plan)]
    if layout.tensor_parallel and layout.tensor_parallel.scopes:
        remarks.append(f"The length of a sequence must be a multiple of {layout.tensor_parallel.ranks}.")
    if layout.model.dims.batch_size % math.prod(plan.cluster.shape[axis] for axis in layout.batch_axes):
        remarks.append("The ranks do not divide the batch, so a mean of their means is not quite the batch's mean.")
    return [
        '"""Written by Explorer. It needs only torch.',
        "",
        '    mesh = init_device_mesh("cuda", tuple(MESH.values()), mesh_dim_names=tuple(MESH))',
        "    model = parallelize(model, mesh)",
        "",
        *advice,
        '"""',
        *(f"# {line}" for remark in remarks for line in textwrap.wrap(remark, 116)),
    ]


def _uses_fsdp(plan: Plan, layout: StockLayout) -> bool:
    """Even with one rank to shard over, it casts, and makes every weight a DTensor as optimizers need."""
    return not layout.is_ddp and bool(layout.data_axes or layout.tensor_parallel or compute_dtype_of(plan.graph))


def _meshes(plan: Plan, layout: StockLayout) -> Lines:
    names, shape = plan.cluster.axis_names, plan.cluster.shape
    lines = [
        "if list(zip(mesh.mesh_dim_names or (), mesh.shape)) != list(MESH.items()):",
        '    raise ValueError(f"this plan is for the mesh {MESH}, not {mesh}")',
    ]
    others = tuple(axis for axis, size in enumerate(shape) if size > 1 and axis not in layout.data_axes)
    groups = {"replicate": layout.replicate} if layout.replicate else {}
    groups |= {"shard": layout.shard} if _uses_fsdp(plan, layout) else {}
    data = list(groups)
    groups |= {"tensor": others} if others else {}
    if not layout.tensor_parallel and (not data or (layout.is_ddp and not others)):
        return lines
    order = [axis for axes in groups.values() for axis in axes]
    if all(len(axes) == 1 for axes in groups.values()) and order == sorted(order):
        label = {group: text(names[axes[0]]) for group, axes in groups.items()}
    else:
        label = {group: text(group) for group in groups}
        order += [axis for axis in range(len(shape)) if axis not in order]
        ranks = "mesh.mesh" if order == sorted(order) else f"mesh.mesh.permute{tuple_of(map(str, order))}"
        sizes = ", ".join(str(math.prod(shape[axis] for axis in axes)) for axes in groups.values())
        arguments = "mesh.device_type", f"{ranks}.reshape({sizes})"
        lines += call("mesh = DeviceMesh", *arguments, mesh_dim_names=tuple_of(label.values()))
    lines += [f"data_mesh = mesh[{', '.join(label[group] for group in data)}]"] if data else []
    return lines + ([f"tensor_mesh = mesh[{label['tensor']}]"] if layout.tensor_parallel else [])


def _model_settings(plan: Plan, layout: StockLayout) -> Lines:
    graph, lines = plan.graph, []
    if graph.training and any(module.caches for module in graph.modules.values()):
        lines += [
            "for module in model.modules():  # a cache would take memory, and grow when a block runs again",
            '    if getattr(vars(module).get("config"), "use_cache", False):',
            "        module.config.use_cache = False",
        ]
    if layout.batch_axes and any(node.op == "explorer.batch_norm" for node in graph.nodes):
        lines += ['if mesh.device_type != "cpu":  # where batch norm can take the statistics of all ranks']
        lines += ["    torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)"]
    return lines


def _checkpoints(plan: Plan, layout: StockLayout) -> Lines:
    blocks = layout.model.tree.blocks
    bodies: dict[str, Lines] = {}
    found = by_block(layout.checkpoints, set(blocks))
    for block in [*blocks, ""]:
        root = "block" if block else "model"
        body = [
            f"recompute({submodule(root, inner)}{', context_fn=selective' * layout.checkpoints[path]})"
            for path, inner in found.get(block, {}).items()
        ]
        body += [f"{root}.compile()"] if plan.settings.compile and (block or not blocks) else []
        bodies |= {block: body} if body else {}
    return loops(bodies)


def _copies(plan: Plan, layout: StockLayout) -> int | None:
    """For a loss that is a sum over the batch, how many ranks hold each sample. FSDP and DDP assume a mean."""
    if not layout.batch_axes or not plan.graph.training or not sums_over_batch(layout.model):
        return None
    return math.prod(plan.cluster.shape[axis] for axis in layout.data_axes if axis not in layout.batch_axes)


def _ddp(plan: Plan, layout: StockLayout) -> Lines:
    graph, tree = plan.graph, layout.model.tree
    lines = ["model.to(mesh.device_type)"]
    if not layout.replicate or not graph.training:
        return lines
    ranks = math.prod(plan.cluster.shape[axis] for axis in layout.replicate)
    if copies := _copies(plan, layout):
        lines += [
            "for weight in model.parameters():  # the loss is a sum over the batch, and DDP takes a mean",
            "    if weight.requires_grad:",
            f"        weight.register_hook(lambda gradient: gradient * {ranks // copies})",
        ]
    return lines + call(
        "replicate",
        "model",
        process_group=None if ranks == plan.cluster.n_gpus else "data_mesh.get_group()",
        gradient_as_bucket_view="True",
        broadcast_buffers="False",
        find_unused_parameters=None if all(map(tree.weight_users, graph.parameters)) else "True",
    )


def _fsdp(plan: Plan, layout: StockLayout) -> Lines:
    if not _uses_fsdp(plan, layout):
        return ["model.to(mesh.device_type)"]
    graph, lines = plan.graph, []
    dtypes = {"param_dtype": compute_dtype_of(graph), "reduce_dtype": plan.settings.reduce_dtype}
    policy: dict[str, str | None] = {key: f"torch.{dtype}" for key, dtype in dtypes.items() if dtype}
    options: dict[str, str | None] = {"mesh": "data_mesh"}
    if policy and layout.units:
        lines += call("precision = MixedPrecisionPolicy", **policy, cast_forward_inputs="False")
        options["mp_policy"] = "precision"
    copies = _copies(plan, layout)
    if any(not graph.nodes[parameter.node].shape for parameter in graph.parameters.values()):
        divisor = copies or math.prod(plan.cluster.shape[axis] for axis in layout.data_axes)
        lines += [
            "scalars = {weight for weight in model.parameters() if weight.ndim == 0}",
            "for weight in scalars:",
            "    weight.data = weight.data.to(mesh.device_type)",
            "    if weight.requires_grad:",
            f"        weight.register_hook(reduce_over(data_mesh.get_all_groups(), {divisor}))",
        ]
        options["ignored_params"] = "scalars"

    def shard(root: str, path: str, inner: str) -> Lines:
        keeps = path and path not in layout.resharded
        return call("fully_shard", submodule(root, inner), **options, reshard_after_forward="False" if keeps else None)

    # A unit must come before the one around it, which takes the weights that are left.
    depth = {path: sum(path.startswith(f"{other}.") for other in layout.units) for path in layout.units}
    bodies = {
        block: [
            line
            for path in sorted(paths, key=lambda path: -depth[path])
            for line in shard("block" if block else "model", path, paths[path])
        ]
        for block, paths in by_block(layout.units, set(layout.model.tree.blocks)).items()
    }
    lines += loops(bodies)
    if policy:
        lines += call("precision = MixedPrecisionPolicy", **policy)
        options["mp_policy"] = "precision"
    lines += shard("model", "", "")
    if copies:
        lines += [
            "for module in model.modules():  # the loss is a sum over the batch, and FSDP would take a mean",
            '    if hasattr(module, "set_gradient_divide_factor"):',
            f"        module.set_gradient_divide_factor({float(copies)})",
            "        module.set_force_sum_reduction_for_comms(True)",
        ]
    return lines
