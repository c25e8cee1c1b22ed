"""Plan files: one versioned JSON document. docs/plan-files.md describes it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.files import as_path, write_atomically
from explorer.plan.files.codec import decoder, encode
from explorer.plan.files.integrity import check_plan
from explorer.plan.plan import Plan
from explorer.version import __version__

FORMAT = "explorer-plan"
# The file mirrors the fields of `Plan` and of all that it holds. To change one, raise this, migrate older documents
# in `load`, and add a file of the new version to tests/data.
VERSION = 1
MAX_BYTES = 256 * 2**20
_DAMAGE = (ExplorerError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_AGAIN = "Copy it again, or write it anew with plan.save()."


def document_of(plan: Plan) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "written_by": __version__, "plan": encode(plan)}


def dumps(plan: Plan) -> str:
    return json.dumps(document_of(plan), separators=(",", ":"), allow_nan=False)


def save(plan: Plan, path: str | os.PathLike[str]) -> Path:
    text = dumps(plan)
    if len(text) > MAX_BYTES:
        raise ExplorerError(
            f"the plan would take {len(text) >> 20} MiB, and a plan file holds at most {MAX_BYTES >> 20} MiB. "
            "Pass the model's large constant tensors as inputs, or register them as persistent buffers."
        )
    return write_atomically(path, text)


def load(path: str | os.PathLike[str]) -> Plan:
    """Read a plan that `Plan.save` wrote. The file is data: nothing in it is run."""
    path = as_path(path)
    return plan_from(read_document(path), path)


def read_document(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise ExplorerError(
                f"{path} is not a file of at most {MAX_BYTES >> 20} MiB. Pass the file that plan.save() wrote."
            )
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ExplorerError(f"can't read {path}: {error.strerror}. Check the path.") from error
    except RecursionError:
        raise ExplorerError(f"{path} is nested too deeply to be a plan. {_AGAIN}") from None
    except ValueError as error:
        raise ExplorerError(f"{path} is cut short or is not JSON ({error}). {_AGAIN}") from error


def plan_from(document: Any, path: Path) -> Plan:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ExplorerError(f"{path} is not a plan. Pass the file that plan.save() wrote.")
    with checking(document, path, VERSION, _AGAIN):
        plan = decoder(Plan)(document["plan"])
        check_plan(plan)
        repr(plan)  # this reads what the checks do not: ops' arguments, and the GPU's constants
    return plan


@contextmanager
def checking(document: dict[str, Any], path: Path, newest: int, fix: str) -> Iterator[None]:
    """Refuses a document that is too new, and reports what goes wrong in decoding it as damage."""
    version = document.get("version")
    if type(version) is int and version > newest:
        raise ExplorerError(
            f"{path} has format version {version}, newer than the {newest} that this Explorer reads. Upgrade Explorer."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        yield
    except _DAMAGE as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise ExplorerError(f"{path} is corrupt: {cause[:200]}. {fix}") from error
