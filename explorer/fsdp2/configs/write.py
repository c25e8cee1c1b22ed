"""`plan.to_config("accelerate")`: the nearest that accelerate's file comes to a recipe's plan."""

import math
import warnings
from dataclasses import replace
from typing import Any

import yaml

from explorer.errors import ExplorerError, ExplorerWarning, one_of
from explorer.fsdp2.configs.recipe import AXES, CONTEXT, REPLICATE, SHARD, TENSOR
from explorer.fsdp2.resolve import ResolvedRecipe, compute_dtype_of, resolve
from explorer.fsdp2.solve import priced_recipe
from explorer.fsdp2.source.refusal import refusal
from explorer.fsdp2.source.text import comments, escaped, prediction
from explorer.plan.plan import Plan

_PRECISIONS = {None: "no", "bfloat16": "bf16", "float16": "fp16"}
_INSTEAD = "Run the plan with to_torch(), explorer.parallelize() or explorer.trainer_class()."


def to_config(plan: Plan, launcher: str) -> str:
    one_of("launcher", launcher, ("accelerate",))
    if plan.pipeline or plan.graph.quantized:
        what = "a pipeline" if plan.pipeline else "the plan's sharding of quantized weights"
        raise ExplorerError(f"accelerate's file can't describe {what}. Run it with explorer.parallelize().")
    if plan.recipe is None or plan.recipe.beyond_stock:
        raise ExplorerError(refusal(plan, 'to_config("accelerate")'))
    resolved = resolve(plan.graph, plan.cluster, plan.settings, plan.recipe, "none")
    config, cluster = _launch(plan), plan.cluster
    roles = {REPLICATE: resolved.replicate, SHARD: resolved.shard, CONTEXT: (), TENSOR: _tensor_axes(resolved)}
    sizes = {role: math.prod(cluster.shape[axis] for axis in roles[role]) for role in AXES}
    if math.prod(sizes.values()) != cluster.n_gpus or (sizes[SHARD] == 1 and sizes[TENSOR] > 1):
        raise ExplorerError(f"accelerate takes a tensor axis only if it splits layers, and beside FSDP. {_INSTEAD}")
    if sizes[SHARD] == 1 and sizes[REPLICATE] > 1 and plan.settings.offload:
        raise ExplorerError(f"accelerate offloads only weights that are sharded. {_INSTEAD}")
    shards = sizes[SHARD] > 1 or plan.settings.offload
    classes = _classes(resolved) if shards else []
    if shards:
        config |= {"distributed_type": "FSDP", "fsdp_config": _fsdp(plan, resolved, classes)}
        if sizes[SHARD] < cluster.n_gpus:
            config["parallelism_config"] = {f"parallelism_config_{role}_size": size for role, size in sizes.items()}
    differences = _differences(plan, resolved, classes, shards)
    if (order := [axis for role in AXES for axis in roles[role]]) != sorted(order):
        differences.append("accelerate orders the axes as replicate, shard and tensor, and the plan's mesh does not.")
    if differences:
        warnings.warn(" ".join(["The file differs from the plan.", *differences]), ExplorerWarning, stacklevel=3)
    header = comments(map(escaped, (*_remarks(plan, resolved), *differences)))
    return "\n".join([*header, yaml.safe_dump(config, sort_keys=False)])


def _tensor_axes(resolved: ResolvedRecipe) -> tuple[int, ...]:
    return () if resolved.tensor_axis is None else (resolved.tensor_axis,)


def _launch(plan: Plan) -> dict[str, Any]:
    cluster, dtype = plan.cluster, compute_dtype_of(plan.graph)
    if dtype not in _PRECISIONS:
        raise ExplorerError(f"accelerate has no mixed precision in {dtype}. {_INSTEAD}")
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if cluster.n_gpus > 1 else "NO",
        "num_processes": cluster.n_gpus,
        "num_machines": math.ceil(cluster.n_gpus / cluster.gpus_per_node),
        "machine_rank": 0,
        "mixed_precision": _PRECISIONS[dtype],
    }
    compiled = {"dynamo_config": {"dynamo_backend": "INDUCTOR", "dynamo_use_regional_compilation": True}}
    return config | (compiled if plan.settings.compile else {})


def _classes(resolved: ResolvedRecipe) -> list[str]:
    """accelerate wraps and checkpoints by class. Those with modules that can't be units are left to the root."""
    tree = resolved.model.tree
    kinds = dict.fromkeys(tree.modules[path].kind for path in resolved.units)
    return [kind for kind in kinds if all(path in resolved.units for path in tree.matches(kind))]


def _fsdp(plan: Plan, resolved: ResolvedRecipe, classes: list[str]) -> dict[str, Any]:
    """Where only some units save memory in the plan, all do."""
    wrapping = {"fsdp_transformer_layer_cls_to_wrap": ",".join(classes)} if classes else {}
    return {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if classes else "NO_WRAP",
        **wrapping,
        "fsdp_reshard_after_forward": bool(resolved.resharded),
        "fsdp_activation_checkpointing": bool(resolved.checkpoints and classes),
        "fsdp_offload_params": plan.settings.offload,
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }


def _differences(plan: Plan, resolved: ResolvedRecipe, classes: list[str], shards: bool) -> list[str]:
    """What the file can't say, and the prediction for what it does say."""
    units = resolved.model.tree.select("units", classes)
    dtype = compute_dtype_of(plan.graph)
    checkpoints = dict.fromkeys(units, False) if resolved.checkpoints else {}
    checkpointed = "every unit in full" if checkpoints else "nothing"
    changes = {
        "It makes units of whole classes only.": shards and set(units) != set(resolved.units),
        "It reshards every unit after the forward.": resolved.resharded and not resolved.resharded >= set(units),
        f"It checkpoints {checkpointed}.": checkpoints != resolved.checkpoints,
        "It keeps no weights gathered across micro-steps.": shards and resolved.holds_weights,
        f"It reduces gradients in {dtype}.": shards and dtype and resolved.reduce_dtype not in (None, dtype),
        "It has no all-reduce once a step beside a reduce-scatter in each.": resolved.no_sync == "all_reduce",
    }
    if differences := [text for text, differs in changes.items() if differs]:
        written = replace(
            resolved.recipe,
            units=tuple(classes) if shards else resolved.recipe.units,
            reshard_after_forward=bool(resolved.resharded),
            checkpoint=tuple(classes) if checkpoints else (),
            selective_checkpoint=(),
            reshard_after_backward=not shards and resolved.recipe.reshard_after_backward,
            no_sync=resolved.no_sync is True,
        )
        settings = replace(plan.settings, reduce_dtype=dtype if shards else plan.settings.reduce_dtype)
        priced = priced_recipe(
            plan.graph, plan.cluster, settings, replace(plan.request, recipe=written, recompute="none")
        )
        over = ", which is over the budget" * (priced.peak > plan.memory_budget)
        differences.append(f"As written it is predicted to take {_figures(priced.time, priced.peak)}{over}.")
    if plan.settings.fp8_layers:
        differences.append("It has no float8. Convert the layers with torchao first, as plan.to_torch() shows.")
    if resolved.tensor_parallel:
        differences.append("accelerate splits layers as the model's own tp_plan says, which you must load it with.")
    if dtype and not shards:
        differences.append("Without FSDP accelerate's mixed precision is autocast, which takes more memory.")
    return differences


def _figures(time: float, peak: int) -> str:
    return prediction(time, peak, " and ")


def _remarks(plan: Plan, resolved: ResolvedRecipe) -> list[str]:
    """What belongs in the script or the command, and not in the file."""
    settings, cluster = plan.settings, plan.cluster
    share = math.ceil(resolved.model.dims.batch_size / math.prod(cluster.shape[axis] for axis in resolved.batch_axes))
    script = [f"per_device_train_batch_size={share}", f"gradient_accumulation_steps={settings.grad_accum}"]
    script += [f"sync_each_batch={resolved.no_sync is not True}"] * (settings.grad_accum > 1)
    return [
        "Written by Explorer, for `accelerate launch --config_file`.",
        f"The plan is predicted to take {_figures(plan.step_time, plan.peak_memory)} on {cluster.gpu.name}.",
        f"In your script it needs {', '.join(script)}, tf32={plan.tf32} and the optimizer {settings.optimizer}.",
        *["On each node add --machine_rank, --main_process_ip and --main_process_port."]
        * (cluster.n_gpus > cluster.gpus_per_node),
    ]
