"""HyFormer, the TAAC 2026 baseline: query tokens read each sequence, then mix with the other features' tokens."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import CrossAttention, EventTokens, SwiGLULayer, TransformerLayer
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Inputs, Shapes
from jagline.trainer.models.layers import context, context_width, segment_sum, tower


class PerTokenLinear(nn.Module):
    """A linear layer on `[batch, tokens, inputs]` with separate weights for each token."""

    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(tokens, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(tokens, 1, outputs).uniform_(-bound, bound))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, tokens.transpose(0, 1), self.weight).transpose(0, 1)


class RankMixer(nn.Module):
    """RankMixer (Zhu et al. 2025): tokens trade channels, with no parameters, then each has its own feed-forward."""

    def __init__(self, tokens: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        inner = config.width * config.expansion
        self.feed_forward = nn.Sequential(
            PerTokenLinear(tokens, width, inner),
            nn.GELU(),
            PerTokenLinear(tokens, inner, width),
            nn.Dropout(config.dropout),
        )
        self.mixed_norm = nn.LayerNorm(width)
        self.output_norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        # Token t takes the t-th share of the channels of all tokens. Since they are read channel by channel, the number
        # of tokens need not divide the width.
        tokens = self.mixed_norm(tokens + tokens.transpose(1, 2).reshape(tokens.shape))
        return self.output_norm(tokens + self.feed_forward(tokens))


class Block(nn.Module):
    """Encodes each sequence, lets its query tokens read it, and mixes all queries with the feature tokens."""

    def __init__(self, sequences: int, config: ModelConfig) -> None:
        super().__init__()
        encoder = TransformerLayer if config.encoder == "transformer" else SwiGLULayer
        self.sizes = [config.queries] * sequences + [config.field_tokens]
        self.encoders = nn.ModuleList(encoder(config) for _ in range(sequences))
        self.readers = nn.ModuleList(CrossAttention(config) for _ in range(sequences))
        self.mixer = RankMixer(sum(self.sizes), config)

    def forward(self, tokens: Tensor, histories: list[Tensor], groups: list[Groups]) -> tuple[Tensor, list[Tensor]]:
        *queries, features = tokens.split(self.sizes, 1)
        sequences = range(len(histories))
        histories = [self.encoders[i](histories[i], groups[i]) for i in sequences]
        queries = [self.readers[i](queries[i], histories[i], groups[i]) for i in sequences]
        return self.mixer(torch.cat([*queries, features], 1)), histories


class HyFormer(nn.Module):
    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        inner = config.width * config.expansion
        sequences = len(shapes.sequences)
        self.self_attention = config.encoder == "transformer"
        # The context is cut into this many slices of this width, and each becomes a token.
        self.slices = (config.field_tokens, math.ceil(context_width(shapes) / config.field_tokens))
        self.feature_tokens = nn.Sequential(PerTokenLinear(*self.slices, width), nn.LayerNorm(width), nn.SiLU())
        # Times tell recent events from old ones; without them, positions must.
        self.event_tokens = nn.ModuleList(
            EventTokens(sequence, shapes.dim, width, positions=not sequence.timed) for sequence in shapes.sequences
        )
        self.queries = nn.ModuleList(
            nn.Sequential(
                nn.Linear((config.field_tokens + 1) * width, inner),
                nn.SiLU(),
                nn.Linear(inner, config.queries * width),
                nn.Unflatten(1, (config.queries, width)),
                nn.LayerNorm(width),
            )
            for _ in shapes.sequences
        )
        self.blocks = nn.ModuleList(Block(sequences, config) for _ in range(config.blocks))
        # The tower reads the query tokens or, without sequences, the feature tokens.
        self.final_tokens = sequences * config.queries if sequences else config.field_tokens
        self.deep = tower(self.final_tokens * width, config, outputs=shapes.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        row_context = context(inputs)
        batch = row_context.shape[0]
        padded = pad(row_context, (0, math.prod(self.slices) - row_context.shape[1]))
        features = self.feature_tokens(padded.unflatten(1, self.slices))
        histories = []
        groups = []
        queries = []
        for events, event_tokens, make_queries in zip(inputs.sequences, self.event_tokens, self.queries, strict=True):
            history = event_tokens(events).float()
            mean = segment_sum(history, events.rows.long(), batch) / events.lengths[:, None].clamp(min=1)
            histories.append(history)
            groups.append(Groups(events, self.self_attention))
            queries.append(make_queries(torch.cat([features.flatten(1), mean], 1)))
        tokens = torch.cat([*queries, features], 1)
        for block in self.blocks:
            tokens, histories = block(tokens, histories, groups)
        return self.deep(tokens[:, : self.final_tokens].flatten(1))
