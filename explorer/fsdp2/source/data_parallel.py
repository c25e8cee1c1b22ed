"""The meshes, and the calls of `fully_shard` or DDP, in generated source."""

import math

from explorer.fsdp2.resolve import ResolvedRecipe, compute_dtype_of
from explorer.fsdp2.source.loss import sums_over_batch
from explorer.fsdp2.source.text import (
    Lines,
    by_block,
    call,
    loops,
    submodule,
    text,
    tuple_of,
)
from explorer.plan.plan import Plan


def _uses_fsdp(plan: Plan, resolved: ResolvedRecipe) -> bool:
    """Even with one rank to shard over, it casts, and makes every weight a DTensor as optimizers need."""
    return not resolved.is_ddp and bool(resolved.data_axes or resolved.tensor_parallel or compute_dtype_of(plan.graph))


def mesh_lines(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    names, shape = plan.cluster.axis_names, plan.cluster.shape
    lines = [
        "if list(zip(mesh.mesh_dim_names or (), mesh.shape)) != list(MESH.items()):",
        '    raise ValueError(f"this plan is for the mesh {MESH}, not {mesh}")',
    ]
    others = tuple(axis for axis, size in enumerate(shape) if size > 1 and axis not in resolved.data_axes)
    groups = {"replicate": resolved.replicate} if resolved.replicate else {}
    groups |= {"shard": resolved.shard} if _uses_fsdp(plan, resolved) else {}
    data = list(groups)
    groups |= {"tensor": others} if others else {}
    if not resolved.tensor_parallel and (not data or (resolved.is_ddp and not others)):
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
    return lines + ([f"tensor_mesh = mesh[{label['tensor']}]"] if resolved.tensor_parallel else [])


def _copies(plan: Plan, resolved: ResolvedRecipe) -> int | None:
    """For a loss that is a sum over the batch, how many ranks hold each sample. FSDP and DDP assume a mean."""
    if not resolved.batch_axes or not plan.graph.training or not sums_over_batch(resolved.model):
        return None
    return math.prod(plan.cluster.shape[axis] for axis in resolved.data_axes if axis not in resolved.batch_axes)


def ddp_lines(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    graph, tree = plan.graph, resolved.model.tree
    lines = ["model.to(mesh.device_type)"]
    if not resolved.replicate or not graph.training:
        return lines
    ranks = math.prod(plan.cluster.shape[axis] for axis in resolved.replicate)
    if copies := _copies(plan, resolved):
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


def fsdp_lines(plan: Plan, resolved: ResolvedRecipe) -> Lines:
    if not _uses_fsdp(plan, resolved):
        return ["model.to(mesh.device_type)"]
    graph, lines = plan.graph, []
    dtypes = {"param_dtype": compute_dtype_of(graph), "reduce_dtype": plan.settings.reduce_dtype}
    policy: dict[str, str | None] = {key: f"torch.{dtype}" for key, dtype in dtypes.items() if dtype}
    options: dict[str, str | None] = {"mesh": "data_mesh"}
    if policy and resolved.units:
        lines += call("precision = MixedPrecisionPolicy", **policy, cast_forward_inputs="False")
        options["mp_policy"] = "precision"
    copies = _copies(plan, resolved)
    if any(not graph.nodes[parameter.node].shape for parameter in graph.parameters.values()):
        divisor = copies or math.prod(plan.cluster.shape[axis] for axis in resolved.data_axes)
        lines += [
            "scalars = {weight for weight in model.parameters() if weight.ndim == 0}",
            "for weight in scalars:",
            "    weight.data = weight.data.to(mesh.device_type)",
            "    if weight.requires_grad:",
            f"        weight.register_hook(reduce_over(data_mesh.get_all_groups(), {divisor}))",
        ]
        options["ignored_params"] = "scalars"

    def shard(root: str, path: str, inner: str) -> Lines:
        keeps = path and path not in resolved.resharded
        return call("fully_shard", submodule(root, inner), **options, reshard_after_forward="False" if keeps else None)

    # A unit must come before the one around it, which takes the weights that are left.
    depth = {path: sum(path.startswith(f"{other}.") for other in resolved.units) for path in resolved.units}
    bodies = {
        block: [
            line
            for path in sorted(paths, key=lambda path: -depth[path])
            for line in shard("block" if block else "model", path, paths[path])
        ]
        for block, paths in by_block(resolved.units, set(resolved.model.tree.blocks)).items()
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
