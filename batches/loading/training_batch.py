"""The batch that the trainer runs on: a DataclassBatch generated from the layout."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from jagline.batches.batch import DataclassBatch
from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.collate import Collator, Jagged
from jagline.batches.encode.counts import IdCounts
from jagline.batches.keys import compiled
from jagline.batches.loading.loader import Span, Step
from jagline.batches.loading.prefetch import Prefetcher, mapped
from jagline.configs.layout import Layout

# FBGEMM gives each bag one warp, or one thread, so a table's distinct IDs in a single bag would be read one by one.
# The count is fixed because all ranks must send the same stride.
_BAGS_PER_TABLE = {"cuda": 4096, "cpu": 8}
_MOST_COLLATORS = 8  # each holds a batch beyond `data.prefetch`


@dataclass(frozen=True)
class Position:
    """What stays on the host: where the batch's rows come from, and sizes that must not cost a device sync."""

    rows: int  # without padding
    global_rows: int
    spans: list[Span]
    counts: dict[str, IdCounts]
    sequence_lengths: list[np.ndarray]
    nbytes: int  # of the batch's tensors on the host, which `data.prefetch` limits


class TrainingBatch(DataclassBatch):
    """What every layout's batch has. `batch_class` adds a KeyedJaggedTensor per collection, and `Collator`'s arrays."""

    dense: Tensor  # first, since the first field gives `batch_size`
    row_ids: Tensor
    labels: Tensor  # with `weights`, None in a batch without labels
    weights: Tensor
    groups: Tensor  # what it is evaluated by or, under a listwise loss, each row's request; else None
    position: Position


def batch_class(collator: Collator) -> type[TrainingBatch]:
    fields = {name: KeyedJaggedTensor if kind is Jagged else Tensor for name, kind in collator.outputs().items()}
    return TrainingBatch.from_fields("Batch", TrainingBatch.__annotations__ | fields)


def keyed_jagged(jagged: Jagged) -> KeyedJaggedTensor:
    per_key = jagged.lengths.sum(1, np.int32)
    return KeyedJaggedTensor(
        jagged.keys,
        torch.from_numpy(jagged.values),
        None if jagged.weights is None else torch.from_numpy(jagged.weights),
        torch.from_numpy(jagged.lengths.ravel()),
        stride=jagged.lengths.shape[1],
        # Given here, these are never computed on the device and copied back.
        length_per_key=per_key.tolist(),
        offset_per_key=offsets_of(per_key).tolist(),
    )


def split_into_bags(jagged: Jagged, bags: int) -> Jagged:
    """The same IDs in the same order, with each key's cut into `bags` bags of nearly equal length."""
    quotient, remainder = np.divmod(jagged.lengths.sum(1, np.int32, keepdims=True), bags)
    return replace(jagged, lengths=quotient + (np.arange(bags, dtype=np.int32) < remainder))


def _held_bytes(array: np.ndarray | Jagged, pinned: bool) -> int:
    """torch's allocator of pinned memory rounds each tensor up to a power of two."""
    parts = [array.values, array.lengths, array.weights] if isinstance(array, Jagged) else [array]
    sizes = [part.nbytes for part in parts if part is not None and part.size]
    return sum(1 << (size - 1).bit_length() for size in sizes) if pinned else sum(sizes)


class BatchMaker:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        """Batches stay on the host, in pinned memory if `device` is a GPU."""
        self._collator = Collator(layout, layout.collections())
        self._device = device
        self.batch_class = batch_class(self._collator)
        self._unpooled = {collection.name for collection in layout.collections() if collection.kind != "pooled"}

    def make(self, step: Step) -> TrainingBatch:
        if not step.spans:  # a stream, whose length nobody could report beforehand
            compiled.count_work(step.block.nbytes // 4)
        arrays = self._collator.collate(step.block)
        values: dict[str, Any] = {}
        nbytes = 0
        for name, array in arrays.items():
            if isinstance(array, Jagged) and name in self._unpooled:
                array = split_into_bags(array, _BAGS_PER_TABLE[self._device.type])
            values[name] = keyed_jagged(array) if isinstance(array, Jagged) else torch.from_numpy(array)
            nbytes += _held_bytes(array, pinned=self._device.type == "cuda")
        lengths = [sequence.lengths for sequence in step.block.sequences]
        values["position"] = Position(step.rows, step.global_rows, step.spans, step.counts, lengths, nbytes)
        batch = self.batch_class(**values)
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):  # a new thread starts on GPU 0, and would open a context there
            return batch.pin_memory()

    def prefetched(
        self, steps: Generator[Step, None, None], limit_bytes: int, cores: int = 1
    ) -> Prefetcher[TrainingBatch]:
        workers = min(max(cores // 2, 1), _MOST_COLLATORS)  # the other cores decode
        return Prefetcher(mapped(self.make, steps, workers), limit_bytes, lambda batch: batch.position.nbytes)
