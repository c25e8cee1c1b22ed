"""What `plan` and `clusters` share: the options of the model and of `solve`, and the check of their output files."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import explorer
from explorer.errors import ExplorerError
from explorer.files import as_path

if TYPE_CHECKING:
    from explorer.plan.plan import Plan

_CAPTURE = ("seq_len", "param_dtype", "compute_dtype", "padded", "packed", "lora", "quantize", "images")
_SOLVE = """memory_budget tf32 fp8 recipe recompute optimizer ema offload reduce_dtype compile expert_imbalance target
    time_limit""".split()
_PIPELINE = ("schedule", "stages_per_rank", "cuts")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """`capture_options` and `solve_options` read them back, with each command's own `--pipeline`."""
    parser.add_argument("model", help="a hub name, a folder, a config.json, or a built-in shape such as llama3-8b")
    parser.add_argument("--seq-len", type=int, help="tokens in a sample")
    parser.add_argument("--padded", action="store_true", help="batches come with an attention mask")
    parser.add_argument("--packed", type=int, help="rows are packed with documents of about this many tokens")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters on a frozen base's linear layers")
    parser.add_argument("--quantize", help="nf4 or int8: how that base's linear layers are stored")
    parser.add_argument("--images", type=int, help="in each sample of a vision-language model")
    parser.add_argument("--frozen", action="append", metavar="GLOB", help="modules that don't train; may be repeated")
    parser.add_argument("--forward-only", action="store_true", help="plan a forward pass, with no loss or optimizer")
    parser.add_argument(
        "--param-dtype", help="how weights are stored (default: float32, or with --forward-only the config's)"
    )
    parser.add_argument("--compute-dtype", help="mixed precision, such as bf16")
    parser.add_argument("--reduce-dtype", help="in which gradients are reduced (default: as they are computed)")
    parser.add_argument("--memory-budget", help="per GPU, such as 20GiB (default: the GPU's memory less a reserve)")
    parser.add_argument("--tf32", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--fp8", action="store_true", help="linear layers' matmuls in float8, as torchao trains")
    parser.add_argument("--recipe", help="price ddp, fsdp, hsdp, fsdp+tp, zero1 or zero2 instead of searching")
    parser.add_argument("--recompute", help="auto, none, selective or full")
    parser.add_argument("--optimizer", help="adamw (the default), adam, sgd, adagrad, adafactor, adamw8bit or muon")
    parser.add_argument("--ema", action="store_true", help="leave room for a moving average of the weights")
    parser.add_argument("--offload", action="store_true", help="FSDP2's offloading to the host, with a recipe")
    parser.add_argument("--compile", action="store_true", help="price the compute as torch.compile fuses it")
    parser.add_argument("--expert-imbalance", type=float, help="the fullest GPU's tokens over the mean (default: 1.2)")
    parser.add_argument("--target", help="explorer (the default), or fsdp2 for what stock PyTorch can run")
    parser.add_argument("--time-limit", type=float, help="seconds for the solver")
    parser.add_argument(
        "--schedule", help="of a pipeline: gpipe, 1f1b, interleaved_1f1b or zero_bubble (default: auto)"
    )
    parser.add_argument("--stages-per-rank", type=int, help="of a pipeline (default: 2 for interleaved_1f1b, else 1)")
    parser.add_argument("--cuts", metavar="A,B", help="the first module of each stage after the first")


def capture_options(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, (*_CAPTURE, "frozen")) | {"training": not args.forward_only}


def solve_options(args: argparse.Namespace) -> dict[str, Any]:
    options, pipeline = _given(args, _SOLVE), _given(args, _PIPELINE)
    if args.pipeline is not None:
        if args.cuts is not None:
            pipeline["cuts"] = [name.strip() for name in args.cuts.split(",") if name.strip()]
        return options | {"pipeline": explorer.Pipeline(args.pipeline, **pipeline)}
    for name in pipeline:
        raise ExplorerError(f"--{name.replace('_', '-')} is for a pipeline. Add --pipeline, or leave it out.")
    return options


def _given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def layout_flags(plan: "Plan", batch_size: int) -> list[str]:
    """What a comparison chose, as words of the `plan` command."""
    mesh, accum = ",".join(f"{name}={size}" for name, size in plan.cluster.mesh.items()), plan.settings.grad_accum
    words = ["--mesh", mesh, "--batch-size", str(batch_size), *["--grad-accum", str(accum)] * (accum > 1)]
    return words + (["--pipeline", plan.pipeline.axis] if plan.pipeline else [])


def job_flags(args: argparse.Namespace, plan: "Plan") -> list[str]:
    """The options that were given and apply to this plan, as words of a command."""
    words = [f"--frozen={glob}" for glob in args.frozen or ()]
    for name in (*_CAPTURE, "forward_only", *_SOLVE, *(_PIPELINE if plan.pipeline else ())):
        if (value := getattr(args, name)) is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def check_outputs(names: Mapping[str, str | None]) -> None:
    """Before a solve's time is spent. `names` has each flag's file, or None."""
    flags: dict[str, str] = {}
    for flag, name in names.items():
        if name is None:
            continue
        path = os.path.realpath(as_path(name))
        if flags.setdefault(path, flag) != flag:
            raise ExplorerError(f"{flags[path]} and {flag} are the same file. Give each its own.")
        folder = os.path.dirname(path)
        if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise ExplorerError(f"can't write {name}. Give {flag} a file's name, in a folder that exists and is yours.")
