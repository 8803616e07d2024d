"""A bundle's trained weights in memory: the tables on the host, and the head on a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from jagline.batches.encode.block import Block
from jagline.batches.encode.collate import Collator
from jagline.batches.encode.counts import IdCounts
from jagline.configs.layout import Collection, Layout
from jagline.trainer.bundles.bundle import DENSE, Bundle
from jagline.trainer.bundles.tables import BundleTables, TableRows
from jagline.trainer.models.inputs import Inputs
from jagline.trainer.network.embedder import DenseModel

Dense = TypeVar("Dense", bound=DenseModel)


@dataclass
class WeightChange(Generic[Dense]):
    """A delta's weights, which have been read and checked but not yet applied."""

    tables: dict[str, TableRows]
    dense: Dense


class Weights(Generic[Dense]):
    """Looks up a block's embeddings, and holds the dense model.

    It is not thread-safe. `build_dense` makes the dense model for the given collections of tables.
    """

    def __init__(
        self, bundle: Bundle, layout: Layout, build_dense: Callable[[Sequence[Collection]], Dense], device: torch.device
    ) -> None:
        collections = layout.collections(sharded=False)
        self.device = device
        self.tables = BundleTables(collections, bundle.manifest["dtype"])
        self._layout = layout
        self._collator = Collator(layout, collections)
        for name in layout.tables:
            self.tables.apply(name, self._table_rows(bundle, name))
        # Building the model draws initial weights, which must not disturb the caller's random state.
        with torch.random.fork_rng([]):
            self.dense = build_dense(collections).eval().requires_grad_(False)
        self.dense.load(safetensors.torch.load(bundle.read(DENSE)))
        self.dense.to(device)
        if device.type == "cuda":  # cuDNN would build a plan for the shape of almost every request
            torch.backends.cuda.enable_cudnn_sdp(False)

    def embed(self, block: Block, counts: dict[str, IdCounts] | None = None) -> tuple[Inputs, dict[str, Tensor]]:
        """Returns the head's inputs, and the block's arrays on the device. IDs are tallied in `counts`, by table."""
        batch: dict[str, Any] = self._collator.collate(block)
        lookups, unknown = self.tables.look_up(batch)
        tensors = {name: self._on_device(array) for name, array in batch.items() if isinstance(array, np.ndarray)}
        lengths = [batch[f"sequence_{number}_lengths"] for number in range(len(self._layout.sequences))]
        if counts is not None:
            self._count(counts, block, batch, unknown)
        return self.dense.embedder(list(map(self._on_device, lookups)), tensors, (), lengths), tensors

    def read_change(self, delta: Bundle, dense: Dense) -> WeightChange[Dense]:
        """Reads and checks a delta. `dense` must be a copy of the dense model, as it is overwritten."""
        tables = {name: self._table_rows(delta, name) for name in delta.manifest.get("tables", {})}
        dense.load(safetensors.torch.load(delta.read(DENSE)))
        return WeightChange(tables, dense)

    def apply(self, change: WeightChange[Dense]) -> None:
        for name, rows in change.tables.items():
            self.tables.apply(name, rows)
        self.dense = change.dense

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=True)

    def _table_rows(self, bundle: Bundle, name: str) -> TableRows:
        rows = TableRows.from_arrays(bundle.arrays(bundle.manifest["tables"][name]))
        if not self.tables.fits(name, rows):
            raise bundle.damaged(f"the rows of table {name!r} do not fit the model")
        return rows

    def _count(
        self, counts: dict[str, IdCounts], block: Block, batch: Mapping[str, Any], unknown: Mapping[str, np.ndarray]
    ) -> None:
        """Adds the block's IDs to `counts`.

        An ID is unseen if the encoder did not know it, or if a dynamic table has no row for it.
        """
        tables = self._layout.id_columns
        for column, tally in block.counts.items():
            if column in tables:
                total = counts.setdefault(tables[column], IdCounts())
                total.ids += tally.ids
                total.unseen += tally.unseen + tally.out_of_range
        if unknown:
            uses = np.bincount(np.concatenate([batch[name].ravel() for name in batch if name.endswith("_inverse")]))
            for table, indices in unknown.items():
                counts[table].unseen += int(uses[indices].sum())
