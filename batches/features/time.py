"""`type: time`: a row's time, as embedded parts of the calendar."""

import numpy as np

from jagline.batches.encode import arrays, times
from jagline.batches.encode.ids import MISSING
from jagline.batches.features.base import Feature
from jagline.batches.features.rows import Encoded, Rows
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import FieldSpec


class Time(Feature):
    keys = frozenset()
    value_kind = "time"

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        return [FieldSpec.with_own_table(self.column, part, rows) for part, rows in times.CALENDAR_ROWS.items()]

    def encode(self, rows: Rows) -> Encoded:
        seconds, present = arrays.seconds(rows[self.column])
        parts = times.calendar(seconds).values()
        return Encoded([part if present is None else np.where(present, part, MISSING) for part in parts])

    def describe(self, embedding: EmbeddingConfig) -> str:
        return "time, as hour, weekday, day and month"
