"""`python -m explorer calibrate`."""

import argparse
import os
from typing import Any

import explorer


def add_parser(commands: Any) -> None:
    calibrate = commands.add_parser("calibrate", help="measure this hardware into a file, alone or under torchrun")
    calibrate.set_defaults(run=_calibrate)
    calibrate.add_argument(
        "-o", "--out", "--output", default="calibration.json", help="the file to write (default: %(default)s)"
    )
    calibrate.add_argument("--device", default="auto", help="cuda, cpu or auto (default: %(default)s)")
    calibrate.add_argument("--ranks", type=int, help="processes to start, outside torchrun (default: one a GPU)")
    calibrate.add_argument("--seconds", type=float, default=60, help="about how long to measure (default: %(default)s)")


def _calibrate(args: argparse.Namespace) -> int:
    from explorer.hardware.calibration_file import read_calibration

    path = explorer.calibrate(args.out, device=args.device, ranks=args.ranks, seconds=args.seconds)
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0":
        print(read_calibration(path))
        print(f"Wrote {path}. Use it as explorer.Cluster({str(path)!r}, mesh), or as --gpu.")
    return 0
