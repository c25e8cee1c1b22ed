"""`python -m explorer replay`."""

import argparse
import importlib
import os
import sys
from typing import Any

import explorer
from explorer.errors import ExplorerError

MAX_CHECK_ERROR = 1e-4  # in float32; a 16-bit step is reported, and not judged


def add_parser(commands: Any) -> None:
    replay = commands.add_parser("replay", help="run a plan file, alone or under torchrun")
    replay.set_defaults(run=_replay)
    replay.add_argument("plan", help="a file from `plan` or from plan.save()")
    replay.add_argument("--device", default="cuda", help="cuda or cpu (default: %(default)s)")
    replay.add_argument("--mode", default="auto", help="auto, all_ranks or one_rank")
    replay.add_argument("--steps", type=int, default=5, help="timed steps (default: %(default)s)")
    replay.add_argument("--check", action="store_true", help="compare with the unsharded step")
    replay.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that defines and registers your own ops",
    )


def _replay(args: argparse.Namespace) -> int:
    from explorer.runtime.replay import replay_under_torchrun

    for module in args.modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ExplorerError(f"can't import {module!r}: {error}. Put its folder on PYTHONPATH.") from error
    plan = explorer.load(args.plan)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        run = replay_under_torchrun(plan, args.device, args.steps, args.check)
    else:
        run = explorer.run_on_gpus(plan, device=args.device, mode=args.mode, steps=args.steps, check=args.check)
    if run is None:
        return 0
    print(run)
    exact = (
        not any(node.dtype in ("float16", "bfloat16") for node in plan.graph.nodes) and not plan.settings.reduce_dtype
    )
    if exact and (run.device == "CPU" or not plan.tf32) and (run.max_error or 0) > MAX_CHECK_ERROR:
        print(f"error: the check failed: the error is over {MAX_CHECK_ERROR}.", file=sys.stderr)
        return 1
    return 0
