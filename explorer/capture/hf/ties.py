"""The weights that a transformers config ties. `from_pretrained` unties one that the checkpoint has apart."""

import json
import os
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from explorer.errors import ExplorerWarning

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ROWS_COMPARED = 1024


def untie(model: nn.Module, names: Iterable[str]) -> None:
    """Give each of these tied parameters a tensor of its own, with the same data, as `from_pretrained` records it."""
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        tied = module.get_parameter(attribute)
        module._parameters[attribute] = own = nn.Parameter(tied.detach(), tied.requires_grad)
        vars(own).update(vars(tied))
        for table, key in declarations(model, name):
            del table[key]


def declarations(model: nn.Module, name: str) -> list[tuple[dict[str, str], str]]:
    """Where transformers says that this parameter is tied to another: each table, and the key in it."""
    steps, found = name.split("."), []
    for depth in range(len(steps)):
        table = vars(model.get_submodule(".".join(steps[:depth]))).get("all_tied_weights_keys", {})
        # peft moves a wrapped layer's weights down a level
        if (key := ".".join(step for step in steps[depth:] if step not in ("base_layer", "original_module"))) in table:
            found.append((table, key))
    return found


def untie_as_pretrained(model: Any, config_file: Path, hub_name: str | None) -> None:
    """Untie what `from_pretrained` would, as far as can be told with no download of weights."""
    if not (ties := dict(getattr(model, "all_tied_weights_keys", {}))):
        return
    output = model.get_output_embeddings()
    heads = {
        name for name in ties if model.get_submodule(name.rpartition(".")[0]) is output and name.endswith("weight")
    }
    # Some config classes tie whatever the file says, and leave it to the checkpoint to set the head apart.
    said_apart = heads if json.loads(config_file.read_bytes()).get("tie_word_embeddings") is False else set()
    try:
        files = _files_by_key(config_file, hub_name)
    except Exception:  # a plan needs no weights, and loading reports what is wrong with them
        return untie(model, said_apart)
    keys, apart = _keys_by_name(model, files), []
    for source in dict.fromkeys(ties.values()):
        saved = [name for name in (source, *(name for name in ties if ties[name] == source)) if name in keys]
        for name in saved[1:]:
            equal = _equal([(config_file.parent / files[keys[each]], keys[each]) for each in (saved[0], name)])
            if equal is False or (equal is None and name in said_apart):
                apart.append(name)
            elif equal is None and hub_name and name in heads:
                warnings.warn(
                    f"{hub_name} has both {name} and {saved[0]}, and the plan takes them to be equal and tied, as its "
                    f"config says. To have them compared, run `hf download {hub_name}` first.",
                    ExplorerWarning,
                    stacklevel=4,
                )
    untie(model, apart)


def _files_by_key(config_file: Path, hub_name: str | None) -> dict[str, str]:
    """For a hub name, the config's folder is the cache's, which has whatever was downloaded before."""
    import huggingface_hub
    import safetensors

    folder = config_file.parent
    if config_file.name != "config.json":
        raise FileNotFoundError("the files beside it may be another model's")
    if (folder / _SINGLE).is_file():
        with safetensors.safe_open(folder / _SINGLE, "pt") as file:
            return dict.fromkeys(file.keys(), _SINGLE)
    index = folder / _INDEX
    if hub_name and not index.is_file():
        try:
            return dict.fromkeys(huggingface_hub.parse_safetensors_file_metadata(hub_name, _SINGLE).tensors, _SINGLE)
        except huggingface_hub.errors.EntryNotFoundError:
            index = Path(huggingface_hub.hf_hub_download(hub_name, _INDEX))
    return {key: os.fspath(file) for key, file in json.loads(index.read_bytes())["weight_map"].items()}


def _keys_by_name(model: Any, keys: Collection[str]) -> dict[str, str]:
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    state, prefix = model.state_dict(), model.base_model_prefix
    renamed = {loading.rename_source_key(key, renamings, [], prefix, state)[0]: key for key in keys}
    return {key: key for key in keys} | renamed


def _equal(places: list[tuple[Path, str]]) -> bool | None:
    """Whether two saved tensors are equal, or None if their files are not at hand."""
    import safetensors

    if not all(os.path.isfile(path) for path, _ in places):
        return None
    try:
        first, second = (safetensors.safe_open(path, "pt").get_slice(key) for path, key in places)
        if (shape := first.get_shape()) != second.get_shape():
            return False
        rows = [slice(i, min(i + _ROWS_COMPARED, shape[0])) for i in range(0, shape[0], _ROWS_COMPARED)]
        return all(torch.equal(first[cut].float(), second[cut].float()) for cut in rows)
    except (OSError, IndexError, safetensors.SafetensorError):
        return None
