"""RankMixer (Zhu et al. 2025): tokens exchange parts of themselves, and each has a feed-forward network of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.configs.common.errors import UserError
from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import Pooled, flatten


class PerTokenLinear(nn.Module):
    """On `[tokens, rows, inputs]`."""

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
        self.count = config.field_tokens
        self.share = -(-self.pooled.width // config.field_tokens)
        self.tokenize = PerTokenLinear(self.count, self.share, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.blocks)))
        self.output = nn.Linear(config.width, shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        features = F.pad(flatten(*self.pooled(inputs)), (0, self.count * self.share - self.pooled.width))
        tokens = self.tokenize(features.unflatten(1, (self.count, self.share)).transpose(0, 1))
        return self.output(self.blocks(tokens).mean(0))
