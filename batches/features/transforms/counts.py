"""`type: count` and `type: label_rate`: what the training rows say of an ID, or of a combination of IDs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.batches.features.transforms.base import Arrays, Learner, Operands, Transform
from jagline.batches.features.transforms.cross import joint_keys
from jagline.batches.features.transforms.tally import FOLDS, INHERITED, Tally, TallyBuilder, cells_of, cells_within
from jagline.batches.keys.hashing import salted
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig
from jagline.configs.tasks import TaskConfig
from jagline.configs.transforms import TransformConfig

_FOLD_SALT = 31


def _folds(rows: Operands) -> np.ndarray:
    assert rows.training_rows is not None
    return salted(rows.training_rows, _FOLD_SALT) % FOLDS


class _Tallied(Transform):
    value_kind = "id"

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.fitted)

    def _builder(self, budget: int, width: int) -> TallyBuilder:
        builder = TallyBuilder(self.config.size or cells_within(budget, width), width)
        if self.fitted:
            keys, sums = self._tally.totals
            builder.add(cells_of(keys, INHERITED), sums)
        return builder


class Count(_Tallied):
    """How many training rows have the row's key. A training row leaves itself out, as a new row is left out."""

    keys = frozenset({"size"})
    feature = FeatureConfig(type="number", scale="log")

    def learner(self, run: RunConfig, budget: int) -> Learner:
        return _CountLearner(self._builder(budget, 1))

    def apply(self, rows: Operands) -> pa.Array:
        counts = self._tally.of_keys(joint_keys(rows.columns))[:, 0]
        return pa.array(np.maximum(counts - (rows.training_rows is not None), 0))


class _CountLearner:
    def __init__(self, builder: TallyBuilder) -> None:
        self._builder = builder
        self.result = builder.result

    def add(self, rows: Operands, labels: Arrays) -> None:
        keys = joint_keys(rows.columns)
        self._builder.add(cells_of(keys, np.uint64(0)), np.ones((len(keys), 1)))


class LabelRate(_Tallied):
    """The smoothed mean label of the row's key, and then the logarithm of 1 plus the rows behind it.

    A multi-class label has a rate per class. A training row sees neither its own fold nor what earlier runs counted,
    which may have held that very row.
    """

    keys = frozenset({"task", "smoothing", "size"})
    feature = FeatureConfig(type="vector", scale="standard")

    def resolve(self, kinds: Sequence[pa.DataType | None], run: RunConfig) -> TransformConfig:
        task = self.config.task or next(iter(run.tasks), "")
        if task not in run.tasks:
            problem = f"there is no task {task!r}. {suggestion(task, run.tasks)}" if task else "name the label."
            raise UserError(f"transforms.{self.name}.task: {problem}")
        if run.data.is_stream:
            raise UserError(
                f"transforms.{self.name}: a stream's rows cannot be kept from seeing their own labels in a label_rate. "
                "Have the producer send rates of earlier events as a column."
            )
        return self.config.replace(task=task, smoothing=self.config.smoothing or 8.0)

    def learner(self, run: RunConfig, budget: int) -> Learner:
        task = run.tasks[name := str(self.config.task)]
        return _RateLearner(self._builder(budget, 1 + len(task.classes or [0])), name, task)

    def apply(self, rows: Operands) -> pa.Array:
        keys = joint_keys(rows.columns)
        smoothing = self.config.smoothing
        sums = self._tally.of_keys(keys)
        overall = self.fitted["overall"]
        if rows.training_rows is not None:
            sums -= self._tally.of_fold(keys, _folds(rows)) + self._tally.of_fold(keys, INHERITED)
        counts = np.maximum(sums[:, :1], 0)
        rates = (sums[:, 1:] + smoothing * overall) / (counts + smoothing)
        values = np.concatenate([rates, np.log1p(counts)], 1)
        return pa.LargeListArray.from_arrays(np.arange(len(keys) + 1) * values.shape[1], values.ravel())


class _RateLearner:
    def __init__(self, builder: TallyBuilder, name: str, task: TaskConfig) -> None:
        self._builder = builder
        self._name = name
        self._task = task
        self._overall = np.zeros(1 + len(task.classes or [0]))

    def add(self, rows: Operands, labels: Arrays) -> None:
        known = ~np.isnan(labels[self._name])
        own = labels[self._name][known, None].astype(np.float64)
        targets = own == np.arange(len(self._task.classes)) if self._task.classes else own
        sums = np.concatenate([np.ones_like(own), targets], 1)
        self._builder.add(cells_of(joint_keys(rows.columns), _folds(rows))[known], sums)
        self._overall += sums.sum(0)

    def result(self) -> dict[str, np.ndarray]:
        return self._builder.result() | {"overall": self._overall[1:] / max(self._overall[0], 1)}
