"""Tables, head and loss as one module: the root that TorchRec traces, shards and pipelines."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from jagline.batches.loading.training_batch import TrainingBatch
from jagline.configs.common.errors import UserError
from jagline.configs.layout import Layout
from jagline.configs.run import RunConfig
from jagline.embeddings.tables import Tables, collect
from jagline.trainer.models.inputs import Inputs
from jagline.trainer.models.registry import is_builtin
from jagline.trainer.network.embedder import DenseModel
from jagline.trainer.network.loss import Loss
from jagline.trainer.network.step_guard import StepGuard
from jagline.trainer.network.sync_batch_norm import convert_sync_batch_norm
from jagline.trainer.runtime.timing import Timers


class Network(nn.Module):
    def __init__(
        self, config: RunConfig, layout: Layout, world_size: int, device: torch.device, timers: Timers, guard: StepGuard
    ) -> None:
        super().__init__()
        self.tables = Tables(layout.collections(), world_size, device.type, config.embedding.cpu_update)
        self.scorer = Scorer(config, layout, world_size, timers, guard).to(device)

    def forward(self, batch: TrainingBatch) -> Any:
        if not self.tables.sharded and isinstance(batch, torch.fx.Proxy):
            return None  # the tracer stops at the scorer only if it has a sharded sibling, and there is nothing to find
        return self.scorer(self.tables(batch), batch)


class Scorer(nn.Module):
    """All that depends on the data, hidden from the tracer. Returns the loss, and the outputs for the real rows."""

    def __init__(self, config: RunConfig, layout: Layout, world_size: int, timers: Timers, guard: StepGuard) -> None:
        super().__init__()
        self._collections, self._world_size, self._timers = layout.collections(), world_size, timers
        self._config, self._guard = config, guard
        self.dense = DenseModel(layout, self._collections, config)
        self.loss = Loss(self.dense.tasks, layout)
        self._batch_norms = convert_sync_batch_norm(self.dense.head)
        if config.train.compile:
            self.dense.head.compile(dynamic=True if layout.sequences else None)

    def forward(self, pending: list[Any], batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        position = batch.position
        with self._timers.measure("communication"):
            lookups, pooled_fields = collect(self._collections, pending)
        self._guard.protect(lookups)
        inputs = self.dense.embedder(lookups, batch.as_dict(), pooled_fields, position.sequence_lengths)
        # The head never sees padding, except on a rank that has nothing else and must keep in step with the others.
        rows = max(position.rows, 1)
        if rows < len(inputs.dense):
            inputs = _leading(inputs, rows)
        for layer in self._batch_norms:
            layer.rows_are_real = position.rows > 0
        head: Any = self.dense.head
        with torch.autocast(inputs.dense.device.type, torch.bfloat16, self._config.train.precision == "bf16"):
            logits = self._checked(head(inputs), rows).float()
        if not self.training:
            return logits.new_zeros(()), self.dense.calibration(logits[: position.rows])
        # Gradients are averaged over the ranks, so this makes them those of the mean over all real rows.
        factor = self._world_size / position.global_rows
        loss = self.loss(logits, batch.labels[:rows], batch.weights[:rows], inputs, factor)
        if not is_builtin(self._config.model.name):
            # A user's head may skip a weight or an input on one rank only, and the others would wait for its gradient.
            loss = loss + 0 * sum(part.flatten()[:1].sum() for part in (*self.dense.parameters(), *lookups))
        if hasattr(head, "penalty"):
            loss = loss + head.penalty()
        with self._timers.measure("communication"):
            self._guard.post(loss)
        return loss, logits[: position.rows].detach()

    def _checked(self, logits: Any, rows: int) -> Tensor:
        width = self.dense.tasks.width
        if isinstance(logits, Tensor) and logits.shape == (rows, width):
            return logits
        if isinstance(logits, Tensor) and logits.shape == (rows,) and width == 1:
            return logits[:, None]
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"model.name: {self._config.model.name} must return logits of shape [{rows}, {width}], not {found}. "
            "`shapes.outputs` is their width."
        )


def _leading(inputs: Inputs, rows: int) -> Inputs:
    sequences = [
        replace(
            events,
            lengths=events.lengths[:rows],
            host_lengths=None if events.host_lengths is None else events.host_lengths[:rows],
        )
        for events in inputs.sequences
    ]
    return Inputs(inputs.fields[:rows], inputs.dense[:rows], sequences)
