"""DCNv3, later named FCN (Li et al. 2024): a linear and an exponential cross network, and no MLP."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten


class MaskedCross(nn.Module):
    """Half of a cross vector is a projection, and the other half is the same behind its own mask."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        half = (width + 1) // 2
        self.project = nn.Linear(width, half, bias=False)
        self.mask = nn.Sequential(nn.LayerNorm(half), nn.ReLU())
        self.norm = nn.BatchNorm1d(half) if config.batch_norm else nn.Identity()
        self.bias = nn.Parameter(torch.zeros(width))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, base: Tensor, crossed: Tensor) -> Tensor:
        half = self.norm(self.project(crossed))
        cross = torch.cat([half, half * self.mask(half)], 1)[:, : self.bias.shape[0]]
        return self.dropout(base * (cross + self.bias) + crossed)


class DCNv3(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        width = self.pooled.width
        self.linear, self.exponential = (
            nn.ModuleList(MaskedCross(width, config) for _ in range(config.cross_layers)) for _ in range(2)
        )
        self.outputs = nn.ModuleList(nn.Linear(width, shapes.outputs) for _ in range(2))

    def forward(self, inputs: Inputs) -> Tensor:
        first = linear = exponential = flatten(*self.pooled(inputs))
        for raising, doubling in zip(self.linear, self.exponential, strict=True):
            linear = raising(first, linear)  # the order of the crosses rises by one
            exponential = doubling(exponential, exponential)
        return (self.outputs[0](linear) + self.outputs[1](exponential)) / 2
