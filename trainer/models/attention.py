"""The layers of the sequence heads. All of them run on flat `[events, width]` tensors."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from jagline.configs.common.errors import UserError
from jagline.configs.model import ModelConfig
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import TIME_BUCKETS, Events, SequenceShape

_MAX_POSITIONS = 512  # all later positions share one embedding


def _small_table(rows: int, width: int) -> nn.Embedding:
    table = nn.Embedding(rows, width)
    nn.init.normal_(table.weight, std=0.02)
    return table


def head_count(config: ModelConfig) -> int:
    """Returns the number of attention heads, which must divide the width."""
    if config.width % config.attention_heads:
        raise UserError(f"model.attention_heads: {config.attention_heads} must divide model.width, {config.width}.")
    return config.attention_heads


class EventTokens(nn.Module):
    """Makes each event's token: a projection of its columns, plus embeddings of its time bucket and its position."""

    def __init__(self, sequence: SequenceShape, dim: int, width: int, positions: bool = True) -> None:
        super().__init__()
        self.last_position = min(sequence.max_length, _MAX_POSITIONS) - 1
        self.embedded = nn.Linear(len(sequence.columns) * dim, width, bias=False) if sequence.columns else None
        self.numbers = nn.Linear(sequence.numbers, width, bias=False) if sequence.numbers else None
        self.time = _small_table(TIME_BUCKETS, width) if sequence.timed else None
        self.position = _small_table(self.last_position + 1, width) if positions else None
        self.position_from_end = (
            _small_table(self.last_position + 1, width) if positions and not sequence.ordered else None
        )

    def forward(self, events: Events) -> Tensor:
        terms = []
        if self.embedded is not None:
            terms.append(self.embedded(events.embeddings.flatten(1)))
        if self.numbers is not None:
            terms.append(self.numbers(events.numbers))
        if self.time is not None:
            terms.append(self.time(events.time_buckets.long()))
        if self.position is not None:
            terms.append(self.position(events.positions.long().clamp(max=self.last_position)))
        if self.position_from_end is not None:  # with no known order, either end may be the newest
            remaining = events.lengths.long()[events.rows] - 1 - events.positions
            terms.append(self.position_from_end(remaining.clamp(max=self.last_position)))
        return sum(terms[1:], terms[0])


class TransformerLayer(nn.Module):
    """A pre-norm encoder layer. It has no dropout on the attention weights, which would rule out the fused kernels."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        inner = config.width * config.expansion
        self.heads = head_count(config)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.ReLU(inplace=True), nn.Linear(inner, width)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, groups: Groups) -> Tensor:
        tokens = tokens + self.dropout(self.merge(groups.attend_within(self.project(tokens), self.heads)))
        return tokens + self.dropout(self.feed_forward(tokens))


class SwiGLULayer(nn.Module):
    """An encoder layer without attention: its cost is linear in the length."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        inner = config.width * config.expansion
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, inner)
        self.up = nn.Linear(width, inner)
        self.down = nn.Linear(inner, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, groups: Groups) -> Tensor:
        normed = self.norm(tokens)
        return tokens + self.dropout(self.down(silu(self.gate(normed)) * self.up(normed)))


class CrossAttention(nn.Module):
    """Multi-head attention from a few queries `[batch, n, width]` to their row's events, added to the queries.

    Events far outnumber queries, so the key projection is applied to the queries and the value projection to the
    result: q.(Kx) = (K'q).x and sum(p * Vx) = V sum(p * x).
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        heads = head_count(config)
        bound = 1 / math.sqrt(width)
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.norm = nn.LayerNorm(width)
        self.key = nn.Parameter(torch.empty(heads, width // heads, width).uniform_(-bound, bound))
        self.value = nn.Parameter(torch.empty(heads, width, width // heads).uniform_(-bound, bound))
        self.merge = nn.Linear(width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, queries: Tensor, tokens: Tensor, groups: Groups) -> Tensor:
        heads, head_width, width = self.key.shape
        batch, count, _ = queries.shape
        by_head = self.query(queries).reshape(batch * count, heads, head_width).transpose(0, 1)
        projected_queries = (by_head @ self.key).transpose(0, 1).reshape(batch, count * heads, width)
        means = groups.attend_from(projected_queries, self.norm(tokens), head_width**-0.5)
        values = means.reshape(batch * count, heads, width).transpose(0, 1) @ self.value
        return queries + self.dropout(self.merge(values.transpose(0, 1).reshape(batch, count, width)))
