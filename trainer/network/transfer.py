"""Carries a head's weights over to one with other inputs or more tasks, so that it scores as it did.

Nothing here knows a head's code. It is built again with one more field, dense value or task, which shows what each axis
of each weight follows. The result is tried on random inputs, so a head that is laid out otherwise is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, cast

import torch
from torch import Tensor, nn

from jagline.configs.layout import Layout
from jagline.configs.model import ModelConfig
from jagline.trainer.models.inputs import Events, Inputs, Shapes
from jagline.trainer.models.layers import Pooled, WindowMeans
from jagline.trainer.models.registry import build_head

_TRIED_ROWS = 8
_TRIED_EVENTS = 2
_TOLERANCE = 1e-3

Names = list[Any]  # a hashable name for each position along an axis


@dataclass
class HeadInputs:
    """The inputs of a head, by name."""

    layout: Layout
    shapes: Shapes

    @property
    def dense(self) -> Names:
        return [(column, index) for column, width in self.layout.dense.items() for index in range(width)]

    def axis(self, head: nn.Module, per_field: int, per_dense: int) -> Names | None:
        """Returns the names at the start of a weight's axis, or None if its layout is unknown.

        The axis grows by `per_field` with each field, and by `per_dense` with each dense value.
        """
        fields = list[Any](self.shapes.fields)
        dense = self.dense
        dim = self.shapes.dim
        pooled = next((module for module in head.modules() if isinstance(module, Pooled)), None)
        for means, spec in zip(pooled.windows if pooled else (), self.layout.sequences, strict=False):
            windows = range(cast(WindowMeans, means).count)
            fields += [(spec.name, window, column) for window in windows for column in spec.id_columns]
            numbers = [*spec.number_columns, None] if spec.timed else spec.number_columns
            dense += [*((spec.name, window, column) for window in windows for column in numbers), spec.name]
        if per_field in (0, 1, dim) and per_dense in (0, 1):
            names = [(0, field, index) for field in fields for index in range(per_field)]
            return names + dense if per_dense else names
        vectors = [None, *fields] if dense else fields
        if (per_field, per_dense) == (len(vectors), 0):  # DLRM has its dense vector, and then each pair of vectors.
            return [*range(dim), *combinations(vectors, 2)]
        return None

    def random(self, other: "HeadInputs") -> Inputs:
        """Returns random inputs that depend only on each one's name, and are zero where `other` lacks that input."""

        def drawn(names: Names, known: Names, *shape: int) -> Tensor:
            values = torch.zeros(shape[0], len(names), *shape[1:])
            shared = set(known)
            for index, name in enumerate(names):
                if name in shared:
                    values[:, index] = torch.randn(shape, generator=torch.Generator().manual_seed(hash(name))) / 8
            return values

        sequences = []
        others = {spec.name: spec for spec in other.layout.sequences}
        for spec in self.layout.sequences:
            twin = others.get(spec.name, spec)
            length = min(_TRIED_EVENTS, spec.max_length) if spec.name in others else 0
            lengths = torch.full((_TRIED_ROWS,), length)
            events = torch.arange(_TRIED_ROWS * length)
            embeddings = drawn([*spec.id_columns], [*twin.id_columns], len(events), self.shapes.dim)
            numbers = drawn([*spec.number_columns], [*twin.number_columns], len(events))
            rows = events // max(length, 1)
            positions = events % max(length, 1)
            sequences.append(Events(embeddings, numbers, events % 8, lengths, rows, positions, lengths.numpy()))
        fields = drawn([*self.shapes.fields], [*other.shapes.fields], _TRIED_ROWS, self.shapes.dim)
        return Inputs(fields, drawn(self.dense, other.dense, _TRIED_ROWS), sequences)


@torch.no_grad()
def transferred(
    trained: nn.Module, old: HeadInputs, new: HeadInputs, config: ModelConfig
) -> Mapping[str, Tensor] | None:
    """Returns the state of a head for `new` that scores as `trained` does, or None if there is no such state.

    New inputs start with a weight of zero.
    """
    head = build_head(new.shapes, config)
    stored = trained.state_dict()
    with_more_fields = _weight_shapes(replace(old.shapes, fields=(*old.shapes.fields, "")), config)
    with_more_dense = _weight_shapes(replace(old.shapes, dense=old.shapes.dense + 1), config)
    for name, target in head.state_dict().items():
        source = stored.get(name)
        if source is None:
            continue
        pairs_by_axis = []
        for axis, (old_size, new_size) in enumerate(zip(source.shape, target.shape, strict=True)):
            per_field = with_more_fields.get(name, source.shape)[axis] - old_size
            per_dense = with_more_dense.get(name, source.shape)[axis] - old_size
            old_names = old.axis(trained, per_field, per_dense)
            new_names = new.axis(head, per_field, per_dense)
            if old_names is None or new_names is None or len(old_names) > old_size or len(new_names) > new_size:
                return None
            is_input_axis = axis > 0 and axis == target.dim() - 1
            if (per_field or per_dense) and is_input_axis:
                target.zero_()
            pairs_by_axis.append(_matching_positions(old_names, old_size, new_names, new_size))
        old_index = _grid([pairs[:, 0] for pairs in pairs_by_axis])
        new_index = _grid([pairs[:, 1] for pairs in pairs_by_axis])
        target[new_index] = source[old_index]
    old_outputs = old.shapes.outputs
    expected = trained.eval()(old.random(new)).reshape(_TRIED_ROWS, -1)[:, :old_outputs]
    actual = head.eval()(new.random(old)).reshape(_TRIED_ROWS, -1)[:, :old_outputs]
    return head.state_dict() if torch.allclose(actual, expected, _TOLERANCE, _TOLERANCE) else None


def _weight_shapes(shapes: Shapes, config: ModelConfig) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in build_head(shapes, config).state_dict().items()}


def _matching_positions(old_names: Names, old_size: int, new_names: Names, new_size: int) -> Tensor:
    """Returns [pairs, 2] with the old and the new position of everything that is on both axes."""
    old_positions = {name: position for position, name in enumerate(old_names)}
    pairs = [(old_positions[name], position) for position, name in enumerate(new_names) if name in old_positions]
    # Whatever follows the named inputs stays in order. Tasks are only ever added at the end.
    pairs += zip(range(len(old_names), old_size), range(len(new_names), new_size), strict=False)
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2)


def _grid(positions: list[Tensor]) -> tuple[Tensor, ...]:
    """Returns an index that selects these positions on each axis. It is empty for a scalar."""
    return torch.meshgrid(*positions, indexing="ij") if positions else ()
