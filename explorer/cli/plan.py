"""`python -m explorer plan`."""

import argparse
import os
import re
from typing import Any

import explorer
from explorer.errors import ExplorerError


def add_parser(commands: Any) -> None:
    plan = commands.add_parser("plan", help="find a plan for a transformers model, and write it and its report")
    plan.set_defaults(run=_plan)
    plan.add_argument("model", help="a hub name, a folder, a config.json, or llama3-8b, llama3-70b or llama3-405b")
    plan.add_argument("--gpu", required=True, help="such as H100-SXM-80GB or h100, or a file from `calibrate`")
    plan.add_argument("--mesh", required=True, help="axes, outermost first, such as dp=4,tp=2")
    plan.add_argument("--memory-budget", help="per GPU, such as 20GiB (default: the GPU's memory less a reserve)")
    plan.add_argument("--batch-size", type=int, required=True, help="of one micro-step, over all GPUs")
    plan.add_argument("--seq-len", type=int)
    plan.add_argument("--param-dtype", help="how weights are stored (default: float32)")
    plan.add_argument("--compute-dtype", help="mixed precision, such as bf16")
    plan.add_argument("--tf32", action=argparse.BooleanOptionalAction, default=False)
    plan.add_argument("--gpus-per-node", type=int, default=8)
    plan.add_argument("--network", help="per node, such as 3200Gb/s")
    plan.add_argument("--nccl-tests", action="append", metavar="FILE", help="output of nccl-tests on your cluster")
    plan.add_argument("--recipe", help="price ddp, fsdp, hsdp or fsdp+tp instead of searching")
    plan.add_argument("--recompute", help="auto, none, selective or full")
    plan.add_argument("--optimizer", default="adamw", help="adamw, adam or sgd")
    plan.add_argument("--grad-accum", type=int, default=1)
    plan.add_argument("--time-limit", type=float, help="seconds for the solver")
    plan.add_argument("--report", default="report.html", help="where to write the report (default: %(default)s)")
    plan.add_argument("--plan", default="plan.json", help="where to write the plan (default: %(default)s)")


def _mesh(text: str) -> dict[str, int]:
    axes = [
        re.fullmatch(r"([^=:]+)[=:](\d{1,9})", part)
        for part in re.split(r"[,\s]+", re.sub(r"\s*([=:])\s*", r"\1", text.strip()))
    ]
    mesh = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(mesh) != len(axes):
        raise ExplorerError(
            f"--mesh {text!r} does not give each axis its own name and a size. Write it like dp=4,tp=2."
        )
    return mesh


def _plan(args: argparse.Namespace) -> int:
    if os.path.realpath(args.plan) == os.path.realpath(args.report):
        raise ExplorerError("--plan and --report are the same file. Give each its own.")
    cluster = explorer.Cluster(
        args.gpu, _mesh(args.mesh), gpus_per_node=args.gpus_per_node, network=args.network, nccl_tests=args.nccl_tests
    )
    graph = explorer.capture_hf(
        args.model,
        batch_size=args.batch_size,
        seq_len=args.seq_len,
        param_dtype=args.param_dtype,
        compute_dtype=args.compute_dtype,
    )
    names = ("memory_budget", "tf32", "recipe", "recompute", "optimizer", "grad_accum", "time_limit")
    plan = explorer.solve(graph, cluster, **{name: getattr(args, name) for name in names})
    print(plan)
    print(f"Wrote {plan.save(args.plan)} and {plan.to_html(args.report)}")
    return 0
