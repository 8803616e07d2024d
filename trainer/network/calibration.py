"""A scale and a shift on the head's outputs. They apply to every score, but never in a training step."""

import math

import torch
from torch import Tensor, nn

from jagline.trainer.tasks.registry import Tasks


class Calibration(nn.Module):
    """Computes `outputs * scale + shift`. Both are stored if they are `fitted`, and else follow from the config."""

    scale: Tensor
    shift: Tensor

    def __init__(self, tasks: Tasks, fitted: bool) -> None:
        super().__init__()
        # Training on only a share of the negatives divides the odds by that share, which this shift undoes.
        self.sampling_shift = [math.log(task.config.negative_rate or 1.0) for task in tasks for _ in range(task.width)]
        self._active = fitted or any(self.sampling_shift)
        self.register_buffer("scale", torch.ones(tasks.width), persistent=fitted)
        self.register_buffer("shift", torch.tensor(self.sampling_shift), persistent=fitted)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.shift if self._active else outputs

    def set(self, scale: list[float] | None = None, shift: list[float] | None = None) -> None:
        """Sets the scale and the shift. With no arguments, the outputs pass unchanged."""
        self.scale.copy_(torch.tensor(scale or 1.0))
        self.shift.copy_(torch.tensor(shift or 0.0))
