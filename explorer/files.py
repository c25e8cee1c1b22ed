"""Reading and writing a user's files. Whatever the system refuses is an `ExplorerError` that names the path."""

import errno
import os
import select
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from explorer.errors import ExplorerError, shown

_PIPE_WAIT = 1  # seconds for a named pipe's writer to start
_CHUNK = 2**24
_FIXES = {
    errno.ENOENT: "Check the path: it must be in a folder that exists.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ELOOP: "Remove the link that leads back to itself.",
    errno.EISDIR: "Give a file's name.",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Get access to it, or use another folder."),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room, or use another disk."),
}


def as_path(path: str | os.PathLike[str]) -> Path:
    with suppress(TypeError, ValueError):  # of another type, or with a character that no file's name can have
        if not isinstance(path, bytes) and (name := os.fsencode(path)) and b"\0" not in name:
            return Path(os.path.expanduser(os.fsdecode(name)))
    raise ExplorerError(f"{shown(path)} is not a path. Pass a file's name as a string or a Path.")


@contextmanager
def accessing(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """A block whose `OSError` is reported as "can't `verb` `path`", with the cause and the fix."""
    try:
        yield
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "Check the path.")
        raise ExplorerError(f"can't {verb} {os.fspath(path):.300}: {error.strerror or error}. {fix}") from error


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes | None:
    """All of a file or a pipe, or None if that is over `limit` bytes."""
    path = as_path(path)
    with accessing("read", path):
        status = path.stat()
        if status.st_size > limit:
            return None
        if stat.S_ISDIR(status.st_mode):
            raise ExplorerError(f"can't read {path}: it is a folder, not a file. Give a file's name.")
        is_pipe = stat.S_ISFIFO(status.st_mode) and hasattr(select, "poll")
        # To open a pipe that nothing writes to would wait for ever.
        with open(path, "rb", opener=_open_pipe if is_pipe else None) as file:
            chunks, size = [], 0
            while size <= limit and (chunk := file.read(max(status.st_size - size, _CHUNK))):
                chunks.append(chunk)
                size += len(chunk)
    if is_pipe and not size:
        raise ExplorerError(f"can't read {path}: it is a pipe that nothing writes to. Give a file's name.")
    return b"".join(chunks) if size <= limit else None


def _open_pipe(path: str, flags: int) -> int:
    descriptor, poll = os.open(path, flags | os.O_NONBLOCK), select.poll()
    poll.register(descriptor)
    poll.poll(1000 * _PIPE_WAIT)
    os.set_blocking(descriptor, True)
    return descriptor


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The file that `write_atomically` would replace. Call it before the work whose result goes there."""
    with _draft_for(as_path(path)) as (draft, real):
        draft.write_bytes(b"\n")
    return real


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    """A failure leaves the old file whole, and no other."""
    target = as_path(path)
    with _draft_for(target) as (draft, real):
        # A name that came from a file may hold half of a surrogate pair.
        with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            draft.chmod(real.stat().st_mode)
        draft.replace(real)
    return target


@contextmanager
def _draft_for(target: Path) -> Iterator[tuple[Path, Path]]:
    """A name for a temporary file, and beside it the file that `target` leads to."""
    with accessing("write", target):
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise ExplorerError(f"can't write {target}: it is a folder, a pipe or a device. Give a file's name.")
        real = Path(os.path.realpath(target))
        draft = real.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            yield draft, real
        finally:
            with suppress(OSError):
                draft.unlink()
