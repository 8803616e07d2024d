"""Turns looked-up rows into a head's inputs. This module does not import torchrec, since bundles run it too."""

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
    """Returns how many rows one rank scores at a time, unless the training batch is larger."""
    if layout.sequences:  # Memory grows with the events, and only the training batch is known to fit.
        return 64
    return min(max(_SCORED_VALUES // max(len(layout.fields) * layout.dim + layout.dense_width, 1), 64), _SCORED_ROWS)


def shapes_of(layout: Layout, tasks: Tasks) -> Shapes:
    """Returns the shapes of the inputs and outputs, from which a head is built."""
    # For each table, this is the first field that reads it, which is the candidate of a sequence that shares it.
    candidates = {field.table: index for index, field in reversed(list(enumerate(layout.fields)))}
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
        # These fields come as the rows of distinct IDs, so they are expanded or pooled here.
        self._one_hot = [field.name for field in layout.one_hot if field.name not in pooled]
        self._multi_hot = [field.name for field in layout.multi_hot if field.name not in pooled]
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
        """Returns the head's inputs.

        Args:
            lookups: A tensor for each collection: pooled fields, or the rows of distinct IDs.
            arrays: The other arrays that `Collator` has made.
            pooled_fields: The names of the pooled fields, in the order of the lookups.
            host_lengths: Each sequence's lengths on the host, which spare a head a wait for the device.
        """
        dense = arrays["dense"]
        dim = self._layout.dim
        batch_size = dense.shape[0]
        pieces: list[Tensor] = []
        distinct: list[Tensor] = []
        for kind, lookup in zip(self._kinds, lookups, strict=True):
            if lookup.shape[-1] != dim:
                lookup = self.projections[str(lookup.shape[-1])](lookup)
            if kind == "pooled":
                pieces.append(lookup)
            else:
                distinct.append(lookup)
        if distinct or self._layout.sequences:
            rows = torch.cat([dense.new_zeros(1, dim), *distinct])  # Row 0 stands for a missing ID.
        if self._one_hot:
            pieces.append(expand(rows, arrays["one_hot_inverse"]))
        if self._multi_hot:
            pieces.append(self._pool(rows, arrays).view(len(self._multi_hot), batch_size, dim).transpose(0, 1))
        if not pieces:
            pieces.append(dense.new_zeros(batch_size, 0, dim))
        fields = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        order = self._order((*pooled_fields, *self._one_hot, *self._multi_hot), dense.device)
        if order is not None:
            fields = fields.index_select(1, order)
        sequences = [
            _events(rows, arrays, number, host_lengths[number] if host_lengths else None)
            for number in range(len(self._layout.sequences))
        ]
        return Inputs(fields.contiguous(), dense, sequences)

    def _pool(self, rows: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        inverse = arrays["multi_hot_inverse"]
        offsets = arrays["multi_hot_offsets"]
        weights = arrays["multi_hot_weights"]
        return F.embedding_bag(inverse, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)

    def _order(self, names: tuple[str, ...], device: torch.device) -> Tensor | None:
        """Returns the permutation from the plan's order of the fields to the layout's, or None if they are the same."""
        if names not in self._orders:
            indices = {name: index for index, name in enumerate(names)}
            order = [indices[field.name] for field in self._layout.fields]
            self._orders[names] = None if order == sorted(order) else torch.tensor(order, device=device)
        return self._orders[names]


def _events(rows: Tensor, arrays: Mapping[str, Tensor], number: int, host_lengths: np.ndarray | None) -> Events:
    inverse = arrays[f"sequence_{number}_inverse"]
    lengths = arrays[f"sequence_{number}_lengths"]
    numbers = arrays[f"sequence_{number}_numbers"]
    buckets = arrays[f"sequence_{number}_time_buckets"]
    owners = torch.repeat_interleave(lengths, output_size=inverse.shape[0])
    positions = torch.arange(inverse.shape[0], device=rows.device) - (lengths.cumsum(0) - lengths)[owners]
    return Events(expand(rows, inverse), numbers, buckets.long(), lengths, owners, positions, host_lengths)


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
        read_keys: set[str] = set()
        self.head = build_head(shapes or shapes_of(layout, self.tasks), config.model, read_keys)
        self.ignored_keys = ignored_keys(config.model, read_keys)

    def load(self, tensors: Mapping[str, Tensor], calibration: bool = True) -> None:
        """Loads the tensors named `model/...`. If `calibration` is false, the model keeps its own."""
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
