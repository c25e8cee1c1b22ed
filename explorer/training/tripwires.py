"""Tensors with the right values, through which a gradient would be wrong. It raises in place of that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from explorer.errors import ExplorerError

SECOND_DERIVATIVE = (
    "a gradient is being differentiated, as in a gradient penalty, and a plan has no second derivative. Compute the "
    "penalty by finite differences of two calls, or inside forward() with torch.autograd.grad(create_graph=True)."
)
STASHED = (
    "a gradient reached a tensor that the forward left in an attribute or a buffer, and a plan's backward starts only "
    "from what the forward returns. Return that tensor, or add it to the loss inside forward(), and capture again. "
    "If it is state for the next step, detach it."
)


class _Tripwire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, tensor: Tensor, *causes: Tensor) -> Tensor:
        ctx.message = message
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ExplorerError(ctx.message)


def tripwire(message: str, tensor: Tensor, causes: Sequence[Tensor] = ()) -> Tensor:
    """A copy of `tensor` that seems to depend on `causes`."""
    with torch.enable_grad():
        return _Tripwire.apply(message, tensor.detach(), torch.empty(0, requires_grad=True), *causes)
