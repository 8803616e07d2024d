"""The training loss, summed over one rank's rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.configs.layout import Layout
from jagline.configs.run import RunConfig
from jagline.trainer.models.inputs import Inputs


class Loss(nn.Module):
    task_weights: Tensor
    field_l2: Tensor
    event_l2: Tensor

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        super().__init__()
        self._train = config.train
        l2 = {name: table.l2 / 2 * (not table.l2_whole_table) for name, table in layout.tables.items()}
        self._penalises = any(l2.values())
        self._sequence_widths = [len(sequence.tables) for sequence in layout.sequences]
        buffers = {
            "task_weights": [task.weight for task in config.tasks.values()],
            "field_l2": [l2[field.table] for field in layout.fields],
            "event_l2": [l2[table] for sequence in layout.sequences for table in sequence.tables],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor, inputs: Inputs) -> Tensor:
        known = ~labels.isnan()
        labels = labels.nan_to_num()
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        if self._train.loss == "focal":
            alpha, wrong = self._train.focal_alpha, F.logsigmoid(logits * (1 - 2 * labels))
            losses = losses * torch.exp(self._train.focal_gamma * wrong) * (alpha * labels + (1 - alpha) * (1 - labels))
        total = (losses * (known * weights[:, None] * self.task_weights)).sum()
        if self._penalises:
            total = total + inputs.fields.square().sum((0, 2)) @ self.field_l2
            for events, l2 in zip(inputs.sequences, self.event_l2.split(self._sequence_widths), strict=False):
                total = total + events.embeddings.square().sum((0, 2)) @ l2
        return total
