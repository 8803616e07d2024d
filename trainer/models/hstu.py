"""HSTU (Zhai et al. 2024): pointwise attention without a softmax, gated by the event itself."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, silu

from jagline.configs.model import ModelConfig
from jagline.trainer.models.attention import head_count
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.inputs import Events
from jagline.trainer.models.retriever import EventInput, RetrievalShapes, Retriever

_GAP_BUCKETS = 32  # one for an unknown gap, and then one for each doubling of the seconds


class HSTULayer(nn.Module):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__()
        dim = shapes.dim
        self.heads = head_count(config.replace(width=dim))
        self.max_length = shapes.max_length
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.SiLU())
        self.distance_bias = nn.Parameter(torch.zeros(shapes.max_length))
        self.time_bias = nn.Parameter(torch.zeros(_GAP_BUCKETS, 1)) if shapes.timed else None
        self.norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(config.dropout)
        self.merge = nn.Linear(dim, dim)

    def forward(self, tokens: Tensor, groups: Groups, gaps: list[Tensor]) -> Tensor:
        """Applies the layer. With times, `gaps` has for each group the bucket of the time between any two events."""
        gates, projected = self.project(tokens).tensor_split([tokens.shape[1]], 1)
        attended = groups.attend_within(projected, self.heads, partial(self._attend, iter(gaps)))
        return tokens + self.merge(self.dropout(self.norm(attended) * gates))

    def _attend(self, gaps: Iterator[Tensor], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attends within one group. `attend_within` calls it for each group in turn, and so it takes the next gaps."""
        positions = torch.arange(queries.shape[2], device=queries.device)
        distances = positions[:, None] - positions
        bias = self.distance_bias[distances.clamp(min=0)]
        if self.time_bias is not None:
            bias = bias + embedding(next(gaps), self.time_bias)[:, None, :, :, 0]
        weights = silu(queries @ keys.transpose(2, 3) + bias)
        is_causal = distances >= 0
        return (weights * (is_causal / self.max_length)).to(values.dtype) @ values


class HSTU(Retriever):
    def __init__(self, shapes: RetrievalShapes, config: ModelConfig) -> None:
        super().__init__(shapes, config)
        self.input = EventInput(shapes, config)
        self.blocks = nn.ModuleList(HSTULayer(shapes, config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(shapes.dim)
        self.pauses = nn.Embedding(_GAP_BUCKETS, shapes.dim) if shapes.timed else None
        if self.pauses is not None:
            nn.init.zeros_(self.pauses.weight)

    def read(self, history: Events, users: Tensor | None) -> Tensor:
        tokens = self.input(history, users)
        groups = Groups(history, self_attention=True, causal=True)
        gaps = []
        if self.pauses is not None:
            seconds = history.numbers[:, -1]
            gaps = [_buckets(group - group.transpose(1, 2)) for group in groups.pad(seconds[:, None])]
            # The bias only weighs events against each other, so a token is also told the pause before it.
            # A row's first event has none, and gets the bucket of an unknown gap.
            pause_buckets = _buckets(seconds.roll(1) - seconds) * (history.positions > 0)
            tokens = tokens + self.pauses(pause_buckets)
        for block in self.blocks:
            tokens = block(tokens, groups, gaps)
        return self.norm(tokens)


def _buckets(gaps: Tensor) -> Tensor:
    """Returns the bucket of each gap in seconds. An unknown gap is NaN, and gets bucket 0."""
    return (gaps.abs().add(1).log2() + 1).nan_to_num(0).long().clamp(max=_GAP_BUCKETS - 1)
