"""RankMixer (Zhu et al. 2025): tokens exchange parts of themselves, and each has a feed-forward network of its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.configs.common.errors import UserError
from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten


class PerTokenLinear(nn.Module):
    """A linear layer on `[tokens, batch, inputs]` with separate weights for each token."""

    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tokens, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.empty(tokens, 1, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        count = config.field_tokens
        width = config.width
        hidden = config.width * config.expansion
        self.feed_forward = nn.Sequential(
            PerTokenLinear(count, width, hidden),
            nn.GELU(),
            nn.Dropout(config.dropout),
            PerTokenLinear(count, hidden, width),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        # Token h becomes the h-th parts of all tokens, side by side.
        mixed = tokens.unflatten(2, (tokens.shape[0], -1)).transpose(0, 2).flatten(2)
        tokens = self.norms[0](mixed + tokens)
        return self.norms[1](self.feed_forward(tokens) + tokens)


class RankMixer(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        if config.width % config.field_tokens:
            raise UserError(f"model.field_tokens ({config.field_tokens}) must divide model.width ({config.width}).")
        self.pooled = Pooled(shapes, config)
        self.token_count = config.field_tokens
        self.inputs_per_token = math.ceil(self.pooled.width / config.field_tokens)
        self.tokenize = PerTokenLinear(self.token_count, self.inputs_per_token, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.blocks)))
        self.output = nn.Linear(config.width, shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        padding = self.token_count * self.inputs_per_token - self.pooled.width
        features = F.pad(flatten(*self.pooled(inputs)), (0, padding))
        tokens = self.tokenize(features.unflatten(1, (self.token_count, self.inputs_per_token)).transpose(0, 1))
        return self.output(self.blocks(tokens).mean(0))
