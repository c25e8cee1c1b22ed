"""Reading a file of measurements, however it was saved."""

import codecs
import os

from explorer.errors import ExplorerError
from explorer.files import read_bytes

_MAX_BYTES = 2**26


def read_text(path: str | os.PathLike[str], what: str) -> str:
    if (data := read_bytes(path, _MAX_BYTES)) is None:
        raise ExplorerError(f"{path} is over {_MAX_BYTES >> 20} MiB, too large to be {what}. Check the path.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects output
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")
