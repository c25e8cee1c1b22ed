"""Records to and from JSON, checked against their type annotations. Nothing in a file names code to run.

This is ours, and not a library's, because a machine that replays a plan may have nothing but torch.
"""

import base64
import dataclasses
import math
import operator
import types
import typing
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, Literal

import torch

from explorer.graph import Operand, Symbol
from explorer.hardware import Cluster

_MAX_ARG_DEPTH = 4


@cache
def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    if dataclasses.is_dataclass(kind):
        return {f.name: hints[f.name] for f in dataclasses.fields(kind) if f.metadata.get("saved", True)}
    return hints


def encode(item: Any) -> Any:
    """A dataclass becomes an object with its "type", and a named tuple an array."""
    if item is None or isinstance(item, str | int):
        return item
    if isinstance(item, tuple):
        return [encode(part) for part in item]
    if isinstance(item, float):
        return item if math.isfinite(item) else {"type": "float", "value": str(item)}
    if isinstance(item, complex):
        return {"type": "complex", "value": str(item)}
    if isinstance(item, bytes):
        return base64.b64encode(item).decode()
    if isinstance(item, dict):
        return {str(key): encode(value) for key, value in item.items()}
    kind: type = type(item)
    fields = {name: getattr(item, name) for name in _fields(kind)}
    if isinstance(item, Cluster):  # the order of its axes matters, and tools that rewrite JSON sort an object's keys
        fields["mesh"] = tuple(item.mesh.items())
    return {"type": kind.__name__} | encode(fields)


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise ValueError(f"found {type(data).__name__} in place of {kinds[0].__name__}")
    return data


def _argument(data: Any, depth: int = 0) -> Any:
    if isinstance(data, list):
        if depth > _MAX_ARG_DEPTH:
            raise ValueError("an argument is nested too deeply")
        return tuple(_argument(item, depth + 1) for item in data)
    if not isinstance(data, dict):
        return data
    if data["type"] in ("float", "complex"):
        return (float if data["type"] == "float" else complex)(_expect(data["value"], str))
    item = decoder(Operand | Symbol)(data)
    if isinstance(item, Symbol) and item.name != "device":
        if not isinstance(vars(torch).get(item.name), torch.dtype | torch.memory_format):
            raise ValueError(f"{item.name!r:.40} is not a dtype or a memory format")
    return item


def _number(data: Any, kind: type) -> Any:
    if not abs(_expect(data, kind, int)) < 2**63 or (kind is float and data < 0):
        raise ValueError(f"the number {data!r:.20} is out of range")
    return kind(data)


@cache
def decoder(hint: Any) -> Callable[[Any], Any]:
    """A function from JSON data to the type `hint`. It raises ValueError, KeyError or TypeError on anything else."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:  # only a node's arguments are untyped
        return _argument
    if hint in (int, float):
        return lambda data: _number(data, hint)
    if hint in (str, bool):
        return lambda data: _expect(data, hint)
    if hint is bytes:
        return lambda data: base64.b64decode(_expect(data, str), validate=True)
    if origin is Literal:
        return lambda data: arguments[arguments.index(data)]
    if origin in (types.UnionType, typing.Union):
        if type(None) in arguments:
            present = decoder(reduce(operator.or_, (kind for kind in arguments if kind is not type(None))))
            return lambda data: None if data is None else present(data)
        by_name = {"list" if kind.__name__ == "tuple" else kind.__name__: decoder(kind) for kind in arguments}
        return lambda data: by_name[data["type"] if type(data) is dict else type(data).__name__](data)
    if origin is dict:
        value = decoder(arguments[1])
        return lambda data: {arguments[0](key): value(item) for key, item in dict(_expect(data, dict, list)).items()}
    if origin is tuple and arguments[-1] is ...:
        each = decoder(arguments[0])
        return lambda data: tuple(map(each, _expect(data, list)))
    if hasattr(hint, "__dataclass_fields__"):
        # Looked up on use, since a record may hold others of its own kind.
        fields = cache(lambda: {name: decoder(kind) for name, kind in _fields(hint).items()})
        return lambda data: hint(**{name: decode(_expect(data, dict)[name]) for name, decode in fields().items()})
    parts = [decoder(kind) for kind in (arguments if origin is tuple else _fields(hint).values())]
    make = tuple if origin is tuple else hint._make
    return lambda data: make([decode(item) for decode, item in zip(parts, _expect(data, list), strict=True)])
