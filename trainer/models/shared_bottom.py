"""Shared bottom (Caruana 1997): one MLP for all tasks, under a small tower for each."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, mlp, tower


class SharedBottom(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.bottom = mlp(self.pooled.width, config)
        self.towers = nn.ModuleList(tower(self.bottom.outputs, config, config.tower, width) for width in shapes.widths)

    def forward(self, inputs: Inputs) -> Tensor:
        shared = self.bottom(flatten(*self.pooled(inputs)))
        return torch.cat([task_tower(shared) for task_tower in self.towers], 1)
