"""The tensors in a call's arguments and results, and names for them."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from explorer.errors import ExplorerError, nearest
from explorer.graph import Graph, ops

Visit = Callable[[str, torch.Tensor], torch.Tensor]
_CACHES = {"past_key_values", "cache_params"}
# Ops through which an integer reaches an index unchanged.
_CARRIERS = ops.VIEWS | {ops.CLONE, ops.CAST}
_CARRIER_NAMES = {"constant_pad_nd", "cat", "where", "masked_fill", "slice_scatter", "select_scatter", "roll"}


def map_tensors(visit: Visit, name: str, tree: Any) -> Any:
    """A copy of `tree` with each tensor replaced by `visit(its dotted name, tensor)`."""

    def child(key: object, item: Any) -> Any:
        return map_tensors(visit, f"{name}.{key}" if name else str(key), item)

    if isinstance(tree, torch.Tensor):
        return visit(name, tree)
    if isinstance(tree, MutableMapping):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = child(key, item)
        return result
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(child, tree._fields, tree))
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        return type(tree)([child(index, item) for index, item in enumerate(tree)])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        clone = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(clone, field.name, child(field.name, getattr(tree, field.name, None)))
        return clone
    return tree


def output_tensors(output: Any) -> dict[str, torch.Tensor]:
    """The model's results by name, less its caches."""
    found: dict[str, torch.Tensor] = {}
    map_tensors(found.setdefault, "output", output)
    return {name: tensor for name, tensor in found.items() if not _CACHES.intersection(name.split("."))}


def positional_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names + [f"args.{index}" for index in range(count)])[:count]


def batch_dims_of(inputs: Mapping[str, torch.Tensor], given: Mapping[str, int | None] | None) -> dict[str, int | None]:
    """Each input's batch dim. By default it is 0, for inputs as long as the first one."""
    if not isinstance(given := given or {}, Mapping):
        raise ExplorerError(f"batch_dims maps an input's name to its batch dim, such as {{'x': 1}}, not {given!r}.")
    dims: dict[str, int | None] = {}
    for name, dim in given.items():
        if name not in inputs:
            raise ExplorerError(f"batch_dims names {name!r}, which is no input. Nearest: {nearest(name, inputs)}.")
        rank = inputs[name].ndim
        if dim is not None and not (isinstance(dim, int) and -rank <= dim < rank):
            raise ExplorerError(f"batch_dims[{name!r}]={dim!r}, but that input has {rank} dims. Name one of them.")
        dims[name] = None if dim is None else dim % rank
    sizes = [inputs[name].shape[dim] for name, dim in dims.items() if dim is not None]
    sizes += [tensor.shape[0] for name, tensor in inputs.items() if tensor.ndim and name not in dims]
    return {name: dims.get(name, 0 if x.ndim and x.shape[0] == sizes[0] else None) for name, x in inputs.items()}


def index_limits(graph: Graph) -> dict[int, int]:
    """For each value that ends up indexing a table or a class, the smallest size that it indexes."""
    limits: dict[int, int] = {}

    def limit(value: int, size: int) -> None:
        limits[value] = min(size, limits.get(value, size))

    for node in reversed(graph.nodes):
        if node.op == "explorer.embedding":
            limit(node.operand("indices").id, node.operand("weight").shape[0])
        elif node.op == "explorer.pick":
            limit(node.operand("index").id, node.operand("x").shape[node.args["dim"]])
        elif ops.short_name(node.op) in ("gather", "index_select") and node.operand("self").shape:
            limit(node.operand("index").id, node.operand("self").shape[node.args["dim"]])
        elif (node.op in _CARRIERS or ops.short_name(node.op) in _CARRIER_NAMES) and node.outputs[0].id in limits:
            for value in node.inputs:
                if value.dtype != "bool":
                    limit(value.id, limits[node.outputs[0].id])
    return limits
