"""The transforms `count` and `label_rate`, which tally the training rows by an ID or a combination of IDs."""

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
_DEFAULT_SMOOTHING = 8.0


def _folds(rows: Operands) -> np.ndarray:
    """Returns each training row's fold, which is a hash of its number in the training data."""
    assert rows.training_rows is not None
    return salted(rows.training_rows, _FOLD_SALT) % FOLDS


def _rate_width(task: TaskConfig) -> int:
    """Returns how many sums a label rate keeps for a key: its rows, and then its labels or the rows of each class."""
    return 1 + (len(task.classes) if task.classes else 1)


class _Tallied(Transform):
    """A transform that looks each row's key up in a tally of the training rows."""

    value_kind = "id"

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.fitted)

    def _builder(self, budget: int, width: int) -> TallyBuilder:
        """Returns a builder of `width` sums for each key. In a warm start, it begins with the earlier run's totals."""
        builder = TallyBuilder(self.config.size or cells_within(budget, width), width)
        if self.fitted:
            keys, sums = self._tally.totals
            builder.add(cells_of(keys, INHERITED), sums)
        return builder

    def _continued_builder(self, budget: int, width: int) -> TallyBuilder:
        """Returns a builder that begins with this run's cells, each in its own fold."""
        builder = TallyBuilder(self.config.size or cells_within(budget, width), width)
        builder.add(self._tally.cells, self._tally.sums.astype(np.float64))
        return builder


class Count(_Tallied):
    """Gives the number of training rows that have the row's key.

    A training row does not count itself, since a new row is not among the counted ones either.
    """

    keys = frozenset({"size"})
    feature = FeatureConfig(type="number", scale="log")

    def learner(self, run: RunConfig, budget: int) -> Learner:
        return _CountLearner(self._builder(budget, 1))

    def final_learner(self, run: RunConfig, budget: int) -> Learner:
        return _CountLearner(self._continued_builder(budget, 1))

    def apply(self, rows: Operands) -> pa.Array:
        counts = self._tally.of_keys(joint_keys(rows.columns))[:, 0]
        if rows.training_rows is not None:
            counts = counts - 1
        return pa.array(np.maximum(counts, 0))


class _CountLearner:
    def __init__(self, builder: TallyBuilder) -> None:
        self._builder = builder

    def add(self, rows: Operands, labels: Arrays) -> None:
        keys = joint_keys(rows.columns)
        self._builder.add(cells_of(keys, np.uint64(0)), np.ones((len(keys), 1)))

    def result(self) -> dict[str, np.ndarray]:
        return self._builder.result()


class LabelRate(_Tallied):
    """Gives the smoothed mean label of the row's key, followed by log(1 + the number of rows with that key).

    A multi-class label has one rate for each class. To keep a training row's own label out of its rate, the rate leaves
    out the row's fold. It also leaves out what earlier runs counted, since they may have counted the same row.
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
        return self.config.replace(task=task, smoothing=self.config.smoothing or _DEFAULT_SMOOTHING)

    def learner(self, run: RunConfig, budget: int) -> Learner:
        task_name = str(self.config.task)
        task = run.tasks[task_name]
        return _RateLearner(self._builder(budget, _rate_width(task)), task_name, task)

    def final_learner(self, run: RunConfig, budget: int) -> Learner:
        task_name = str(self.config.task)
        task = run.tasks[task_name]
        builder = self._continued_builder(budget, _rate_width(task))
        return _RateLearner(builder, task_name, task, self.fitted["overall"])

    def apply(self, rows: Operands) -> pa.Array:
        keys = joint_keys(rows.columns)
        smoothing = self.config.smoothing
        sums = self._tally.of_keys(keys)
        overall_rates = self.fitted["overall"]
        if rows.training_rows is not None:
            left_out = self._tally.of_fold(keys, _folds(rows))
            if self._tally.has_inherited:
                left_out += self._tally.of_fold(keys, INHERITED)
            sums -= left_out
        counts = np.maximum(sums[:, :1], 0)
        rates = (sums[:, 1:] + smoothing * overall_rates) / (counts + smoothing)
        values = np.concatenate([rates, np.log1p(counts)], 1)
        return pa.LargeListArray.from_arrays(np.arange(len(keys) + 1) * values.shape[1], values.ravel())


class _RateLearner:
    """Adds up labels by key and fold. The overall rates are those of the added rows, unless they are given."""

    def __init__(
        self, builder: TallyBuilder, task_name: str, task: TaskConfig, overall_rates: np.ndarray | None = None
    ) -> None:
        self._builder = builder
        self._overall_rates = overall_rates
        self._task_name = task_name
        self._classes = task.classes
        self._overall_sums = np.zeros(_rate_width(task))

    def add(self, rows: Operands, labels: Arrays) -> None:
        labelled = ~np.isnan(labels[self._task_name])
        label_column = labels[self._task_name][labelled, None].astype(np.float64)
        targets = (label_column == np.arange(len(self._classes))) if self._classes else label_column
        sums = np.concatenate([np.ones_like(label_column), targets], 1)
        self._builder.add(cells_of(joint_keys(rows.columns), _folds(rows))[labelled], sums)
        self._overall_sums += sums.sum(0)

    def result(self) -> dict[str, np.ndarray]:
        overall_rates = self._overall_rates
        if overall_rates is None:
            overall_rates = self._overall_sums[1:] / max(self._overall_sums[0], 1)
        return self._builder.result() | {"overall": overall_rates}
