"""Reading a file of measurements, however it was saved."""

import codecs
import os

from explorer.errors import ExplorerError
from explorer.files import as_path

_MAX_BYTES = 2**26


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        with as_path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ExplorerError(
            f"can't read {os.fspath(path)!r:.200} as {what}: {error.strerror}. Check the path."
        ) from None
    if len(data) > _MAX_BYTES:
        raise ExplorerError(f"{path} is too large to be {what}. Check the path.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects output
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")
