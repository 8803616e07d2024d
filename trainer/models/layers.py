"""The layers that most heads share: an MLP, and sequences pooled into fields."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Events, Inputs, SequenceShape, Shapes

_TYPICAL_LOG_BUCKET = 2.0  # subtracted, to centre the log of a time bucket near 0


class MLP(nn.Sequential):
    outputs: int  # the width of the result


def mlp(inputs: int, config: ModelConfig, hidden: Sequence[int] | None = None) -> MLP:
    """Builds an MLP of linear layers and ReLUs, with batch normalisation and dropout if `config` asks for them.

    Args:
        inputs: The width of its input.
        config: The `model` section of the config.
        hidden: The widths of its layers. By default they are `config.hidden`.

    Returns:
        An `nn.Sequential` whose attribute `outputs` is the width of its result. It has no output layer.

    Example:
        ```python
        from torch import nn

        from jagline.configs import ModelConfig
        from jagline.trainer.models import mlp

        deep = mlp(35, ModelConfig(dropout=0.1), [64, 32])
        head = nn.Sequential(deep, nn.Linear(deep.outputs, 1))
        ```
    """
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
    """Puts `[n, fields, dim]` and `[n, dense]` side by side, as `[n, fields * dim + dense]`."""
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
    """Turns every sequence into more fields and dense values, for a head that reads no events. It has no parameters.

    Each column adds its mean over all events, and over the newest N for each N in `config.windows`. If the order is
    unknown, it adds those over the oldest N too. Event times add the same means of their log bucket, and each sequence
    adds its log length.

    Args:
        shapes: The sizes of the head's inputs.
        config: The `model` section of the config.

    Attributes:
        fields: The number of fields in the result.
        dense: The number of dense values in the result.
        width: The width of both together, when flattened.

    Example:
        ```python
        import torch

        from jagline.configs import ModelConfig
        from jagline.trainer.models import Inputs, Pooled, Shapes

        pooled = Pooled(Shapes(("user", "item"), dim=16, dense=3, sequences=(), tasks=("click",)), ModelConfig())
        fields, dense = pooled(Inputs(torch.randn(8, 2, 16), torch.randn(8, 3), []))
        assert torch.cat([fields.flatten(1), dense], 1).shape == (8, pooled.width)
        ```
    """

    def __init__(self, shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        windows = [WindowMeans(sequence, config.windows) for sequence in shapes.sequences]
        self.windows = nn.ModuleList(windows)
        self.fields = len(shapes.fields)
        self.dense = shapes.dense
        for means, sequence in zip(windows, shapes.sequences, strict=True):
            numbers = sequence.numbers + 1 if sequence.timed else sequence.numbers
            self.fields += means.count * len(sequence.columns)
            self.dense += means.count * numbers + 1  # the last is the log length
        self.width = self.fields * shapes.dim + self.dense

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns the fields `[batch, fields, dim]` and the dense values `[batch, dense]`."""
        if not inputs.sequences:
            return inputs.fields, inputs.dense
        fields = [inputs.fields] if inputs.fields.shape[1] else []
        dense = [inputs.dense] if inputs.dense.shape[1] else []
        for means, events in zip(self.windows, inputs.sequences, strict=True):
            more_fields, more_dense = means(events)
            fields += more_fields
            dense += more_dense
        all_fields = torch.cat(fields, 1) if fields else inputs.fields
        return all_fields, torch.cat(dense, 1)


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
        ends = 2 if self.both_ends else 1
        self.count = len(sizes) * ends + 1  # the number of windows, which is also that of segments
        self.register_buffer("sizes", sizes, persistent=False)
        self.register_buffer("edges_passed", (torch.arange(self.widest + 1)[:, None] >= sizes).sum(1), persistent=False)

    def forward(self, events: Events) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the fields and the dense values that the sequence adds, each as a list of tensors to concatenate."""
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
        """Returns the segment of each position, which is the number of window edges before it."""
        segment = self.edges_passed[positions.clamp(0, self.widest)]
        if self.both_ends:
            segment = segment + len(self.sizes) - self.edges_passed[(lengths - 1 - positions).clamp(0, self.widest)]
        return segment

    def _weights(self, lengths: Tensor) -> Tensor:
        """Returns `[batch, windows, segments]`: one over the window's size for the segments inside it, and else 0."""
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
    """Returns each row's log length as `[batch, 1]`, scaled to stay near 1 for up to thousands of events."""
    return events.lengths[:, None].float().log1p() / 4


def context(inputs: Inputs) -> Tensor:
    """Returns `[batch, context_width]`: all that is known of a row without reading its events."""
    return torch.cat([flatten(inputs.fields, inputs.dense), *map(log_length, inputs.sequences)], 1)


def context_width(shapes: Shapes) -> int:
    return len(shapes.fields) * shapes.dim + shapes.dense + len(shapes.sequences)


def tower(inputs: int, config: ModelConfig, hidden: Sequence[int] | None = None, outputs: int = 1) -> nn.Sequential:
    """Builds an MLP with a linear output layer on top."""
    layers = mlp(inputs, config, hidden)
    return nn.Sequential(layers, nn.Linear(layers.outputs, outputs))
