"""Runs torch's fused Adam kernel without the Python around it, which takes as long as a small head's update."""

from typing import Any

import torch
from torch import Tensor


class AdamStep:
    """Holds the lists that the optimizer would gather at each step. Make a new one when its state is loaded."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        (self._group,) = optimizer.param_groups
        self._kernel: Any = torch._fused_adamw_ if isinstance(optimizer, torch.optim.AdamW) else torch._fused_adam_
        states = [optimizer.state[weight] for weight in self._group["params"]]
        self._means = [state["exp_avg"] for state in states]
        self._variances = [state["exp_avg_sq"] for state in states]
        self._steps = [state["step"] for state in states]

    @staticmethod
    def of(optimizer: torch.optim.Optimizer) -> "AdamStep | None":
        """Returns a step for the optimizer, or None unless it is an Adam with a state for every weight, all float32."""
        weights = optimizer.param_groups[0]["params"]
        is_ready = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) and len(optimizer.state) == len(weights)
        return AdamStep(optimizer) if is_ready and all(weight.dtype == torch.float32 for weight in weights) else None

    def __call__(self, gradients: list[Tensor]) -> None:
        group = self._group
        with torch.no_grad():
            torch._foreach_add_(self._steps, 1)
            self._kernel(
                group["params"],
                gradients,
                self._means,
                self._variances,
                [],
                self._steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )
