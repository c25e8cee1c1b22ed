"""`plan.to_torch()`: a recipe's plan as source that needs only torch, and for fp8 torchao."""

import ast
import math
import warnings

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.fsdp2.gradients.counts import Count
from explorer.fsdp2.gradients.reduction import reduction_of, uneven_counts
from explorer.fsdp2.resolve import ResolvedRecipe, master_dtype_of, resolve
from explorer.fsdp2.source.data_parallel import (
    batch_ranks,
    ddp_lines,
    fsdp_lines,
    layout_lines,
    mesh_lines,
    no_sync_lines,
)
from explorer.fsdp2.source.fp8 import fp8_lines
from explorer.fsdp2.source.refusal import refusal
from explorer.fsdp2.source.tensor_parallel import tensor_parallel_lines
from explorer.fsdp2.source.text import (
    HELPERS,
    IMPORTS,
    Lines,
    by_block,
    call,
    comments,
    dict_of,
    escaped,
    indented,
    loops,
    prediction,
    submodule,
    text,
    tuple_of,
)
from explorer.fsdp2.source.weights import dtype_lines
from explorer.graph import ops
from explorer.graph.dtypes import itemsize
from explorer.plan.plan import Plan


def to_torch(plan: Plan) -> str:
    if plan.graph.quantized:
        raise ExplorerError(
            "to_torch() can't write a plan with quantized weights, which FSDP2 shards in other layouts. "
            "Run it with explorer.parallelize(model, plan)."
        )
    if plan.recipe is None or plan.recipe.beyond_stock:
        raise ExplorerError(refusal(plan))
    resolved = resolve(plan.graph, plan.cluster, plan.settings, plan.recipe, "none")
    steps = [
        _mesh_check() + dtype_lines(plan.graph),
        _settings(plan, resolved) + layout_lines(plan, resolved),
        fp8_lines(plan),
        mesh_lines(plan, resolved),
        tensor_parallel_lines(resolved.tensor_parallel) if resolved.tensor_parallel else [],
        _checkpoints(plan, resolved),
        ddp_lines(plan, resolved) if resolved.is_ddp else fsdp_lines(plan, resolved),
        no_sync_lines(resolved),
    ]
    for caveat in (*_caveats(plan, resolved), *uneven_counts(plan, batch_ranks(plan, resolved))):
        warnings.warn(caveat, ExplorerWarning, stacklevel=3)
    body = [line for step in steps if step for line in (*step, "")][:-1]
    function = "\n".join(["def parallelize(model, mesh):", *indented([*body, "return model"])])
    helpers = [helper.strip() for name, helper in HELPERS.items() if name in _names(function)]
    code = "\n\n\n".join([function, *helpers])
    used = _names(code)
    imports = ["import torch"]
    for module, names in IMPORTS.items():
        if wanted := [name for name in names if name in used]:
            line = f"from {module} import {', '.join(wanted)}"
            imports += [line] if len(line) <= 120 else [f"from {module} import (", *(f"    {n}," for n in wanted), ")"]
    axes = plan.cluster.axis_names
    constants = [
        f"MESH = {dict_of({name: str(size) for name, size in plan.cluster.mesh.items()})}",
        f"DATA_AXES = {tuple_of(text(axes[axis]) for axis in resolved.batch_axes)}  # split each batch over these",
        *_priced(plan, resolved),
    ]
    top = "\n\n".join("\n".join(part) for part in (_header(plan, resolved), imports, constants) if part)
    return f"{top}\n\n\n{code}\n"


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _caveats(plan: Plan, resolved: ResolvedRecipe) -> list[str]:
    """Why the source may not compute what one device does."""
    caveats: list[str] = [note for note in plan.notes if note.code == "tensor_parallel_unchecked"]
    reduction, samples, ranks = reduction_of(plan), resolved.model.dims.batch_size, batch_ranks(plan, resolved)
    mixed = [note for note in plan.notes if note.code == "batch_mixed"]
    if reduction.caveat:
        caveats += mixed or [reduction.caveat]
    elif not resolved.model.mixed:  # otherwise the note is of an op that was just found to keep the samples apart
        caveats += mixed
    if samples % ranks and reduction.power != 1:
        caveats.append(
            f"{ranks} ranks do not divide the batch of {samples}, so the mean of their means is not the batch's mean. "
            f"Use a multiple of {ranks}."
        )
    master, wire = master_dtype_of(plan.graph), resolved.reduce_dtype
    if resolved.no_sync and master and wire and itemsize(wire) < itemsize(master):
        caveats.append(
            f"Under no_sync FSDP2 adds the micro-batches' gradients up in {wire}, where the plan has {master}. That "
            "loses precision, and takes less memory than predicted. Solve without reduce_dtype."
        )
    return caveats


def _header(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    """The docstring has none of the user's text, and keeps it off the two lines where Python looks for an encoding."""
    advice = ["Pass parallelize() the one-device model, and make the optimizer afterwards, with fused=True."]
    if resolved.batch_axes and plan.graph.training:
        if not any(node.op == "loss" for node in plan.graph.nodes):
            advice.append("No loss was captured. Each rank's must be a mean over its own samples, with equal counts.")
        elif not _caveats(plan, resolved):
            advice.append("Each rank's loss is that of its own samples; the gradients are those of the whole batch.")
    if no_sync_lines(resolved):
        advice.append(
            "Run the forward and backward of each micro-batch but a step's last under `with model.no_sync():`."
        )
    if len(resolved.batch_axes) < sum(size > 1 for size in plan.cluster.shape):
        advice.append("Ranks that share a part of the batch need the same samples, and the same random seed.")
    figures = prediction(plan.step_time, plan.peak_memory)
    remarks = [f"Predicted for {text(plan.graph.name)} on {text(plan.cluster.gpu.name)}: {figures}."]
    remarks += map(escaped, _caveats(plan, resolved))
    remarks += [escaped(note) for note in plan.notes if note.code in ("other_software", "fp8_eager")]
    if resolved.tensor_parallel and resolved.tensor_parallel.scopes:
        remarks.append(f"The length of a sequence must be a multiple of {resolved.tensor_parallel.ranks}.")
    return [
        f'"""Written by Explorer. It needs only torch{" and torchao" * bool(plan.settings.fp8_layers)}.',
        "",
        '    mesh = init_device_mesh("cuda", tuple(MESH.values()), mesh_dim_names=tuple(MESH))',
        "    model = parallelize(model, mesh)",
        "",
        *advice,
        '"""',
        *comments(remarks),
    ]


def _priced(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    """The constants that say which step the prediction is for."""
    graph, ranks = plan.graph, batch_ranks(plan, resolved)
    shapes = {
        name: [
            -(-size // ranks) if dim == given.batch_dim else size
            for dim, size in enumerate(graph.nodes[given.node].shape)
        ]
        for name, given in graph.inputs.items()
    }
    items = [f"{text(name)}: {tuple(shape)}" for name, shape in shapes.items()]
    inputs = [f"INPUT_SHAPES = {{{', '.join(items)}}}"]
    samples = resolved.model.dims.batch_size
    how = "all but the last run under model.no_sync()" if no_sync_lines(resolved) else "each reduces its gradients"
    return [
        "",
        f"# What was priced, with the optimizer {text(plan.settings.optimizer)}. Longer inputs need more memory.",
        f"MICRO_BATCH = {-(-samples // ranks)}  # a rank's samples in one forward, of {samples} on all ranks",
        *(inputs if len(inputs[0]) <= 120 else ["INPUT_SHAPES = {", *(f"    {item}," for item in items), "}"]),
        f"GRAD_ACCUM = {plan.settings.grad_accum}  # micro-batches in a step; {how}",
    ]


def _counted(count: Count) -> str:
    """An input's name, and a function that counts in it. It counts all of an input that the loss reads a slice of."""
    test = ""
    if count.test:
        number = count.test.args["other"]
        test = f".{ops.short_name(count.test.op)}({number if math.isfinite(number) else f'float({text(str(number))})'})"
    return f"({text(count.source.name)}, lambda x: x{test}.sum())"


def _mesh_check() -> Lines:
    return [
        "if list(zip(mesh.mesh_dim_names or (), mesh.shape)) != list(MESH.items()):",
        '    raise ValueError(f"this plan is for the mesh {MESH}, not {mesh}")',
    ]


def _settings(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    graph = plan.graph
    lines = [f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {plan.tf32}"]
    if graph.training and any(module.caches for module in graph.modules.values()):
        lines += [
            "for module in model.modules():  # a cache would take memory, and grow when a block runs again",
            '    if getattr(vars(module).get("config"), "use_cache", False):',
            "        module.config.use_cache = False",
        ]
    if resolved.batch_axes and any(node.op == ops.BATCH_NORM for node in graph.nodes):
        lines += ["sync_batch_norms(model, mesh[DATA_AXES])"]
    counts = [count for count in reduction_of(plan).counts if count.source.op == "input"]
    if counts:
        lines += call("watch_counts", "model", "mesh", *dict.fromkeys(map(_counted, counts)))
    return lines


def _checkpoints(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    blocks = resolved.model.tree.blocks
    bodies: dict[str, Lines] = {}
    checkpointed = by_block(resolved.checkpoints, set(blocks))
    for block in [*blocks, ""]:
        root = "block" if block else "model"
        body = [
            f"recompute({submodule(root, inner)}{', context_fn=selective' * resolved.checkpoints[path]})"
            for path, inner in checkpointed.get(block, {}).items()
        ]
        body += (
            [f"{root}.forward = torch.compile({root}.forward)"]
            if plan.settings.compile and (block or not blocks)
            else []
        )
        bodies |= {block: body} if body else {}
    return loops(bodies)
