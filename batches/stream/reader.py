"""Batches that producers send, checked and encoded as they arrive, and cut to the size of a step."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, ListCutter, floats, is_list
from jagline.batches.encode.block import Block, concatenate
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.rows import reading
from jagline.batches.sources.contract import converted_batch
from jagline.batches.sources.plain import plain_table
from jagline.batches.stream.queue import StreamItem
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import folded
from jagline.configs.run import RunConfig
from jagline.configs.section import Patterns, matching

log = logging.getLogger("jagline")

# From a stream's first row, the longest wait for the rows that features are inferred from.
SAMPLING_SECONDS = 60.0


class Inlet(Protocol):
    """One rank's queue of batches. The result of `validate(batch, metadata)` is an item's payload."""

    validate: Callable[[pa.RecordBatch, bytes], Any] | None

    @property
    def ended(self) -> bool: ...

    @property
    def reason(self) -> str | None: ...

    def take(self, timeout: float | None = None) -> StreamItem | None: ...

    def stop(self, reason: str) -> None: ...


@dataclass(frozen=True)
class Portion:
    """Rows `start:stop` of one sent batch."""

    producer: str
    sequence: int
    rows: int
    start: int
    stop: int
    place: Any
    tokens: int = 0
    skipped: bool = False


class StreamReader:
    """One rank's end of a stream. Until it has an encoder, it can only check that batches are finite and alike."""

    def __init__(self, endpoint: Inlet, config: RunConfig | None = None) -> None:
        self.endpoint = endpoint
        self.config = config or RunConfig()
        endpoint.validate = self._check_like_first
        self._first_schema: dict[str, pa.Schema] = {}
        self._early: deque[StreamItem] = deque()
        self._backlog: Iterator[StreamItem] | None = None
        self._pieces: deque[tuple[Block | None, Portion]] = deque()  # of the batch in hand; a bad row has no block
        self._in_hand: pa.RecordBatch | None = None

    @property
    def has_received_all(self) -> bool:
        return self._backlog is None and self.endpoint.ended

    @property
    def ended(self) -> bool:
        return not self._pieces and not self._early and self.has_received_all

    def replay(self, backlog: Iterator[StreamItem] | None) -> None:
        """These batches, which an earlier trainer acknowledged, come before those of the queue."""
        self._backlog = backlog

    def peek(self, seconds: float) -> list[pa.RecordBatch]:
        """Takes what arrives within `seconds` off the queue, and keeps it for training. Returns all that is kept."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (item := self._next_item(left)) is not None:
            self._early.append(item)
            self._first_schema.setdefault("first", plain_table(item.batch[:0]).schema)
        return [plain_table(item.batch) for item in self._early]

    def look_ahead(self, rows: int, seconds: float) -> int:
        """Waits up to `seconds` until `rows` rows are at hand, and returns how many are. It keeps them for training."""
        deadline = time.monotonic() + seconds
        found = sum(piece.stop - piece.start for _, piece in self._pieces) + sum(map(_untrained_rows, self._early))
        while found < rows and (item := self._next_item(max(deadline - time.monotonic(), 0))) is not None:
            self._early.append(item)
            found += _untrained_rows(item)
        return found

    def upcoming(self) -> list[pa.RecordBatch]:
        """The rows at hand that `take` has yet to give, as they were sent. A batch with a bad value is left out."""
        batches = []
        if self._in_hand is not None:
            batches = [self._in_hand[piece.start : piece.stop] for _, piece in self._pieces if not piece.skipped]
        for item in (item for item in self._early if not item.skipped):
            batch = item.batch[item.batch.num_rows - _untrained_rows(item) :]
            with suppress(UserError):
                if not isinstance(item.payload, Block):
                    self._encode(batch)
                batches.append(batch)
        return [plain_table(batch) for batch in batches]

    def start(self, encoder: Encoder, side_tables: Sequence[Any]) -> None:
        self._encoder = encoder
        self._side_tables = side_tables
        self.config = encoder.config
        self.contract = encoder.config.data.contract.under(encoder.config.data.text)
        self._empty = encoder.empty(labelled=True, training=True)
        self.endpoint.validate = lambda batch, _: self._encode(batch)

    def sent_columns(self) -> tuple[list[str], list[str]]:
        """After `start`: the columns that a batch needs, and those of side tables, which it may bring."""
        read = [*self._encoder.columns(labelled=True, training=True), *(table.on for table in self._side_tables)]
        joined = {name for table in self._side_tables for name in table.schema.names}
        read = list(dict.fromkeys(read))
        return [name for name in read if name not in joined], [name for name in read if name in joined]

    def take(self, rows: int, seconds: float) -> tuple[Block, list[Portion], dict[str, IdCounts]]:
        """Up to `rows` rows: as many as there are after `seconds`."""
        deadline = time.monotonic() + seconds
        blocks = []
        portions = []
        counts: dict[str, IdCounts] = {}
        while rows or (not self._pieces and self._early and self._early[0].skipped):
            if not self._pieces:
                item = self._early.popleft() if self._early else self._next_item(max(deadline - time.monotonic(), 0))
                if item is None:
                    break
                self._in_hand = item.batch
                self._pieces.extend(self._encoded_pieces(item))
                for block, _ in self._pieces:
                    add_counts(counts, {} if block is None else block.counts)
            block, piece = self._pieces.popleft()
            if block is None:
                portions.append(piece)
                continue
            first = len(block) - (piece.stop - piece.start)
            taken = min(rows, piece.stop - piece.start)
            blocks.append(block if taken == len(block) else block.take(np.arange(first, first + taken)))
            portions.append(replace(piece, stop=piece.start + taken, tokens=blocks[-1].count_ids()))
            if piece.start + taken < piece.stop:
                self._pieces.appendleft((block, replace(piece, start=piece.start + taken)))
            rows -= taken
        return concatenate(blocks or [self._empty]), portions, counts

    def _next_item(self, seconds: float) -> StreamItem | None:
        if self._backlog is not None and (item := next(self._backlog, None)) is not None:
            return item
        self._backlog = None
        return self.endpoint.take(seconds)

    def _encoded_pieces(self, item: StreamItem) -> list[tuple[Block | None, Portion]]:
        """The batch in order. One that was acknowledged before the features were known loses only its bad rows."""
        rows = item.batch.num_rows
        whole = Portion(
            item.producer, item.sequence, rows, item.place.trained_rows if item.place else 0, rows, item.place
        )
        if item.skipped:
            return [(None, replace(whole, skipped=True))]
        if isinstance(item.payload, Block):
            return [(item.payload, whole)]
        pieces: list[tuple[Block | None, Portion]] = []
        errors = []
        pending = [whole]
        while pending:
            piece = pending.pop()
            try:
                pieces.append((self._encode(item.batch[piece.start : piece.stop]), piece))
            except UserError as error:
                errors.append(error)
                if piece.stop - piece.start <= 1 or not self._has_the_columns(item.batch):
                    pieces.append((None, replace(piece, skipped=True)))
                    continue
                row = error.row if isinstance(error, BadValueError) else None
                suspect = (piece.start + piece.stop) // 2 if row is None else min(piece.start + row, piece.stop - 1)
                parts = [(suspect + 1, piece.stop), (suspect, suspect + 1), (piece.start, suspect)]
                pending += [replace(piece, start=start, stop=stop) for start, stop in parts if start < stop]
        if skipped := sum(piece.stop - piece.start for _, piece in pieces if piece.skipped):
            message = "Skipping %s row(s) of a batch that was acknowledged before the features were known. %s"
            log.warning(message, f"{skipped:,}", errors[0])
        return pieces

    def _has_the_columns(self, batch: pa.RecordBatch) -> bool:
        try:
            self._encode(batch[:0])
        except UserError:
            return False
        return True

    def _check_like_first(self, batch: pa.RecordBatch, _: bytes) -> None:
        batch = plain_table(batch, "the batch")
        schema = batch.schema
        data = self.config.data
        named = Patterns([*self.config.features, *data.label, *filter(None, [data.weight])])
        for name, array in zip(schema.names, batch.columns, strict=True):
            entries, lengths = ListCutter(None).cut(array)[:2] if is_list(array.type) else (array, None)
            if (
                pa.types.is_floating(entries.type)
                and (data.infer or named.matching(name))
                and not matching(data.ignore, name)
            ):
                with reading(name, lengths):
                    floats(entries)  # refuses infinity
        first = self._first_schema.setdefault("first", schema)
        if missing := set(first.names) - set(schema.names):
            raise UserError(f"The batch lacks the column {min(missing)!r}, which earlier batches have.")
        try:
            pa.unify_schemas([first, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise UserError(f"The batch does not fit the earlier ones: {error}.") from None

    def _encode(self, batch: pa.RecordBatch) -> Block:
        batch = converted_batch(plain_table(batch, "the batch"), self.contract)
        for table in self._side_tables:
            batch = table.join(batch, contract=self.contract)
        spellings = {folded(name): name for name in batch.schema.names} | {name: name for name in batch.schema.names}
        columns = {}
        for name in self._encoder.columns(labelled=True, training=True):
            if (spelling := spellings.get(name) or spellings.get(folded(name))) is None:
                raise UserError(f"The batch has no column {name!r}. {suggestion(name, batch.schema.names)}")
            columns[name] = batch.column(spelling)
        return self._encoder.encode(columns, labelled=True, training=True)


def _untrained_rows(item: StreamItem) -> int:
    return 0 if item.skipped else int(item.batch.num_rows - (item.place.trained_rows if item.place else 0))
