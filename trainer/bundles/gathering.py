"""Gathers a sharded table to rank 0 in blocks of ascending keys, so that no rank ever holds a copy of all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jagline.trainer.runtime.distributed import World

BLOCK_BYTES = 4 << 20


@dataclass
class LocalRows:
    """The rows of one of this rank's shards that are yet to be sent."""

    weights: Tensor
    first_column: int
    keys: np.ndarray | range  # ascending row numbers, or IDs
    rows: np.ndarray | range  # where each key's row lies in `weights`

    def pop_through(self, last_key: int, limit: int) -> tuple[Tensor, Tensor]:
        """Removes and returns the keys up to `last_key`, at most `limit` of them, with their rows on the host."""
        keys = _array(self.keys[:limit])
        count = int(np.searchsorted(keys, last_key, "right"))
        rows = torch.from_numpy(_array(self.rows[:count])).to(self.weights.device)
        self.keys = self.keys[count:]
        self.rows = self.rows[count:]
        return torch.from_numpy(keys[:count]), self.weights.index_select(0, rows).float().cpu()


def count_rows(world: World, parts: Sequence[LocalRows]) -> int:
    """Returns the number of rows over all ranks. Column shards hold the same rows, which count once."""
    return int(world.sum(torch.tensor([sum(len(part.keys) for part in parts if part.first_column == 0)])))


def gather_blocks(world: World, parts: Sequence[LocalRows], width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each block's keys and float32 rows on rank 0, and nothing on the others.

    It runs collectives, so every rank must iterate it to its end.
    """
    part_count = int(world.sum(torch.tensor([len(parts)])))
    rows_per_part = max(BLOCK_BYTES // (4 * width * max(part_count, 1)), 1)
    while True:
        # Each part names the last key of its next rows. The block ends at the smallest, so no part has to skip a key.
        local_last_keys = [int(part.keys[:rows_per_part][-1]) for part in parts if len(part.keys)]
        last_keys = [key for from_rank in world.all_gather(local_last_keys) for key in from_rank]
        if not last_keys:
            return
        taken = [part.pop_through(min(last_keys), rows_per_part) for part in parts]
        local_shapes = [[part.first_column, *weights.shape] for part, (_, weights) in zip(parts, taken, strict=True)]
        shapes = [shape for from_rank in world.all_gather(local_shapes) for shape in from_rank]
        keys = world.gather(torch.cat([torch.zeros(0, dtype=torch.int64), *(keys for keys, _ in taken)]))
        values = world.gather(torch.cat([torch.zeros(0), *(weights.flatten() for _, weights in taken)]))
        if world.is_rank_zero:
            yield _assembled(torch.cat(keys).numpy(), torch.cat(values).numpy(), shapes, width)


def _assembled(
    keys: np.ndarray, values: np.ndarray, shapes: list[list[int]], width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Puts the parts together as whole rows, sorted by key.

    `keys` and `values` hold the parts end to end, and `shapes` has each part's first column, rows and columns.
    """
    distinct, inverse = np.unique(keys, return_inverse=True)
    block = np.zeros((len(distinct), width), np.float32)
    for first_column, rows, columns in shapes:
        block[inverse[:rows], first_column : first_column + columns] = values[: rows * columns].reshape(rows, columns)
        inverse = inverse[rows:]
        values = values[rows * columns :]
    return distinct, block


def _array(numbers: np.ndarray | range) -> np.ndarray:
    return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
