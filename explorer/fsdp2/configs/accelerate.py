"""The file of `accelerate launch --config_file`."""

import os

from explorer.errors import ExplorerError
from explorer.files import as_path
from explorer.fsdp2.configs.deepspeed import read_deepspeed, read_offload, set_stage, stage_in
from explorer.fsdp2.configs.recipe import AXES, BLOCKS, CONTEXT, NODE, REPLICATE, SHARD, TENSOR, Reading
from explorer.fsdp2.configs.settings import ConfigFile

SECTIONS = frozenset({"distributed_type", "compute_environment"})
_REPLICATED = ("no", "false", "multi_gpu", "multi_cpu", "multi_xpu", "multi_npu")  # YAML reads a bare NO as false
# They change neither a step's time nor its memory.
_HARMLESS = """
    compute_environment debug machine_rank main_* rdzv_* same_network gpu_ids enable_cpu_affinity tpu_* downcast_bf16
    mpirun_config.* ipex_config.* *state_dict_type *cpu_ram_efficient_loading *sync_module_states *use_orig_params
    *limit_all_gathers *.zero3_init_flag *.zero3_save_16bit_model *.gradient_clipping *.deepspeed_hostfile
    *.deepspeed_multinode_launcher *.deepspeed_*clusion_filter *cp_backend *sp_backend *_sp_seq_length* *_sp_attn_*
    *dynamo_use_regional_compilation
""".split()
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")  # also 1 to 5
_POLICIES = ("transformer_based_wrap", "size_based_wrap", "no_wrap")
_PRECISIONS = {"no": None, "false": None, "bf16": "bfloat16", "fp16": "float16", "fp8": "bfloat16"}
_AS_FSDP2 = "The file is for FSDP1, which is priced as FSDP2 runs the same layout."


def read_accelerate(settings: ConfigFile, reading: Reading) -> None:
    kind = settings.choice("distributed_type", (*_REPLICATED, "fsdp", "deepspeed"))
    _read_job(settings, reading)
    if kind == "deepspeed":
        _read_deepspeed(settings, reading)
    elif kind:
        reading.recipe |= {"name": f"accelerate's {'FSDP' if kind == 'fsdp' else 'DDP'}", "loop_decides_sync": True}
        _read_fsdp(settings, reading) if kind == "fsdp" else reading.replicate()
    else:
        raise ExplorerError(f"{settings.path} has no distributed_type. Add one, such as FSDP or MULTI_GPU.")
    _read_sizes(settings, reading, shards=kind == "fsdp")
    unused = [f"{other}_config.*" for other in ("fsdp", "deepspeed", "megatron_lm") if other != kind]
    reading.unpriced += settings.unread([*_HARMLESS, *unused])


def _read_job(settings: ConfigFile, reading: Reading) -> None:
    for name, key in {"num_processes": "n_gpus", "num_machines": "nodes"}.items():
        if (count := settings.count(name, least=-1) or 0) > 0:
            reading.job[key] = count, settings.said(name)
    if precision := settings.choice(name := "mixed_precision", _PRECISIONS):
        reading.job["compute_dtype"] = _PRECISIONS[precision], settings.said(name)
        if precision == "fp8":
            reading.job["fp8"] = True, settings.said(name)
    for name in ("dynamo_config.dynamo_backend", "dynamo_config.backend", "dynamo_backend"):
        if settings.values.get(name, "").lower() == "inductor" and settings.text(name):
            reading.job["compile"] = True, settings.said(name)
    _assumed(settings, "dynamo_config.dynamo_mode", "default")


def _assumed(settings: ConfigFile, name: str, value: str) -> None:
    """With this value, the setting says what the price has anyway."""
    if settings.values.get(name, "").lower() == value:
        settings.text(name)


def _read_fsdp(settings: ConfigFile, reading: Reading) -> None:
    def key(name: str) -> str:
        return bare if (bare := f"fsdp_config.{name}") in settings.values else f"fsdp_config.fsdp_{name}"

    version = settings.count(key("version"))
    _read_strategy(settings, reading, version, key("sharding_strategy"), key("reshard_after_forward"))
    if version != 2:
        reading.caveats.append(_AS_FSDP2)
    policy = settings.choice(key("auto_wrap_policy"), _POLICIES, default="no_wrap")
    classes = settings.text(key("transformer_layer_cls_to_wrap")) or ""
    units = tuple(filter(None, map(str.strip, classes.split(",")))) if policy == _POLICIES[0] else ()
    if policy == "size_based_wrap":
        reading.unpriced.append(f"{settings.said(key('auto_wrap_policy'))} (each repeated block is taken as a unit)")
    else:
        settings.text(key("min_num_params"))
    if "shard" not in reading.recipe:
        reading.recipe["units"] = () if policy == "no_wrap" else units or None
    if policy != "no_wrap" and settings.flag(key("activation_checkpointing")):
        reading.recipe["checkpoint"] = units or BLOCKS
    if settings.flag(name := key("offload_params")):
        reading.job["offload"] = True, settings.said(name)
    for name in (key("backward_prefetch"), key("backward_prefetch_policy")):
        _assumed(settings, name, "backward_pre")


def _read_strategy(settings: ConfigFile, reading: Reading, version: int | None, old: str, new: str) -> None:
    """FSDP1 names a strategy, under either key. FSDP2 has a flag."""
    is_flag = settings.values.get(new, "true").lower() in ("true", "false", "yes", "no")
    if is_flag and (old not in settings.values or (version == 2 and new in settings.values)):
        settings.text(old)
        reading.recipe["reshard_after_forward"] = settings.flag(new, default=True)
        return
    settings.text(new)
    strategy = settings.choice(old if old in settings.values else new, (*_STRATEGIES, *"12345"))
    strategy = _STRATEGIES[int(strategy) - 1] if strategy.isdigit() else strategy
    reading.recipe["reshard_after_forward"] = strategy in ("full_shard", "hybrid_shard")
    if strategy == "no_shard":
        reading.replicate()
    elif strategy.startswith("hybrid"):
        reading.shard_within(NODE)


def _read_sizes(settings: ConfigFile, reading: Reading, *, shards: bool) -> None:
    prefix = "parallelism_config.parallelism_config_"
    sizes = {axis: settings.count(f"{prefix}{axis}_size") or 1 for axis in AXES}
    if (ranks := settings.count(name := f"{prefix}sp_size") or 1) > 1:
        reading.unpriced.append(f"{settings.said(name)} (the nearest is context='all_to_all' on {ranks} ranks)")
    strategy = settings.choice(f"{prefix}cp_comm_strategy", ("allgather", "alltoall"))
    if sizes[REPLICATE] > 1 and shards:
        reading.shard_within(sizes[SHARD])
    if sizes[TENSOR] > 1:
        reading.recipe["tensor_axis"], reading.sizes[TENSOR] = TENSOR, sizes[TENSOR]
    if sizes[CONTEXT] > 1:  # torch's "alltoall" passes keys and values round a ring
        reading.recipe |= {"context_axis": CONTEXT, "context": "ring" if strategy == "alltoall" else "all_gather"}
        reading.sizes[CONTEXT] = sizes[CONTEXT]


def _read_deepspeed(settings: ConfigFile, reading: Reading) -> None:
    stage = 2 if (given := stage_in(settings, "deepspeed_config.zero_stage")) is None else given
    if steps := settings.count(name := "deepspeed_config.gradient_accumulation_steps"):
        reading.job["grad_accum"] = steps, settings.said(name)
    for part in ("optimizer", "param"):
        read_offload(settings, f"deepspeed_config.offload_{part}_device", reading)
    if (file := settings.text(name := "deepspeed_config.deepspeed_config_file")) is None:
        set_stage(reading, stage)
        return
    # accelerate looks in the folder that it is launched from, which is often the file's own.
    places = (as_path(file), settings.path.parent / as_path(file))
    if (path := next(filter(os.path.exists, places), None)) is None:
        raise settings.wrong(name, "the path of a file, from the current folder or from this file's")
    read_deepspeed(ConfigFile(path), reading, stage)
