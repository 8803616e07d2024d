"""A lease's microshards, read, encoded and put in their training order."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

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

UNREADABLE = -1
Encoded = tuple[Block, np.ndarray]  # a microshard's rows, and which of them are selected


@dataclass
class Window:
    lease: Lease
    rows: RowPool
    order: np.ndarray  # per offset in the lease, its address in `rows`, or UNREADABLE
    unreadable: tuple[RowRange, ...]
    counts: dict[str, IdCounts]
    request_bounds: np.ndarray | None = None

    def cut(self, offset: int) -> int:
        """Where a batch that is due to end at `offset` does end: a request goes whole to where its first row falls."""
        bounds = self.request_bounds
        return offset if bounds is None else int(bounds[np.searchsorted(bounds, offset)])


class WindowReader:
    """Keeps up to `cache_bytes` of encoded microshards for later epochs.

    The cache lives and dies with this object and its one encoder, and `check_unchanged` guards the files.
    `carried` columns travel with their rows as Python values.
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
        self._mode = {"labelled": labelled, "training": training}
        self._source = plan.selection.source
        optional = [name for name in encoder.optional_columns(labelled, training) if self._source.find(name)]
        self._request = plan.request if isinstance(plan, RequestPlan) else None
        names = [*encoder.columns(labelled, training), *optional, *carried, *filter(None, [self._request])]
        self._names = {name: self._source.require(name) for name in names}
        ids = dictionary_columns(encoder.config) - {*carried}
        others = {plan.selection.column, *(spelling for name, spelling in self._names.items() if name not in ids)}
        self._dictionaries = set(self._names.values()) - others
        self._carried = carried
        self._columns = list(dict.fromkeys([*self._names.values(), *filter(None, [plan.selection.column])]))
        self._workers = workers
        self._readers: dict[RowGroup, RowGroupReader] = {}
        self._cache: dict[RowRange, Encoded] = {}
        self._cache_room = cache_bytes
        self._lock = threading.Lock()
        self._reported: set[RowGroup] = set()
        self.empty = encoder.empty(labelled, training)
        if self._request:
            self.empty.columns["groups"] = np.zeros(0, np.int64)
        values = plan.rows * self._source.row_bytes(self._columns) / 8
        compiled.count_work(int(values * _kernel_gain(encoder, (encoder.config.train.epochs or 1) if training else 1)))

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def read(self, lease: Lease) -> Window:
        lanes = [list(row_ranges) for _, row_ranges in groupby(lease.row_ranges, lambda row_range: row_range.row_group)]
        # A reader is worth keeping only for a row group that goes on in this lease.
        self._readers = {
            lane[0].row_group: self._readers[lane[0].row_group] for lane in lanes if lane[0].row_group in self._readers
        }
        if self._workers == 1:
            results = [self._decode(row_range)() for row_range in lease.row_ranges]
        else:
            # A row group decodes only forwards, but each microshard can be encoded as soon as it is there.
            with (
                ThreadPoolExecutor(self._workers, "jagline-encode") as encoders,
                ThreadPoolExecutor(self._workers, "jagline-decode") as decoders,
            ):

                def read_lane(lane: list[RowRange]) -> list[Future[Encoded | None]]:
                    return [encoders.submit(self._decode(row_range)) for row_range in lane]

                results = [future.result() for lane in decoders.map(read_lane, lanes) for future in lane]
        blocks: list[Block] = []
        addresses = []
        unreadable = []
        counts: dict[str, IdCounts] = {}
        for row_range, result in zip(lease.row_ranges, results, strict=True):
            if result is None:
                unreadable.append(row_range)
                addresses.append(np.full(row_range.selected, UNREADABLE))
            else:
                addresses.append(result[1] + (len(blocks) << BLOCK_SHIFT))
                blocks.append(result[0])
                add_counts(counts, result[0].counts)
        order, bounds = self._order(lease, results)
        rows = RowPool(blocks or [self.empty])
        return Window(lease, rows, np.concatenate(addresses)[order], tuple(unreadable), counts, bounds)

    def _order(self, lease: Lease, results: list[Encoded | None]) -> tuple[np.ndarray, np.ndarray | None]:
        if not isinstance(self.plan, RequestPlan):
            return self.plan.order(lease), None
        requests = [  # an unreadable row is a request of its own
            result[0].columns["groups"][result[1]]
            if result
            else salted(np.arange(row_range.selected) + row_range.first_row_id, 0).view(np.int64)
            for row_range, result in zip(lease.row_ranges, results, strict=True)
        ]
        return self.plan.request_order(lease, np.concatenate(requests))

    def _decode(self, row_range: RowRange) -> Callable[[], Encoded | None]:
        """Reads a microshard, and gives the rest of the work on it. That gives None if it is unreadable."""
        if cached := self._cache.get(row_range):
            return lambda: cached
        group = row_range.row_group
        if group not in self._readers:
            # Beyond a thread per lane, Arrow spreads the columns over its own.
            hints = self._dictionaries, self._workers > LANES
            self._readers[group] = RowGroupReader(self._source, group, self._columns, self.plan.decode_rows, *hints)
        try:
            rows = self._readers[group].read(row_range.start, row_range.rows)
        except UnreadableRowGroupError as error:
            if not self.plan.selection.skip_unreadable:
                raise
            if group not in self._reported:
                self._reported.add(group)
                log.warning("Skipping unreadable rows, as data.on_error=skip asks. %s", error)
            return lambda: None
        if row_range.start + row_range.rows == group.rows:
            del self._readers[group]
        return lambda: self._keep(row_range, self._encode(row_range, rows))

    def _keep(self, row_range: RowRange, encoded: Encoded) -> Encoded:
        with self._lock:
            if (size := encoded[0].nbytes + encoded[1].nbytes) <= self._cache_room:
                self._cache[row_range] = encoded
                self._cache_room -= size
        return encoded

    def _encode(self, row_range: RowRange, rows: pa.RecordBatch) -> Encoded:
        mask = self.plan.selection.mask(row_range.first_row_id, rows)
        kept = np.arange(row_range.rows)
        selected = kept if mask is None else np.flatnonzero(mask)
        if not self._mode["training"] and mask is not None:  # few rows: cheaper to drop the rest than to encode them
            rows = rows.take(selected)
            kept = selected
            selected = np.arange(len(selected))
        try:
            block = self.encoder.encode(named_columns(rows, self._names), kept + row_range.first_row_id, **self._mode)
        except BadValueError as error:
            raise located(error, self._source, row_range.row_group, (kept + row_range.start).tolist()) from None
        if self._request:
            block.columns["groups"] = canonical_keys(rows.column(self._request))[0].view(np.int64)
        if not self._mode["training"]:
            count_missing(
                block.counts, {name: rows.column(self._names[name]) for name in self.encoder.watched_columns()}
            )
        for name in self._carried:
            block.columns[f"carried/{name}"] = np.array(rows.column(self._names[name]).to_pylist(), object)
        return block, selected


def _kernel_gain(encoder: Encoder, epochs: int) -> float:
    """About how much the kernels save per value over the whole job, in looked-up IDs."""
    if any(table.dynamic for table in encoder.layout.tables.values()):
        return 6 * epochs
    return bool(encoder.statistics.vocabularies or encoder.layout.sequences) + epochs / 4
