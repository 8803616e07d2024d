"""The feature type `time`: a row's time, as embedded parts of the calendar and as a trend."""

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

# A calendar part is used by default only if the training rows span at least this many days.
_CYCLE_DAYS = {"hour": 0, "weekday": 0, "day": 31, "month": 365}
_ROWS_PER_PERIOD = 2000
_MOST_PERIODS = 64


def trend_periods(rows: int) -> int:
    """Returns into how many periods the times of this many training rows are cut."""
    return min(max(rows // _ROWS_PER_PERIOD, 2), _MOST_PERIODS)


class Time(Feature):
    """Embeds a time's calendar parts and its period, and gives the time itself as a dense input.

    The trend does not extrapolate: a time outside the training rows' span counts as the nearest end of that span.
    """

    keys = frozenset({"trend", "calendar"})
    value_kind = "time"

    @property
    def dense_width(self) -> int:
        return int(bool(self.config.trend))

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        fields = [
            FieldSpec.with_own_table(self.column, part, times.CALENDAR_ROWS[part]) for part in self._calendar_parts
        ]
        if self.config.trend:
            fields.append(FieldSpec.with_own_table(self.column, "period", self.config.trend))
        return fields

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        if not self.config.trend:
            return Fit(self.config)
        sample = profile.sample()
        if pa.types.is_timestamp(kind):  # The profile samples timestamps as plain numbers.
            sample = pa.array(profile.sampled_values().astype(np.int64)).cast(kind)
        seconds, present = arrays.seconds(sample)
        seconds = (seconds if present is None else seconds[present]).astype(np.float64)
        # A few rows with a placeholder, such as 1970, must not stretch the period.
        span = np.quantile(seconds, [0.001, 0.999]) if len(seconds) else np.zeros(2)
        seconds = seconds.clip(*span)
        fitted = fitted_moments(seconds[:, None], "standard")
        fitted |= {"edges": bucket_edges(seconds, self.config.trend), "span": span}
        # Within less than one cycle, a calendar part only repeats the trend, and later rows would have values of it
        # that were never trained.
        covered = [part for part, days in _CYCLE_DAYS.items() if span[1] - span[0] >= days * 86_400]
        return Fit(self.config if self.config.calendar is not None else self.config.replace(calendar=covered), fitted)

    def encode(self, rows: Rows) -> Encoded:
        seconds, present = arrays.seconds(rows[self.column])
        calendar = times.calendar(seconds)
        fields: list[np.ndarray | Ragged] = [
            calendar[part] if present is None else np.where(present, calendar[part], MISSING)
            for part in self._calendar_parts
        ]
        if not self.config.trend:
            return Encoded(fields)
        fitted = rows.statistics.arrays
        clipped = seconds.clip(*fitted["span"][self.column]).astype(np.float64)
        clipped = clipped if present is None else np.where(present, clipped, np.nan)
        period = numeric.bucketed(clipped, fitted["edges"][self.column])
        return Encoded([*fields, period], [numeric.scaled(clipped, "standard", fitted["moments"][self.column])])

    def describe(self, embedding: EmbeddingConfig) -> str:
        parts = [*self._calendar_parts, "trend"] if self.config.trend else self._calendar_parts
        *others, last = parts or ["nothing"]
        return f"time, as {', '.join(others)} and {last}" if others else f"time, as {last}"

    @property
    def _calendar_parts(self) -> list[str]:
        return [part for part in times.CALENDAR_ROWS if self.config.calendar is None or part in self.config.calendar]
