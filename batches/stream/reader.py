"""Checks and encodes the batches of a stream as they arrive, and cuts them to the size of a step."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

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

# Sampling the rows to infer features from ends at most this long after the stream's first row.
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


class TakenRows(NamedTuple):
    block: Block
    portions: list[Portion]  # the sent batches that the rows came from, and any that were skipped
    counts: dict[str, IdCounts]


class StreamReader:
    """Reads one rank's part of a stream.

    Until `start` gives it an encoder, it can only check that batches have no infinity and match the first one.
    """

    def __init__(self, endpoint: Inlet, config: RunConfig | None = None) -> None:
        self.endpoint = endpoint
        self.config = config or RunConfig()
        endpoint.validate = self._check_like_first
        # This is a dict so that `setdefault` lets exactly one of the server's threads set it.
        self._first_schema: dict[str, pa.Schema] = {}
        # items that were taken off the queue ahead of training
        self._read_ahead: deque[StreamItem] = deque()
        self._backlog: Iterator[StreamItem] | None = None
        # These are the remaining pieces of `_current_batch`. A piece that is skipped has no block.
        self._pieces: deque[tuple[Block | None, Portion]] = deque()
        self._current_batch: pa.RecordBatch | None = None

    @property
    def has_received_all(self) -> bool:
        return self._backlog is None and self.endpoint.ended

    @property
    def ended(self) -> bool:
        return not self._pieces and not self._read_ahead and self.has_received_all

    def replay(self, backlog: Iterator[StreamItem] | None) -> None:
        """Puts these batches, which an earlier trainer acknowledged, ahead of those in the queue."""
        self._backlog = backlog

    def peek(self, seconds: float) -> list[pa.RecordBatch]:
        """Reads ahead for `seconds`, and returns all the batches read ahead so far. They are still trained later."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (item := self._next_item(left)) is not None:
            self._read_ahead.append(item)
            self._first_schema.setdefault("first", plain_table(item.batch[:0]).schema)
        return [plain_table(item.batch) for item in self._read_ahead]

    def look_ahead(self, rows: int, seconds: float) -> int:
        """Reads ahead until `rows` rows are available or `seconds` have passed, and returns how many are available."""
        deadline = time.monotonic() + seconds
        available = sum(piece.stop - piece.start for _, piece in self._pieces) + sum(
            map(_untrained_rows, self._read_ahead)
        )
        while available < rows and (item := self._next_item(max(deadline - time.monotonic(), 0))) is not None:
            self._read_ahead.append(item)
            available += _untrained_rows(item)
        return available

    def upcoming(self) -> list[pa.RecordBatch]:
        """Returns the rows that are available but not yet taken, as they were sent.

        A batch with a bad value is left out.
        """
        batches = []
        if self._current_batch is not None:
            batches = [self._current_batch[piece.start : piece.stop] for _, piece in self._pieces if not piece.skipped]
        for item in (item for item in self._read_ahead if not item.skipped):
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
        """Returns the columns that a batch must have, and the side tables' columns, which it may have.

        Call `start` first.
        """
        read = [*self._encoder.columns(labelled=True, training=True), *(table.on for table in self._side_tables)]
        joined = {name for table in self._side_tables for name in table.schema.names}
        read = list(dict.fromkeys(read))
        return [name for name in read if name not in joined], [name for name in read if name in joined]

    def take(self, rows: int, seconds: float) -> TakenRows:
        """Returns the next `rows` rows, or as many as have arrived after `seconds`."""
        deadline = time.monotonic() + seconds
        blocks = []
        portions = []
        counts: dict[str, IdCounts] = {}
        while rows or (not self._pieces and self._read_ahead and self._read_ahead[0].skipped):
            if not self._pieces:
                item = (
                    self._read_ahead.popleft()
                    if self._read_ahead
                    else self._next_item(max(deadline - time.monotonic(), 0))
                )
                if item is None:
                    break
                self._current_batch = item.batch
                self._pieces.extend(self._encoded_pieces(item))
                for block, _ in self._pieces:
                    if block is not None:
                        add_counts(counts, block.counts)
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
        return TakenRows(concatenate(blocks or [self._empty]), portions, counts)

    def _next_item(self, seconds: float) -> StreamItem | None:
        if self._backlog is not None and (item := next(self._backlog, None)) is not None:
            return item
        self._backlog = None
        return self.endpoint.take(seconds)

    def _encoded_pieces(self, item: StreamItem) -> list[tuple[Block | None, Portion]]:
        """Returns the batch as encoded pieces, in order.

        A batch that was acknowledged before the features were known may have bad rows. It is split until each of these
        is alone, so that only they are skipped.
        """
        rows = item.batch.num_rows
        trained_rows = item.place.trained_rows if item.place else 0
        whole = Portion(item.producer, item.sequence, rows, start=trained_rows, stop=rows, place=item.place)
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
                    floats(entries)  # This raises for infinity.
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
