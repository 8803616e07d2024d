"""A data plan for a listwise loss: no lease divides a request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagline.batches.encode.arrays import BadValueError, offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.planning.plan import DataPlan, Lease, RowRange, permutation
from jagline.batches.planning.reading import RowGroupReader, located
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.configs.common.errors import UserError

_LARGEST_LEASE_BYTES = 2 << 30
# Every batch is padded by the length of the longest request. A request may therefore be no longer than a batch, or than
# this if batches are smaller.
_ALWAYS_ALLOWED_ROWS = 4096


class _MicroshardRequests(NamedTuple):
    row_range: RowRange
    selected: np.ndarray  # the indices of the selected rows within the microshard
    keys: np.ndarray  # the request of each selected row


class RequestPlan(DataPlan):
    """A plan that keeps the rows of each request in one lease.

    Where a request runs past the end of a microshard, its remaining rows are cut off the next microshard and joined to
    the first. If the rows of some request are not adjacent, the whole epoch becomes one lease.
    """

    def __init__(
        self, selection: Selection, window_rows: int, shuffle: bool, seed: int, request: str, batch_size: int
    ) -> None:
        super().__init__(selection, window_rows, shuffle, seed)
        source = selection.source
        self.request = source.require(request)
        keys, sizes = self._cut_at_requests()
        distinct, inverse = np.unique(keys, return_inverse=True)
        if len(distinct) < len(keys):
            if self.rows > window_rows and self.rows * source.row_bytes(source.schema.names) > _LARGEST_LEASE_BYTES:
                raise UserError(
                    f"The rows of a request lie apart in {source.name}, which is too large to regroup in memory. Sort "
                    f"it by {self.request!r}, or set data.window_rows={self.rows} to hold it whole."
                )
            self.joined = {row_range.first_row_id for row_range in self.row_ranges[1:]}
        self.longest_request = int(np.bincount(inverse, sizes).max(initial=1))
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
        """Returns a training order that keeps each request's rows together, and the offsets of the requests' bounds.

        `keys` holds the request of each of the lease's selected rows.
        """
        _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        request_ranks = (
            permutation(len(first_rows), self.seed, lease.epoch, lease.number + 1) if self.shuffle else first_rows
        )
        sizes = np.bincount(request_ranks[inverse])
        return np.argsort(request_ranks[inverse], kind="stable"), offsets_of(sizes[sizes > 0])

    def _cut_at_requests(self) -> tuple[np.ndarray, np.ndarray]:
        """Cuts and joins `row_ranges` so that no unit of joined microshards ends inside a request.

        Returns the distinct requests of one unit after another, and the number of rows that each has in its unit.
        """
        row_ranges: list[RowRange] = []
        unit_tallies = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
        unit_keys = [np.zeros(0, np.uint64)]
        for row_range, rows, keys in self._selected_requests():
            # This counts the leading rows that continue the previous microshard's last request.
            continued = 0
            if len(keys) and len(unit_keys[-1]):
                continued = int(np.append(keys != unit_keys[-1][-1], True).argmax())
            if continued:
                cut = int(rows[continued]) if continued < len(keys) else row_range.rows
                self.joined.add(row_range.first_row_id)
                row_ranges.append(replace(row_range, rows=cut, selected=continued))
                unit_keys.append(keys[:continued])
                if continued == len(keys):
                    continue
                start = row_range.start + cut
                first_row_id = row_range.first_row_id + cut
                row_range = RowRange(
                    row_range.row_group, start, row_range.rows - cut, first_row_id, len(keys) - continued
                )
            unit_tallies.append(np.unique(np.concatenate(unit_keys), return_counts=True))
            row_ranges.append(row_range)
            unit_keys = [keys[continued:]]
        unit_tallies.append(np.unique(np.concatenate(unit_keys), return_counts=True))
        self.row_ranges = row_ranges
        keys, sizes = map(np.concatenate, zip(*unit_tallies, strict=True))
        return keys, sizes

    def _selected_requests(self) -> Iterator[_MicroshardRequests]:
        """Yields the requests of each microshard's selected rows. An unreadable microshard has none."""
        selection = self.selection
        source = self.selection.source
        group = None
        columns = list(dict.fromkeys(filter(None, [self.request, selection.column])))
        for row_range in self.row_ranges:
            if row_range.row_group != group:
                group = row_range.row_group
                reader = RowGroupReader(source, group, columns, self.range_rows)
            try:
                rows = reader.read(row_range.start, row_range.rows)
            except UnreadableRowGroupError:
                if not selection.skip_unreadable:
                    raise
                yield _MicroshardRequests(row_range, np.zeros(0, np.int64), np.zeros(0, np.uint64))
                continue
            try:
                keys, present = canonical_keys(rows[self.request])
                if present is not None and not present.all():
                    raise BadValueError("the row has no request. Fill it in, or drop it.", int(present.argmin()))
            except BadValueError as error:
                error.column = self.request
                rows_in_group = range(row_range.start, row_range.start + row_range.rows)
                raise located(error, source, row_range.row_group, rows_in_group) from None
            mask = selection.mask(row_range.first_row_id, rows)
            selected = np.arange(len(rows)) if mask is None else np.flatnonzero(mask)
            yield _MicroshardRequests(row_range, selected, keys[selected])
