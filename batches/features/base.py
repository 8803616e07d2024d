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
    """What `Feature.fit` returns.

    Attributes:
        config: The feature's config, with every unset key that it needs filled in.
        arrays: What the feature learned. Runs and bundles store these arrays, and `rows.fitted(column, name)` returns
            them to `encode`. Their names must be identifiers.

    Example:
        ```python
        import numpy as np

        from jagline.batches import Fit


        def fit(self, kind, profile):  # a method of your Feature
            return Fit(self.config, {"median": np.array([np.median(profile.sampled_values())])})
        ```
    """

    config: FeatureConfig
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


class Feature(ABC):
    """The base class of feature types. A feature turns one column into embedded fields and dense inputs.

    A subclass needs only `encode`. Name it in the config as `features.NAME.type: module:Class`. Threads share one
    instance, so it must hold no state beyond its config: what it learns goes into the arrays that `fit` returns.

    Attributes:
        keys: The keys of `features.NAME` that apply to this type, besides `type`.
        sequence_keys: The keys that apply within a sequence, or `None` if this type cannot be part of one.
        value_kind: What the column holds: `number`, `id` (text or integers) or `time`.
        takes_scalars: Whether the column may hold one value in each row.
        takes_lists: Whether the column may hold a list in each row.
        takes_dictionaries: Whether `encode` accepts the column as an Arrow dictionary array.
        ordered: Whether the values are amounts. If they are not, the profile pass only counts them.

    Example:
        ```python
        import pyarrow as pa
        import pyarrow.compute as pc

        from jagline.batches import FEATURE_TYPES, Encoded, Feature
        from jagline.trainer import train


        @FEATURE_TYPES.register("sign")
        class Sign(Feature):
            dense_width = 1

            def encode(self, rows):
                values = rows[self.column].cast(pa.float64())  # A column without values may have no type.
                return Encoded(dense=[pc.sign(values).fill_null(0).to_numpy()])


        rows = pa.table({"balance": [-20.5, 3.0, 71.0, -4.0] * 50, "label": [1, 0, 0, 1] * 50})
        config = {"features": {"balance": {"type": "sign"}}, "train": {"epochs": 1}}
        train(config, data=rows, label="label", out="runs/sign")
        ```
    """

    keys: ClassVar[frozenset[str]] = frozenset({"options"})
    sequence_keys: ClassVar[frozenset[str] | None] = None
    value_kind: ClassVar[ValueKind] = "number"
    takes_scalars: ClassVar[bool] = True
    takes_lists: ClassVar[bool] = False
    takes_dictionaries: ClassVar[bool] = False
    ordered: ClassVar[bool] = True

    def __init__(self, column: str, config: FeatureConfig, in_sequence: bool = False) -> None:
        """Creates the feature. jagline calls this for each column of this type.

        Args:
            column: The column's name.
            config: The column's section of `features`.
            in_sequence: Whether the column is part of a sequence.
        """
        self.column = column
        self.config = config
        self.in_sequence = in_sequence

    @property
    def table(self) -> str | None:
        """The table that embeds the column's values as IDs, if any. jagline sizes it and fits its vocabulary."""
        return None

    @property
    def dense_width(self) -> int:
        """The number of dense inputs that `encode` gives for each row."""
        return 0

    @property
    def fixed_length(self) -> int | None:
        """The length of every row's list if each position has its own meaning, as in a vector, and otherwise `None`."""
        return None

    def inputs(self) -> list[InputColumn]:
        """Returns the raw columns that the feature reads, with its own first. They also define the request schema."""
        listed = self.in_sequence or not self.takes_scalars or bool(self.config.multi)
        return [InputColumn(self.column, self.value_kind, listed, bool(self.config.text))]

    def fields(self, embedding: EmbeddingConfig) -> list[FieldSpec]:
        """Returns the feature's embedded fields, in the order in which `encode` gives them.

        Args:
            embedding: The config's `embedding` section.
        """
        return []

    def sized(self, rows: int) -> FeatureConfig:
        """Returns the config with the settings filled in that depend only on the number of training rows.

        Args:
            rows: The number of training rows.
        """
        return self.config

    def fit(self, kind: pa.DataType, profile: "ColumnProfile") -> Fit:
        """Learns from the training rows. A warm start keeps the arrays that the earlier run stored.

        Args:
            kind: The column's Arrow type.
            profile: What the profile pass found in the column. `profile.sample()` returns rows drawn evenly from it.
                The profile is empty if the type is not `ordered` and its table needs no counts.

        Returns:
            The completed config, and the arrays to store.

        Raises:
            UserError: If the column does not suit this type.
        """
        return Fit(self.config)

    @abstractmethod
    def encode(self, rows: Rows) -> Encoded:
        """Encodes rows, both in training and in serving. A row's result must depend on that row alone.

        Args:
            rows: The raw rows. `rows[column]` is an Arrow array, `rows.fitted(column, name)` is an array from `fit`,
                and `rows.table_rows(column, ids)` looks IDs up in the feature's `table`.

        Returns:
            An array of table rows for each of `fields`, and `dense_width` columns of dense inputs.

        Raises:
            BadValueError: If a value cannot be used.
        """

    def encode_events(self, entries: pa.Array, lengths: np.ndarray, rows: Rows) -> np.ndarray:
        """Encodes the column as part of a sequence. Only a type that sets `sequence_keys` needs this.

        Args:
            entries: The entries of all rows' lists, end to end.
            lengths: The number of entries in each row.
            rows: The raw rows, as in `encode`.

        Returns:
            Each entry's row in `table` or, if the feature has no table, each entry's dense value.
        """
        raise NotImplementedError

    def describe(self, embedding: EmbeddingConfig) -> str:
        """Returns a few words on how the column is read, for the log, `jagline init` and `jagline inspect`.

        Args:
            embedding: The config's `embedding` section.
        """
        return str(self.config.type)
