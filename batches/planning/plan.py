"""The data plan: microshards cut from the footers, and each epoch's leases. It knows nothing of the world size."""

from collections import deque
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jagline.batches.planning.reading import PartReader
from jagline.batches.planning.receipts import Microshard
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Part, UnreadablePartError
from jagline.configs.common.hashing import salted

FORMAT = 1
STREAM_PLAN = {"format": FORMAT, "stream": True}
_MICROSHARDS_PER_WINDOW = 8
# Row groups that are read side by side, each forwards only, so that none is decoded twice.
LANES = 4


@dataclass(frozen=True)
class Cut:
    """A microshard, as the reader needs it."""

    part: Part
    start: int  # within the part
    rows: int
    first_row_id: int  # within the source
    selected: int


@dataclass(frozen=True)
class Lease:
    """One shuffle window.

    The leases of an epoch lie end to end on a line of its rows, and this one begins at `start`.
    """

    epoch: int
    number: int
    cuts: tuple[Cut, ...]
    start: int
    rows: int

    @property
    def id(self) -> str:
        return f"epoch-{self.epoch}/lease-{self.number}"


def permutation(count: int, *seeds: int) -> np.ndarray:
    """A pure function of the seeds. NumPy's generators make no such promise across its versions."""
    salt = 0
    for seed in seeds:
        salt = int(salted(np.array([seed], np.uint64), salt)[0])
    places = np.uint64((1 << count.bit_length()) - 1)
    packed = salted(np.arange(count), salt) & ~places | np.arange(count, dtype=np.uint64)
    packed.sort()
    return (packed & places).view(np.int64)


class Leasing:
    """How microshards become each epoch's leases. It needs no data, so an audit can rebuild it from `to_dict`."""

    def __init__(self, files: list[str], cuts: list[Cut], window_rows: int, shuffle: bool, seed: int) -> None:
        self.files, self.cuts, self.window_rows, self.shuffle, self.seed = files, cuts, window_rows, shuffle, seed
        self.rows = sum(cut.selected for cut in cuts)

    def to_dict(self) -> dict[str, Any]:
        settings = {"format": FORMAT, "window_rows": self.window_rows, "shuffle": self.shuffle, "seed": self.seed}
        return settings | {"files": self.files, "microshards": [astuple(cut) for cut in self.cuts]}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Leasing":
        cuts = [Cut(Part(*part), *rest) for part, *rest in stored["microshards"]]
        return Leasing(stored["files"], cuts, stored["window_rows"], stored["shuffle"], stored["seed"])

    def leases(self, epoch: int) -> list[Lease]:
        windows: list[list[Cut]] = []
        room = 0
        for cut in self._interleaved(epoch) if self.shuffle else self.cuts:
            if room <= 0:
                windows.append([])
                room = self.window_rows
            windows[-1].append(cut)
            room -= cut.selected
        leases, start = [], 0
        for number, cuts in enumerate(windows):
            rows = sum(cut.selected for cut in cuts)
            leases.append(Lease(epoch, number, tuple(sorted(cuts, key=lambda cut: cut.first_row_id)), start, rows))
            start += rows
        return leases

    def order(self, lease: Lease) -> np.ndarray:
        """The lease's rows in training order, as places among its microshards' selected rows."""
        return (
            permutation(lease.rows, self.seed, lease.epoch, lease.number + 1) if self.shuffle else np.arange(lease.rows)
        )

    def microshards(self, cuts: tuple[Cut, ...]) -> list[Microshard]:
        return [Microshard(self.files[cut.part.file], cut.part.first_row + cut.start, cut.rows) for cut in cuts]

    def _interleaved(self, epoch: int) -> list[Cut]:
        parts = [deque(cuts) for _, cuts in groupby(self.cuts, lambda cut: cut.part)]
        waiting = deque(parts[place] for place in permutation(len(parts), self.seed, epoch, 0))
        lanes: deque[deque[Cut]] = deque()
        order = []
        while waiting or lanes:
            lane = waiting.popleft() if waiting and len(lanes) < LANES else lanes.popleft()
            order.append(lane.popleft())
            if lane:
                lanes.append(lane)
        return order


class DataPlan(Leasing):
    def __init__(self, selection: Selection, window_rows: int, shuffle: bool = False, seed: int = 0) -> None:
        self.selection = selection
        self.cut_rows = max(window_rows // _MICROSHARDS_PER_WINDOW, 1)
        cuts = [cut for cut in self._cut_parts() if cut.selected]
        super().__init__([file.name for file in selection.source.files], cuts, window_rows, shuffle, seed)

    def _cut_parts(self) -> list[Cut]:
        selection, cuts = self.selection, []
        file_starts = selection.first_row_ids()
        for part in selection.parts:
            reader = PartReader(selection.source, part, [selection.column], self.cut_rows) if selection.column else None
            for start in range(0, part.rows, self.cut_rows):
                rows, first = (
                    min(self.cut_rows, part.rows - start),
                    int(file_starts[part.file]) + part.first_row + start,
                )
                cuts.append(Cut(part, start, rows, first, self._count(reader, start, rows, first)))
        return cuts

    def _count(self, reader: PartReader | None, start: int, rows: int, first_row_id: int) -> int:
        selection = self.selection
        if selection.rule is None:
            return rows
        try:
            mask = (
                selection.mask(first_row_id, reader.read(start, rows))
                if reader
                else selection.rule(first_row_id, rows, None)
            )
        except UnreadablePartError:
            if not selection.skip_unreadable:
                raise
            return rows  # the loader will fail on it too, and write the receipt
        return int(np.count_nonzero(mask))  # type: ignore[arg-type]
