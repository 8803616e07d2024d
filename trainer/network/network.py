"""Tables, head and loss as one module: the root that TorchRec traces, shards and pipelines."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from jagline.batches.events.encoder import EventEncoder
from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.training_batch import Position, TrainingBatch
from jagline.configs.common.errors import UserError
from jagline.embeddings.tables import Tables, collect
from jagline.trainer.models.inputs import Inputs
from jagline.trainer.models.registry import is_builtin
from jagline.trainer.network.embedder import DenseModel
from jagline.trainer.network.loss import Loss
from jagline.trainer.network.onednn import speed_up_linear_layers
from jagline.trainer.network.precision import autocast, keep_logits_in_fp32
from jagline.trainer.network.retrieval import RetrievalModel
from jagline.trainer.network.step_guard import StepGuard
from jagline.trainer.network.sync_batch_norm import convert_sync_batch_norm
from jagline.trainer.runtime.timing import Timers


class Network(nn.Module):
    """Looks a batch up in `tables`, and passes the pending lookups to `scorer`."""

    def __init__(
        self,
        encoder: Encoder,
        scorer: "type[Scorer]",
        world_size: int,
        device: torch.device,
        timers: Timers,
        guard: StepGuard,
    ) -> None:
        super().__init__()
        self.tables = Tables(encoder.layout.collections(), world_size, device.type, encoder.config.embedding.cpu_update)
        self.scorer = scorer(encoder, world_size, timers, guard).to(device)
        train = encoder.config.train
        is_plain_fp32 = train.precision != "bf16" and not train.compile
        # A user's head may take second derivatives, which oneDNN's layers lack.
        if device.type == "cpu" and is_plain_fp32 and is_builtin(encoder.config.model.name):
            speed_up_linear_layers(self.scorer.dense.head, -(-train.batch_size // world_size))

    def forward(self, batch: TrainingBatch) -> Any:
        if not self.tables.sharded and isinstance(batch, torch.fx.Proxy):
            # The tracer skips the scorer only if it has a sharded sibling. Without one, there is nothing to trace.
            return None
        return self.scorer(self.tables(batch), batch)


class Scorer(nn.Module):
    """Runs the head and the loss, and returns the loss and the outputs of the real rows.

    It holds all code whose control flow depends on the data, since TorchRec's tracer does not look inside it.
    """

    def __init__(self, encoder: Encoder, world_size: int, timers: Timers, guard: StepGuard) -> None:
        super().__init__()
        config = encoder.config
        layout = encoder.layout
        self._collections = layout.collections()
        self._world_size = world_size
        self._timers = timers
        self._config = config
        self._guard = guard
        self.dense = self._dense_model(encoder)
        self.loss = Loss(self.dense.tasks, layout)
        self._head_is_builtin = is_builtin(config.model.name)
        self._has_penalty = hasattr(self.dense.head, "penalty")
        self._batch_norms = convert_sync_batch_norm(self.dense.head)
        if config.train.precision == "bf16":
            keep_logits_in_fp32(self.dense.head, {self.dense.tasks.width, *self.dense.tasks.widths})
        if config.train.compile:
            self.dense.head.compile(dynamic=True if layout.sequences else None)

    def forward(self, pending: list[Any], batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        position = batch.position
        with self._timers.measure("communication"):
            lookups, pooled_fields = collect(self._collections, pending)
        self._guard.protect(lookups)
        inputs = self.dense.embedder(lookups, batch.as_dict(), pooled_fields, position.sequence_lengths)
        if not self.training:
            return inputs.dense.new_zeros(()), self._score(inputs, batch)
        # Gradients are averaged over the ranks, so this makes them those of the mean over all real rows.
        loss, outputs = self._loss(inputs, batch, self._world_size / position.global_rows)
        if not (self._head_is_builtin and self._uses_every_weight(position)):
            # A head may skip a weight or an input on one rank only, and the others would wait for its gradient.
            loss = loss + 0 * sum(part.flatten()[:1].sum() for part in (*self.dense.parameters(), *lookups))
        if self._has_penalty:
            head: Any = self.dense.head
            loss = loss + head.penalty()
        with self._timers.measure("communication"):
            self._guard.post(loss)
        return loss, outputs.detach()

    def _dense_model(self, encoder: Any) -> DenseModel:
        return DenseModel(encoder.layout, self._collections, encoder.config)

    def _score(self, inputs: Inputs, batch: TrainingBatch) -> Tensor:
        logits, _ = self._logits(inputs, batch.position)
        return self.dense.calibration(logits[: batch.position.rows])

    def _loss(self, inputs: Inputs, batch: TrainingBatch, factor: float) -> tuple[Tensor, Tensor]:
        logits, inputs = self._logits(inputs, batch.position)
        rows = logits.shape[0]
        labels = _first_rows(rows, batch.labels)
        weights = _first_rows(rows, batch.weights)
        requests = _first_rows(rows, batch.groups)
        return self.loss(logits, labels, weights, inputs, factor, requests), _first_rows(batch.position.rows, logits)

    def _uses_every_weight(self, position: Position) -> bool:
        return True

    def _logits(self, inputs: Inputs, position: Position) -> tuple[Tensor, Inputs]:
        """Returns the logits, and the inputs that the head has seen.

        Padding is cut off, except for one row on a rank that has nothing else and must keep in step with the others.
        """
        rows = max(position.rows, 1)
        if rows < inputs.dense.shape[0]:
            inputs = _first_input_rows(inputs, rows)
        with self._running_head(inputs, position):
            return self._checked(self.dense.head(inputs), rows).float(), inputs

    def _running_head(self, inputs: Inputs, position: Position) -> AbstractContextManager[Any]:
        for layer in self._batch_norms:
            layer.rows_are_real = position.rows > 0
        return autocast(self._config.train.precision, inputs.dense.device.type, self.training)

    def _checked(self, logits: Any, rows: int) -> Tensor:
        width = self.dense.tasks.width
        if isinstance(logits, Tensor) and logits.shape == (rows, width):
            return logits
        if isinstance(logits, Tensor) and logits.shape == (rows,) and width == 1:
            return logits[:, None]
        returned = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"model.name: {self._config.model.name} must return logits of shape [{rows}, {width}], not {returned}. "
            "`shapes.outputs` is their width."
        )


class RetrievalScorer(Scorer):
    """A scorer whose outputs are the users' vectors, or the items' for a batch that has no users."""

    dense: RetrievalModel

    def __init__(self, encoder: EventEncoder, world_size: int, timers: Timers, guard: StepGuard) -> None:
        super().__init__(encoder, world_size, timers, guard)
        self._targets_per_row = encoder.targets_per_row

    def _dense_model(self, encoder: EventEncoder) -> RetrievalModel:
        return RetrievalModel(encoder, self._collections)

    def _score(self, inputs: Inputs, batch: Any) -> Tensor:
        with self._running_head(inputs, batch.position):
            if batch.events is None:
                return self.dense.head.candidates(self.dense.item_vectors(inputs)).float()
            return self.dense.user_vectors(inputs, batch.as_dict(), batch.events)[: batch.position.rows].float()

    def _loss(self, inputs: Inputs, batch: Any, factor: float) -> tuple[Tensor, Tensor]:
        """Divides by the targets of an average step, and not of this one, so that every event counts the same."""
        with self._running_head(inputs, batch.position):
            scores = self.dense.sampled_scores(inputs, batch.as_dict(), batch.events)
        labels = scores.new_zeros(len(scores), 1)  # The target is always in column 0.
        weights = scores.new_ones(len(scores)) if batch.target_weights is None else batch.target_weights
        return self.loss(scores, labels, weights, inputs, factor / self._targets_per_row), scores[:0]

    def _uses_every_weight(self, position: Position) -> bool:
        return position.rows > 0


def _first_rows(rows: int, tensor: Any) -> Any:
    """Returns the tensor's first rows. Even a slice costs the host an operation, so it makes none without need."""
    return tensor if tensor is None or tensor.shape[0] == rows else tensor[:rows]


def _first_input_rows(inputs: Inputs, rows: int) -> Inputs:
    sequences = [
        replace(
            events,
            lengths=events.lengths[:rows],
            host_lengths=None if events.host_lengths is None else events.host_lengths[:rows],
        )
        for events in inputs.sequences
    ]
    return Inputs(inputs.fields[:rows], inputs.dense[:rows], sequences)
