"""DCNv3, later named FCN (Li et al. 2024): a linear and an exponential cross network, and no MLP."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten


class MaskedCross(nn.Module):
    """One cross layer. Half of its cross vector is a projection, and the other half is that times its self-mask."""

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
        self.linear = nn.ModuleList(MaskedCross(width, config) for _ in range(config.cross_layers))
        self.exponential = nn.ModuleList(MaskedCross(width, config) for _ in range(config.cross_layers))
        self.outputs = nn.ModuleList(nn.Linear(width, shapes.outputs) for _ in range(2))

    def forward(self, inputs: Inputs) -> Tensor:
        features = flatten(*self.pooled(inputs))
        linear = features
        exponential = features
        for linear_layer, exponential_layer in zip(self.linear, self.exponential, strict=True):
            linear = linear_layer(features, linear)  # the order of the feature crosses rises by one
            exponential = exponential_layer(exponential, exponential)  # here it doubles
        return (self.outputs[0](linear) + self.outputs[1](exponential)) / 2
