"""Result files: what a replay measured, with its plan, as one versioned JSON document. See docs/replay.md."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from explorer.errors import ExplorerError
from explorer.files import as_path, write_atomically
from explorer.plan.files.codec import decoder, encode
from explorer.plan.files.plan_file import MAX_BYTES, checking, document_of, plan_from, read_document
from explorer.plan.plan import Plan
from explorer.runtime.replay.run import Run
from explorer.traces.timeline import COMM_KINDS, COMPUTE_KINDS, Timeline
from explorer.version import __version__

FORMAT = "explorer-run"
# To change `Result`, raise this, migrate older documents in `_run_from`, and add a new file to tests/data.
VERSION = 1


@dataclass
class Result:
    """The fields of a `Run` that are saved. The last two are numbers that may be negative or not finite, or None."""

    mode: Literal["all_ranks", "one_rank"]
    device: str
    tf32: bool
    step_time: float
    step_times: tuple[float, ...]
    peak_memory: int
    timeline: Timeline
    warnings: tuple[str, ...]
    torch_version: str
    loss: Any
    max_error: Any

    def check(self) -> None:
        if not all(number is None or type(number) in (int, float) for number in (self.loss, self.max_error)):
            raise ValueError("the loss or its error is not a number")
        for span in self.timeline:
            if span.kind not in COMPUTE_KINDS + COMM_KINDS or span.end < span.start:
                raise ValueError(f"its timeline has {span!r:.120}")


def save(run: Run, path: str | os.PathLike[str]) -> Path:
    result = Result(**{field.name: getattr(run, field.name) for field in fields(Result)})
    document = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    document |= {"run": encode(result), "plan": document_of(run.plan)}
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_BYTES:
        raise ExplorerError(
            f"the result would take {len(text) >> 20} MiB, and a file holds at most {MAX_BYTES >> 20} MiB. "
            "Replay a plan with a smaller grad_accum."
        )
    return write_atomically(path, text)


def load(path: str | os.PathLike[str]) -> Plan | Run:
    """Read a plan that `Plan.save` wrote, or a replay's result. The file is data: nothing in it is run."""
    path = as_path(path)
    document = read_document(path)
    is_run = isinstance(document, dict) and document.get("format") == FORMAT
    return _run_from(document, path) if is_run else plan_from(document, path)


def _run_from(document: dict[str, Any], path: Path) -> Run:
    with checking(document, path, VERSION, "Copy it again, or replay the plan anew."):
        result, plan = decoder(Result)(document["run"]), document["plan"]
        result.check()
    return Run(**vars(result), plan=plan_from(plan, path))
