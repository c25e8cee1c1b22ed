"""Reading and writing plan files. docs/plan-files.md describes them, and how to change their format."""

import json
import os
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.files import as_path, read_bytes, write_atomically
from explorer.formats import Document, Format
from explorer.pauses import no_collection
from explorer.plan.files import version_1
from explorer.plan.files.integrity import check_plan
from explorer.plan.files.plan_schema import PLAN
from explorer.plan.plan import Plan

MAX_BYTES = 256 * 2**20
_AGAIN = "Copy it again, or write it anew with plan.save()."
FORMAT = Format(
    name="explorer-plan", migrations=(version_1.to_version_2,), damaged=f"{{path}} is corrupt: {{cause}}. {_AGAIN}"
)


@no_collection()
def document_of(plan: Plan) -> Document:
    with FORMAT.writing():
        return FORMAT.header() | {"plan": PLAN.encode(plan)}


def dumps(plan: Plan) -> str:
    return json.dumps(document_of(plan), separators=(",", ":"), allow_nan=False)


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> Path:
    text = dumps(plan)
    if len(text) > MAX_BYTES:
        raise ExplorerError(
            f"the plan would take {len(text) >> 20} MiB, and a plan file holds at most {MAX_BYTES >> 20} MiB. "
            "Pass the model's large constant tensors as inputs, or register them as persistent buffers."
        )
    return write_atomically(path, text)


def load_plan(path: str | os.PathLike[str]) -> Plan:
    path = as_path(path)
    return plan_from(read_document(path), path)


@no_collection()
def read_document(path: Path) -> Any:
    if (data := read_bytes(path, MAX_BYTES)) is None:
        raise ExplorerError(
            f"{path} is not a file of at most {MAX_BYTES >> 20} MiB. Pass the file that plan.save() wrote."
        )
    try:
        return json.loads(data)
    except RecursionError:
        raise ExplorerError(f"{path} is nested too deeply to be a plan. {_AGAIN}") from None
    except ValueError as error:
        raise ExplorerError(f"{path} is cut short or is not JSON ({error}). {_AGAIN}") from error


@no_collection()
def plan_from(document: Any, path: Path) -> Plan:
    if not FORMAT.matches(document):
        raise ExplorerError(f"{path} is not a plan. Pass the file that plan.save() wrote.")
    with FORMAT.reading(document, path) as current:
        plan = PLAN.decode(current["plan"])
        check_plan(plan)
        repr(plan)  # this reads what the checks may not
    return plan
