"""A plan in a file of the current version."""

import math
from typing import Any

from explorer.errors import MAX_INT
from explorer.hardware.cluster import MAX_GPUS
from explorer.hardware.software import Software
from explorer.pipeline.options import Pipeline
from explorer.pipeline.schedules import MICRO_SECTIONS, Action
from explorer.plan.baseline import Baseline, Change
from explorer.plan.files.cluster_schema import CLUSTER
from explorer.plan.files.graph_schema import GRAPH, NOTES
from explorer.plan.files.program_schema import DECISIONS, PROGRAM
from explorer.plan.pipelined import PipelinePlan, stage_plan
from explorer.plan.plan import MAX_GRAD_ACCUM, Plan, Request
from explorer.plan.recipe import Recipe
from explorer.program.settings import EXPERT_IMBALANCE, StepSettings
from explorer.schema import (
    AMOUNT,
    COUNT,
    FLAG,
    TEXT,
    Field,
    Schema,
    choice,
    either,
    mapping,
    nullable,
    number,
    pair,
    record,
    sequence,
)


def _plan(known_baselines: tuple[Baseline, ...] | None, known_reduction: Any, **fields: Any) -> Plan:
    plan = Plan(**fields)
    object.__setattr__(plan, "known_baselines", known_baselines)
    object.__setattr__(plan, "known_reduction", known_reduction)
    return plan


_TEXTS = sequence(TEXT)
# The first release wrote a budget as large as it was given.
_BUDGET = Schema(COUNT.encode, lambda data: min(number(0, math.inf, kind=int).decode(data), MAX_INT))
_RECIPE = record(
    Recipe,
    units=nullable(_TEXTS),
    reshard_after_forward=either((bool, FLAG), otherwise=_TEXTS),
    replicate=_TEXTS,
    shard=nullable(_TEXTS),
    tensor_axis=nullable(TEXT),
    tensor_parallel=nullable(mapping(TEXT, TEXT)),
    checkpoint=_TEXTS,
    selective_checkpoint=_TEXTS,
    no_sync=Field(either((bool, FLAG), otherwise=TEXT), default=False),
    reshard_after_backward=Field(FLAG, default=True),
    expert_axis=Field(_TEXTS, default=()),
    expert_tensor_parallel=Field(FLAG, default=False),
    context_axis=Field(nullable(TEXT), default=None),
    context=Field(TEXT, default="all_gather"),
    chunked_loss=Field(FLAG, default=False),
    name=TEXT,
    caveats=Field(_TEXTS, default=()),
)
_PIPELINE = record(Pipeline, axis=TEXT, schedule=TEXT, stages_per_rank=nullable(COUNT), cuts=nullable(_TEXTS))
_REQUEST = record(
    Request,
    memory_budget=_BUDGET,
    recipe=nullable(either((str, TEXT), otherwise=_RECIPE)),
    recompute=TEXT,
    pins=mapping(TEXT, mapping(TEXT, TEXT)),
    exhaustive=FLAG,
    target=TEXT,
    pipeline=Field(nullable(_PIPELINE), default=None),
)
_SOFTWARE = record(
    Software,
    attention=TEXT,
    fused_ops=FLAG,
    fused_loss=FLAG,
    fused_dispatch=FLAG,
    fused_context=FLAG,
    expert_streams=FLAG,
    overlap_data=FLAG,
    overlap_tensor=FLAG,
    overlap_experts=FLAG,
    flat_buffers=FLAG,
    regather=FLAG,
    fp8_scaling=TEXT,
    fp8_gather=FLAG,
    fp8_experts=FLAG,
)
_SETTINGS = record(
    StepSettings,
    tf32=FLAG,
    optimizer=TEXT,
    reduce_dtype=nullable(TEXT),
    grad_accum=number(1, MAX_GRAD_ACCUM, kind=int),
    compile=FLAG,
    expert_imbalance=Field(number(1, MAX_GPUS), default=EXPERT_IMBALANCE),
    ema=Field(FLAG, default=False),
    offload=Field(FLAG, default=False),
    fp8=Field(FLAG, default=False),
    software=Field(_SOFTWARE, default=Software()),
    fp8_layers=Field(Schema(sorted, lambda data: frozenset(_TEXTS.decode(data))), default=frozenset()),
)
_BASELINE = record(
    Baseline,
    recipe=nullable(TEXT),
    recompute=TEXT,
    step_time=AMOUNT,
    exposed_comm_time=AMOUNT,
    peak_memory=COUNT,
    refused_at=Field(nullable(COUNT), default=None),
    changes=nullable(
        sequence(record(Change, what=TEXT, where=TEXT, before=TEXT, after=TEXT, gain=number(), modules=_TEXTS))
    ),
)
_PROGRAM_FIELDS: dict[str, Any] = {
    "graph": GRAPH,
    "step_time": AMOUNT,
    "exposed_comm_time": AMOUNT,
    "peak_memory": COUNT,
    "gap": nullable(AMOUNT),
}
_JOB_FIELDS: dict[str, Any] = {
    "cluster": CLUSTER,
    "settings": _SETTINGS,
    "request": _REQUEST,
    "notes": NOTES,
    "recipe": nullable(_RECIPE),
}
_ONE_STAGE = record(
    _plan,
    **_JOB_FIELDS,
    **_PROGRAM_FIELDS,
    programs=sequence(PROGRAM),
    decisions=DECISIONS,
    baselines=Field(nullable(sequence(_BASELINE)), default=None, attribute="known_baselines"),
    reduction=Field(nullable(pair(number(-16, 16), TEXT)), default=None, attribute="known_reduction"),
)


def _pipeline_plan(stage_plans: tuple[dict[str, Any], ...], **fields: Any) -> Plan:
    job = fields["cluster"], fields["settings"], fields["request"]
    stages = tuple(stage_plan(*job, **stage) for stage in stage_plans)
    return PipelinePlan(**fields, stage_plans=stages, programs=tuple(stage.program for stage in stages))


_PIPELINED = record(
    _pipeline_plan,
    **_JOB_FIELDS,
    **_PROGRAM_FIELDS,
    pipeline=_PIPELINE,
    positions=sequence(COUNT),
    orders=sequence(sequence(record(Action, stage=COUNT, section=choice(*MICRO_SECTIONS), micro_batch=COUNT))),
    stages=Field(
        sequence(record(dict, **_PROGRAM_FIELDS, programs=sequence(PROGRAM), decisions=DECISIONS)),
        attribute="stage_plans",
    ),
)
PLAN = Schema(
    lambda plan: (_PIPELINED if plan.pipeline else _ONE_STAGE).encode(plan),
    lambda data: (_PIPELINED if isinstance(data, dict) and "pipeline" in data else _ONE_STAGE).decode(data),
)
