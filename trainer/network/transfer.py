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

Names = list[Any]  # of the places along an axis


@dataclass
class HeadInputs:
    layout: Layout
    shapes: Shapes

    @property
    def dense(self) -> Names:
        return [(column, place) for column, width in self.layout.dense.items() for place in range(width)]

    def axis(self, head: nn.Module, per_field: int, per_dense: int) -> Names | None:
        """What an axis starts with, if it grows by this much with each field and each dense value."""
        fields = list[Any](self.shapes.fields)
        dense = self.dense
        dim = self.shapes.dim
        pooled = next((module for module in head.modules() if isinstance(module, Pooled)), None)
        for means, spec in zip(pooled.windows if pooled else (), self.layout.sequences, strict=False):
            windows = range(cast(WindowMeans, means).count)
            fields += [(spec.name, window, column) for window in windows for column in spec.id_columns]
            numbers = [*spec.number_columns, *[None] * spec.timed]
            dense += [*((spec.name, window, column) for window in windows for column in numbers), spec.name]
        if per_field in (0, 1, dim) and per_dense in (0, 1):
            return [(0, field, place) for field in fields for place in range(per_field)] + dense * per_dense
        vectors = [None] * bool(dense) + fields
        if (per_field, per_dense) == (len(vectors), 0):  # DLRM's dense vector, and then the pairs
            return [*range(dim), *combinations(vectors, 2)]
        return None

    def random(self, other: "HeadInputs") -> Inputs:
        """Inputs that depend on each one's name alone, and are zero where `other` lacks it."""

        def drawn(names: Names, known: Names, *shape: int) -> Tensor:
            values = torch.zeros(shape[0], len(names), *shape[1:])
            shared = set(known)
            for place, name in enumerate(names):
                if name in shared:
                    values[:, place] = torch.randn(shape, generator=torch.Generator().manual_seed(hash(name))) / 8
            return values

        sequences = []
        others = {spec.name: spec for spec in other.layout.sequences}
        for spec in self.layout.sequences:
            twin = others.get(spec.name, spec)
            length = min(_TRIED_EVENTS, spec.max_length) * (spec.name in others)
            lengths = torch.full((_TRIED_ROWS,), length)
            places = torch.arange(_TRIED_ROWS * length)
            embeddings = drawn([*spec.id_columns], [*twin.id_columns], len(places), self.shapes.dim)
            numbers = drawn([*spec.number_columns], [*twin.number_columns], len(places))
            rows = places // max(length, 1)
            positions = places % max(length, 1)
            sequences.append(Events(embeddings, numbers, places % 8, lengths, rows, positions, lengths.numpy()))
        fields = drawn([*self.shapes.fields], [*other.shapes.fields], _TRIED_ROWS, self.shapes.dim)
        return Inputs(fields, drawn(self.dense, other.dense, _TRIED_ROWS), sequences)


@torch.no_grad()
def transferred(
    trained: nn.Module, old: HeadInputs, new: HeadInputs, config: ModelConfig
) -> Mapping[str, Tensor] | None:
    """The state of a head for `new`, in which new inputs start with no weight. None if there is no such state."""
    head = build_head(new.shapes, config)
    stored = trained.state_dict()
    shapes = old.shapes
    wider = [replace(shapes, fields=(*shapes.fields, "")), replace(shapes, dense=shapes.dense + 1)]
    probes = [{name: own.shape for name, own in build_head(one, config).state_dict().items()} for one in wider]
    for name, target in head.state_dict().items():
        if (source := stored.get(name)) is None:
            continue
        places = []
        for axis, (before, after) in enumerate(zip(source.shape, target.shape, strict=True)):
            growth = [probe.get(name, source.shape)[axis] - before for probe in probes]
            names = [old.axis(trained, *growth), new.axis(head, *growth)]
            if names[0] is None or names[1] is None:
                return None
            # Whatever follows the inputs stays in order. Tasks are only ever added at the end.
            index = {own: place for place, own in enumerate(names[0])}
            pairs = [(index[own], place) for place, own in enumerate(names[1]) if own in index]
            pairs += zip(range(len(names[0]), before), range(len(names[1]), after), strict=False)
            if len(names[0]) > before or len(names[1]) > after:
                return None
            if any(growth) and axis == target.dim() - 1 > 0:
                target.zero_()
            places.append(torch.tensor(pairs, dtype=torch.long).view(-1, 2))
        taken, put = (
            torch.meshgrid(*(own[:, side] for own in places), indexing="ij") if places else () for side in (0, 1)
        )
        target[put] = source[taken]
    expected = trained.eval()(old.random(new))
    found = head.eval()(new.random(old))
    expected, found = (outputs.reshape(_TRIED_ROWS, -1)[:, : shapes.outputs] for outputs in (expected, found))
    return head.state_dict() if torch.allclose(found, expected, _TOLERANCE, _TOLERANCE) else None
