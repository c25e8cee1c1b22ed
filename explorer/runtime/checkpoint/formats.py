"""The formats that weights come in. Each lists its tensors' shapes, and reads one slice of one tensor."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from explorer.errors import ExplorerError
from explorer.files import as_path
from explorer.sharding.layout import Box, Shape, shape_of

SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class TensorStore(Protocol):
    """Saved tensors that can be read a part at a time."""

    shapes: dict[str, Shape]

    def read(self, key: str, box: Box) -> Tensor: ...


class Safetensors:
    """The tensors of one or more safetensors files."""

    def __init__(self, files: list[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.files: dict[str, Path] = {}
        for path in files:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    if self.files.setdefault(key, path) != path:
                        raise ExplorerError(f"both {self.files[key]} and {path} hold {key!r}. Name the file to load.")
                    self.shapes[key] = tuple(file.get_slice(key).get_shape())

    def read(self, key: str, box: Box) -> Tensor:
        # The file is mapped, and its pages count as this process's memory until it is closed.
        with _open(self.files[key]) as file:
            part = file.get_slice(key)[box] if box else file.get_tensor(key)
            return part.clone(memory_format=torch.contiguous_format)


def _open(path: Path) -> Any:
    try:
        import safetensors
    except ImportError:
        raise ExplorerError(f"reading {path} needs safetensors: pip install safetensors") from None
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise ExplorerError(f"can't read {path} as safetensors: {error}. Copy or download it again.") from error


class Distributed:
    """A folder that `torch.distributed.checkpoint` wrote, on any number of ranks."""

    def __init__(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        self.folder = folder
        try:
            entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        except Exception as error:
            raise ExplorerError(
                f"can't read {folder} as a distributed checkpoint: {error!r}. Copy it again."
            ) from error
        self.entries = {key: entry for key, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}
        self.shapes = {key: tuple(entry.size) for key, entry in self.entries.items()}
        self._reader: Any = None

    def read(self, key: str, box: Box) -> Tensor:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        if self._reader is None:
            self._reader = dcp.FileSystemReader(self.folder)
            self._reader.set_up_storage_reader(self._reader.read_metadata(), True)
        part = torch.empty(shape_of(box), dtype=self.entries[key].properties.dtype, device="cpu")
        chunk = dcp.ChunkStorageMetadata(torch.Size(cut.start for cut in box), part.shape)
        planner: Any = dcp.DefaultLoadPlanner()
        planner.lookup_tensor = lambda index: part
        items = create_read_items_for_chunk_list(key, self.entries[key], [chunk])
        try:
            if sum(item.lengths.numel() for item in items) < part.numel():
                raise ValueError("some of it was never saved")
            self._reader.read_data(dcp.LoadPlan(items), planner).wait()
        except Exception as error:
            raise ExplorerError(f"can't read {key!r} from {self.folder}: {error}. Copy it again.") from error
        return part


def open_store(source: Any) -> Safetensors | Distributed:
    path = as_path(source)
    if not os.path.exists(path):
        name = source.strip() if isinstance(source, str) else ""
        if not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".json", *_PICKLES)):
            raise ExplorerError(f"there is no file or folder {path}. Check the checkpoint's path.")
        path = _download(name)
    if path.is_dir():
        if (path / ".metadata").is_file():
            return Distributed(path)
        if not (named := [path / name for name in (SINGLE, INDEX) if (path / name).is_file()]):
            if files := sorted(path.glob("[!.]*.safetensors")):
                return Safetensors(files)
            raise ExplorerError(
                f"{path} has no .safetensors file and no distributed checkpoint. Write one with save_pretrained(), "
                "safetensors.torch.save_file() or torch.distributed.checkpoint.save()."
            )
        path = named[0]
    if path.suffix in _PICKLES:
        raise ExplorerError(
            f"{path} is a pickle, which can't be read slice by slice. Convert it once with "
            "safetensors.torch.save_file(torch.load(path), 'model.safetensors')."
        )
    return Safetensors([path.parent / name for name in _listed(path)] if path.suffix == ".json" else [path])


def _listed(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it names a file outside its folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExplorerError(f"{index} is not an index of safetensors ({error!r}). Copy it again.") from error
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
