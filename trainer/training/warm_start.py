"""Loads a parent's weights into a model that may have other features, more IDs and more tasks."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from jagline.batches.encode.vocabulary import OOV_ROW
from jagline.batches.features.encoder import Encoder
from jagline.embeddings.checkpoint.shard import Shard
from jagline.embeddings.checkpoint.state import StoredPiece, StoredTables
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.runs.warm_start import misfit_weights

if TYPE_CHECKING:
    from jagline.trainer.engine import Engine
    from jagline.trainer.workloads.base import Workload

_HEAD = "model/head."
_NEW_ROWS = -1  # the `folder` of a piece that is not stored


def load_parent(engine: "Engine", workload: "Workload", base: Checkpoint, calibration: bool) -> None:
    """Makes the Engine's model score as the parent did. Without `calibration`, the parent's is left out."""
    parent = workload.encoder(base.config, base.statistics)
    try:
        engine.load(_Parent(engine, workload, parent, base), dense_optimizer=False, calibration=calibration)
    except MisfitError as error:
        raise misfit_weights(engine.config, base, error.inputs_too) from None


class MisfitError(Exception):
    """The parent's head does not fit. With `inputs_too`, the cause may be a feature that is new or gone."""

    def __init__(self, inputs_too: bool) -> None:
        self.inputs_too = inputs_too


class _Parent(StoredTables):
    """The parent's state, adapted to this model. An ID that is new starts from the row for unseen IDs."""

    def __init__(self, engine: "Engine", workload: "Workload", parent: Encoder, base: Checkpoint) -> None:
        super().__init__(base.rank_folders)
        self._engine = engine
        self._workload = workload
        self._parent = parent
        before = parent.statistics.vocabulary_rows()
        after = engine.encoder.statistics.vocabulary_rows()
        new_rows = {table: range(before[table], after[table]) for table in before.keys() & after.keys()}
        # Each added piece refers, by its index, to the stored piece that holds the row for unseen IDs.
        self.pieces += [
            StoredPiece(piece.table, new_rows[piece.table], piece.columns, _NEW_ROWS, index)
            for index, piece in enumerate(self.pieces)
            if OOV_ROW in piece.rows and new_rows.get(piece.table)
        ]

    def read(self, piece: StoredPiece) -> Shard:
        if piece.folder != _NEW_ROWS:
            return super().read(piece)
        unseen = super().read(self.pieces[piece.number]).tensors["weight"][OOV_ROW]
        return Shard(piece.table, piece.rows.start, piece.columns.start, {"weight": unseen.expand(len(piece.rows), -1)})

    def others(self) -> dict[str, Tensor]:
        stored = super().others()
        state = self._engine.dense.state_dict(prefix="model/")
        head = {name.removeprefix(_HEAD): tensor for name, tensor in stored.items() if name.startswith(_HEAD)}
        head = self._workload.carried_head(head, self._parent, self._engine.encoder)
        head = {_HEAD + name: tensor for name, tensor in head.items()}
        new_head = {name: tensor for name, tensor in state.items() if name.startswith(_HEAD)}
        if weight_shapes(head) != weight_shapes(new_head):
            raise MisfitError(inputs_too=False)
        for name in state.keys() & stored.keys() - head.keys():  # the projections, and each task's calibration
            state[name] = torch.cat([stored[name], state[name][len(stored[name]) :].cpu()])
        return state | head


def weight_shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items()}
