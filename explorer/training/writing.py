"""Writing safetensors one tensor at a time, and replacing a folder's files all or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from explorer.errors import ExplorerError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def header(tensors: Mapping[str, Tensor]) -> bytes:
    """What precedes these tensors' bytes in a file. The library's own writer wants all of them in memory."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise ExplorerError(f"safetensors can't hold {key}, which is {tensor.dtype}. Use a distributed checkpoint.")
        span = [start, start := start + tensor.nbytes]
        entries[key] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class StagedFiles:
    """New files for a folder. They take the place of the old ones only at `commit`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._work = folder, Path(tempfile.mkdtemp(prefix=".export-", dir=folder))
        self.new, self._old = self._work / "new", self._work / "old"
        self.new.mkdir()
        self._old.mkdir()

    def append(self, name: str, data: bytes | Tensor) -> None:
        with (self.new / name).open("ab") as file:
            if isinstance(data, bytes):
                file.write(data)
            else:
                file.write(data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def commit(self, outdated: Iterable[str]) -> None:
        names = sorted((path.name for path in self.new.iterdir()), key=lambda name: name.endswith(".json"))
        for name in names:
            with (self.new / name).open("ab") as file:
                os.fsync(file.fileno())
        touched = []
        try:
            for name in dict.fromkeys([*names, *outdated]):
                target = self.folder / name
                if target.is_dir():
                    raise IsADirectoryError(0, f"{name} is a folder")
                touched.append((name, os.path.lexists(target)))
                if os.path.lexists(target):
                    try:  # with a second link, the name never stands empty
                        os.link(target, self._old / name, follow_symlinks=False)
                    except (OSError, NotImplementedError):
                        target.rename(self._old / name)
                (self.new / name).replace(target) if name in names else target.unlink(missing_ok=True)
        except BaseException:
            for name, existed in touched:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(self._old / name, self.folder / name) if existed else (self.folder / name).unlink()
            raise

    def discard(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
