"""The base class of feature types."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa

from jagline.batches.features.columns import InputColumn, ValueKind
from jagline.batches.features.rows import Encoded, Rows
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.layout import FieldSpec

if TYPE_CHECKING:
    from jagline.batches.schema.profile import ColumnProfile


@dataclass
class Fit:
    config: FeatureConfig  # with its gaps filled
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # stored with the run, by names that are identifiers


class Feature(ABC):
    """One column as model input. Instances hold no state beyond their config, and are shared between threads."""

    keys: ClassVar[frozenset[str]] = frozenset({"options"})  # those of `features.NAME` that apply, besides `type`
    sequence_keys: ClassVar[frozenset[str] | None] = None  # the same within a sequence. None: it cannot be in one
    value_kind: ClassVar[ValueKind] = "number"
    takes_scalars: ClassVar[bool] = True
    takes_lists: ClassVar[bool] = False
    takes_dictionaries: ClassVar[bool] = False  # whether its own column may come as an Arrow dictionary array
    ordered: ClassVar[bool] = True  # whether values are amounts. If not, only their counts are profiled

    def __init__(self, column: str, config: FeatureConfig, in_sequence: bool = False) -> None:
        self.column = column
        self.config = config
        self.in_sequence = in_sequence

    @property
    def table(self) -> str | None:
        """The table that embeds the column's values as IDs, if any. jagline sizes it and fits its vocabulary."""
        return None

    @property
    def dense_width(self) -> int:
        return 0

    @property
    def fixed_length(self) -> int | None:
        """The length of every row's list, where each position has a meaning of its own."""
        return None

    def inputs(self) -> list[InputColumn]:
        """The raw columns that it reads, its own first."""
        listed = self.in_sequence or not self.takes_scalars or bool(self.config.multi)
        return [InputColumn(self.column, self.value_kind, listed, bool(self.config.text))]

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        """Its embedded vectors."""
        return []

    def sized(self, rows: int) -> FeatureConfig:
        """Its config, with the settings that follow from the number of training rows alone."""
        return self.config

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        """`kind` is the column's type. `profile` is empty for unordered values whose table needs no counts."""
        return Fit(self.config)

    @abstractmethod
    def encode(self, rows: Rows) -> Encoded:
        """A pure function of each row. Raise `BadValueError` for a value that cannot be taken."""

    def encode_events(self, entries: pa.Array, lengths: np.ndarray, rows: Rows) -> np.ndarray:
        """In a sequence: for each entry its row of `table`, or its number if there is no table."""
        raise NotImplementedError

    def describe(self, embedding: EmbeddingConfig) -> str:
        """For the log, `jagline init` and `jagline inspect`."""
        return str(self.config.type)
