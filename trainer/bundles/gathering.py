"""Brings one sharded table to rank 0 in blocks of ascending keys, so that no rank ever holds a copy of it all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jagline.trainer.runtime.distributed import World

BLOCK_BYTES = 4 << 20


@dataclass
class LocalRows:
    """Rows of a live shard that are yet to be sent."""

    weights: Tensor
    first_column: int
    keys: np.ndarray | range  # ascending row numbers, or IDs
    rows: np.ndarray | range  # where each key's row lies in `weights`

    def pop_through(self, last_key: int, limit: int) -> tuple[Tensor, Tensor]:
        keys = _array(self.keys[:limit])
        count = int(np.searchsorted(keys, last_key, "right"))
        rows = torch.from_numpy(_array(self.rows[:count])).to(self.weights.device)
        self.keys, self.rows = self.keys[count:], self.rows[count:]
        return torch.from_numpy(keys[:count]), self.weights.index_select(0, rows).float().cpu()


def count_rows(world: World, parts: Sequence[LocalRows]) -> int:
    """Over all ranks. Column shards hold the same rows, which count once."""
    return int(world.sum(torch.tensor([sum(len(part.keys) for part in parts if part.first_column == 0)])))


def gather_blocks(world: World, parts: Sequence[LocalRows], width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """On rank 0, each block's keys and float32 rows; elsewhere nothing. Every rank must run it to its end."""
    holders = int(world.sum(torch.tensor([len(parts)])))
    limit = max(BLOCK_BYTES // (4 * width * max(holders, 1)), 1)
    while True:
        # Every part offers its next rows, and the block ends where the first offer does.
        offers = [int(part.keys[:limit][-1]) for part in parts if len(part.keys)]
        if not (offers := [key for some in world.all_gather(offers) for key in some]):
            return
        taken = [part.pop_through(min(offers), limit) for part in parts]
        ours = [[part.first_column, *weights.shape] for part, (_, weights) in zip(parts, taken, strict=True)]
        shapes = [shape for some in world.all_gather(ours) for shape in some]
        keys = world.gather(torch.cat([torch.zeros(0, dtype=torch.int64), *(keys for keys, _ in taken)]))
        values = world.gather(torch.cat([torch.zeros(0), *(weights.flatten() for _, weights in taken)]))
        if world.is_rank_zero:
            yield _assembled(torch.cat(keys).numpy(), torch.cat(values).numpy(), shapes, width)


def _assembled(
    keys: np.ndarray, values: np.ndarray, shapes: list[list[int]], width: int
) -> tuple[np.ndarray, np.ndarray]:
    distinct, inverse = np.unique(keys, return_inverse=True)
    block = np.zeros((len(distinct), width), np.float32)
    for first_column, rows, columns in shapes:
        block[inverse[:rows], first_column : first_column + columns] = values[: rows * columns].reshape(rows, columns)
        inverse = inverse[rows:]
        values = values[rows * columns :]
    return distinct, block


def _array(numbers: np.ndarray | range) -> np.ndarray:
    return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
