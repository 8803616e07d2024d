"""The default head: an MLP behind one gate per input, with an L1 penalty that closes the gates of useless inputs."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower


class Gated(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.strength = config.gate_penalty or 0.0
        self.field_gates = nn.Parameter(torch.ones(self.pooled.fields, 1))
        self.dense_gates = nn.Parameter(torch.ones(self.pooled.dense))
        self.tower = tower(self.pooled.width, config, outputs=len(shapes.tasks))

    def forward(self, inputs: Inputs) -> Tensor:
        fields, dense = self.pooled(inputs)
        return self.tower(flatten(fields * self.field_gates, dense * self.dense_gates))

    def penalty(self) -> Tensor:
        return self.strength * (self.field_gates.abs().sum() + self.dense_gates.abs().sum())
