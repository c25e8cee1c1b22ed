"""A row of parallel_runs.csv as arguments for Explorer. docs/accuracy.md lists the defaults for its blanks."""

import math
import re
from itertools import pairwise

import explorer
from tests.benchmarks.decoder import Latents, Shape

MEASURED = ("step_time_ms", "peak_gib", "peak_kind", "tokens_per_s_per_gpu", "step_time_from", "peak_reserved_gib")
_UNGATED = r"gpt(?![-_ ]?oss)|mpt|nemotron|opt|bloom|falcon|megatron"
_PARTS = {  # a word of `recompute`, and the modules of a block that it means
    "core|^selective$": ["attention.core"],
    "norm|matmuls": ["attention_norm", "ffn_norm"],
    "act|matmuls": ["*.activation"],
    "mla|up_proj": ["attention.q", "attention.kv"],
    r"(?<![a-z])(mlp|ffn)(?![a-z])": ["ffn"],
    r"(?<![a-z])(moe(?!_act)|experts)(?![a-z])": ["experts"],
}


class Row:
    """Its cells as text, less those that were measured."""

    def __init__(self, cells):
        self.cells = {name.strip(): (text or "").strip() for name, text in cells.items() if name}
        for name in MEASURED:
            self.cells.pop(name, None)

    def text(self, name, default=""):
        return self.cells.get(name, "").lower() or default

    def count(self, name, default=None, least=1):
        if not (text := self.text(name)):
            if default is None:
                raise ValueError(f"{name} is blank, and has no default")
            return default
        if not re.fullmatch(r"\d{1,9}(\.0*)?", text) or float(text) < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {text!r}")
        return int(float(text))

    def says(self, pattern):
        return re.search(pattern, f"{self.text('notes')}; {self.text('unknowns')}")

    def runs_on(self, pattern):
        return bool(re.search(pattern, self.text("framework")))

    @property
    def tp(self):
        return self.count("tp", 1)

    @property
    def dp(self):
        others = self.tp * self.count("pp", 1) * self.count("cp", 1)
        dp = self.count("dp", 0) or max(self.count("gpus") // others, 1)
        if self.count("gpus", dp * others) != dp * others:
            raise ValueError("gpus is not dp * tp * pp * cp")
        return dp

    @property
    def batch(self):
        """Of one micro-step, over all ranks."""
        return self.count("micro_batch", 1) * self.dp

    @property
    def micro_steps(self):
        return math.ceil(self.count("global_batch") / self.batch)

    @property
    def flushes(self):
        """How many times the pipeline runs empty in a step."""
        stated = self.says(r"(\d+) pipeline flushes")
        return int(stated[1]) if stated and self.micro_steps % max(int(stated[1]), 1) == 0 < int(stated[1]) else 1


def shape_of(row):
    family, hidden, heads = row.text("family", "llama"), row.count("hidden"), row.count("heads")
    gated = not (re.match(_UNGATED, family) or row.says("squared.?relu|no gate|ungated|non-gated"))
    is_gpt, experts = not gated and "nemotron" not in family, row.count("experts", 0, least=0)
    latents = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", row.text("mla"))}
    ffn = row.count("ffn", 0, least=0) or 4 * hidden
    return Shape(
        layers=row.count("layers"),
        hidden=hidden,
        ffn=ffn,
        heads=heads,
        kv_heads=max(row.count("kv_heads", heads), min(row.tp, heads)),  # each rank needs a head of its own
        head_dim=row.count("head_dim", hidden // heads),
        vocab=-(-row.count("vocab", 51200) // (8 * row.tp)) * 8 * row.tp,
        gated=gated,
        rotary=not is_gpt,
        qk_norm=family.startswith("qwen3"),
        tied=not row.says("untied|not tied") and (is_gpt or bool(row.says(r"\btied\b"))),
        window=128 if re.match("gpt[-_ ]?oss", family) else 0,
        scores=bool(row.says("scores are materiali")),
        latents=Latents(**{"q_lora": 0, "kv_lora": 512, "qk_nope": 128, "qk_rope": 64, "v": 128} | latents)
        if latents or family.startswith(("deepseek_v", "kimi"))
        else None,
        experts=experts,
        top_k=row.count("top_k", 2) if experts else 0,
        expert_ffn=row.count("expert_ffn", ffn) if experts else 0,
        shared_ffn=row.count("shared_expert_ffn", 0, least=0) if experts else 0,
        dense_layers=row.count("dense_layers", 0, least=0) if experts else 0,
        plain_torch=not row.runs_on("megatron|nemo|nanotron"),
    )


def software_of(row):
    """What the notes say, and else what the framework does by default."""
    megatron, foundry = row.runs_on("megatron"), row.runs_on("foundry")
    engine, nanotron = megatron or row.runs_on("nemo"), row.runs_on("nanotron")
    overlapped = stated[1] if (stated := row.says(r"([^;]*)communication overlapped")) else None
    tuned = row.runs_on("bridge")  # its published runs turn on all that it has
    scaling = "delayed" if engine or foundry else "tensorwise"
    scaling = "mx" if row.says("mxfp8|blockwise|block scal") else "rowwise" if row.says("rowwise") else scaling
    attention = "flash2" if row.runs_on("torchtitan|nanotron|fms") else "auto"
    if re.search("b[23]00", row.text("gpu")):
        attention = "auto"
    if foundry:  # MPT's default is its own Triton kernel
        attention = "flash1"
    for pattern, kernel in (("flex", "flex"), ("memory-efficient", "efficient"), ("attention.?3|fa3", "flash3")):
        attention = kernel if re.search(pattern, row.text("notes")) else attention
    return explorer.Software(
        attention=attention,
        fused_ops=(engine or nanotron) and row.text("compile_or_fused") not in ("0", "0.0"),
        fused_loss=engine,
        fused_dispatch=tuned or bool(re.search("(?<!without )(deepep|hybridep)", row.text("notes"))),
        fused_context=engine,
        expert_streams=engine,
        overlap_data=not row.says("no communication overlap"),
        overlap_tensor="tp" in overlapped
        if overlapped
        else tuned or bool(row.says("async.?tp") and not row.says("plain tp")),
        overlap_experts=tuned or bool(row.says("all-to-all overlapped")),
        flat_buffers=megatron,
        regather=megatron or nanotron,
        fp8_scaling=scaling,
        fp8_gather=scaling == "delayed" or (scaling == "tensorwise" and (row.tp > 1 or bool(row.says("with fp8 all")))),
        fp8_experts=engine,
    )


def _expert_axes(row):
    """The ranks that `ep` takes from the data axis, and the inner axes that it takes whole."""
    ep, sizes = row.count("ep", 1), {"cp": row.count("cp", 1), "tp": row.tp}
    if row.dp * sizes["cp"] * row.tp % ep:
        raise ValueError("ep does not divide dp * cp * tp")
    with_tp, without = [["tp"], ["cp", "tp"]], [[], ["cp"]]
    for inner in without + with_tp if row.says("also split by tp") else with_tp + without:
        of_data, rest = divmod(ep, math.prod(sizes[axis] for axis in inner))
        if not rest and row.dp % of_data == 0:
            return of_data, inner
    raise ValueError("ep takes only some of the ranks of cp or tp, and a Recipe's expert_axis takes whole axes")


def layout_of(row, shape):
    """The mesh, outermost first as in Megatron, and the recipe."""
    dp, cp, tp = row.dp, row.count("cp", 1), row.tp
    of_data, inner = _expert_axes(row) if shape.experts else (1, [])
    sharding = row.text("dp_sharding", "zero1" if row.runs_on("megatron") else "fsdp")
    if sharding not in ("none", "ddp", "zero1", "zero2", "zero3", "fsdp", "hsdp"):
        raise ValueError(f"dp_sharding {sharding!r} is not known")
    if sharding == "hsdp" and not shape.experts:
        of_data = math.gcd(dp, max(row.count("gpus_per_node", 8) // (cp * tp), 1))
    sizes = {"pp": row.count("pp", 1), "dp": dp // of_data, "ep": of_data, "cp": cp, "tp": tp}
    mesh = {axis: size for axis, size in sizes.items() if size > 1 or (axis == "ep" and shape.experts)} or {"dp": 1}
    replicated = {"none": ("dp", "ep", "cp"), "ddp": ("dp", "ep", "cp"), "hsdp": ("dp",)}.get(sharding, ())
    whole_weights, whole_gradients = sharding not in ("zero3", "fsdp", "hsdp"), sharding in ("none", "ddp", "zero1")
    context = row.text("cp_kind", "all_gather" if row.runs_on("torchtitan") else "ring")
    context = {"p2p": "ring", "a2a": "all_to_all", "ulysses": "all_to_all"}.get(context, context)
    recipe = explorer.Recipe(
        reshard_after_forward=not (whole_weights or "pp" in mesh),
        reshard_after_backward=not whole_weights,
        no_sync=whole_gradients,
        replicate=[axis for axis in replicated if axis in mesh],
        tensor_axis="tp" if tp > 1 else None,
        tensor_parallel=_styles(shape) if tp > 1 and not row.count("sequence_parallel", 1, least=0) else None,
        expert_axis=[axis for axis in ("ep", *inner) if axis in mesh] if shape.experts else (),
        expert_tensor_parallel=bool(shape.experts) and tp > 1 and "tp" not in inner,
        context_axis="cp" if cp > 1 else None,
        context=context if cp > 1 else "all_gather",
        chunked_loss=bool(row.says(r"chunked loss|loss in \d+ chunks")),
        **_checkpoints(row, shape),
    )
    return mesh, recipe


def _styles(shape):
    """Megatron's layers, with the sequence whole between them."""
    columns = ["attention.q", *(["attention.kv"] if shape.latents else ["attention.k", "attention.v"])]
    rows, has_ffn = ["attention.out"], not shape.experts or shape.dense_layers or shape.shared_ffn
    columns, rows = columns + ["ffn.inputs.*"] * bool(has_ffn), rows + ["ffn.down"] * bool(has_ffn)
    styles = {f"layers.*.{name}": "column" if name in columns else "row" for name in columns + rows}
    return styles | {"embedding": "row", "head": "column"}


def _checkpoints(row, shape):
    how = row.text("recompute", "selective_op" if row.runs_on("torchtitan") else "none")
    blocks = [f"layers.{index}" for index in range(shape.layers)]
    if how in ("none", "full"):
        return {"checkpoint": blocks * (how == "full")}
    if how == "selective_op" or (how == "selective" and not row.runs_on("megatron")):
        return {"selective_checkpoint": blocks}
    if every := re.fullmatch(r"every_(\d+)\w*_layer", how):
        return {"checkpoint": blocks[int(every[1]) - 1 :: int(every[1])]}
    if first := re.search(r"(\d+)_(layer|block)", how):  # of each stage, as Megatron counts them
        starts = [0, *_starts(row, shape), shape.layers]
        stages = (blocks[start:stop] for start, stop in pairwise(starts))
        return {"checkpoint": [block for stage in stages for block in stage[: int(first[1])]]}
    parts = [part for pattern, own in _PARTS.items() if re.search(pattern, how) for part in own]
    if not parts:
        raise ValueError(f"recompute {how!r} is not known")
    absent = {
        "attention.core": not shape.scores,  # a fused kernel keeps no scores
        "attention.kv": not shape.latents,
        "ffn": shape.experts and not (shape.dense_layers or shape.shared_ffn),
        "experts": not shape.experts,
        "*.activation": "ffn" in parts or "experts" in parts,
    }
    return {"checkpoint": [f"layers.*.{part}" for part in parts if not absent.get(part)]}


def _starts(row, shape):
    """The first layer of each later stage. Where stages don't divide the layers, the two ends count as a layer each."""
    stages = row.count("pp", 1) * row.count("virtual_stages", 1) if row.count("pp", 1) > 1 else 1
    ends = int(shape.layers % stages > 0 or bool(row.says("count as a pipeline layer")))
    if stages > shape.layers + 2 * ends:
        raise ValueError(f"{shape.layers} layers are too few for {stages} stages")
    return [round(stage * (shape.layers + 2 * ends) / stages) - ends for stage in range(1, stages)]


def pipeline_of(row, shape):
    if not (starts := _starts(row, shape)):
        return None
    schedule = row.text("pp_schedule", "1f1b")
    if re.search("zero.?bubble|zb|dualpipe", schedule):
        schedule = "zero_bubble"
    elif row.count("virtual_stages", 1) > 1:
        schedule = "interleaved_1f1b"
    else:
        schedule = "gpipe" if schedule in ("gpipe", "afab") else "1f1b"
    return explorer.Pipeline("pp", schedule, cuts=[f"layers.{at}" if at < shape.layers else "norm" for at in starts])


def options_of(row, shape):
    """For `solve`, less the recipe."""
    software = software_of(row)
    return {
        "pipeline": pipeline_of(row, shape),
        "grad_accum": row.micro_steps // row.flushes,
        "software": software,
        "compile": bool(row.count("compile_or_fused", 0, least=0)) and not software.fused_ops,
        "fp8": "fp8" in row.text("matmul_dtype"),
        "tf32": True,
        "reduce_dtype": "bf16" if row.says("bf16 gradient|mode pure") or row.runs_on("fms") else "fp32",
        "expert_imbalance": 1 if row.count("balanced_routing", 1, least=0) else None,
        "memory_budget": "1000TiB",  # the run did fit, so no budget may refuse it
    }
