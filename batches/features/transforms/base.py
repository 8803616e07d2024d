"""The base class of transforms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from jagline.batches.features.columns import InputColumn, ValueKind
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig
from jagline.configs.transforms import TransformConfig

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Operands:
    """The rows that a transform is applied to.

    Attributes:
        columns: One Arrow array for each column of the transform's `of`, in that order.
        training_rows: While the rows are trained on, each row's number in the training data; otherwise `None`. A
            transform that learns from labels uses it to keep a row's own label out of that row's result.

    Example:
        ```python
        import pyarrow as pa

        from jagline.batches import Operands

        rows = Operands([pa.array([6.0, 9.0]), pa.array([2.0, 3.0])])
        price, quantity = rows.columns
        ```
    """

    columns: Sequence[pa.Array]
    training_rows: np.ndarray | None = None


class Learner(Protocol):
    """Gathers what a transform learns. It sees each training row once, in order."""

    def add(self, rows: Operands, labels: Arrays) -> None:
        """Takes in some training rows.

        Args:
            rows: The transform's columns.
            labels: The encoded labels by task name, with NaN where a task leaves a row out.
        """

    def result(self) -> dict[str, np.ndarray]:
        """Returns the learned arrays, which are stored with the run. Their names must be identifiers."""


class Transform(ABC):
    """The base class of transforms. A transform computes one column from others, and a feature then reads it.

    A subclass needs only `apply`. Name it in the config as `transforms.NAME.type: module:Class`. Threads share one
    instance, so its methods must not change it.

    Attributes:
        keys: The keys of `transforms.NAME` that apply to this type, besides `type`, `of` and `feature`.
        arity: The fewest and the most columns in `of`. `None` means that there is no upper limit.
        value_kind: What the columns of `of` hold: `number`, `id` or `time`.
        feature: How the model reads the result, unless `transforms.NAME.feature` says otherwise.

    Example:
        ```python
        import pyarrow as pa
        import pyarrow.compute as pc

        from jagline.batches import Operands, Transform
        from jagline.configs import load_config


        class Product(Transform):
            arity = (2, 2)

            def apply(self, rows):
                return pc.multiply(*(column.cast("float64") for column in rows.columns))


        config = load_config({"transforms": {"total": {"type": "my_transform:Product", "of": ["price", "quantity"]}}})
        total = Product("total", config.transforms["total"])
        assert total.apply(Operands([pa.array([2.5]), pa.array([4])])).to_pylist() == [10.0]
        ```
    """

    keys: ClassVar[frozenset[str]] = frozenset({"options"})
    arity: ClassVar[tuple[int, int | None]] = (1, None)
    value_kind: ClassVar[ValueKind] = "number"
    feature: ClassVar[FeatureConfig] = FeatureConfig(type="number")

    def __init__(self, name: str, config: TransformConfig, fitted: Arrays | None = None) -> None:
        """Creates the transform. jagline calls this for each entry of `transforms`.

        Args:
            name: The transform's name in the config, which is also the name of its result.
            config: Its section of the config.
            fitted: The arrays that its learner returned, if it has learned yet.
        """
        self.name = name
        self.config = config
        self.fitted = fitted or {}

    def inputs(self) -> list[InputColumn]:
        """Returns what each column of `of` must hold. Override it if they differ, or if one holds lists."""
        return [InputColumn(column, self.value_kind) for column in self.config.of]

    def reading(self) -> FeatureConfig:
        """Returns the config of the feature that reads the result.

        That is the class's `feature` with the keys of `transforms.NAME.feature` on top. If those keys name another type
        of feature, they replace it.
        """
        configured = self.config.feature
        if configured.type in (None, self.feature.type):
            return self.feature.overlay(configured)
        return configured

    def resolve(self, kinds: Sequence[pa.DataType | None], run: RunConfig) -> TransformConfig:
        """Fills in the keys that the config leaves unset. It is called before any row is transformed.

        Args:
            kinds: The Arrow type of each column of `of`, or `None` where that column is another transform.
            run: The whole config, in which the tasks and features are already resolved.

        Returns:
            The transform's completed config.

        Raises:
            UserError: If the transform cannot be used with this config.
        """
        return self.config

    def learner(self, run: RunConfig, budget: int) -> Learner | None:
        """Creates the object that learns from the training rows, if the transform needs one.

        In a warm start, `self.fitted` holds what the earlier run learned.

        Args:
            run: The whole config.
            budget: The bytes that the learned arrays may take.

        Returns:
            An object with the methods `add(rows, labels)` and `result()`, or `None` if there is nothing to learn. Its
                result is stored with the run, and becomes `self.fitted`.
        """
        return None

    def final_learner(self, run: RunConfig, budget: int) -> Learner | None:
        """Creates the object that adds the held-out rows of a final pass to `self.fitted`.

        It is not called after a split by time.

        Args:
            run: The whole config.
            budget: The bytes that the learned arrays may take.

        Returns:
            An object like that of `learner`, or `None` to keep `self.fitted` as it is.
        """
        return None

    @abstractmethod
    def apply(self, rows: Operands) -> pa.Array:
        """Computes the result. A row's result must depend on that row alone.

        Args:
            rows: The columns of `of`. A column that holds only nulls may have Arrow's null type.

        Returns:
            An Arrow array with one value for each row.

        Raises:
            BadValueError: If a value cannot be used.
        """
