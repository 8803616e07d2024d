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
    """The rows that a transform is applied to."""

    columns: Sequence[pa.Array]  # in the order of `of`
    training_rows: np.ndarray | None = None  # each row's number in the training data. None: they are not trained on


class Learner(Protocol):
    """Is shown the training rows once, in order, and never a validation row."""

    def add(self, rows: Operands, labels: Arrays) -> None:
        """`labels` has each task's encoded labels, with NaN where the task leaves a row out."""

    def result(self) -> dict[str, np.ndarray]:
        """Stored with the run, by names that are identifiers."""


class Transform(ABC):
    """Computes one column, which a feature then reads. Instances are shared between threads."""

    keys: ClassVar[frozenset[str]] = frozenset({"options"})  # those that apply, besides `type`, `of` and `feature`
    arity: ClassVar[tuple[int, int | None]] = (1, None)  # the fewest and the most columns in `of`
    value_kind: ClassVar[ValueKind] = "number"  # what those columns hold
    feature: ClassVar[FeatureConfig] = FeatureConfig(type="number")  # how the model reads the result, by default

    def __init__(self, name: str, config: TransformConfig, fitted: Arrays | None = None) -> None:
        """`fitted` is the result of its learner."""
        self.name = name
        self.config = config
        self.fitted = fitted or {}

    def inputs(self) -> list[InputColumn]:
        """What each column of `of` must hold."""
        return [InputColumn(column, self.value_kind) for column in self.config.of]

    def reading(self) -> FeatureConfig:
        """The feature that reads its result: the default, under the keys that the config sets."""
        given = self.config.feature
        return self.feature.overlay(given) if given.type in (None, self.feature.type) else given

    def resolve(self, kinds: Sequence[pa.DataType | None], run: RunConfig) -> TransformConfig:
        """Its config with the gaps filled. `kinds` has the type of each column of `of`, or None for a transform."""
        return self.config

    def learner(self, run: RunConfig, budget: int) -> Learner | None:
        """If it learns from the training rows, within `budget` bytes. In a warm start, `fitted` is the parent's."""
        return None

    @abstractmethod
    def apply(self, rows: Operands) -> pa.Array:
        """A pure function of each row. Raise `BadValueError` for a value that cannot be taken."""
