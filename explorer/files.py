"""Writing a file so that a failure leaves the old one whole."""

import os
import uuid
from pathlib import Path

from explorer.errors import ExplorerError


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise ExplorerError(f"{path!r} is not a path. Pass a file's name as a string or a Path.")
    return Path(os.path.expanduser(path))


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    target = as_path(path)
    real = target.resolve()
    if real.exists() and not real.is_file():
        raise ExplorerError(f"can't write {target}: it is a folder or a device. Give a file's name.")
    draft = real.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            draft.chmod(real.stat().st_mode)
        draft.replace(real)
    except OSError as error:
        raise ExplorerError(
            f"can't write {target}: {error.strerror}. Choose a path in a folder that exists and has room."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()
    return target
