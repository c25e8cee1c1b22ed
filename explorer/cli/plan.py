"""`python -m explorer plan`."""

import argparse
import os
import re
from typing import Any

import explorer
from explorer.errors import ExplorerError

_CAPTURE = ("seq_len", "param_dtype", "compute_dtype")
_SOLVE = "memory_budget tf32 recipe recompute optimizer reduce_dtype compile target time_limit".split()


def add_parser(commands: Any) -> None:
    plan = commands.add_parser("plan", help="find a plan for a transformers model, and write it and its report")
    plan.set_defaults(run=_plan)
    plan.add_argument("--gpu", required=True, help="such as H100-SXM-80GB or h100, or a file from `calibrate`")
    plan.add_argument("--mesh", required=True, help="axes, outermost first, such as dp=4,tp=2")
    plan.add_argument("--batch-size", type=int, required=True, help="of one micro-step, over all GPUs")
    plan.add_argument("--grad-accum", type=int, default=1)
    plan.add_argument("--gpus-per-node", type=int, default=8)
    plan.add_argument("--network", help="per node, such as 3200Gb/s")
    plan.add_argument("--nccl-tests", action="append", metavar="FILE", help="output of nccl-tests on your cluster")
    add_job_arguments(plan)
    plan.add_argument("--report", default="report.html", help="where to write the report (default: %(default)s)")
    plan.add_argument("--plan", default="plan.json", help="where to write the plan (default: %(default)s)")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """The model and the options of `solve`, which `capture_options` and `solve_options` read back."""
    parser.add_argument("model", help="a hub name, a folder, a config.json, or llama3-8b, llama3-70b or llama3-405b")
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--param-dtype", help="how weights are stored (default: float32)")
    parser.add_argument("--compute-dtype", help="mixed precision, such as bf16")
    parser.add_argument("--reduce-dtype", help="in which gradients are reduced (default: as they are computed)")
    parser.add_argument("--memory-budget", help="per GPU, such as 20GiB (default: the GPU's memory less a reserve)")
    parser.add_argument("--tf32", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--recipe", help="price ddp, fsdp, hsdp or fsdp+tp instead of searching")
    parser.add_argument("--recompute", help="auto, none, selective or full")
    parser.add_argument("--optimizer", default="adamw", help="adamw, adam or sgd")
    parser.add_argument("--compile", action="store_true", help="price the compute as torch.compile fuses it")
    parser.add_argument("--target", default="explorer", help="explorer, or fsdp2 for what stock PyTorch can run")
    parser.add_argument("--time-limit", type=float, help="seconds for the solver")


def capture_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _CAPTURE}


def solve_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _SOLVE}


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
    graph = explorer.capture_hf(args.model, batch_size=args.batch_size, **capture_options(args))
    plan = explorer.solve(graph, cluster, grad_accum=args.grad_accum, **solve_options(args))
    print(plan)
    print(f"Wrote {plan.save(args.plan)} and {plan.to_html(args.report)}")
    return 0
