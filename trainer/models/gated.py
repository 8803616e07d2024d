"""The default head: an MLP behind one gate per input, with an L1 penalty that closes the gates of useless inputs.

Click data has many inputs and few that matter. A plain MLP memorises the rest before it has learned those few.
"""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower

# Gates learn this many times faster than the MLP, so that they close within a first pass.
_GATE_SPEED = 30.0


class Gated(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.strength = config.gate_penalty or 0.0
        self.openings = nn.Parameter(torch.zeros(self.pooled.fields + self.pooled.dense))
        self.tower = tower(self.pooled.width, config, outputs=len(shapes.tasks))

    def gates(self) -> Tensor:
        """One per field, then one per dense value: 1 at first, and always between 0 and 2."""
        return 2 * torch.sigmoid(_GATE_SPEED * self.openings)

    def forward(self, inputs: Inputs) -> Tensor:
        fields, dense = self.pooled(inputs)
        gates = self.gates()
        return self.tower(flatten(fields * gates[: self.pooled.fields, None], dense * gates[self.pooled.fields :]))

    def penalty(self) -> Tensor:
        return self.strength * self.gates().sum()
