"""A small MLP over the numbers and the embeddings."""

import torch
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers: list[Tensor], embeddings: list[Tensor]) -> Tensor:
        return self.layers(torch.cat(numbers + embeddings, 1)).squeeze(1)
