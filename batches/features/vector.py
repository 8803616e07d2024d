"""The feature type `vector`: lists of floats of one length, as dense inputs."""

from typing import TYPE_CHECKING

import pyarrow as pa

from jagline.batches.encode import numeric
from jagline.batches.features.base import Feature, Fit
from jagline.batches.features.rows import Encoded, Rows
from jagline.batches.features.scaling import SCALE_WORDS, choose_scale, fitted_moments
from jagline.configs.common.errors import UserError
from jagline.configs.embedding import EmbeddingConfig

if TYPE_CHECKING:
    from jagline.batches.schema.profile import ColumnProfile

_MAX_INFERRED_LENGTH = 4096


class Vector(Feature):
    keys = frozenset({"scale", "length"})
    takes_scalars = False
    takes_lists = True

    @property
    def dense_width(self) -> int:
        return self.config.length or 1

    @property
    def fixed_length(self) -> int:
        return self.dense_width

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        if self.config.length is None and profile.longest > _MAX_INFERRED_LENGTH:
            raise UserError(
                f"Column {self.column!r} has lists of up to {profile.longest:,} floats. "
                f"Set features.{self.column}.length to the number to keep."
            )
        length = self.config.length or max(profile.longest, 1)
        scale = self.config.scale or choose_scale(profile.sampled_values())
        matrix = numeric.vectors(profile.sample(), length)
        return Fit(self.config.replace(length=length, scale=scale), fitted_moments(matrix, scale))

    def encode(self, rows: Rows) -> Encoded:
        values = numeric.vectors(rows[self.column], self.dense_width)
        return Encoded(dense=[numeric.scaled(values, self.config.scale, rows.fitted(self.column, "moments"))])

    def describe(self, embedding: EmbeddingConfig) -> str:
        return f"vector, {SCALE_WORDS[str(self.config.scale)]}"
