"""`register_op`: a user's rule for an op of their own."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from explorer.caches import clear_caches
from explorer.errors import ExplorerError, as_float, shown
from explorer.graph import Node, ops
from explorer.hardware.work import FLOP_COUNTS
from explorer.sharding.signature import RULES, Signature

_MAX_FLOPS = 1e24
_TERMS = r"(?:\.\.\.)?[A-Za-z_]*(?:,(?:\.\.\.)?[A-Za-z_]*)*"


def register_op(op: Any, signature: str | None = None, *, flops: Callable[..., float] | None = None) -> None:
    """Say how an op shards and what it costs, and allow it in replays of plan files.

    Args:
        op: A `torch.library.custom_op`, an op under `torch.ops`, or a name such as "mylib::scale".
        signature: Its tensors' dims as in an einsum, such as "...k,nk->...n". Dims with one letter are split together,
            and a letter that an output lacks is summed over. "_" is a dim that must stay whole, and "..." any
            leading dims. Without a signature the op runs replicated.
        flops: Takes the local shape of each input tensor, and returns the op's FLOPs at the matmul rate.

    Example:
        >>> import explorer, torch
        >>> @torch.library.custom_op("example::project", mutates_args=())
        ... def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ...     return x @ weight.T
        >>> explorer.register_op(project, "mk,nk->mn", flops=lambda x, weight: 2 * x[0] * x[1] * weight[0])
    """
    name = str(getattr(op, "_opoverload", op)).replace("::", ".")
    name = name if name.count(".") > 1 else f"{name}.default"
    if ops.torch_op(name) is None:
        raise ExplorerError(f"torch has no op {name!r}. Define it with torch.library.custom_op first, and pass that.")
    equation = None if signature is None else str(signature).replace(" ", "")
    if equation is not None and not re.fullmatch(f"{_TERMS}->{_TERMS}", equation):
        raise ExplorerError(f"the signature {signature!r} is not an einsum. Write it like '...k,nk->...n'.")
    if flops is not None and not callable(flops):
        raise ExplorerError(
            f"flops must be a function of the inputs' shapes, as in lambda x, w: ..., not {shown(flops)}."
        )
    RULES[name] = Signature.replicated if equation is None else lambda node: _expanded(equation, node)
    FLOP_COUNTS.pop(name, None)
    if flops:
        FLOP_COUNTS[name] = partial(_counted, name, flops)
    ops.TRUSTED.add(name)
    clear_caches()  # they were worked out with the op's old rule


def _counted(op: str, flops: Callable[..., Any], *shapes: tuple[int, ...]) -> float:
    given = f"the flops of {op}, given the shapes {', '.join(str(list(shape)) for shape in shapes)},"
    try:
        count = flops(*shapes)
        number = as_float(count.item() if hasattr(count, "item") else count)
    except Exception as error:
        raise ExplorerError(f"{given} raised {error!r}. It takes one shape for each input tensor.") from error
    if not 0 <= number <= _MAX_FLOPS:
        raise ExplorerError(f"{given} returned {shown(count)}. Return a number from 0 to {_MAX_FLOPS:g}.")
    return number


def _expanded(equation: str, node: Node) -> Signature:
    sides = []
    for side, values in zip(equation.split("->"), (node.inputs, node.outputs), strict=True):
        terms = []
        for text, value in zip(side.split(","), values, strict=False):
            letters = text.removeprefix("...")
            extra = len(value.shape) - len(letters) if letters != text else 0
            terms.append((*(f"lead{extra - i}" for i in range(extra)), *(None if c == "_" else c for c in letters)))
        if side.count(",") + 1 != len(values) or [len(t) for t in terms] != [len(v.shape) for v in values]:
            shapes = " -> ".join(", ".join(str(list(v.shape)) for v in vs) for vs in (node.inputs, node.outputs))
            raise ExplorerError(
                f"the signature {equation!r} does not fit {node.op} at {node.source}, whose tensors are {shapes}. "
                "Give each tensor a term, and each of its dims a letter."
            )
        sides.append(terms)
    return Signature(sides[0], sides[1])
