"""The baselines for sequences: a loader that pads row by row, and HyFormer on padded tensors and plain embeddings."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from jagline.batches import BUCKET_BOUNDARIES
from jagline.configs import ModelConfig
from jagline.trainer.models import Shapes
from jagline.trainer.models.hyformer import HyFormer

MAX_LENGTHS = {"seq_a": 256, "seq_b": 256, "seq_c": 512, "seq_d": 512}
_SHUFFLED_BATCHES = 20
_LAST_TIME_BUCKET = 63
_CONVERSION = 2  # the `label_type` of a positive row


def _pad(column: pa.Array, out: np.ndarray) -> np.ndarray:
    """Copies each row's list into its row of `out`, and returns the lengths."""
    offsets = column.offsets.to_numpy()
    values = column.values.to_numpy()
    lengths = np.minimum(np.diff(offsets), out.shape[1])
    for row, (start, length) in enumerate(zip(offsets.tolist(), lengths.tolist(), strict=False)):
        out[row, :length] = values[start : start + length]
    return np.asarray(lengths)


def _padded(rows: pa.RecordBatch, schema: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns these rows as a dict of padded arrays, in the layout that the competition's baseline reads."""
    batch = {"label": (rows["label_type"].to_numpy() == _CONVERSION).astype(np.float32)}
    for group in ("user_int", "item_int"):
        for fid, vocab, dim in schema[group]:
            name = f"{group}_feats_{fid}"
            ids = np.zeros((len(rows), dim), np.int64)
            if dim == 1:
                ids[:, 0] = rows[name].fill_null(0).to_numpy()
            else:
                _pad(rows[name], ids)
            ids[(ids < 0) | (ids >= vocab)] = 0
            batch[name] = ids
    dense = np.zeros((len(rows), sum(dim for _, dim in schema["user_dense"])), np.float32)
    start = 0
    for fid, dim in schema["user_dense"]:
        _pad(rows[f"user_dense_feats_{fid}"], dense[:, start : start + dim])
        start += dim
    batch["dense"] = dense
    for name, domain in schema["seq"].items():
        features = [feature for feature in domain["features"] if feature[0] != domain["ts_fid"]]
        ids = np.zeros((len(rows), len(features), MAX_LENGTHS[name]), np.int64)
        times = np.zeros((len(rows), MAX_LENGTHS[name]), np.int64)
        lengths = [_pad(rows[f"{domain['prefix']}_{fid}"], ids[:, index]) for index, (fid, _) in enumerate(features)]
        ids[(ids < 0) | (ids >= np.array([vocab for _, vocab in features])[:, None])] = 0
        _pad(rows[f"{domain['prefix']}_{domain['ts_fid']}"], times)
        gaps = np.maximum(rows["timestamp"].to_numpy()[:, None] - times, 0)
        buckets = (np.minimum(np.searchsorted(BUCKET_BOUNDARIES, gaps), _LAST_TIME_BUCKET - 1) + 1) * (times > 0)
        batch |= {name: ids, f"{name}_len": np.max(lengths, 0), f"{name}_time_bucket": buckets}
    return batch


def padded_batches(folder: Path, batch_size: int) -> Iterator[dict[str, Tensor]]:
    """Yields padded batches, whose rows are shuffled within a buffer of several batches."""
    schema = json.loads((folder / "schema.json").read_text())
    rng = np.random.default_rng(0)

    def shuffled(buffer: list[dict[str, np.ndarray]]) -> Iterator[dict[str, Tensor]]:
        joined = {key: np.concatenate([batch[key] for batch in buffer]) for key in buffer[0]}
        order = rng.permutation(len(joined["label"]))
        for start in range(0, len(order), batch_size):
            yield {
                key: torch.from_numpy(values.take(order[start : start + batch_size], 0))
                for key, values in joined.items()
            }

    buffer = []
    for path in sorted(folder.glob("*.parquet")):
        for rows in pq.ParquetFile(path).iter_batches(batch_size, use_threads=False):
            buffer.append(_padded(rows, schema))
            if len(buffer) == _SHUFFLED_BATCHES:
                yield from shuffled(buffer)
                buffer = []
    if buffer:
        yield from shuffled(buffer)


class PaddedHyFormer(nn.Module):
    """jagline's HyFormer, with PyTorch's own attention layers in place of the jagged ones."""

    def __init__(self, schema: dict[str, Any], shapes: Shapes, config: ModelConfig) -> None:
        super().__init__()
        self.head: Any = HyFormer(shapes, config)
        self.names = [sequence.name for sequence in shapes.sequences]
        width = config.width
        heads = config.attention_heads
        count = config.blocks * len(self.names)

        def table(vocab: int) -> nn.Embedding:
            return nn.Embedding(max(vocab, 1), shapes.dim, padding_idx=0, sparse=True)

        self.fields = nn.ModuleDict(
            {
                f"{group}_feats_{fid}": table(vocab)
                for group in ("user_int", "item_int")
                for fid, vocab, _ in schema[group]
            }
        )
        self.events = nn.ModuleDict(
            {
                name: nn.ModuleList(table(vocab) for fid, vocab in domain["features"] if fid != domain["ts_fid"])
                for name, domain in schema["seq"].items()
            }
        )
        self.encoders = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, width * config.expansion, 0, "gelu", norm_first=True, batch_first=True
            )
            for _ in range(count)
        )
        self.readers = nn.ModuleList(nn.MultiheadAttention(width, heads, batch_first=True) for _ in range(count))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        head = self.head
        fields = [
            table(batch[name]).sum(1) / (batch[name] > 0).sum(1, keepdim=True).clamp(min=1)
            for name, table in self.fields.items()
        ]
        lengths = torch.stack([batch[f"{name}_len"] for name in self.names], 1)
        row_features = torch.cat([*fields, batch["dense"].abs().log1p() / 10, lengths.log1p() / 4], 1)
        row_features = nn.functional.pad(row_features, (0, head.slices[0] * head.slices[1] - row_features.shape[1]))
        features = head.feature_tokens(row_features.unflatten(1, head.slices))
        histories = []
        paddings = []
        queries = []
        for name, length, tokens, make_queries in zip(
            self.names, lengths.T, head.event_tokens, head.queries, strict=True
        ):
            tables: Any = self.events[name]
            embedded = torch.cat([table(ids) for table, ids in zip(tables, batch[name].unbind(1), strict=True)], 2)
            histories.append(tokens.embedded(embedded) + tokens.time(batch[f"{name}_time_bucket"]))
            paddings.append(torch.arange(embedded.shape[1], device=length.device) >= length.clamp(min=1)[:, None])
            mean = (histories[-1] * ~paddings[-1][..., None]).sum(1) / length.clamp(min=1)[:, None]
            queries.append(make_queries(torch.cat([features.flatten(1), mean], 1)))
        layers = zip(self.encoders, self.readers, strict=True)
        for block in head.blocks:
            for index, padding in enumerate(paddings):
                encode, read = next(layers)
                histories[index] = encode(histories[index], src_key_padding_mask=padding)
                memory = block.readers[index].norm(histories[index])
                query = block.readers[index].query[0](queries[index])
                queries[index] = queries[index] + read(query, memory, memory, padding, need_weights=False)[0]
            *queries, features = block.mixer(torch.cat([*queries, features], 1)).split(block.sizes, 1)
        return torch.as_tensor(head.deep(torch.cat(queries, 1).flatten(1)))
