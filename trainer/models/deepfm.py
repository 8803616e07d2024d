"""DeepFM (Guo et al. 2017): a factorization machine and an MLP on the same embeddings."""

import math

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten, tower


def pairwise_products(fields: Tensor) -> Tensor:
    """The dot products of all pairs of fields, summed in linear time. One column."""
    return 0.5 * (fields.sum(1).square() - (fields * fields).sum(1)).sum(1, keepdim=True)


def pair_weights(fields: int, outputs: int) -> nn.Parameter | None:
    """Each output's factor on `pairwise_products`. At 1, many pairs would swamp the other terms from the first step."""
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
