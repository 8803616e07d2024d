"""The batches of `PCVRParquetDataset`: jagged, with the baseline's padded tensors on request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from jagline.batches.batch import DataclassBatch
from jagline.batches.encode.block import Block
from jagline.batches.encode.collate import Jagged
from jagline.batches.loading.training_batch import keyed_jagged
from jagline.batches.schema.pcvr import PCVRSchema
from jagline.configs.layout import Layout


def times_name(domain: str) -> str:
    """Returns the baseline's name for a domain's time buckets."""
    return f"{domain}_time_bucket"


@dataclass(frozen=True)
class PaddedSizes:
    """The widths that `PCVRBatch.to_padded` pads to."""

    user_int: list[int]
    item_int: list[int]
    domains: dict[str, int]  # each domain's maximum length, with the domains sorted by name
    # whether the batch is pickled as NumPy arrays, as it must be in a DataLoader's worker
    by_value: bool


class PCVRBatch(DataclassBatch):
    """A batch of `PCVRParquetDataset`, with its IDs in jagged form.

    Attributes:
        user_int_feats: The user's IDs, with one key for each feature. Padding has ID 0 and weight 0.
        item_int_feats: The item's IDs, in the same form.
        sequences: The events of each domain. All its keys have the same lengths, with 0 where an event lacks a value.
        time_buckets: The events' time buckets, for each domain that has times.
        user_dense_feats: The user's dense features, side by side.
        label: Each row's label, or 0 if the dataset was opened without labels.
        timestamp: Each row's time.
        user_id: Each row's user.
    """

    user_int_feats: KeyedJaggedTensor
    item_int_feats: KeyedJaggedTensor
    sequences: dict[str, KeyedJaggedTensor]
    time_buckets: dict[str, KeyedJaggedTensor]
    user_dense_feats: torch.Tensor
    label: torch.Tensor
    timestamp: torch.Tensor
    user_id: list[Any]
    sizes: PaddedSizes

    def to_padded(self) -> dict[str, Any]:
        """Returns the dict of padded tensors that the baseline's model reads."""
        rows = len(self.label)
        sizes = self.sizes
        padded: dict[str, Any] = {
            "user_int_feats": _side_by_side(self.user_int_feats, sizes.user_int, rows),
            "user_dense_feats": self.user_dense_feats,
            "item_int_feats": _side_by_side(self.item_int_feats, sizes.item_int, rows),
            "item_dense_feats": self.user_dense_feats.new_zeros(rows, 0),
            "label": self.label,
            "timestamp": self.timestamp,
            "user_id": list(self.user_id),
            "_seq_domains": list(sizes.domains),
        }
        for domain, length in sizes.domains.items():
            events = self.sequences.get(domain)
            times = self.time_buckets.get(domain)
            zeros = self.label.new_zeros
            padded[domain] = zeros(rows, 0, length) if events is None else _stacked(events, length, rows)
            padded[f"{domain}_len"] = zeros(rows) if events is None else events.lengths()[:rows].long()
            padded[times_name(domain)] = zeros(rows, length) if times is None else _stacked(times, length, rows)[:, 0]
        return padded

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A DataLoader's worker would put every tensor in /dev/shm, which many workers exhaust. NumPy arrays go through
        # its pipe instead.
        if self.sizes.by_value and self.label.is_cpu:
            return _from_arrays, (_map_values(self.as_dict(), _to_arrays),)
        return super().__reduce_ex__(protocol)


_PCVRBatchDataclass = PCVRBatch.from_fields("PCVRBatch", PCVRBatch.__annotations__)


def _map_values(values: dict[str, Any], function: Any) -> dict[str, Any]:
    return {
        name: _map_values(value, function) if isinstance(value, dict) else function(value)
        for name, value in values.items()
    }


def _to_arrays(value: Any) -> Any:
    if isinstance(value, KeyedJaggedTensor):
        weights = value.weights_or_none()
        lengths = value.lengths().view(len(value.keys()), value.stride()).numpy()
        return Jagged(value.keys(), value.values().numpy(), lengths, None if weights is None else weights.numpy())
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _to_tensors(value: Any) -> Any:
    if isinstance(value, Jagged):
        return keyed_jagged(value)
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _from_arrays(values: dict[str, Any]) -> PCVRBatch:
    return _PCVRBatchDataclass(**_map_values(values, _to_tensors))


def _stacked(ids: KeyedJaggedTensor, length: int, rows: int) -> torch.Tensor:
    """Returns the IDs padded with zeros to the shape [rows, keys, length]."""
    lengths = ids.lengths().view(-1, rows, 1)
    padded = torch.zeros(len(lengths), rows, length, dtype=torch.long, device=lengths.device)
    padded.masked_scatter_(torch.arange(length, device=lengths.device) < lengths, ids.values().long())
    return padded.transpose(0, 1).contiguous()


def _side_by_side(ids: KeyedJaggedTensor, dims: list[int], rows: int) -> torch.Tensor:
    """Returns the IDs in the shape [rows, sum(dims)], with each key padded to its entry of `dims`."""
    if not dims:
        return ids.values().new_zeros(rows, 0)
    stacked = _stacked(ids, max(dims), rows)
    return stacked[:, torch.arange(max(dims)) < torch.tensor(dims)[:, None]]


class PCVRBatchMaker:
    """Turns encoded rows into a `PCVRBatch`."""

    def __init__(self, schema: PCVRSchema, layout: Layout, lengths: Mapping[str, int]) -> None:
        self._schema = schema
        self._layout = layout
        self._lengths = {name: lengths[name] for name in sorted(schema.seq)}
        starts = dict(zip(layout.dense, np.cumsum([0, *layout.dense.values()]), strict=False))
        order = [starts[f"user_dense_feats_{fid}"] + offset for fid, dim in schema.user_dense for offset in range(dim)]
        self._dense_order = None if order == list(range(layout.dense_width)) else np.array(order, np.int64)

    def make(self, block: Block, by_value: bool) -> PCVRBatch:
        schema = self._schema
        columns = block.columns
        rows = len(block)
        dense = block.columns["dense"]
        sequences = {}
        time_buckets = {}
        for spec, part in zip(self._layout.sequences, block.sequences, strict=True):
            lengths = part.lengths.astype(np.int32)
            if spec.name in schema.seq:
                ids = np.maximum(part.arrays["ids"].T, 0, order="C").ravel()
                sequences[spec.name] = Jagged(list(spec.id_columns), ids, np.tile(lengths, (len(spec.id_columns), 1)))
            else:
                buckets = part.arrays["time_buckets"].astype(np.int32)
                time_buckets[spec.name.removesuffix(times_name(""))] = Jagged([spec.name], buckets, lengths[None])
        user_dims = [dim for _, _, dim in schema.user_int]
        item_dims = [dim for _, _, dim in schema.item_int]
        return _from_arrays(
            {
                "user_int_feats": self._ids(block, [f"user_int_feats_{fid}" for fid, _, _ in schema.user_int]),
                "item_int_feats": self._ids(block, [f"item_int_feats_{fid}" for fid, _, _ in schema.item_int]),
                "sequences": sequences,
                "time_buckets": time_buckets,
                "user_dense_feats": dense if self._dense_order is None else dense.take(self._dense_order, axis=1),
                "label": columns["labels"][:, 0].astype(np.int64) if "labels" in columns else np.zeros(rows, np.int64),
                "timestamp": np.array([time or 0 for time in columns["carried/timestamp"]], np.int64),
                "user_id": columns["carried/user_id"].tolist(),
                "sizes": PaddedSizes(user_dims, item_dims, self._lengths, by_value),
            }
        )

    def _ids(self, block: Block, names: list[str]) -> Jagged:
        ones = np.ones(len(block), np.int32)
        parts = {
            field.name: (ids, ones) for field, ids in zip(self._layout.one_hot, block.columns["one_hot"].T, strict=True)
        }
        parts |= {
            field.name: (bag.arrays["ids"], bag.lengths)
            for field, bag in zip(self._layout.multi_hot, block.multi_hot, strict=True)
        }
        ids = np.concatenate([np.zeros(0, np.int32), *(parts[name][0] for name in names)]).clip(min=0)
        lengths = np.array([parts[name][1] for name in names], np.int32).reshape(len(names), len(block))
        return Jagged(names, ids, lengths, (ids > 0).astype(np.float32))
