"""`python -m explorer replay`."""

import argparse
import importlib.util
import sys
import warnings
from typing import TYPE_CHECKING, Any

import explorer
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.files import as_path, check_writable

if TYPE_CHECKING:
    from explorer.plan.plan import Plan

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
        "--checkpoint",
        action="append",
        help="weights: safetensors, a hub name or a distributed checkpoint",
    )
    replay.add_argument("--result", default="run.json", help="where to write the result (default: %(default)s)")
    replay.add_argument("--report", help="also write a report, as HTML")
    replay.add_argument("--timeout", type=float, help="seconds without progress that end the replay (default: 120)")
    replay.add_argument(
        "--process-group-allocator", action="store_true", help="take collectives' buffers from NCCL's allocator"
    )
    replay.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that defines and registers your own ops",
    )


def _replay(args: argparse.Namespace) -> int:
    from explorer.runtime.launch.torchrun import torchrun_rank, under_torchrun
    from explorer.runtime.launch.watchdog import TIMEOUT
    from explorer.runtime.replay.model_check import is_exact
    from explorer.runtime.replay.start import replay_as_rank, run_on_gpus, seconds

    timeout = TIMEOUT if args.timeout is None else seconds("--timeout", args.timeout)
    options = {name: getattr(args, name) for name in ("device", "mode", "steps", "check", "checkpoint")}
    options["communication"] = explorer.Communication(process_group_allocator=args.process_group_allocator)
    if under_torchrun():
        with torchrun_rank(timeout) as rank:
            run = replay_as_rank(rank, _prepare(args, writes=rank.rank == 0), **options)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ExplorerWarning)  # they are printed as the run's notes
            run = run_on_gpus(_prepare(args, writes=True), timeout=timeout, **options)
    if run is None:
        return 0
    try:  # neither a closed pipe nor a full disk may lose the run
        path = run.save(args.result)
    finally:
        print(run)
    print(f"Wrote {path}, which explorer.load() opens.")
    if args.report:
        print(f"Wrote {run.to_html(args.report)}")
    if is_exact(run.plan, run.device == "CPU") and (run.max_error or 0) > MAX_CHECK_ERROR:
        print(f"error: the check failed: the error is over {MAX_CHECK_ERROR}.", file=sys.stderr)
        return 1
    return 0


def _prepare(args: argparse.Namespace, writes: bool) -> "Plan":
    """All that can fail before the cluster's time is spent."""
    from explorer.plan.files.plan_file import load_plan

    for module in args.modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ExplorerError(f"can't import {module!r}: {error}. Put its folder on PYTHONPATH.") from error
    plan = load_plan(args.plan)
    outputs = [check_writable(name) for name in (args.result, args.report) if writes and name is not None]
    if len({as_path(args.plan).resolve(), *outputs}) <= len(outputs):
        raise ExplorerError("the plan, --result and --report must be different files. Give each its own.")
    if writes and args.report and not all(map(importlib.util.find_spec, ("plotly", "pandas", "jinja2"))):
        raise ExplorerError("--report needs plotly, pandas and jinja2. Leave it out, and open the result elsewhere.")
    return plan
