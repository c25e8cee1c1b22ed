"""The optimizer's step on one rank's part of a parameter, in place and with no temporaries."""

from typing import Any

import torch
from torch import Tensor

from explorer.program.pricing import OPTIMIZERS

_LEARNING_RATE = 1e-5  # a replay measures steps; it does not have to learn


class Optimizer:
    """One parameter's optimizer state and step."""

    def __init__(self, name: str, weight: Tensor) -> None:
        self.name, self.weight = name, weight
        self.state = [torch.zeros_like(weight) for _ in range(OPTIMIZERS[name][0])]
        self.steps = torch.zeros((), device=weight.device)

    def step(self, grad: Tensor) -> None:
        if self.name == "sgd" or not grad.numel():
            self.weight.add_(grad, alpha=-_LEARNING_RATE)
            return
        weights, grads, means, squares = (
            [torch.view_as_real(t) if t.is_complex() else t] for t in (self.weight, grad.contiguous(), *self.state)
        )
        fused: Any = torch._fused_adamw_ if self.name == "adamw" else torch._fused_adam_
        fused(
            weights,
            grads,
            means,
            squares,
            [],
            [self.steps.add_(1)],
            lr=_LEARNING_RATE,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.01 if self.name == "adamw" else 0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
