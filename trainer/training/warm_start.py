"""Loads a parent's weights into a model that may have other features, more IDs and more tasks."""

import torch
from torch import Tensor

from jagline.batches.encode.vocabulary import OOV_ROW
from jagline.batches.events.encoder import encoder_of
from jagline.batches.features.encoder import Encoder
from jagline.configs.common.errors import UserError
from jagline.embeddings.checkpoint.shard import Shard
from jagline.embeddings.checkpoint.state import StoredPiece, StoredTables
from jagline.trainer.engine import Engine
from jagline.trainer.models.registry import build_head
from jagline.trainer.network.embedder import shapes_of
from jagline.trainer.network.transfer import HeadInputs, transferred
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.runs.resume import as_stored
from jagline.trainer.runs.warm_start import misfit_weights
from jagline.trainer.tasks.registry import Tasks

_HEAD = "model/head."
_NEW_ROWS = -1  # in place of a piece's number


def load_parent(engine: Engine, base: Checkpoint, calibration: bool) -> None:
    """Afterwards the model scores as the parent did. Without `calibration`, it leaves out the parent's."""
    parent = encoder_of(as_stored(base.config), base.statistics)
    try:
        engine.load(_Parent(engine, parent, base), dense_optimizer=False, calibration=calibration)
    except _MisfitError as error:
        raise misfit_weights(engine.config, base, error.inputs_too) from None


class _MisfitError(Exception):
    def __init__(self, inputs_too: bool) -> None:
        self.inputs_too = inputs_too


class _Parent(StoredTables):
    """The parent's state as this model needs it. An ID that is new to a vocabulary starts from the row that it read."""

    def __init__(self, engine: Engine, parent: Encoder, base: Checkpoint) -> None:
        super().__init__(base.rank_folders)
        self._engine, self._parent = engine, parent
        before, after = parent.statistics.vocabulary_rows(), engine.encoder.statistics.vocabulary_rows()
        self.pieces += [
            StoredPiece(piece.table, range(before[piece.table], after[piece.table]), piece.columns, _NEW_ROWS, place)
            for place, piece in enumerate(self.pieces)
            if OOV_ROW in piece.rows and before.get(piece.table, 1 << 62) < after.get(piece.table, 0)
        ]

    def read(self, piece: StoredPiece) -> Shard:
        if piece.folder != _NEW_ROWS:
            return super().read(piece)
        unseen = super().read(self.pieces[piece.number]).tensors["weight"][OOV_ROW]
        return Shard(piece.table, piece.rows.start, piece.columns.start, {"weight": unseen.expand(len(piece.rows), -1)})

    def others(self) -> dict[str, Tensor]:
        stored, state = super().others(), self._engine.dense.state_dict(prefix="model/")
        head = {name.removeprefix(_HEAD): tensor for name, tensor in stored.items() if name.startswith(_HEAD)}
        head = {_HEAD + name: tensor for name, tensor in self._adapted(head).items()}
        if _shapes(head) != _shapes({name: tensor for name, tensor in state.items() if name.startswith(_HEAD)}):
            raise _MisfitError(self._engine.config.events.enabled)
        for name in state.keys() & stored.keys() - head.keys():  # the projections, and each task's calibration
            state[name] = torch.cat([stored[name], state[name][len(stored[name]) :].cpu()])
        return state | head

    def _adapted(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        config = self._engine.config
        encoders = self._parent, self._engine.encoder
        if config.events.enabled:
            if len({(own.layout.fields, *own.layout.dense.items()) for own in encoders}) > 1:
                raise _MisfitError(True)
            return stored
        old, new = (HeadInputs(own.layout, shapes_of(own.layout, Tasks(own.config))) for own in encoders)
        if len({_names(old), _names(new)}) == 1:
            return stored
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.train.seed)  # every rank must make the same new weights
            try:
                trained = build_head(old.shapes, config.model)
            except UserError:  # its keys name one of the new inputs
                raise _MisfitError(False) from None
            if _shapes(trained.state_dict()) != _shapes(stored):
                raise _MisfitError(False)
            trained.load_state_dict(stored)
            if (state := transferred(trained, old, new, config.model)) is None:
                raise _MisfitError(True)
        return dict(state)


def _shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items()}


def _names(inputs: HeadInputs) -> tuple[object, ...]:
    sequences = tuple((spec.name, spec.id_columns, spec.number_columns) for spec in inputs.layout.sequences)
    return inputs.shapes.fields, tuple(inputs.dense), sequences, inputs.shapes.tasks
