"""The training loss, summed over one rank's rows."""

import torch
from torch import Tensor, nn

from jagline.configs.layout import Layout
from jagline.trainer.models.inputs import Inputs
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.registry import Tasks


class Loss(nn.Module):
    """Adds up the tasks' weighted losses, and the L2 penalties on the embeddings that the batch uses."""

    field_l2: Tensor
    event_l2: Tensor

    def __init__(self, tasks: Tasks, layout: Layout) -> None:
        super().__init__()
        self._tasks = tasks
        l2 = {name: 0.0 if table.l2_whole_table else table.l2 / 2 for name, table in layout.tables.items()}
        self._penalises = any(l2.values())
        self._sequence_widths = [len(sequence.tables) for sequence in layout.sequences]
        buffers = {
            "field_l2": [l2[field.table] for field in layout.fields],
            "event_l2": [l2[table] for sequence in layout.sequences for table in sequence.tables],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(
        self,
        outputs: Tensor,
        labels: Tensor,
        weights: Tensor,
        inputs: Inputs,
        factor: float,
        requests: Tensor | None = None,
    ) -> Tensor:
        """Returns `factor` times the sum. The factor goes into the rows' weights, which saves backward an operation."""
        known = labels == labels  # A missing label is NaN.
        known_weights = known * weights[:, None]
        labels = labels.nan_to_num()
        task_outputs = outputs.split(list(self._tasks.widths), 1) if len(self._tasks) > 1 else [outputs]
        losses = [
            _row_losses(task, output, label, is_known, requests).dot(row_weights * (factor * task.config.weight))
            for task, output, label, is_known, row_weights in zip(
                self._tasks, task_outputs, labels.unbind(1), known.unbind(1), known_weights.unbind(1), strict=True
            )
        ]
        total = sum(losses[1:], losses[0])
        if self._penalises:
            total = total + factor * (inputs.fields.square().sum((0, 2)) @ self.field_l2)
            for events, l2 in zip(inputs.sequences, self.event_l2.split(self._sequence_widths), strict=False):
                total = total + factor * (events.embeddings.square().sum((0, 2)) @ l2)
        return total


def _row_losses(task: Task, outputs: Tensor, labels: Tensor, known: Tensor, requests: Tensor | None) -> Tensor:
    if not task.listwise:
        return task.loss(outputs, labels)
    assert requests is not None, "the batches of a listwise task come from a RequestPlan"
    return task.request_loss(outputs, labels, known, requests)
