"""`Shard`, a rectangle of one table. Tables are initialised, saved and loaded as shards, whatever their plan."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jagline.configs.tables import TableSpec
from jagline.embeddings.optimizers import initial_state

# This tensor has the step that last used each row, or 0 for a row that training never touched.
RECENCY = "recency"
# A dynamic table's rows have no fixed position, so this tensor has their IDs.
IDS = "ids"
# These tensors have one value for each row, whatever the shard's columns.
_PER_ROW = (RECENCY, IDS, "row_squares")
_INIT_BLOCK_ROWS = 1 << 14


@dataclass
class Shard:
    """Some rows and columns of a table.

    `tensors` holds "weight", the optimizer's state and `RECENCY` for these rows.
    """

    table: str
    first_row: int
    first_column: int
    tensors: dict[str, Tensor]
    # For a dynamic table, this picks rows out of the live `tensors`, so that the shard takes no memory until it is
    # read.
    selection: Tensor | None = None

    @property
    def rows(self) -> range:
        count = len(self.tensors["weight"] if self.selection is None else self.selection)
        return range(self.first_row, self.first_row + count)

    @property
    def columns(self) -> range:
        return range(self.first_column, self.first_column + self.tensors["weight"].shape[1])

    @property
    def nbytes(self) -> int:
        return len(self.rows) * sum(tensor[:1].nbytes for tensor in self.tensors.values())

    def tensor(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return tensor if self.selection is None else tensor.index_select(0, self.selection.to(tensor.device))

    def host_copy(self) -> "Shard":
        tensors = {name: self.tensor(name).to("cpu", copy=self.selection is None) for name in self.tensors}
        return Shard(self.table, self.first_row, self.first_column, tensors)

    def split(self, rows: int) -> Iterator["Shard"]:
        for start in range(0, len(self.rows), rows):
            tensors = {name: tensor[start : start + rows] for name, tensor in self.tensors.items()}
            yield Shard(self.table, self.first_row + start, self.first_column, tensors)

    def copy_from(self, other: "Shard") -> None:
        """Copies what the two have in common: the overlap of their rectangles, in the tensors that both hold."""
        rows = overlap(self.rows, other.rows)
        columns = overlap(self.columns, other.columns)
        if rows and columns:
            for name in self.tensors.keys() & other.tensors.keys():
                self.window(name, rows, columns).copy_(other.window(name, rows, columns))

    def window(self, name: str, rows: range, columns: range) -> Tensor:
        """Returns a view of the tensor `name`. `rows` and `columns` count within the whole table."""
        window = self.tensors[name].narrow(0, rows.start - self.first_row, len(rows))
        return window if name in _PER_ROW else window.narrow(1, columns.start - self.first_column, len(columns))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def table_seed(seed: int, table: TableSpec) -> int:
    return (seed << 32 ^ zlib.crc32(table.name.casefold().encode())) % 2**63


def _fresh_block(table: TableSpec, seed: int, block: int) -> np.ndarray:
    """Returns the initial weights of a block of rows. Each block has its own seed, so the plan does not affect them."""
    low, high = table.init_range
    rows = min(_INIT_BLOCK_ROWS, table.rows - block * _INIT_BLOCK_ROWS)
    # This gives the same values as `Generator.random` in float32, in half the time.
    bits = np.random.PCG64([table_seed(seed, table), block]).random_raw(rows * table.width // 2).view(np.uint32)
    bits >>= 8
    weights = bits.view(np.int32).astype(np.float32).reshape(rows, table.width)
    weights *= np.float32((high - low) / 2**24)
    weights += np.float32(low)
    weights[:, table.dim :] = 0
    return weights


def initialize(shard: Shard, table: TableSpec, seed: int) -> None:
    """Gives the shard fresh weights and optimizer state."""

    def fill(block: int) -> None:
        weights = torch.from_numpy(_fresh_block(table, seed, block))
        fresh = Shard(table.name, block * _INIT_BLOCK_ROWS, 0, {"weight": weights})
        rows = overlap(shard.rows, fresh.rows)
        target = shard.window("weight", rows, shard.columns).detach()
        source = fresh.window("weight", rows, shard.columns)
        if target.is_cpu:
            # torch's copy would start a team of threads for each thread of the pool.
            np.copyto(target.numpy(), source.numpy())
        else:
            target.copy_(source)

    blocks = range(shard.rows.start // _INIT_BLOCK_ROWS, -(-shard.rows.stop // _INIT_BLOCK_ROWS))
    with ThreadPoolExecutor(torch.get_num_threads(), "jagline-initialize") as pool:
        list(pool.map(fill, blocks) if len(blocks) > 1 else map(fill, blocks))
    for name, tensor in shard.tensors.items():
        if name != "weight":
            tensor.fill_(0 if name == RECENCY else initial_state(table.optimizer))
