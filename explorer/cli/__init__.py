"""`python -m explorer`. Each command has a module."""

import argparse
import sys
from collections.abc import Sequence

import explorer
from explorer.cli import calibrate, clusters, plan, replay
from explorer.errors import ExplorerError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m explorer", description="Plan how to shard a model, and run the plan."
    )
    parser.add_argument("--version", action="version", version=explorer.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (plan, clusters, replay, calibrate):
        command.add_parser(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # for consoles that lack × and µ
    try:
        return args.run(args)
    except ExplorerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
