"""DCN V2 (Wang et al. 2021), in its parallel form: cross layers beside an MLP."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, mlp


class CrossNetwork(nn.Module):
    """Each layer computes x0 * (W x + b) + x. With a rank, W is the product of two thin matrices."""

    def __init__(self, width: int, layers: int, rank: int | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            if rank
            else nn.Linear(width, width)
            for _ in range(layers)
        )

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self.layers:
            x = x0 * layer(x) + x
        return x


class DCNv2(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.cross = CrossNetwork(self.pooled.width, config.cross_layers, config.cross_rank)
        self.deep = mlp(self.pooled.width, config)
        self.output = nn.Linear(self.pooled.width + self.deep.outputs, shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        features = flatten(*self.pooled(inputs))
        return self.output(torch.cat([self.cross(features), self.deep(features)], 1))
