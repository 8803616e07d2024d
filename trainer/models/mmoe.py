"""MMoE (Ma et al. 2018): each task's tower reads its own softmax mixture of shared experts."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, mlp, tower


class MMoE(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        experts = [mlp(self.pooled.width, config) for _ in range(config.experts)]
        self.experts = nn.ModuleList(experts)
        self.gates = nn.Linear(self.pooled.width, len(shapes.tasks) * config.experts)
        self.towers = nn.ModuleList(tower(experts[0].outputs, config, config.tower, width) for width in shapes.widths)

    def forward(self, inputs: Inputs) -> Tensor:
        features = flatten(*self.pooled(inputs))
        shares = self.gates(features).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        mixtures = shares @ torch.stack([expert(features) for expert in self.experts], 1)
        logits = [task_tower(mixture) for task_tower, mixture in zip(self.towers, mixtures.unbind(1), strict=True)]
        return torch.cat(logits, 1)
