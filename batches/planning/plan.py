"""The data plan, which cuts row groups into microshards and groups these into each epoch's leases.

A microshard is a range of rows within one row group. A lease is a set of microshards whose rows are shuffled together.
The plan does not depend on the world size.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jagline.batches.keys.hashing import salted
from jagline.batches.planning.reading import RowGroupReader
from jagline.batches.planning.receipts import Microshard
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import RowGroup, UnreadableRowGroupError

FORMAT = 1
STREAM_PLAN = {"format": FORMAT, "stream": True}
_MICROSHARDS_PER_WINDOW = 8
# Microshards of these sizes are decoded two at a time.
_PAIRED_ROWS = range(1 << 13, 1 << 16)
# This many row groups are read side by side. Each is read only forwards, so that none is decoded twice.
LANES = 4


@dataclass(frozen=True)
class RowRange:
    """A microshard, as the reader needs it."""

    row_group: RowGroup
    start: int  # within the row group
    rows: int
    first_row_id: int  # within the source
    # how many of the rows the plan's selection picks
    selected: int


@dataclass(frozen=True)
class Lease:
    """The microshards of one shuffle window.

    An epoch trains its leases one after another. `start` is the number of rows in the leases before this one.
    """

    epoch: int
    number: int
    row_ranges: tuple[RowRange, ...]
    start: int
    rows: int

    @property
    def id(self) -> str:
        return f"epoch-{self.epoch}/lease-{self.number}"


def permutation(count: int, *seeds: int) -> np.ndarray:
    """Returns a permutation of `range(count)` that depends only on the seeds.

    NumPy's generators are not used, since their output may change between versions.
    """
    salt = 0
    for seed in seeds:
        salt = int(salted(np.array([seed], np.uint64), salt)[0])
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    # Each index goes into the low bits of its hash, so sorting the hashes shuffles the indices.
    packed = salted(np.arange(count), salt) & ~index_mask | np.arange(count, dtype=np.uint64)
    packed.sort()
    return (packed & index_mask).view(np.int64)


class Leasing:
    """Groups microshards into each epoch's leases. It reads no data, so an audit can rebuild it from `to_dict`."""

    def __init__(
        self, files: list[str], row_ranges: list[RowRange], window_rows: int, shuffle: bool, seed: int
    ) -> None:
        self.files = files
        self.row_ranges = row_ranges
        self.window_rows = window_rows
        self.shuffle = shuffle
        self.seed = seed
        self.rows = sum(row_range.selected for row_range in row_ranges)
        # This holds the `first_row_id` of each microshard that must share a lease with the one before it.
        self.joined: set[int] = set()

    def to_dict(self) -> dict[str, Any]:
        settings = {"format": FORMAT, "window_rows": self.window_rows, "shuffle": self.shuffle, "seed": self.seed}
        stored = settings | {"files": self.files, "microshards": [astuple(row_range) for row_range in self.row_ranges]}
        return stored | ({"joined": sorted(self.joined)} if self.joined else {})

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Leasing":
        row_ranges = [RowRange(RowGroup(*row_group), *rest) for row_group, *rest in stored["microshards"]]
        leasing = Leasing(stored["files"], row_ranges, stored["window_rows"], stored["shuffle"], stored["seed"])
        leasing.joined = set(stored.get("joined", ()))
        return leasing

    def leases(self, epoch: int) -> list[Lease]:
        windows: list[list[RowRange]] = []
        room = 0
        for unit in self._interleaved(epoch) if self.shuffle else self._units():
            if room <= 0:
                windows.append([])
                room = self.window_rows
            windows[-1] += unit
            room -= sum(row_range.selected for row_range in unit)
        leases = []
        start = 0
        for number, row_ranges in enumerate(windows):
            rows = sum(row_range.selected for row_range in row_ranges)
            in_file_order = tuple(sorted(row_ranges, key=lambda row_range: row_range.first_row_id))
            leases.append(Lease(epoch, number, in_file_order, start, rows))
            start += rows
        return leases

    def order(self, lease: Lease) -> np.ndarray:
        """Returns the training order of the lease's rows, as indices into its microshards' selected rows."""
        if not self.shuffle:
            return np.arange(lease.rows)
        return permutation(lease.rows, self.seed, lease.epoch, lease.number + 1)

    def microshards(self, row_ranges: tuple[RowRange, ...]) -> list[Microshard]:
        return [
            Microshard(
                self.files[row_range.row_group.file], row_range.row_group.first_row + row_range.start, row_range.rows
            )
            for row_range in row_ranges
        ]

    def _units(self) -> list[list[RowRange]]:
        """Returns the microshards in file order, grouped into the units that no lease may divide."""
        units: list[list[RowRange]] = []
        for row_range in self.row_ranges:
            if row_range.first_row_id not in self.joined:
                units.append([])
            units[-1].append(row_range)
        return units

    def _interleaved(self, epoch: int) -> list[list[RowRange]]:
        """Shuffles the row groups, and returns their units taken in turn from `LANES` row groups at a time."""
        row_groups = [deque(units) for _, units in groupby(self._units(), lambda unit: unit[-1].row_group)]
        waiting = deque(row_groups[index] for index in permutation(len(row_groups), self.seed, epoch, 0))
        lanes: deque[deque[list[RowRange]]] = deque()
        order = []
        while waiting or lanes:
            lane = waiting.popleft() if waiting and len(lanes) < LANES else lanes.popleft()
            order.append(lane.popleft())
            if lane:
                lanes.append(lane)
        return order


class DataPlan(Leasing):
    """Cuts the selected rows of a source into microshards."""

    longest_request = 1  # Requests stay whole, so a batch may exceed its share by this many rows less one.

    def __init__(self, selection: Selection, window_rows: int, shuffle: bool = False, seed: int = 0) -> None:
        self.selection = selection
        self.range_rows = max(window_rows // _MICROSHARDS_PER_WINDOW, 1)
        row_ranges = [row_range for row_range in self._split_row_groups() if row_range.selected]
        super().__init__([file.name for file in selection.source.files], row_ranges, window_rows, shuffle, seed)

    @property
    def decode_rows(self) -> int:
        """The number of rows to decode at a time.

        Microshards of medium size are decoded in pairs, because each chunk pulls every Parquet dictionary into the
        CPU's cache again. They are not paired when unreadable rows are skipped, as damage to one would then lose both.
        """
        return self.range_rows * (2 if self.range_rows in _PAIRED_ROWS and not self.selection.skip_unreadable else 1)

    def _split_row_groups(self) -> list[RowRange]:
        selection = self.selection
        row_ranges = []
        file_starts = selection.first_row_ids()
        for row_group in selection.row_groups:
            reader = None
            if selection.column:
                reader = RowGroupReader(selection.source, row_group, [selection.column], self.range_rows)
            for start in range(0, row_group.rows, self.range_rows):
                rows = min(self.range_rows, row_group.rows - start)
                first = int(file_starts[row_group.file]) + row_group.first_row + start
                row_ranges.append(
                    RowRange(row_group, start, rows, first, self._count_selected(reader, start, rows, first))
                )
        return row_ranges

    def _count_selected(self, reader: RowGroupReader | None, start: int, rows: int, first_row_id: int) -> int:
        selection = self.selection
        if selection.rule is None:
            return rows
        try:
            mask = (
                selection.mask(first_row_id, reader.read(start, rows))
                if reader
                else selection.rule(first_row_id, rows, None)
            )
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise
            return rows  # The loader will fail on these rows too, and record them as skipped.
        return int(np.count_nonzero(mask))  # type: ignore[arg-type]
