"""The layers that most heads share: an MLP, and sequences pooled into fields."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Events, Inputs, SequenceShape, Shapes

_TYPICAL_LOG_BUCKET = 2.0


class MLP(nn.Sequential):
    outputs: int  # the width of the result


def mlp(inputs: int, config: ModelConfig, hidden: Sequence[int] | None = None) -> MLP:
    """Hidden layers of the widths `hidden` (`config.hidden` unless given). The result is `.outputs` wide."""
    layers = MLP()
    for width in config.hidden if hidden is None else hidden:
        layers.append(nn.Linear(inputs, width))
        if config.batch_norm:
            layers.append(nn.BatchNorm1d(width))
        layers.append(nn.ReLU(inplace=True))
        if config.dropout:
            layers.append(nn.Dropout(config.dropout))
        inputs = width
    layers.outputs = inputs
    return layers


def flatten(fields: Tensor, dense: Tensor) -> Tensor:
    """`[n, fields, dim]` and `[n, dense]` side by side."""
    if not fields.shape[1]:
        return dense
    return torch.cat([fields.flatten(1), dense], 1) if dense.shape[1] else fields.flatten(1)


def segment_sum(values: Tensor, segments: Tensor, count: int) -> Tensor:
    """Adds each row of `values` `[n, width]` to the one of `count` sums that `segments` `[n]` names."""
    sums = values.new_zeros(count, values.shape[1])
    if torch.compiler.is_exporting():
        # index_add becomes ONNX's ScatterND, which runtimes do not apply reliably to repeated indices.
        return sums.scatter_add(0, segments[:, None].expand_as(values), values)
    return sums.index_add_(0, segments, values)


class Pooled(nn.Module):
    """The inputs with every sequence turned into more fields and dense values. Has no parameters.

    Each column adds its mean over the newest `config.windows` events (and the oldest, if the order is unknown) and over
    all events. Event times add the same means of their log bucket, and each sequence its log length.
    `.fields` and `.dense` count the results, and `.width` is their size when flattened.
    """

    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        windows = [WindowMeans(sequence, config.windows) for sequence in shapes.sequences]
        pairs = list(zip(windows, shapes.sequences, strict=True))
        self.windows = nn.ModuleList(windows)
        self.fields = len(shapes.fields) + sum(means.count * len(sequence.columns) for means, sequence in pairs)
        self.dense = shapes.dense + sum(
            means.count * (sequence.numbers + sequence.timed) + 1 for means, sequence in pairs
        )
        self.width = self.fields * shapes.dim + self.dense

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if not inputs.sequences:
            return inputs.fields, inputs.dense
        fields = [inputs.fields] if inputs.fields.shape[1] else []
        dense = [inputs.dense] if inputs.dense.shape[1] else []
        for means, events in zip(self.windows, inputs.sequences, strict=True):
            more_fields, more_dense = means(events)
            fields += more_fields
            dense += more_dense
        return torch.cat(fields, 1) if fields else inputs.fields, torch.cat(dense, 1)


class WindowMeans(nn.Module):
    """The means of one sequence over its windows, in a single pass over the events.

    The windows' edges cut each row into disjoint segments. Those are summed once, and a window is a run of them.
    """

    sizes: Tensor
    edges_passed: Tensor

    def __init__(self, sequence: SequenceShape, windows: Sequence[int]) -> None:
        super().__init__()
        # A window that can hold the whole sequence would repeat the mean of all events.
        sizes = torch.tensor(sorted({size for size in windows if size < sequence.max_length}), dtype=torch.long)
        self.widest = max(sizes.tolist(), default=0)
        self.timed = sequence.timed
        self.both_ends = not sequence.ordered and len(sizes) > 0
        self.count = len(sizes) * (1 + self.both_ends) + 1  # of windows, and of segments too
        self.register_buffer("sizes", sizes, persistent=False)
        self.register_buffer("edges_passed", (torch.arange(self.widest + 1)[:, None] >= sizes).sum(1), persistent=False)

    def forward(self, events: Events) -> tuple[list[Tensor], list[Tensor]]:
        batch = events.lengths.shape[0]
        lengths = events.lengths.long()
        row_lengths = lengths[events.rows] if self.both_ends else lengths
        segments = events.rows.long() * self.count + self._segment(events.positions.long(), row_lengths)
        weights = self._weights(lengths[:, None])

        def means(values: Tensor) -> Tensor:
            sums = segment_sum(values, segments, batch * self.count)
            return weights.to(sums.dtype) @ sums.view(batch, self.count, values.shape[1])

        _, columns, dim = events.embeddings.shape
        fields = [means(events.embeddings.flatten(1)).view(batch, self.count * columns, dim)] if columns else []
        numbers = events.numbers
        if self.timed:
            numbers = torch.cat([numbers, events.time_buckets[:, None].float().log1p() - _TYPICAL_LOG_BUCKET], 1)
        dense = [means(numbers).flatten(1)] if numbers.shape[1] else []
        return fields, [*dense, log_length(events)]

    def _segment(self, positions: Tensor, lengths: Tensor) -> Tensor:
        segment = self.edges_passed[positions.clamp(0, self.widest)]
        if self.both_ends:
            segment = segment + len(self.sizes) - self.edges_passed[(lengths - 1 - positions).clamp(0, self.widest)]
        return segment

    def _weights(self, lengths: Tensor) -> Tensor:
        """`[batch, windows, segments]`: one over the window's size for the segments inside it."""
        sizes = torch.cat([torch.minimum(lengths, self.sizes), lengths], 1) if self.widest else lengths
        starts = torch.zeros_like(sizes)
        if self.both_ends:
            starts = torch.cat([starts, lengths - sizes[:, :-1]], 1)
            sizes = torch.cat([sizes, sizes[:, :-1]], 1)
        first = self._segment(starts, lengths)
        last = self._segment(starts + sizes - 1, lengths)
        segments = torch.arange(self.count, device=lengths.device)
        inside = (first[..., None] <= segments) & (segments <= last[..., None])
        return inside.float() / sizes.clamp(min=1)[..., None].float()


def log_length(events: Events) -> Tensor:
    """`[batch, 1]`, scaled to stay near 1 for histories of up to thousands of events."""
    return events.lengths[:, None].float().log1p() / 4


def context(inputs: Inputs) -> Tensor:
    """`[batch, context_width]`: all that is known of a row without reading its events."""
    return torch.cat([flatten(inputs.fields, inputs.dense), *map(log_length, inputs.sequences)], 1)


def context_width(shapes: Shapes) -> int:
    return len(shapes.fields) * shapes.dim + shapes.dense + len(shapes.sequences)


def tower(inputs: int, config: ModelConfig, hidden: Sequence[int] | None = None, outputs: int = 1) -> nn.Sequential:
    """An MLP with a linear output layer on top."""
    layers = mlp(inputs, config, hidden)
    return nn.Sequential(layers, nn.Linear(layers.outputs, outputs))
