"""The graph names dtypes as torch does, less the prefix."""

from functools import cache

import torch

from explorer.errors import ExplorerError

_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ExplorerError(f"{name!r} is not a dtype of this torch. Use one such as 'bfloat16' or 'float32'.")
    return dtype


def itemsize(name: str) -> int:
    return torch_dtype(name).itemsize


def is_float(name: str) -> bool:
    return torch_dtype(name).is_floating_point


def parse_dtype(argument: str, value: object) -> torch.dtype:
    """A floating-point dtype from torch's own object or from a name such as "bf16"."""
    name = str(value).strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SPELLINGS.get(name, name))
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ExplorerError(
            f"{argument}={value!r} is not supported. Use 'bfloat16', 'float16', 'float32' or 'float64'."
        )
    return dtype
