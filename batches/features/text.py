"""The feature type `text`: words and character n-grams, and optionally a pretrained encoder's vector."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode import tokens
from jagline.batches.encode.arrays import is_text, offsets_of
from jagline.batches.encode.block import Ragged
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features import sentences
from jagline.batches.features.base import Feature, Fit
from jagline.batches.features.categorical import Categorical
from jagline.batches.features.rows import Encoded, Rows
from jagline.configs.common.errors import UserError
from jagline.configs.common.versions import check_format
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import FieldSpec

if TYPE_CHECKING:
    from jagline.batches.schema.profile import ColumnProfile

DEFAULT_LENGTH = 2000
_TOKEN_VERSION = "token_version"
_TABLE_ROWS_PER_ROW = 8
_FEWEST_TABLE_ROWS = 1 << 10
_MOST_TABLE_ROWS = 1 << 18


class Text(Feature):
    """Hashes a text's tokens into a table of the column's own, so a word that training never saw needs no handling."""

    keys = frozenset({"length", "token_rows", "encoder", "encoder_width", "as_id", "table", "text"})
    value_kind = "id"
    ordered = False

    @property
    def table(self) -> str | None:
        return self._as_id.table if self.config.as_id else None

    @property
    def dense_width(self) -> int:
        return (self.config.encoder_width or 0) if self.config.encoder else 0

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        fields = self._as_id.fields(embedding) if self.config.as_id else []
        if self.config.token_rows:
            name = f"{self.column}:tokens"
            fields.append(FieldSpec(name, self.column, name, self.config.token_rows, is_multi_hot=True, weighted=True))
        return fields

    def sized(self, rows: int) -> FeatureConfig:
        power_of_two = 1 << (_TABLE_ROWS_PER_ROW * rows).bit_length()
        table_rows = min(max(power_of_two, _FEWEST_TABLE_ROWS), _MOST_TABLE_ROWS)
        return FeatureConfig(token_rows=table_rows, length=DEFAULT_LENGTH).overlay(self.config)

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        if not (is_text(kind) or pa.types.is_null(kind)):
            raise UserError(f"Column {self.column!r} holds {kind}, so its type cannot be text. Use id or number.")
        config = self.sized(profile.rows).replace(text=True, as_id=bool(self.config.as_id))
        fitted = {_TOKEN_VERSION: np.array([tokens.VERSION])}
        if config.encoder:
            fitted |= sentences.fetched(config.encoder, f"features.{self.column}.encoder")
            config = config.replace(encoder_width=sentences.encoder_of(fitted).width)
        return Fit(config, fitted)

    def encode(self, rows: Rows) -> Encoded:
        fields = list(self._as_id.encode(rows).fields) if self.config.as_id else []
        values = rows[self.column]
        if self.config.token_rows:
            keys, text_of_token = self.tokens(values, rows.statistics)
            counts = np.bincount(text_of_token, minlength=len(values))
            ids = (keys % np.uint64(self.config.token_rows)).astype(rows.id_type)
            # Dividing by the root of the count gives a title and a whole page vectors of similar length.
            weights = (counts[text_of_token] ** -0.5).astype(np.float32)
            fields.append(Ragged(offsets_of(counts), {"ids": ids, "weights": weights}))
        if not self.config.encoder:
            return Encoded(fields)
        return Encoded(fields, [self.vectors(values, rows.statistics) * self.dense_width**0.25])

    def tokens(self, values: pa.Array, statistics: Statistics) -> tokens.Tokens:
        check_format(statistics.arrays[_TOKEN_VERSION][self.column][0], tokens.VERSION, f"The text {self.column!r}")
        return tokens.tokens(values, self._length)

    def vectors(self, values: pa.Array, statistics: Statistics) -> np.ndarray:
        """Returns a [rows, `dense_width`] matrix of vectors of length 1, with zeros for a missing text."""
        return sentences.vectors(tokens.as_text(values), self._length, self._fitted(statistics), self.dense_width)

    def stored_vectors(self, values: pa.ChunkedArray, statistics: Statistics) -> dict[str, np.ndarray]:
        """Returns arrays to store with the model, so that it need not encode these texts each time it is loaded."""
        text = tokens.as_text(values.combine_chunks())
        return sentences.stored_vectors(text, self._length, self._fitted(statistics), self.dense_width)

    def describe(self, embedding: EmbeddingConfig) -> str:
        parts = ["text, as words and n-grams"]
        if self.config.encoder:
            parts.append(f"by {self.config.encoder}")
        if self.config.as_id:
            parts.append("also as an ID")
        return ", ".join(parts)

    @cached_property
    def _as_id(self) -> Categorical:
        return Categorical(self.column, self.config.replace(length=None))

    @property
    def _length(self) -> int:
        return self.config.length or DEFAULT_LENGTH

    def _fitted(self, statistics: Statistics) -> dict[str, np.ndarray]:
        return {name: arrays[self.column] for name, arrays in statistics.arrays.items() if self.column in arrays}
