"""A data plan for a listwise loss: no lease divides a request."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jagline.batches.encode.arrays import BadValueError, offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.planning.plan import DataPlan, Lease, RowRange, permutation
from jagline.batches.planning.reading import RowGroupReader, located
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.configs.common.errors import UserError

_LARGEST_LEASE_BYTES = 2 << 30
# Every batch is padded by the longest request, which must not come to dwarf it.
_ALWAYS_ALLOWED_ROWS = 4096


class RequestPlan(DataPlan):
    """Where a request runs over a microshard's end, its last rows become a microshard that is joined to that one.

    If the rows of some request lie apart, the whole epoch is one lease.
    """

    def __init__(
        self, selection: Selection, window_rows: int, shuffle: bool, seed: int, request: str, batch_size: int
    ) -> None:
        super().__init__(selection, window_rows, shuffle, seed)
        source = selection.source
        self.request = source.require(request)
        keys, sizes = self._cut_at_requests()
        distinct, codes = np.unique(keys, return_inverse=True)
        if len(distinct) < len(keys):
            if self.rows > window_rows and self.rows * source.row_bytes(source.schema.names) > _LARGEST_LEASE_BYTES:
                raise UserError(
                    f"The rows of a request lie apart in {source.name}, which is too large to regroup in memory. Sort "
                    f"it by {self.request!r}, or set data.window_rows={self.rows} to hold it whole."
                )
            self.joined = {row_range.first_row_id for row_range in self.row_ranges[1:]}
        self.longest_request = int(np.bincount(codes, sizes).max(initial=1))
        if self.longest_request > max(batch_size, _ALWAYS_ALLOWED_ROWS):
            raise UserError(
                f"One request of {source.name} has {self.longest_request:,} rows, and a batch only {batch_size:,}. "
                f"Check that {self.request!r} is the request column, or raise train.batch_size."
            )
        if self.longest_request == 1 and len(keys):
            raise UserError(
                f"Every request of {source.name} has one row, so a softmax within it has nothing to learn. "
                f"Check that {self.request!r} is the request column."
            )

    def request_order(self, lease: Lease, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `order`, for rows with these requests, each kept together; and the offsets at which requests meet."""
        _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
        turns = permutation(len(first_rows), self.seed, lease.epoch, lease.number + 1) if self.shuffle else first_rows
        sizes = np.bincount(turns[codes])
        return np.argsort(turns[codes], kind="stable"), offsets_of(sizes[sizes > 0])

    def _cut_at_requests(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the requests of each set of joined microshards, end to end, and their sizes there."""
        row_ranges: list[RowRange] = []
        found = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
        unit = [np.zeros(0, np.uint64)]
        for row_range, rows, keys in self._selected_requests():
            head = 0
            if len(keys) and len(unit[-1]):
                head = int(np.append(keys != unit[-1][-1], True).argmax())
            if head:
                cut = int(rows[head]) if head < len(keys) else row_range.rows
                self.joined.add(row_range.first_row_id)
                row_ranges.append(replace(row_range, rows=cut, selected=head))
                unit.append(keys[:head])
                if head == len(keys):
                    continue
                start = row_range.start + cut
                first = row_range.first_row_id + cut
                row_range = RowRange(row_range.row_group, start, row_range.rows - cut, first, len(keys) - head)
            found.append(np.unique(np.concatenate(unit), return_counts=True))
            row_ranges.append(row_range)
            unit = [keys[head:]]
        found.append(np.unique(np.concatenate(unit), return_counts=True))
        self.row_ranges = row_ranges
        keys, sizes = map(np.concatenate, zip(*found, strict=True))
        return keys, sizes

    def _selected_requests(self) -> Iterator[tuple[RowRange, np.ndarray, np.ndarray]]:
        """Each microshard, with its selected rows and their requests: none, if it is unreadable."""
        selection = self.selection
        source = self.selection.source
        group = None
        columns = list(dict.fromkeys(filter(None, [self.request, selection.column])))
        for row_range in self.row_ranges:
            if row_range.row_group != group:
                reader = RowGroupReader(source, group := row_range.row_group, columns, self.range_rows)
            try:
                rows = reader.read(row_range.start, row_range.rows)
            except UnreadableRowGroupError:
                if not selection.skip_unreadable:
                    raise
                yield row_range, np.zeros(0, np.int64), np.zeros(0, np.uint64)
                continue
            try:
                keys, present = canonical_keys(rows[self.request])
                if present is not None and not present.all():
                    raise BadValueError("the row has no request. Fill it in, or drop it.", int(present.argmin()))
            except BadValueError as error:
                error.column = self.request
                places = range(row_range.start, row_range.start + row_range.rows)
                raise located(error, source, row_range.row_group, places) from None
            mask = selection.mask(row_range.first_row_id, rows)
            selected = np.arange(len(rows)) if mask is None else np.flatnonzero(mask)
            yield row_range, selected, keys[selected]
