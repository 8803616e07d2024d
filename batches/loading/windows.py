"""Reads and encodes the microshards of a lease, and puts their rows in training order."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.block import Block
from jagline.batches.encode.counts import IdCounts, add_counts, count_missing
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.shuffling import BLOCK_SHIFT, RowPool
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.layout import dictionary_columns
from jagline.batches.keys import compiled
from jagline.batches.keys.hashing import salted
from jagline.batches.planning.plan import LANES, DataPlan, Lease, RowRange
from jagline.batches.planning.reading import RowGroupReader, located, named_columns
from jagline.batches.planning.requests import RequestPlan
from jagline.batches.sources.base import RowGroup, UnreadableRowGroupError

log = logging.getLogger("jagline")

UNREADABLE = -1  # the address of a row that could not be read


class EncodedMicroshard(NamedTuple):
    block: Block
    selected: np.ndarray  # the indices in `block` of the rows that the plan selects


class MicroshardCache:
    """Keeps encoded microshards until they fill `room` bytes. Readers that encode the same rows alike may share one."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._microshards: dict[RowRange, EncodedMicroshard] = {}
        self._lock = threading.Lock()

    def get(self, row_range: RowRange) -> EncodedMicroshard | None:
        return self._microshards.get(row_range)

    def keep_if_room(self, row_range: RowRange, encoded: EncodedMicroshard) -> EncodedMicroshard:
        size = encoded.block.nbytes + encoded.selected.nbytes
        with self._lock:
            if size <= self._room:
                self._microshards[row_range] = encoded
                self._room -= size
        return encoded


@dataclass
class Window:
    """The encoded rows of one lease."""

    lease: Lease
    rows: RowPool
    order: np.ndarray  # for each offset in the lease, the row's address in `rows`, or UNREADABLE
    unreadable: tuple[RowRange, ...]
    counts: dict[str, IdCounts]
    # under a listwise loss, the offsets at which requests begin and end
    request_bounds: np.ndarray | None = None

    def cut(self, offset: int) -> int:
        """Moves a batch's boundary forward to the next boundary between requests, if requests must stay whole."""
        bounds = self.request_bounds
        return offset if bounds is None else int(bounds[np.searchsorted(bounds, offset)])


class WindowReader:
    """Turns leases into windows, and keeps up to `cache_bytes` of encoded microshards for later epochs.

    The cache cannot go out of date: it belongs to one encoding, and `check_unchanged` raises if the files change. The
    `carried` columns are not encoded, and stay with their rows as Python values.
    """

    def __init__(
        self,
        plan: DataPlan,
        encoder: Encoder,
        labelled: bool,
        training: bool,
        cache_bytes: int = 0,
        workers: int = 1,
        carried: Sequence[str] = (),
    ) -> None:
        self.plan = plan
        self.encoder = encoder
        self._labelled = labelled
        self._training = training
        self._source = plan.selection.source
        optional = [name for name in encoder.optional_columns(labelled, training) if self._source.find(name)]
        self._request = plan.request if isinstance(plan, RequestPlan) else None
        names = [*encoder.columns(labelled, training), *optional, *carried, *filter(None, [self._request])]
        self._names = {name: self._source.require(name) for name in names}  # to the source's spelling of each
        # A column may be read as an Arrow dictionary only if it is used for nothing but IDs.
        id_columns = dictionary_columns(encoder.config) - {*carried}
        plain_columns = {spelling for name, spelling in self._names.items() if name not in id_columns}
        self._dictionaries = set(self._names.values()) - plain_columns - {plan.selection.column}
        self._carried = carried
        self._columns = list(dict.fromkeys([*self._names.values(), *filter(None, [plan.selection.column])]))
        self._workers = workers
        self._readers: dict[RowGroup, RowGroupReader] = {}
        self.cache = MicroshardCache(cache_bytes)
        self._reported_unreadable: set[RowGroup] = set()
        self.empty = encoder.empty(labelled, training)
        if self._request:
            self.empty.columns["groups"] = np.zeros(0, np.int64)
        values = plan.rows * self._source.row_bytes(self._columns) / 8
        epochs = (encoder.config.train.epochs or 1) if training else 1
        compiled.count_work(int(values * _kernel_gain(encoder, epochs)))

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def read(self, lease: Lease) -> Window:
        results = self._read_microshards(lease)
        blocks: list[Block] = []
        addresses = []
        unreadable = []
        counts: dict[str, IdCounts] = {}
        for row_range, result in zip(lease.row_ranges, results, strict=True):
            if result is None:
                unreadable.append(row_range)
                addresses.append(np.full(row_range.selected, UNREADABLE))
            else:
                addresses.append(result.selected + (len(blocks) << BLOCK_SHIFT))
                blocks.append(result.block)
                add_counts(counts, result.block.counts)
        order, bounds = self._order(lease, results)
        rows = RowPool(blocks or [self.empty])
        return Window(lease, rows, np.concatenate(addresses)[order], tuple(unreadable), counts, bounds)

    def _read_microshards(self, lease: Lease) -> list[EncodedMicroshard | None]:
        """Returns the lease's microshards in order, with None for each that is unreadable."""
        by_row_group = {
            row_group: list(row_ranges)
            for row_group, row_ranges in groupby(lease.row_ranges, lambda row_range: row_range.row_group)
        }
        # An open reader is worth keeping only if this lease continues its row group.
        self._readers = {group: reader for group, reader in self._readers.items() if group in by_row_group}
        if self._workers == 1:
            return [self._decode(row_range)() for row_range in lease.row_ranges]
        # A row group can only be decoded in order, but each microshard can be encoded as soon as it is decoded.
        with (
            ThreadPoolExecutor(self._workers, "jagline-encode") as encoders,
            ThreadPoolExecutor(self._workers, "jagline-decode") as decoders,
        ):

            def read_lane(lane: list[RowRange]) -> list[Future[EncodedMicroshard | None]]:
                return [encoders.submit(self._decode(row_range)) for row_range in lane]

            return [future.result() for lane in decoders.map(read_lane, by_row_group.values()) for future in lane]

    def _order(self, lease: Lease, results: list[EncodedMicroshard | None]) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the training order of the lease's rows and, under a listwise loss, the bounds of its requests."""
        if not isinstance(self.plan, RequestPlan):
            return self.plan.order(lease), None
        requests = []
        for row_range, result in zip(lease.row_ranges, results, strict=True):
            if result is None:  # Each unreadable row counts as a request by itself.
                requests.append(salted(np.arange(row_range.selected) + row_range.first_row_id, 0).view(np.int64))
            else:
                requests.append(result.block.columns["groups"][result.selected])
        return self.plan.request_order(lease, np.concatenate(requests))

    def _decode(self, row_range: RowRange) -> Callable[[], EncodedMicroshard | None]:
        """Decodes a microshard, and returns a function that encodes it, so that another thread can do so.

        That function returns None if the microshard is unreadable.
        """
        if cached := self.cache.get(row_range):
            return lambda: cached
        group = row_range.row_group
        if group not in self._readers:
            self._readers[group] = RowGroupReader(
                self._source,
                group,
                self._columns,
                self.plan.decode_rows,
                self._dictionaries,
                threads=self._workers > LANES,  # With cores to spare, Arrow decodes the columns in parallel.
            )
        try:
            rows = self._readers[group].read(row_range.start, row_range.rows)
        except UnreadableRowGroupError as error:
            if not self.plan.selection.skip_unreadable:
                raise
            if group not in self._reported_unreadable:
                self._reported_unreadable.add(group)
                log.warning("Skipping unreadable rows, as data.on_error=skip asks. %s", error)
            return lambda: None
        if row_range.start + row_range.rows == group.rows:
            del self._readers[group]
        return lambda: self.cache.keep_if_room(row_range, self._encode(row_range, rows))

    def _encode(self, row_range: RowRange, rows: pa.RecordBatch) -> EncodedMicroshard:
        mask = self.plan.selection.mask(row_range.first_row_id, rows)
        kept = np.arange(row_range.rows)
        selected = kept if mask is None else np.flatnonzero(mask)
        if not self._training and mask is not None:
            # Validation selects few rows, so dropping the others is cheaper than encoding them.
            rows = rows.take(selected)
            kept = selected
            selected = np.arange(len(selected))
        try:
            block = self.encoder.encode(
                named_columns(rows, self._names),
                kept + row_range.first_row_id,
                labelled=self._labelled,
                training=self._training,
            )
        except BadValueError as error:
            raise located(error, self._source, row_range.row_group, (kept + row_range.start).tolist()) from None
        if self._request:
            block.columns["groups"] = canonical_keys(rows.column(self._request))[0].view(np.int64)
        if not self._training:
            count_missing(
                block.counts, {name: rows.column(self._names[name]) for name in self.encoder.watched_columns()}
            )
        for name in self._carried:
            block.columns[f"carried/{name}"] = np.array(rows.column(self._names[name]).to_pylist(), object)
        return EncodedMicroshard(block, selected)


def _kernel_gain(encoder: Encoder, epochs: int) -> float:
    """Estimates the time that the Numba kernels save on each value over the whole job.

    The unit is the time that they save on looking up one ID.
    """
    if any(table.dynamic for table in encoder.layout.tables.values()):
        return 6 * epochs
    return bool(encoder.statistics.vocabularies or encoder.layout.sequences) + epochs / 4
