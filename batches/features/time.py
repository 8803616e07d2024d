"""`type: time`: a row's time, as embedded parts of the calendar and as a trend."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays, numeric, times
from jagline.batches.encode.block import Ragged
from jagline.batches.encode.ids import MISSING
from jagline.batches.features.base import Feature, Fit
from jagline.batches.features.rows import Encoded, Rows
from jagline.batches.features.scaling import bucket_edges, fitted_moments
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import FieldSpec

if TYPE_CHECKING:
    from jagline.batches.schema.profile import ColumnProfile

_CYCLE_DAYS = {"hour": 0, "weekday": 0, "day": 31, "month": 365}
_ROWS_PER_PERIOD = 2000


def trend_periods(rows: int) -> int:
    return min(max(rows // _ROWS_PER_PERIOD, 2), 64)


class Time(Feature):
    """The trend stops at both ends of the training period: a later row counts as one of its last."""

    keys = frozenset({"trend", "calendar"})
    value_kind = "time"

    @property
    def dense_width(self) -> int:
        return int(bool(self.config.trend))

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        fields = [FieldSpec.with_own_table(self.column, part, times.CALENDAR_ROWS[part]) for part in self._parts]
        periods = self.config.trend
        return fields + ([FieldSpec.with_own_table(self.column, "period", periods)] if periods else [])

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        if not self.config.trend:
            return Fit(self.config)
        sample = profile.sample()
        if pa.types.is_timestamp(kind):  # sampled as its ticks
            sample = pa.array(profile.sampled_values().astype(np.int64)).cast(kind)
        seconds, present = arrays.seconds(sample)
        seconds = (seconds if present is None else seconds[present]).astype(np.float64)
        # A few rows with a placeholder, such as 1970, must not stretch the period.
        span = np.quantile(seconds, [0.001, 0.999]) if len(seconds) else np.zeros(2)
        seconds = seconds.clip(*span)
        fitted = fitted_moments(seconds[:, None], "standard")
        fitted |= {"edges": bucket_edges(seconds, self.config.trend), "span": span}
        # Within less than a cycle, a part only repeats the trend, and later rows would meet values that never trained.
        covered = [part for part, days in _CYCLE_DAYS.items() if span[1] - span[0] >= days * 86_400]
        return Fit(self.config if self.config.calendar is not None else self.config.replace(calendar=covered), fitted)

    def encode(self, rows: Rows) -> Encoded:
        seconds, present = arrays.seconds(rows[self.column])
        calendar = times.calendar(seconds)
        fields: list[np.ndarray | Ragged] = [
            calendar[part] if present is None else np.where(present, calendar[part], MISSING) for part in self._parts
        ]
        if not self.config.trend:
            return Encoded(fields)
        fitted = rows.statistics.arrays
        within = seconds.clip(*fitted["span"][self.column]).astype(np.float64)
        within = within if present is None else np.where(present, within, np.nan)
        period = numeric.bucketed(within, fitted["edges"][self.column])
        return Encoded([*fields, period], [numeric.scaled(within, "standard", fitted["moments"][self.column])])

    def describe(self, embedding: EmbeddingConfig) -> str:
        *others, last = [*self._parts, *["trend"] * bool(self.config.trend)] or ["nothing"]
        return f"time, as {', '.join(others)}{' and ' * bool(others)}{last}"

    @property
    def _parts(self) -> list[str]:
        return [part for part in times.CALENDAR_ROWS if self.config.calendar is None or part in self.config.calendar]
