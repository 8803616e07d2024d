"""Keeps acknowledged batches on a disk or in an object store, until a checkpoint covers them.

Each time the trainer starts, each rank writes a new journal. A journal consists of segment files named
`JOURNAL-FIRST.batches`, where `FIRST` is the number of the segment's first batch. A segment has a line with the format,
and then a record for each batch: a length, its complement, a checksum, a line of JSON, and an Arrow IPC stream. An
object in a store cannot be appended to, so there each batch is a separate segment.

One rank trains a journal from start to end, so a single position says how much of it is trained.
"""

import errno
import json
import logging
import os
import re
import struct
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import xxhash

from jagline.batches.stream.queue import Place, StreamItem
from jagline.batches.stream.wire import read_batch
from jagline.configs.common.disk import sync
from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location, StorePath, delete_files

log = logging.getLogger("jagline")

FORMAT = 1
# For each journal, this holds how many of its batches are trained, and how many rows of the next batch.
Positions = Mapping[str, Sequence[int]]

_FIRST_LINE = b"jagline stream journal %d\n"
_SEGMENT = re.compile(r"(\d+-[0-9a-f]{8})-(\d+)\.batches")
_FRAME = struct.Struct("<qqQ")
_SEGMENT_BYTES = 64 << 20


@dataclass
class _Segment:
    path: Location
    journal: str
    first: int
    batches: int = 0


class Journal:
    """One rank's journal, together with its share of the journals that earlier starts of the trainer left.

    All ranks must have created their `Journal` before any of them appends.
    """

    def __init__(self, folder: Location, trained: Positions, rank: int = 0, ranks: int = 1) -> None:
        self._folder = folder
        self._name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self._appended = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self.sequences: dict[str, int] = {}  # each producer's latest batch
        matches = filter(None, map(_SEGMENT.fullmatch, sorted(path.name for path in folder.glob("*.batches"))))
        all_segments = [_Segment(folder / match[0], match[1], int(match[2])) for match in matches]
        names = sorted({segment.journal for segment in all_segments})[rank::ranks]
        self._positions = {name: tuple(trained.get(name, (0, 0))) for name in names}
        self._segments = [segment for segment in all_segments if segment.journal in self._positions]
        self._inherited = list(self._segments)
        for segment in self._inherited:
            for header, _ in _records(segment.path):
                segment.batches += 1
                latest = self.sequences.get(header["producer"], -1)
                self.sequences[header["producer"]] = max(latest, header["sequence"])

    @property
    def backlog(self) -> int:
        """The number of batches from earlier starts that are still to be trained."""
        untrained = 0
        for segment in self._inherited:
            trained_batches, _ = self._positions[segment.journal]
            untrained += min(max(segment.first + segment.batches - trained_batches, 0), segment.batches)
        return untrained

    def replay(self) -> Iterator[StreamItem]:
        """Yields the backlog in order. Batches are read only as they are asked for."""
        starts = dict(self._positions)
        expected = {name: trained_batches for name, (trained_batches, _) in starts.items()}
        for segment in self._inherited:
            trained_batches, trained_rows = starts[segment.journal]
            lost = segment.first - expected[segment.journal]
            if lost > 0:
                log.warning("%d acknowledged batches before %s are gone, with their checkpoint.", lost, segment.path)
            expected[segment.journal] = max(segment.first + segment.batches, trained_batches)
            if segment.first + segment.batches <= trained_batches:
                continue
            for number, (header, data) in enumerate(_records(segment.path), segment.first):
                if number >= trained_batches:
                    place = Place(segment.journal, number, trained_rows if number == trained_batches else 0)
                    yield StreamItem(read_batch(data), b"", header["producer"], header["sequence"], place=place)

    def append(self, item: StreamItem, data: pa.Buffer) -> Place:
        """Stores a batch, whose IPC stream is `data`, and returns once it is durable.

        After an OSError, none of it is stored.
        """
        header = json.dumps({"producer": item.producer, "sequence": item.sequence}).encode() + b"\n"
        digest = xxhash.xxh3_64(header)
        digest.update(data)
        length = len(header) + len(data)
        store = self._upload if isinstance(self._folder, StorePath) else self._append_on_disk
        with self._lock:
            store(_FRAME.pack(length, ~length, digest.intdigest()) + header, data)
            self._segments[-1].batches += 1
            self._appended += 1
            self.sequences[item.producer] = item.sequence
            return Place(self._name, self._appended - 1)

    def _append_on_disk(self, *record: bytes | pa.Buffer) -> None:
        file = self._file or self._start_segment()
        end = file.tell()
        try:
            _write(file, *record)
            os.fdatasync(file.fileno())
        except OSError:
            with suppress(OSError):
                file.truncate(end)
            self._end_segment()
            raise
        if file.tell() >= _SEGMENT_BYTES:
            self._end_segment()

    def _upload(self, *record: bytes | pa.Buffer) -> None:
        segment = self._next_segment()
        try:
            with segment.path.open("wb") as file:
                _write(file, _FIRST_LINE % FORMAT, *record)
        except StoreError as error:  # As with a full disk, the producer is told to send the batch again.
            raise OSError(errno.EIO, str(error).rstrip(".")) from None
        self._segments.append(segment)

    def advance(self, place: Place, stop: int, rows: int) -> None:
        """Records that the batch at `place`, which has `rows` rows, is trained up to the row `stop`."""
        self._positions[place.journal] = (place.number + 1, 0) if stop == rows else (place.number, stop)

    def positions(self) -> Positions:
        """Returns the positions for a checkpoint.

        Later batches go to a new segment, so the earlier ones can be deleted.
        """
        with self._lock:
            self._end_segment()
            kept = {self._name, *(segment.journal for segment in self._segments)}
            return {name: list(position) for name, position in self._positions.items() if name in kept}

    def prune(self, committed: Positions) -> None:
        """Deletes the segments that a committed checkpoint covers."""
        with self._lock:
            finished = self._segments[:-1] if self._file else self._segments
            covered = {
                segment.path
                for segment in finished
                if segment.first + segment.batches <= committed.get(segment.journal, (0, 0))[0]
            }
            delete_files(covered)
            self._segments = [segment for segment in self._segments if segment.path not in covered]

    def close(self) -> None:
        with self._lock:
            self._end_segment()

    def _next_segment(self) -> _Segment:
        return _Segment(self._folder / f"{self._name}-{self._appended:012}.batches", self._name, self._appended)

    def _start_segment(self) -> IO[bytes]:
        self._folder.mkdir(exist_ok=True)
        segment = self._next_segment()
        file = segment.path.open("wb", buffering=0)
        try:
            _write(file, _FIRST_LINE % FORMAT)
            for folder in (self._folder, self._folder.parent):
                sync(folder)
        except OSError:
            file.close()
            raise
        self._segments = [*(other for other in self._segments if other.path != segment.path), segment]
        self._file = file
        return file

    def _end_segment(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # Everything that was acknowledged has already been synced.
                self._file.close()
            self._file = None


def _records(path: Location) -> Iterator[tuple[dict, pa.Buffer]]:
    """Yields the header and the IPC stream of each record in a segment.

    A last record that a crash cut short was never acknowledged, so it is left out. A crash may also leave zeros at the
    end of the file.
    """
    with path.open("rb") as file:
        line = file.readline(64)
        if line != _FIRST_LINE % FORMAT:
            if re.fullmatch(rb"jagline stream journal \d+\n", line):
                raise UserError(f"{path} was written by a newer jagline. Upgrade jagline to train its batches.")
            if (_FIRST_LINE % FORMAT).startswith(line.rstrip(b"\0")) and not file.read().strip(b"\0"):
                return
            raise _damaged(path)
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, complement, checksum = _FRAME.unpack(frame)
            length_is_intact = length >= 0 and length == ~complement
            record = file.read(length) if length_is_intact else b""
            if xxhash.xxh3_64_intdigest(record) != checksum:
                if file.read().strip(b"\0"):
                    raise _damaged(path)
                return
            end = record.index(b"\n")
            yield json.loads(record[:end]), pa.py_buffer(record)[end + 1 :]


def _damaged(path: Location) -> UserError:
    return UserError(f"{path} holds acknowledged batches, but is damaged. Restore it, or delete it to go on without.")


def _write(file: IO[bytes], *parts: bytes | pa.Buffer) -> None:
    for part in parts:
        rest = memoryview(part)
        while len(rest):
            rest = rest[file.write(rest) :]
