"""The PCVR baseline's dataset API, as a thin layer on the general reader."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import feature_of
from jagline.batches.loading.loader import load_steps
from jagline.batches.loading.prefetch import Prefetcher
from jagline.batches.loading.windows import WindowReader
from jagline.batches.pcvr.batch import PCVRBatch, PCVRBatchMaker, times_name
from jagline.batches.planning.assignment import Assignment
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection, split
from jagline.batches.schema import defaults
from jagline.batches.schema.pcvr import DEFAULT_MAX_LENGTH, TASK, PCVRSchema, read_schema
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.data import DataConfig, SequenceConfig
from jagline.configs.embedding import EmbeddingConfig, TableConfig
from jagline.configs.run import RunConfig

log = logging.getLogger("jagline")

PathLike = str | os.PathLike[str]


@dataclass(init=False)
class FeatureSchema:
    """Records where each feature lies in a flat, padded tensor.

    Attributes:
        entries: A `(feature ID, offset, length)` for each feature, in order.

    Example:
        ```python
        from jagline.batches import FeatureSchema

        schema = FeatureSchema()
        schema.add(7, length=3)
        schema.add(9, length=1)
        assert schema.get_offset_length(9) == (3, 1)
        ```
    """

    entries: list[tuple[int, int, int]]

    def __init__(self) -> None:
        self.entries = []

    @property
    def total_dim(self) -> int:
        """The width of the tensor."""
        return sum(length for _, _, length in self.entries)

    @property
    def feature_ids(self) -> list[int]:
        """The features' IDs, in order."""
        return [fid for fid, _, _ in self.entries]

    def add(self, feature_id: int, length: int) -> None:
        """Appends a feature that takes up `length` columns."""
        self.entries.append((feature_id, self.total_dim, length))

    def get_offset_length(self, feature_id: int) -> tuple[int, int]:
        """Returns the feature's first column and its number of columns. Raises `KeyError` for an unknown ID."""
        return {fid: (offset, length) for fid, offset, length in self.entries}[feature_id]

    def to_dict(self) -> dict[str, Any]:
        """Returns the schema in a form that can be stored as JSON."""
        return {"entries": list(self.entries), "total_dim": self.total_dim}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "FeatureSchema":
        """Rebuilds a schema from the result of `to_dict`."""
        schema = cls()
        schema.entries = [(fid, offset, length) for fid, offset, length in stored["entries"]]
        return schema


def _feature_schema(entries: list[Any]) -> FeatureSchema:
    schema = FeatureSchema()
    for entry in entries:
        schema.add(entry[0], entry[-1])
    return schema


class PCVRParquetDataset(IterableDataset[PCVRBatch]):
    """Reads the TAAC PCVR baseline's Parquet files as batches. Each pass is a new epoch, with a new shuffle.

    A batch holds KeyedJaggedTensors. Its `to_padded()` returns the dict that the baseline's model reads.
    `get_pcvr_data` makes the datasets for training and validation together.

    Args:
        parquet_path: A Parquet file, or a folder of them.
        schema_path: The baseline's `schema.json`.
        batch_size: The number of rows in a batch.
        seq_max_lens: The most events to keep, for each domain whose limit should differ from the default.
        shuffle: Whether to shuffle the rows.
        buffer_batches: The least number of batches whose rows are shuffled together.
        row_group_range: The first row group to read, and the one after the last. By default all are read.
        clip_vocab: Whether an ID past its vocabulary becomes 0 and is counted. If false, such an ID is an error.
        is_training: Whether to read labels. If false, every label is 0.
        seed: The seed of the shuffle.
        threads: The number of threads that decode and encode.
        cache_bytes: The memory for keeping encoded rows from one epoch to the next.

    Raises:
        UserError: If the files do not match the schema, or `seq_max_lens` names an unknown domain.

    Example:
        ```python
        from jagline.batches import PCVRParquetDataset

        # examples/make_pcvr.py writes such a folder.
        for batch in PCVRParquetDataset("pcvr", "pcvr/schema.json", batch_size=64, shuffle=False):
            padded = batch.to_padded()
        ```
    """

    def __init__(
        self,
        parquet_path: PathLike,
        schema_path: PathLike,
        batch_size: int = 256,
        seq_max_lens: Mapping[str, int] | None = None,
        shuffle: bool = True,
        buffer_batches: int = 20,
        row_group_range: tuple[int, int] | None = None,
        clip_vocab: bool = True,
        is_training: bool = True,
        *,
        seed: int = 42,
        threads: int = 1,
        cache_bytes: int = DataConfig().cache,
    ) -> None:
        schema = read_schema(Path(schema_path))
        source = open_source(parquet_path)
        schema.check_columns(source, Path(schema_path))
        self.batch_size = batch_size
        self.is_training = is_training
        self._describe(schema)
        lengths = dict.fromkeys(schema.seq, DEFAULT_MAX_LENGTH) | dict(seq_max_lens or {})
        for domain in lengths.keys() - schema.seq.keys():
            raise UserError(f"seq_max_lens: {schema_path} has no domain {domain!r}. {suggestion(domain, schema.seq)}")
        encoder = Encoder(_raw_config(schema, lengths, clip_vocab), Statistics())
        self._limits = {column: feature.limit for column, feature in encoder.config.features.items()}
        self._maker = PCVRBatchMaker(schema, encoder.layout, lengths)
        buffer_rows = max(batch_size * buffer_batches, 1) if shuffle else 0
        row_bytes = source.row_bytes([source.require(column) for column in encoder.columns()])
        window = max(buffer_rows, defaults.window_rows(row_bytes))
        self._row_groups = source.row_groups[slice(*row_group_range)] if row_group_range else source.row_groups
        plan = DataPlan(Selection(source, self._row_groups), window, shuffle, seed)
        carried = ["timestamp", "user_id"]
        self._reader = WindowReader(
            plan,
            encoder,
            labelled=is_training,
            training=True,
            cache_bytes=cache_bytes,
            workers=threads,
            carried=carried,
        )
        self._counts: dict[str, IdCounts] = {}
        self._epoch = 0

    def _describe(self, schema: PCVRSchema) -> None:
        """Sets the attributes that the baseline builds its model from."""
        self.user_int_schema = _feature_schema(schema.user_int)
        self.item_int_schema = _feature_schema(schema.item_int)
        self.user_dense_schema = _feature_schema(schema.user_dense)
        self.item_dense_schema = FeatureSchema()
        self.user_int_vocab_sizes = [vocab for _, vocab, dim in schema.user_int for _ in range(dim)]
        self.item_int_vocab_sizes = [vocab for _, vocab, dim in schema.item_int for _ in range(dim)]
        self.seq_domains = sorted(schema.seq)
        domains = {name: schema.seq[name] for name in self.seq_domains}
        self.seq_feature_ids = {name: [fid for fid, _ in domain.features] for name, domain in domains.items()}
        self.ts_fids = {name: domain.ts_fid for name, domain in domains.items()}
        self.sideinfo_fids = {name: list(domain.vocabularies) for name, domain in domains.items()}
        self.seq_vocab_sizes = {name: dict(domain.features) for name, domain in domains.items()}
        self.seq_domain_vocab_sizes = {name: list(domain.vocabularies.values()) for name, domain in domains.items()}

    @property
    def num_rows(self) -> int:
        """The number of rows in an epoch."""
        return self._reader.plan.rows

    def __len__(self) -> int:
        return -(-self.num_rows // self.batch_size)

    def __iter__(self) -> Iterator[PCVRBatch]:
        epoch = self._epoch
        start = 0
        stop = self.num_rows
        self._epoch += 1
        if worker := get_worker_info():
            # Workers get a fresh copy of the dataset for each pass, so `_epoch` does not advance. The DataLoader's base
            # seed stands in for it: it is new in each pass, and the same for all workers.
            epoch += (worker.seed - worker.id) % 2**31
            start, stop = (
                min(len(self) * number // worker.num_workers * self.batch_size, stop)
                for number in (worker.id, worker.id + 1)
            )
        assignment = Assignment([(start, stop)], self.batch_size, 1)
        return self._batches(epoch, assignment, by_value=worker is not None)

    def _batches(self, epoch: int, assignment: Assignment, by_value: bool) -> Iterator[PCVRBatch]:
        with closing(load_steps(self._reader, epoch, assignment, 0)) as steps:
            ready = Prefetcher(((step.counts, self._maker.make(step.block, by_value)) for step in steps), limit=2)
            with closing(ready):
                for counts, batch in ready:
                    add_counts(self._counts, counts)
                    yield batch

    def dump_oob_stats(self, path: PathLike | None = None) -> dict[str, dict[str, int | None]]:
        """Reports the IDs that this process has read which are at or past their column's vocabulary size.

        Args:
            path: A JSON file to write the report to. Without it, the report is logged.

        Returns:
            For each column with such IDs, their `count`, the largest (`max`), the smallest (`min_oob`), and `vocab`.
        """
        stats = {
            column: {
                "count": counts.out_of_range,
                "max": counts.largest,
                "min_oob": counts.smallest,
                "vocab": self._limits[column],
            }
            for column, counts in self._counts.items()
            if counts.out_of_range
        }
        if path is None:
            log.info("Out-of-range IDs: %s", json.dumps(stats) if stats else "none")
        else:
            Path(path).write_text(json.dumps(stats, indent=2))
        return stats


def _raw_config(schema: PCVRSchema, lengths: Mapping[str, int], clip_vocab: bool) -> RunConfig:
    """Returns a config that leaves IDs and floats as they are in the files.

    A domain's times become a separate sequence, because their length may differ from that of its IDs.
    """
    ids = {column: feature for column, feature in schema.features().items() if feature_of(column, feature).table}
    features = {
        column: feature.replace(pooling="sum") if column in ids else feature.replace(scale="none")
        for column, feature in schema.features().items()
    }
    sequences: dict[str, SequenceConfig] = {}
    for name, sequence in schema.sequences().items():
        # The baseline's own loader keeps padding too.
        sequence = sequence.replace(max_length=lengths[name], keep_padding=True)
        if sequence.columns:
            sequences[name] = sequence.replace(times=None)
        if sequence.times:
            sequences[times_name(name)] = sequence.replace(columns=[])
    tables = {column: TableConfig(size=feature.limit or 1) for column, feature in ids.items()}
    embedding = EmbeddingConfig(encoding="identity", out_of_range="count" if clip_vocab else "fail", tables=tables)
    return RunConfig(
        data=DataConfig(time="timestamp"),
        tasks={"label": TASK},
        features=features,
        sequences=sequences,
        embedding=embedding,
    )


def get_pcvr_data(
    data_dir: PathLike,
    schema_path: PathLike,
    batch_size: int = 256,
    valid_ratio: float = 0.1,
    train_ratio: float = 1.0,
    num_workers: int = 16,
    buffer_batches: int = 20,
    shuffle_train: bool = True,
    seed: int = 42,
    clip_vocab: bool = True,
    seq_max_lens: Mapping[str, int] | None = None,
    **kwargs: Any,
) -> tuple[torch.utils.data.DataLoader[PCVRBatch], torch.utils.data.DataLoader[PCVRBatch], PCVRParquetDataset]:
    """Opens the TAAC PCVR baseline's data for training and validation. The last row groups validate.

    Args:
        data_dir: A folder of Parquet files.
        schema_path: The baseline's `schema.json`.
        batch_size: The number of rows in a batch.
        valid_ratio: The share of the row groups that validate.
        train_ratio: The share of the other row groups to train on, from the first.
        num_workers: The number of threads that read. No worker processes are started.
        buffer_batches: The least number of batches whose rows are shuffled together.
        shuffle_train: Whether to shuffle the training rows.
        seed: The seed of the shuffle.
        clip_vocab: Whether an ID past its vocabulary becomes 0 and is counted. If false, such an ID is an error.
        seq_max_lens: The most events to keep, for each domain whose limit should differ from the default.
        **kwargs: Ignored, as in the baseline.

    Returns:
        The training loader, the validation loader, and the training `PCVRParquetDataset`.

    Raises:
        UserError: If the files do not match the schema, or have too few row groups to split.

    Example:
        ```python
        from jagline.batches import get_pcvr_data

        # examples/make_pcvr.py writes such a folder.
        train, valid, dataset = get_pcvr_data("pcvr", "pcvr/schema.json", batch_size=64)
        padded = next(iter(train)).to_padded()
        ```
    """
    source = open_source(data_dir)
    if valid_ratio and len(source.row_groups) < 2:
        raise UserError(
            f"{source.name} has {len(source.row_groups)} row group(s), too few to split. Write smaller row groups, "
            f"or pass valid_ratio=0."
        )
    training, validation = split(
        source, DataConfig(split="tail", valid_ratio=float(valid_ratio), train_ratio=float(train_ratio))
    )
    held_out = len(validation.row_groups) if validation else 0
    threads = max(min(num_workers, os.cpu_count() or 1), 1)

    def dataset(shuffle: bool, first: int, last: int) -> PCVRParquetDataset:
        return PCVRParquetDataset(
            data_dir,
            schema_path,
            batch_size,
            seq_max_lens,
            shuffle,
            buffer_batches,
            (first, last),
            clip_vocab,
            seed=seed,
            threads=threads,
        )

    train = dataset(shuffle_train, 0, len(training.row_groups))
    valid = dataset(False, len(source.row_groups) - held_out, len(source.row_groups))
    return (
        torch.utils.data.DataLoader(train, batch_size=None),
        torch.utils.data.DataLoader(valid, batch_size=None),
        train,
    )
