"""DeepFM (Guo et al. 2017): a factorization machine and an MLP on the same embeddings."""

import math

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower


def pairwise_products(fields: Tensor) -> Tensor:
    """Returns `[batch, 1]`: the sum of the dot products of all pairs of fields, computed in linear time."""
    return 0.5 * (fields.sum(1).square() - (fields * fields).sum(1)).sum(1, keepdim=True)


def pair_weights(fields: int, outputs: int) -> nn.Parameter | None:
    """Returns each output's learned factor on `pairwise_products`, or None if there are no pairs.

    It starts small, since at 1 the many pairs would swamp the other terms from the first step.
    """
    return nn.Parameter(torch.full((outputs,), math.comb(fields, 2) ** -0.5)) if fields > 1 else None


class DeepFM(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        outputs = shapes.outputs
        self.pooled = Pooled(shapes, config)
        # An ID's first-order weight is read from its embedding, which spares a second set of tables.
        self.first_order = nn.Linear(self.pooled.width, outputs, bias=False)
        self.second_order = pair_weights(self.pooled.fields, outputs)
        self.deep = tower(self.pooled.width, config, outputs=outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        fields, dense = self.pooled(inputs)
        features = flatten(fields, dense)
        logits = self.first_order(features) + self.deep(features)
        return logits if self.second_order is None else logits + self.second_order * pairwise_products(fields)
