"""The saved weights that a path or a hub name stands for."""

import json
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from explorer.errors import ExplorerError
from explorer.files import as_path
from explorer.runtime.checkpoint.formats import (
    ADAPTER,
    DISTRIBUTED,
    INDEX,
    SINGLE,
    TRAINABLE,
    Distributed,
    Pickled,
    Safetensors,
    TensorStore,
)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_WHOLE_MODELS = (DISTRIBUTED, SINGLE, INDEX)  # a folder stands for the first of these that it has
_MAX_INDEX_BYTES = 2**28


class OtherSave(NamedTuple):
    """A file that lies beside the `loaded` one, and may hold the same model from another time."""

    path: Path
    loaded: Path
    is_newer: bool

    @property
    def replaces_it(self) -> bool:
        """Whether it is a later save under a standard name. A file of another name may be an average, say."""
        return self.is_newer and self.path.name in (*_WHOLE_MODELS, TRAINABLE)

    def open(self) -> TensorStore:
        return Pickled(self.path) if self.path.suffix in _PICKLES else _open_file(self.path)


def open_source(source: Any) -> tuple[Safetensors | Distributed, list[OtherSave]]:
    """The weights, and for a folder the other saves in it."""
    path = as_path(source)
    try:
        try:
            path.stat()
        except FileNotFoundError:
            name = source.strip() if isinstance(source, str) else ""
            if not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".json", DISTRIBUTED, *_PICKLES)):
                raise ExplorerError(f"there is no file or folder {path}. Check the checkpoint's path.") from None
            path = _download(name)
        return _open_folder(path) if path.is_dir() else (_open_file(path), [])
    except OSError as error:
        raise ExplorerError(f"can't read {path}: {error.strerror}. Check the checkpoint's path.") from error


def _open_folder(folder: Path) -> tuple[Safetensors | Distributed, list[OtherSave]]:
    files = [folder / name for name in sorted(os.listdir(folder)) if name == DISTRIBUTED or name[0] != "."]
    files = [file for file in files if file.suffix in (".safetensors", *_PICKLES) or file.name in _WHOLE_MODELS]
    files = [file for file in files if file.is_file()]
    named = [folder / name for name in _WHOLE_MODELS if folder / name in files]
    if not (loaded := named[:1] or [file for file in files if file.suffix == ".safetensors"]):
        raise ExplorerError(
            f"{folder} has no .safetensors file and no distributed checkpoint. Write one with save_pretrained(), "
            "safetensors.torch.save_file() or torch.distributed.checkpoint.save()."
        )
    store = _open_file(named[0]) if named else Safetensors(loaded)
    parts = set(loaded)
    if folder / INDEX in named:
        with suppress(ExplorerError):
            parts.update(shards := [folder / name for name in _listed(folder / INDEX)])
            if shards == loaded or not any(map(os.path.exists, shards)):  # save_pretrained leaves a stale index
                parts.add(folder / INDEX)
    times = {file: file.stat().st_mtime_ns for file in files}
    written = max(times[file] for file in loaded)
    # A copy has other times than the original, so the standard names count at any age.
    others = [file for file in files if times[file] >= written or file.name in (*_WHOLE_MODELS, TRAINABLE, ADAPTER)]
    return store, [OtherSave(file, loaded[0], times[file] > written) for file in others if file not in parts]


def _open_file(path: Path) -> Safetensors | Distributed:
    if path.name == DISTRIBUTED:
        return Distributed(path.parent)
    if path.suffix in _PICKLES:
        raise ExplorerError(
            f"{path} is a pickle, which can't be read slice by slice. Convert it once with "
            "safetensors.torch.save_file(torch.load(path), 'model.safetensors')."
        )
    return Safetensors([path.parent / name for name in _listed(path)] if path.suffix == ".json" else [path])


def _listed(index: Path) -> list[str]:
    try:
        if not index.is_file() or index.stat().st_size > _MAX_INDEX_BYTES:
            raise ValueError("it is too large, or no file")
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it names a file outside its folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ExplorerError(f"{index} is not an index of safetensors ({error!r:.200}). Copy it again.") from error
    return names


def _download(name: str) -> Path:
    """The hub's client locks each file, so the ranks of a machine share one download."""
    try:
        from huggingface_hub import errors, hf_hub_download

        for file in (SINGLE, INDEX, ADAPTER):
            try:
                with warnings.catch_warnings(action="ignore"):
                    path = Path(hf_hub_download(name, file))
            except errors.EntryNotFoundError:
                continue
            for part in _listed(path) if file == INDEX else ():
                hf_hub_download(name, part)
            return path
        raise FileNotFoundError(SINGLE)
    except Exception as error:
        raise ExplorerError(
            f"{name!r} is no file or folder, and the Hugging Face Hub gave no safetensors for it "
            f"({type(error).__name__}).\n  Check the path or name; for a gated model run `hf auth login`."
        ) from error
