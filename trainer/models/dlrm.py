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
        vectors = self.pooled.fields if self.bottom is None else self.pooled.fields + 1
        left, right = torch.triu_indices(vectors, vectors, offset=1)
        # The index of each pair in the flattened matrix of all dot products.
        self.register_buffer("pairs", left * vectors + right, persistent=False)
        self.top = tower(shapes.dim + len(self.pairs), config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        vectors, dense = self.pooled(inputs)
        if self.bottom is None:
            dense_vector = vectors.mean(1)  # stands in for the dense vector, as a single field has no pairs
        else:
            dense_vector = self.bottom(dense)
            vectors = torch.cat([dense_vector[:, None], vectors], 1)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense_vector, products], 1))
