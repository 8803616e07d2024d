"""Batches for retrieval, which go through the same pipeline and sharded lookups as any other."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from jagline.batches.encode.block import Block
from jagline.batches.events.collate import EVENT_ARRAYS, EventRows, collate_events
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.loading.loader import Step
from jagline.batches.loading.training_batch import BatchMaker, TrainingBatch


class EventBatchMaker(BatchMaker):
    """Makes a `TrainingBatch` that also has the `EVENT_ARRAYS`, and its `EventRows` as `events`."""

    def __init__(self, encoder: EventEncoder, device: torch.device) -> None:
        super().__init__(encoder.layout, device)
        self.encoder = encoder
        fields = dict.fromkeys(EVENT_ARRAYS, Tensor) | {"events": EventRows}
        self.batch_class = self.batch_class.from_fields("EventBatch", fields)
        assert len(encoder.items)  # This encodes the items now, and not in several threads at once.

    def make(self, step: Step) -> TrainingBatch:
        position = None
        if len(step.block.sequences) == 1:  # Only held-out rows have a second sequence, with their targets.
            position = next(((span.lease.epoch, span.lease.number, span.start) for span in step.spans), ())
        return self._with_events(step, *collate_events(self.encoder, step.block, position))

    def of_users(self, users: Block) -> TrainingBatch:
        """Returns a batch from which the model computes these users' vectors."""
        return self._with_events(Step(users, len(users), len(users)), *collate_events(self.encoder, users))

    def of_items(self, items: np.ndarray) -> TrainingBatch:
        """Returns a batch of these rows of the catalogue, from which the model computes the items' vectors."""
        return super().make(Step(self.encoder.items.take(items), len(items), len(items)))

    def _with_events(self, step: Step, block: Block, events: EventRows) -> TrainingBatch:
        batch = super().make(replace(step, block=block))
        batch.events = events
        return batch
