"""Prints each dependency of pyproject.toml at exactly its floor, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path


def at_floor(requirement):
    pinned, count = re.subn(r"^([^;]*?)>=", r"\1==", requirement)
    if not count:
        raise SystemExit(f"pyproject.toml gives {requirement!r} no floor. Add one with >=.")
    return pinned


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    print(*map(at_floor, project["dependencies"] + project["optional-dependencies"]["lab"]), sep="\n")
