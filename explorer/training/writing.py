"""Writing safetensors one tensor at a time."""

import json
from collections.abc import Mapping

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


def header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """What precedes these tensors' bytes in a file. The library's own writer wants all of them in memory."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise ExplorerError(f"safetensors can't hold {key}, which is {tensor.dtype}. Use a distributed checkpoint.")
        span = [start, start := start + tensor.nbytes]
        entries[key] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data
