"""DLRM (Naumov et al. 2019): the dense values become one more field, and an MLP reads all pairs' dot products."""

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, mlp, tower


class DLRM(nn.Module):
    pairs: Tensor

    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.bottom = mlp(self.pooled.dense, config, [*config.bottom, shapes.dim]) if self.pooled.dense else None
        vectors = self.pooled.fields + bool(self.pooled.dense)
        left, right = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", left * vectors + right, persistent=False)
        self.top = tower(shapes.dim + len(self.pairs), config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        vectors, dense = self.pooled(inputs)
        if self.bottom is None:
            direct = vectors.mean(1)  # stands in for the dense vector, as a single field has no pairs
        else:
            direct = self.bottom(dense)
            vectors = torch.cat([direct[:, None], vectors], 1)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([direct, products], 1))
