"""From looked-up rows to a head's outputs. No torchrec here: a bundle runs the same modules."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.configs.common.errors import UserError
from jagline.configs.layout import Collection, Layout
from jagline.configs.run import RunConfig
from jagline.embeddings.expanding import expand
from jagline.trainer.models.inputs import Events, Inputs, SequenceShape, Shapes
from jagline.trainer.models.registry import build_head, ignored_keys
from jagline.trainer.models.retriever import RetrievalShapes
from jagline.trainer.network.calibration import Calibration
from jagline.trainer.tasks.registry import Tasks

_SCORED_ROWS = 4096
_SCORED_VALUES = 1 << 22


def scoring_rows(layout: Layout) -> int:
    """How many rows one rank scores at a time, unless the training batch is larger."""
    if layout.sequences:  # memory grows with the events, and the training batch is the one size known to fit
        return 64
    return min(max(_SCORED_VALUES // max(len(layout.fields) * layout.dim + layout.dense_width, 1), 64), _SCORED_ROWS)


def shapes_of(layout: Layout, tasks: Tasks) -> Shapes:
    candidates = {field.table: place for place, field in reversed(list(enumerate(layout.fields)))}
    sequences = tuple(
        SequenceShape(
            spec.name,
            spec.id_columns,
            tuple(candidates.get(table) for table in spec.tables),
            len(spec.number_columns),
            spec.max_length,
            spec.timed,
            spec.ordered,
        )
        for spec in layout.sequences
    )
    names = tuple(field.name for field in layout.fields)
    binary = [task.score_kind == "probability" for task in tasks]
    return Shapes(names, layout.dim, layout.dense_width, sequences, tasks.names, tasks.widths, tuple(binary))


class Embedder(nn.Module):
    """Arranges the lookups of `collections` as `Inputs`. Its parameters do not depend on how tables are grouped."""

    def __init__(self, layout: Layout, collections: Sequence[Collection]) -> None:
        super().__init__()
        self._layout = layout
        self._kinds = [collection.kind for collection in collections]
        pooled = {field.name for collection in collections for field in collection.fields}
        self._singles, self._bags = (
            [field.name for field in fields if field.name not in pooled]
            for fields in (layout.one_hot, layout.multi_hot)
        )
        self._orders: dict[tuple[str, ...], Tensor | None] = {}
        other_dims = sorted({table.dim for table in layout.tables.values()} - {layout.dim})
        self.projections = nn.ModuleDict({str(dim): nn.Linear(dim, layout.dim, bias=False) for dim in other_dims})

    def forward(
        self,
        lookups: Sequence[Tensor],
        arrays: Mapping[str, Tensor],
        pooled_fields: Sequence[str] = (),
        host_lengths: Sequence[np.ndarray] | None = None,
    ) -> Inputs:
        """`lookups` has a tensor per collection, and `arrays` is the rest of what `Collator` made."""
        dense = arrays["dense"]
        dim = self._layout.dim
        pieces: list[Tensor] = []
        distinct: list[Tensor] = []
        for kind, rows in zip(self._kinds, lookups, strict=True):
            (pieces if kind == "pooled" else distinct).append(
                rows if rows.shape[-1] == dim else self.projections[str(rows.shape[-1])](rows)
            )
        if distinct or self._layout.sequences:
            rows = torch.cat([dense.new_zeros(1, dim), *distinct])  # row 0 stands for a missing ID
        if self._singles:
            pieces.append(expand(rows, arrays["one_hot_inverse"]))
        if self._bags:
            pieces.append(self._pool(rows, arrays).view(len(self._bags), dense.shape[0], dim).transpose(0, 1))
        fields = (
            pieces[0]
            if len(pieces) == 1
            else torch.cat(pieces, 1)
            if pieces
            else dense.new_zeros(dense.shape[0], 0, dim)
        )
        if (order := self._order((*pooled_fields, *self._singles, *self._bags), dense.device)) is not None:
            fields = fields.index_select(1, order)
        numbers = range(len(self._layout.sequences))
        return Inputs(
            fields.contiguous(),
            dense,
            [_events(rows, arrays, n, host_lengths[n] if host_lengths else None) for n in numbers],
        )

    def _pool(self, rows: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        places = arrays["multi_hot_inverse"]
        offsets = arrays["multi_hot_offsets"]
        weights = arrays["multi_hot_weights"]
        return F.embedding_bag(places, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)

    def _order(self, names: tuple[str, ...], device: torch.device) -> Tensor | None:
        """From the order of the lookups, which follows the sharding plan, to the layout's."""
        if names not in self._orders:
            places = {name: place for place, name in enumerate(names)}
            order = [places[field.name] for field in self._layout.fields]
            self._orders[names] = None if order == sorted(order) else torch.tensor(order, device=device)
        return self._orders[names]


def _events(rows: Tensor, arrays: Mapping[str, Tensor], number: int, host_lengths: np.ndarray | None) -> Events:
    places, lengths, numbers, buckets = (
        arrays[f"sequence_{number}_{part}"] for part in ("inverse", "lengths", "numbers", "time_buckets")
    )
    owners = torch.repeat_interleave(lengths, output_size=places.shape[0])
    positions = torch.arange(places.shape[0], device=rows.device) - (lengths.cumsum(0) - lengths)[owners]
    return Events(expand(rows, places), numbers, buckets.long(), lengths, owners, positions, host_lengths)


class DenseModel(nn.Module):
    """Everything that a run learns besides its tables."""

    def __init__(
        self,
        layout: Layout,
        collections: Sequence[Collection],
        config: RunConfig,
        shapes: RetrievalShapes | None = None,
    ) -> None:
        super().__init__()
        self.embedder = Embedder(layout, collections)
        self.tasks = Tasks(config)
        self.calibration = Calibration(self.tasks, bool(config.train.calibrate))
        read: set[str] = set()
        self.head = build_head(shapes or shapes_of(layout, self.tasks), config.model, read)
        self.ignored_keys = ignored_keys(config.model, read)

    def load(self, tensors: Mapping[str, Tensor], calibration: bool = True) -> None:
        """Takes the tensors named `model/...`. Without `calibration`, the model keeps the one that it has."""
        state = {name.removeprefix("model/"): tensor for name, tensor in tensors.items() if name.startswith("model/")}
        if not calibration:
            state = {name: tensor for name, tensor in state.items() if not name.startswith("calibration.")}
            state |= self.calibration.state_dict(prefix="calibration.")
        try:
            self.load_state_dict(state)
        except RuntimeError as error:
            raise UserError(
                f"The stored weights do not fit the model as it is now: {' '.join(str(error).split()[:60])}"
            ) from None
