"""Turns a batch's IDs into each table's distinct keys, and their rows into the tensors that the model gets."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.batches.encode.ids import hashed_rows
from jagline.embeddings.expanding import expand
from jagline.trainer.persia.contents import Contents, Ids
from jagline.trainer.persia.slots import Slot, Slots


@dataclass
class _Feature:
    slot: Slot
    table: str
    lengths: np.ndarray
    # This is each ID's index among the table's distinct keys. With a hash stack, each ID has one for each round.
    inverse: np.ndarray


class Pooling:
    def __init__(self, slots: Slots, contents: Contents) -> None:
        self._features: list[_Feature] = []
        by_table: dict[str, list[tuple[_Feature, np.ndarray]]] = {}
        for ids in contents.ids:
            table = slots.table(ids.name)
            slot = slots.slots[ids.name]
            keys, lengths = _keys(slot, ids)
            self._features.append(_Feature(slot, table, lengths, np.empty(0, np.int64)))
            by_table.setdefault(table, []).append((self._features[-1], keys))
        self.keys: dict[str, np.ndarray] = {}
        for table, features in by_table.items():
            self.keys[table], inverse = np.unique(np.concatenate([keys for _, keys in features]), return_inverse=True)
            for feature, keys in features:
                feature.inverse = inverse[: len(keys)]
                inverse = inverse[len(keys) :]

    def embed(self, rows: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns a tensor for each feature, in the batch's order. `rows` has each table's rows for `self.keys`."""
        return [_embed(feature, rows[feature.table]) for feature in self._features]


def _keys(slot: Slot, ids: Ids) -> tuple[np.ndarray, np.ndarray]:
    keys = ids.values
    lengths = ids.lengths
    if not slot.embedding_summation and lengths.max() > slot.sample_fixed_size:
        positions = np.arange(len(keys)) - np.repeat(lengths.cumsum() - lengths, lengths)
        keys = keys[positions < slot.sample_fixed_size]
        lengths = np.minimum(lengths, slot.sample_fixed_size)
    if slot.rounds:
        size = slot.hash_stack_config.embedding_size
        keys = np.stack([hashed_rows(keys, size, stack) for stack in range(slot.rounds)], 1).ravel().view(np.uint64)
    return keys, lengths


def _embed(feature: _Feature, rows: Tensor) -> Tensor:
    slot = feature.slot
    rounds = max(feature.slot.rounds, 1)
    inverse = torch.from_numpy(feature.inverse).to(rows.device)
    lengths = torch.from_numpy(feature.lengths).to(rows.device)
    if slot.embedding_summation:
        counts = lengths * rounds
        if not len(inverse):
            # These zeros stay in the autograd graph of `rows`.
            return rows[:0].sum(0).repeat(len(lengths), 1)
        pooled = F.embedding_bag(inverse, rows, counts.cumsum(0) - counts, mode="sum")
        return pooled * counts.clamp(min=1).float().rsqrt()[:, None] if slot.sqrt_scaling else pooled
    vectors = expand(rows, inverse.view(-1, rounds)).sum(1) * (rounds**-0.5 if slot.sqrt_scaling else 1)
    # As in PERSIA, an extra last column is 1 for a real ID and 0 for padding.
    padded = rows.new_zeros(len(lengths), slot.sample_fixed_size, slot.dim + 1)
    is_real = torch.arange(slot.sample_fixed_size, device=rows.device) < lengths[:, None]
    padded[is_real] = F.pad(vectors, (0, 1), value=1)
    return padded
