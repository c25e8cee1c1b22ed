"""What the self-test runs. A new technique adds a line here, and tests/test_selftest.py says what has no case."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from explorer.pipeline.options import Pipeline
from explorer.plan.recipe import Recipe
from explorer.program.settings import StepSettings
from explorer.runtime.collectives.communication import Communication
from explorer.selftest.case import Case
from explorer.selftest.late import LATE, LATE_AND_ALONE
from explorer.selftest.models import AttentionLayer, Autocast, ConvNet, Experts, Mixture, Quantized, Transformer
from explorer.selftest.numerics import replay, streams, train
from explorer.selftest.predictions import predict

_ATTENTIONS: dict[str, Callable[[], AttentionLayer]] = {
    "causal": AttentionLayer,
    "padded": partial(AttentionLayer, "padding"),
    "windowed": partial(AttentionLayer, "window", head_size=16, tokens=600),
    "packed": partial(AttentionLayer, "documents"),
    "learned-mask": partial(AttentionLayer, "learned"),
    "dropout": partial(AttentionLayer, dropout=0.1),
    "head-256": partial(AttentionLayer, head_size=256),
    "head-20": partial(AttentionLayer, head_size=20),
}
_IN_FLOAT32 = StepSettings(reduce_dtype="float32")
_EXPERT_PARALLEL = Recipe(expert_axis=("dp", "tp"), name="experts")
_CHUNKED = Recipe(chunked_loss=True, name="chunked")
_RING, _GATHERED = (Recipe(context_axis="tp", context=kind, name=kind) for kind in ("ring", "all_gather"))
_ACCUMULATING, _MICRO_BATCHES = StepSettings(grad_accum=2), StepSettings(grad_accum=3)
_STAGES = partial(Pipeline, "tp", cuts=("layers.0", "layers.1", "layers.2", "norm", "head"))
_DEEP = partial(Transformer, layers=3, tied=True)

CASES = (
    Case("prediction", predict, Transformer, "fsdp"),  # first, while the allocator holds nothing else
    Case("ddp", replay, Transformer, "ddp", settings=StepSettings(optimizer="sgd")),
    Case("fsdp", replay, Transformer, "fsdp", recompute="full"),
    Case("hsdp", replay, Transformer, "hsdp", settings=StepSettings(optimizer="adam")),
    Case("fsdp+tp", replay, Transformer, "fsdp+tp", recompute="selective"),
    *(
        Case(name, replay, Transformer, "fsdp+tp", settings=StepSettings(optimizer=name, ema=True))
        for name in ("adagrad", "adafactor", "muon")
    ),
    Case("any-layout", replay, Transformer, 0),
    Case("late-collectives", replay, Transformer, 1, communication=LATE),
    Case("nccl-allocator", replay, Transformer, "fsdp", communication=Communication(process_group_allocator=True)),
    Case("tf32", replay, Transformer, "fsdp", settings=StepSettings(tf32=True)),
    Case("bfloat16", replay, Transformer, "fsdp+tp", "bfloat16"),
    Case("float16", replay, Transformer, "fsdp", "float16"),
    Case("fp8", replay, Transformer, "fsdp+tp", "bfloat16", StepSettings(fp8=True)),
    Case("autocast", replay, Autocast, "ddp"),
    Case("float64", replay, Transformer, 2, "float64"),
    Case("convolution", replay, ConvNet, 0),
    Case("convolution-bfloat16", replay, partial(ConvNet, running_statistics=False), "fsdp", "bfloat16"),
    Case("quantized", replay, Quantized, "fsdp"),
    Case("experts", replay, Experts, 0),
    Case("experts-bfloat16", replay, Experts, 1, "bfloat16"),
    Case("expert-parallel", replay, Mixture, _EXPERT_PARALLEL, recompute="full"),
    Case("expert-parallel-bfloat16", replay, Mixture, _EXPERT_PARALLEL, "bfloat16"),
    Case("expert-any-layout", replay, Mixture, 0),
    *(Case(f"attention-{name}", replay, model, "ddp") for name, model in _ATTENTIONS.items()),
    *(Case(f"attention-{name}-bfloat16", replay, model, "ddp", "bfloat16") for name, model in _ATTENTIONS.items()),
    Case("attention-padded-float16", replay, _ATTENTIONS["padded"], "ddp", "float16"),
    Case("ring", replay, Transformer, _RING, recompute="full"),
    *(
        Case(f"ring-{name}-bfloat16", replay, _ATTENTIONS[name], _RING, "bfloat16")
        for name in ("causal", "padded", "windowed", "packed")
    ),
    Case("gathered-keys-bfloat16", replay, AttentionLayer, _GATHERED, "bfloat16"),
    Case("chunked-loss", replay, Transformer, replace(_CHUNKED, tensor_axis="tp")),
    Case("chunked-loss-bfloat16", replay, Transformer, _CHUNKED, "bfloat16"),
    Case("training", train, Transformer, "fsdp", communication=LATE),
    Case("training-any-layout", train, Transformer, 3),
    Case("training-bfloat16", train, Transformer, "fsdp+tp", "bfloat16", _IN_FLOAT32),
    Case("training-experts", train, Mixture, _EXPERT_PARALLEL, "bfloat16"),
    Case("offload", replay, Transformer, "fsdp", "bfloat16", StepSettings(offload=True)),
    Case("training-offload", train, Transformer, "fsdp", settings=StepSettings(offload=True), communication=LATE),
    Case("accumulation-offload", train, Transformer, "hsdp", settings=replace(_ACCUMULATING, offload=True)),
    Case("accumulation", train, Transformer, 3, settings=_ACCUMULATING, communication=LATE),
    Case("accumulation-zero1", train, Transformer, "zero1", "bfloat16", _ACCUMULATING),
    Case("pipeline", replay, _DEEP, "fsdp", settings=_MICRO_BATCHES, pipeline=_STAGES("interleaved_1f1b")),
    Case("training-pipeline", train, _DEEP, "fsdp", settings=_MICRO_BATCHES, pipeline=_STAGES("zero_bubble")),
    Case("compile", replay, partial(Transformer, layers=1), "ddp", settings=StepSettings(compile=True), needs_gpu=True),
    Case("streams", streams, Transformer, "fsdp", communication=LATE_AND_ALONE, faked_ranks=4),
)
