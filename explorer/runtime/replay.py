"""`run_on_gpus`: run a plan's own program, and measure it."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from explorer.errors import ExplorerError, one_of, positive_int
from explorer.plan.plan import Plan
from explorer.runtime.custom_ops import Definition, check_ops, define, definitions
from explorer.runtime.launch import on_ranks
from explorer.runtime.measure import Job, measure
from explorer.runtime.ranks import join_group
from explorer.runtime.run import Measured, Run
from explorer.units import format_bytes

_PROCESS_BYTES = 200 * 2**20  # what a CPU rank takes before it holds any tensor


def run_on_gpus(
    plan: Plan,
    *,
    device: str = "cuda",
    mode: str = "auto",
    steps: int = 5,
    check: bool = False,
    checkpoint: Any = None,
) -> Run:
    """Start one process for each rank, and run the plan with real collectives.

    Weights and inputs are the captured ones where those were real, else seeded random ones.

    Args:
        device: "cuda" for NCCL, or "cpu" for gloo.
        mode: "all_ranks", or "one_rank" with its peers faked. "auto" is the first on a CPU or with GPUs enough.
        steps: How many steps to time, after one to warm up.
        check: Compare the first step with the unsharded one, and keep its whole gradients.
    """
    if checkpoint is not None:
        raise ExplorerError("a replay can't load a checkpoint. Load the weights into the model, and capture that.")
    device, job = _job(plan, device, mode, steps, check, torch.cuda.device_count())
    ranks = plan.cluster.n_gpus
    processes = ranks if job.mode == "all_ranks" else 1
    if device == "cpu":
        _check_host_memory(plan, processes)
    elif processes > torch.cuda.device_count():
        raise ExplorerError(
            f"the plan has {ranks} ranks and this machine {torch.cuda.device_count()} GPUs. Pass mode='one_rank', "
            "or save the plan and run `torchrun ... -m explorer replay plan.json` on the cluster."
        )
    with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
        tensors = Path(folder, "tensors")
        torch.save(plan.graph.tensors, tensors)
        bare = replace(plan, graph=replace(plan.graph, tensors={}))
        measured = on_ranks(partial(_replay, bare, tensors, definitions(plan.graph), job), device, ranks, processes)
    return Run(**vars(measured), plan=plan)


def replay_under_torchrun(plan: Plan, device: str, steps: int, check: bool) -> Run | None:
    """This process is one of the plan's ranks. The first gets the result."""
    device, job = _job(plan, device, "all_ranks", steps, check, torch.cuda.device_count())
    if (started := int(os.environ["WORLD_SIZE"])) != plan.cluster.n_gpus:
        raise ExplorerError(
            f"torchrun started {started} ranks and the plan has {plan.cluster.n_gpus}. "
            "Change --nproc-per-node or --nnodes."
        )
    measured = measure(plan, job, join_group(device, int(os.environ["LOCAL_RANK"])))
    dist.barrier()
    dist.destroy_process_group()
    return Run(**vars(measured), plan=plan) if measured else None


def _job(plan: Plan, device: object, mode: str, steps: int, check: bool, gpus: int) -> tuple[str, Job]:
    if not isinstance(plan, Plan):
        raise ExplorerError("run_on_gpus() takes a plan from solve(), or from explorer.load('plan.json').")
    kind = one_of("device", str(device), ("cuda", "cpu"))
    mode = one_of("mode", mode, ("auto", "all_ranks", "one_rank"))
    check_ops(plan.graph)
    if kind == "cuda" and not gpus:
        raise ExplorerError(
            "this machine has no CUDA GPU.\n"
            '  To check the plan here on CPU ranks: run_on_gpus(plan, device="cpu"), or --device cpu from a shell.\n'
            '  To measure it elsewhere: plan.save("plan.json"), and there `python -m explorer replay plan.json`.'
        )
    if mode == "auto":
        mode = "all_ranks" if kind == "cpu" or gpus >= plan.cluster.n_gpus else "one_rank"
    if check and mode == "one_rank":
        raise ExplorerError(
            'one rank with faked peers has no true result to check. Use device="cpu", or GPUs enough for all ranks.'
        )
    return kind, Job(mode, positive_int("steps", steps), bool(check))


def _check_host_memory(plan: Plan, processes: int) -> None:
    if not hasattr(os, "sysconf"):
        return
    have = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (need := processes * (plan.peak_memory + _PROCESS_BYTES)) > have:
        raise ExplorerError(
            f"{processes} CPU ranks of {format_bytes(plan.peak_memory)} each need about {format_bytes(need)}, and this "
            f"machine has {format_bytes(have)}. Plan a smaller batch, model or mesh for the check, or use GPUs."
        )


def _replay(plan: Plan, tensors: Path, custom: list[Definition], job: Job, device: torch.device) -> Measured | None:
    plan.graph.tensors = torch.load(tensors, map_location="cpu", mmap=True, weights_only=True)
    for definition in custom:
        define(definition)
    return measure(plan, job, device)
