"""The weights in generated source: the dtypes that were priced, and those that `fully_shard` refuses."""

from collections import Counter, defaultdict

import torch

from explorer.errors import ExplorerError
from explorer.fsdp2.resolve import ResolvedRecipe
from explorer.fsdp2.source.text import PATTERN, Lines, pattern_of, text
from explorer.graph import Graph
from explorer.graph.module_tree import enclosing


def dtype_lines(graph: Graph) -> Lines:
    """A check and not a cast, which would round the weights or change which inputs the model takes."""
    dtypes = {name: parameter.dtype for name, parameter in graph.parameters.items()}
    if not dtypes:
        return []
    ((usual, _),) = Counter(dtypes.values()).most_common(1)
    patterns = {name: pattern_of(name) for name in dtypes}
    mixed = {patterns[name] for name, dtype in dtypes.items() if dtype == usual}
    others: dict[str, str] = {}
    for name, dtype in dtypes.items():
        if dtype != usual and (patterns[name] in mixed or others.setdefault(patterns[name], dtype) != dtype):
            others[name] = dtype
    loop, priced = ["for name, weight in model.named_parameters():"], f"torch.{usual}"
    if others:
        loop = [
            "dtypes = {",
            *(f"    {text(name)}: torch.{dtype}," for name, dtype in others.items()),
            "}",
            *loop,
            f"    pattern = {PATTERN}",
        ]
        priced = f"dtypes.get(name, dtypes.get(pattern, {priced}))"
    return [
        *loop,
        f"    if weight.dtype != (dtype := {priced}):",
        '        raise ValueError(f"{name} is {weight.dtype}, and the plan is for {dtype}. Load it so, or cast it.")',
    ]


def check_units(resolved: ResolvedRecipe, reduce_dtype: str | None) -> None:
    """Raise for what `fully_shard` would refuse in the first step. It leaves scalars alone."""
    graph = resolved.model.graph
    units: dict[str, dict[str, str]] = defaultdict(dict)
    for name, parameter in graph.parameters.items():
        if parameter.node in graph.tensors and graph.tensors[parameter.node].layout != torch.strided:
            raise ExplorerError(
                f"{name!r} is sparse, and fully_shard takes only dense weights. Store it with to_dense()."
            )
        if parameter.has_gradient and 0 in graph.nodes[parameter.node].shape:
            raise ExplorerError(
                f"{name!r} has no elements, and fully_shard can't reduce its gradient. "
                "Freeze it with requires_grad_(False), and capture again."
            )
        if parameter.has_gradient and graph.nodes[parameter.node].shape:
            units[enclosing(name, resolved.units) or ""].setdefault(parameter.dtype, name)
    others = 'use recipe="ddp" with no compute_dtype or reduce_dtype, or train with explorer.parallelize(model, plan)'
    for unit, names in units.items():
        for dtype, name in names.items():
            if dtype.startswith("complex") and (reduce_dtype or len(names) > 1):
                raise ExplorerError(
                    f"{name!r} is complex, and fully_shard can't reduce its gradient with real ones, or in a "
                    f"reduce_dtype. Store it as real pairs and read it with torch.view_as_complex, {others}."
                )
        if len(names) > 1:
            place = f"the unit {unit!r}" if unit else "the root unit"
            found = " and ".join(f"{name!r} is {dtype}" for dtype, name in names.items())
            raise ExplorerError(
                f"fully_shard needs one dtype for the weights that train in {place}"
                f", but {found}. Cast them to one and capture again, give one's module its own unit with "
                f"Recipe(units=...), {others}."
            )
