"""Batches that producers send, checked and encoded as they arrive, and cut to the size of a step."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import ListCutter, floats, is_list
from jagline.batches.encode.block import Block, concatenate
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.rows import reading
from jagline.batches.sources.contract import converted_batch
from jagline.batches.sources.plain import plain_table
from jagline.batches.stream.endpoint import StreamEndpoint
from jagline.batches.stream.queue import StreamItem
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import folded
from jagline.configs.run import RunConfig
from jagline.configs.section import Patterns, matching

log = logging.getLogger("jagline")


@dataclass(frozen=True)
class Portion:
    """Rows `start:stop` of one sent batch."""

    producer: str
    sequence: int
    rows: int
    start: int
    stop: int
    tokens: int = 0
    skipped: bool = False


class StreamReader:
    """One rank's end of a stream. Until it has an encoder, it can only check that batches are finite and alike."""

    def __init__(self, endpoint: StreamEndpoint, config: RunConfig | None = None) -> None:
        self.endpoint, self._config = endpoint, config or RunConfig()
        endpoint.validate = self._check_like_first
        self._first_schema: dict[str, pa.Schema] = {}
        self._early: deque[StreamItem] = deque()
        self._current: tuple[Block, Portion] | None = None

    @property
    def ended(self) -> bool:
        return self._current is None and not self._early and self.endpoint.ended

    def peek(self, seconds: float) -> list[pa.RecordBatch]:
        """Takes what arrives within `seconds` off the queue, and keeps it for training. Returns all that is kept."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (item := self.endpoint.take(left)) is not None:
            self._early.append(item)
        return [plain_table(item.batch) for item in self._early]

    def start(self, encoder: Encoder, side_tables: Sequence[Any]) -> None:
        self._encoder, self._side_tables = encoder, side_tables
        self._contract = encoder.config.data.contract.under(encoder.config.data.text)
        self._empty = encoder.empty(labelled=True, training=True)
        self.endpoint.validate = lambda batch, _: self._encode(batch)

    def take(self, rows: int, seconds: float) -> tuple[Block, list[Portion], dict[str, IdCounts]]:
        """Up to `rows` rows: as many as there are after `seconds`."""
        deadline = time.monotonic() + seconds
        blocks, portions = [], []
        counts: dict[str, IdCounts] = {}
        while rows:
            if self._current is None:
                item = self._early.popleft() if self._early else self.endpoint.take(max(deadline - time.monotonic(), 0))
                if item is None:
                    break
                whole = Portion(item.producer, item.sequence, item.batch.num_rows, 0, item.batch.num_rows)
                try:
                    block = item.payload if isinstance(item.payload, Block) else self._encode(item.batch)
                except UserError as error:
                    log.warning("Skipping a batch that was acknowledged before the features were known. %s", error)
                    portions.append(replace(whole, skipped=True))
                    continue
                add_counts(counts, block.counts)
                self._current = block, whole
            block, rest = self._current
            stop = min(rest.start + rows, rest.stop)
            blocks.append(block if stop - rest.start == len(block) else block.take(np.arange(rest.start, stop)))
            portions.append(replace(rest, stop=stop, tokens=blocks[-1].count_ids()))
            self._current = (block, replace(rest, start=stop)) if stop < rest.stop else None
            rows -= stop - rest.start
        return concatenate(blocks or [self._empty]), [portion for portion in portions if portion.rows], counts

    def _check_like_first(self, batch: pa.RecordBatch, _: bytes) -> None:
        batch = plain_table(batch, "the batch")
        schema, data = batch.schema, self._config.data
        named = Patterns([*self._config.features, *data.label, *filter(None, [data.weight])])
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
        batch = converted_batch(plain_table(batch, "the batch"), self._contract)
        for table in self._side_tables:
            batch = table.join(batch, contract=self._contract)
        spellings = {folded(name): name for name in batch.schema.names} | {name: name for name in batch.schema.names}
        columns = {}
        for name in self._encoder.columns(labelled=True, training=True):
            if (spelling := spellings.get(name) or spellings.get(folded(name))) is None:
                raise UserError(f"The batch has no column {name!r}. {suggestion(name, batch.schema.names)}")
            columns[name] = batch.column(spelling)
        return self._encoder.encode(columns, labelled=True, training=True)
