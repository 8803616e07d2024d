"""The default head: an MLP, a factorization machine and low-rank cross layers, behind one gate per input.

Click data has many inputs and few that matter. A plain MLP memorises the rest before it has learned those few, so an L1
penalty closes the gates of useless inputs. The other two parts give the products of inputs, which an MLP learns slowly.
"""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.dcnv2 import CrossNetwork
from jagline.trainer.models.deepfm import pair_weights, pairwise_products
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower

# Gates learn this many times faster than the MLP, so that they close within the first epoch.
_GATE_SPEED = 30.0
_CROSS_LAYERS = 2
_CROSS_RANK = 64


class Gated(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.strength = config.gate_penalty or 0.0
        self.openings = nn.Parameter(torch.zeros(self.pooled.fields + self.pooled.dense))
        width = self.pooled.width
        outputs = shapes.outputs
        self.tower = tower(width, config, outputs=outputs)
        self.cross = nn.Sequential(CrossNetwork(width, _CROSS_LAYERS, _CROSS_RANK), nn.Linear(width, outputs))
        self.second_order = pair_weights(self.pooled.fields, outputs)

    def gates(self) -> Tensor:
        """Returns a gate for each field, and then for each dense value. They start at 1, and stay between 0 and 2."""
        return 2 * torch.sigmoid(_GATE_SPEED * self.openings)

    def forward(self, inputs: Inputs) -> Tensor:
        fields, dense = self.pooled(inputs)
        gates = self.gates()
        fields = fields * gates[: self.pooled.fields, None]
        features = flatten(fields, dense * gates[self.pooled.fields :])
        logits = self.tower(features) + self.cross(features)
        return logits if self.second_order is None else logits + self.second_order * pairwise_products(fields)

    def penalty(self) -> Tensor:
        """Returns the L1 penalty on the gates, which training adds to the loss."""
        return self.strength * self.gates().sum()
