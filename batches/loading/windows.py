"""A lease's microshards, read, encoded and put in their training order."""

import logging
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.block import Block, concatenate
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.plan import LANES, DataPlan, Lease, RowRange
from jagline.batches.planning.reading import RowGroupReader, located, named_columns
from jagline.batches.sources.base import RowGroup, UnreadableRowGroupError

log = logging.getLogger("jagline")

UNREADABLE = -1


@dataclass
class Window:
    lease: Lease
    block: Block
    order: np.ndarray  # per offset in the lease, its row in `block`, or UNREADABLE
    unreadable: tuple[RowRange, ...]
    counts: dict[str, IdCounts]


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
        self.plan, self.encoder = plan, encoder
        self._mode = {"labelled": labelled, "training": training}
        self._source = plan.selection.source
        optional = filter(self._source.find, encoder.optional_columns(labelled, training))
        names = [*encoder.columns(labelled, training), *optional, *carried]
        self._names = {name: self._source.require(name) for name in names}
        self._carried = carried
        self._columns = list(dict.fromkeys([*self._names.values(), *filter(None, [plan.selection.column])]))
        self._workers = min(workers, LANES)
        self._readers: dict[RowGroup, RowGroupReader] = {}
        self._cache: dict[RowRange, tuple[Block, np.ndarray]] = {}
        self._cache_room = cache_bytes
        self._lock = threading.Lock()
        self._reported: set[RowGroup] = set()
        self.empty = encoder.empty(labelled, training)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def read(self, lease: Lease) -> Window:
        lanes = [list(row_ranges) for _, row_ranges in groupby(lease.row_ranges, lambda row_range: row_range.row_group)]
        # A reader is worth keeping only for a row group that goes on in this lease.
        self._readers = {
            lane[0].row_group: self._readers[lane[0].row_group] for lane in lanes if lane[0].row_group in self._readers
        }
        if self._workers > 1 and len(lanes) > 1:
            with ThreadPoolExecutor(self._workers, "jagline-decode") as pool:
                results = [result for lane in pool.map(self._read_lane, lanes) for result in lane]
        else:
            results = self._read_lane(lease.row_ranges)
        blocks, places, unreadable, start = [], [], [], 0
        counts: dict[str, IdCounts] = {}
        for row_range, result in zip(lease.row_ranges, results, strict=True):
            if result is None:
                unreadable.append(row_range)
                places.append(np.full(row_range.selected, UNREADABLE))
            else:
                blocks.append(result[0])
                places.append(result[1] + start)
                add_counts(counts, result[0].counts)
                start += len(result[0])
        order = np.concatenate(places)[self.plan.order(lease)]
        return Window(lease, concatenate(blocks or [self.empty]), order, tuple(unreadable), counts)

    def _read_lane(self, row_ranges: Iterable[RowRange]) -> list[tuple[Block, np.ndarray] | None]:
        return [self._cache.get(row_range) or self._read_or_skip(row_range) for row_range in row_ranges]

    def _read_or_skip(self, row_range: RowRange) -> tuple[Block, np.ndarray] | None:
        try:
            encoded = self._encode(row_range)
        except UnreadableRowGroupError as error:
            if not self.plan.selection.skip_unreadable:
                raise
            if row_range.row_group not in self._reported:
                self._reported.add(row_range.row_group)
                log.warning("Skipping unreadable rows, as data.on_error=skip asks. %s", error)
            return None
        with self._lock:
            if (size := encoded[0].nbytes + encoded[1].nbytes) <= self._cache_room:
                self._cache[row_range] = encoded
                self._cache_room -= size
        return encoded

    def _encode(self, row_range: RowRange) -> tuple[Block, np.ndarray]:
        """The microshard's encoded rows, and which of them are selected."""
        if row_range.row_group not in self._readers:
            self._readers[row_range.row_group] = RowGroupReader(
                self._source, row_range.row_group, self._columns, self.plan.range_rows
            )
        rows = self._readers[row_range.row_group].read(row_range.start, row_range.rows)
        if row_range.start + row_range.rows == row_range.row_group.rows:
            del self._readers[row_range.row_group]
        mask = self.plan.selection.mask(row_range.first_row_id, rows)
        kept = np.arange(row_range.rows)
        selected = kept if mask is None else np.flatnonzero(mask)
        if not self._mode["training"] and mask is not None:  # few rows: cheaper to drop the rest than to encode them
            rows, kept, selected = rows.take(selected), selected, np.arange(len(selected))
        try:
            block = self.encoder.encode(named_columns(rows, self._names), kept + row_range.first_row_id, **self._mode)
        except BadValueError as error:
            raise located(error, self._source, row_range.row_group, (kept + row_range.start).tolist()) from None
        for name in self._carried:
            block.columns[f"carried/{name}"] = np.array(rows.column(self._names[name]).to_pylist(), object)
        return block, selected
