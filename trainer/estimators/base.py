"""What the classifier and the regressor share: the parameters, fitting, explaining and saving."""

import tempfile
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from jagline.batches.planning.splits import Selection
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.configs.loading import ConfigLike, Overrides, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.api import train
from jagline.trainer.bundles.writing import write_bundle
from jagline.trainer.estimators.frames import Frame, unused_name
from jagline.trainer.estimators.held_bundle import HeldBundle
from jagline.trainer.estimators.isolation import isolated
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.explanation.explainer import explanation_names
from jagline.trainer.runs.inputs import PathLike
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.workloads.stored import StoredRun

TASK = "label"
_WEIGHT = "sample_weight"
_IMPORTANCE_ROWS = 64
_MOST_READ_ROWS = 1 << 17
_CONFIG_KEYS = {
    "model": "model.name",
    "epochs": "train.epochs",
    "learning_rate": "train.optimizer.lr",
    "batch_size": "train.batch_size",
    "embedding_dim": "embedding.dim",
    "random_state": "train.seed",
}


class JaglineEstimator(BaseEstimator, metaclass=ABCMeta):
    """Trains in a temporary folder, and keeps the result as a bundle in memory."""

    def __init__(
        self,
        model: str | type | None = None,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        embedding_dim: int | None = None,
        config: ConfigLike = None,
        overrides: Overrides = (),
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.embedding_dim = embedding_dim
        self.config = config
        self.overrides = overrides
        self.random_state = random_state
        self.verbose = verbose

    @abstractmethod
    def _fit_labels(self, y: np.ndarray) -> dict[str, Any]:
        """Checks and learns the training labels, and returns the keys of their task."""

    @abstractmethod
    def _label_column(self, y: np.ndarray) -> pa.Array:
        """Returns training or validation labels as the task reads them."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Trains a new model.

        Args:
            X: An array, a pandas or Polars frame, or an Arrow table. Columns may hold numbers, strings, categoricals,
                dates, lists and missing values.
            y: A label for each row. If it is a named Series, a saved bundle knows its label by that name.
            sample_weight: A weight for each row, which is not negative.
            eval_set: The validation rows, as `(X, y)` or `(X, y, sample_weight)`, or a list with one such tuple. They
                stop training early, pick the best model and calibrate it. By default a tenth of `X` is split off.

        Returns:
            This estimator.

        Raises:
            ValueError: If the data or a parameter is refused. It may be a `UserError`, which is a subclass.
        """
        self.__dict__.pop("_bundle", None)  # A fit that fails must not leave the old model with the new columns.
        if y is None:
            raise UserError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        frame = Frame(X, self)
        self._remember_columns(frame)
        label_name = y.name if isinstance(getattr(y, "name", None), str) and y.name else TASK
        label = unused_name(label_name, self._columns)
        y = _labels(y, frame)
        if len(y) < 2:
            raise UserError(f"Training needs at least two rows, but X has {len(y)} sample(s).")
        keys = {f"tasks.{TASK}.{key}": value for key, value in {"label": label, **self._fit_labels(y)}.items()}

        skipped: dict[str, str] = {}
        features = frame.table(self._columns, skipped)
        splits = {"data": features.append_column(label, self._label_column(y))}
        weights = {"data": sample_weight}
        if eval_set is not None:
            valid_X, valid_y, weights["valid"] = _unpacked(eval_set)
            splits["valid"] = self._validation_rows(valid_X, valid_y, label)
        if any(given is not None for given in weights.values()):
            weight = unused_name(_WEIGHT, [*self._columns, label])
            keys["data.weight"] = weight
            for name, rows in splits.items():
                splits[name] = rows.append_column(weight, _weight_column(weights[name], len(rows)))

        self._train(self._run_config(keys), splits)
        self.warnings_ += [f"Column {column!r} was left out: {reason}." for column, reason in skipped.items()]
        self._importance_rows = _sample_of(features)
        return self

    def explain(self, X: Any) -> Any:
        """Shares out each row's score among the columns, as Shapley values.

        Args:
            X: Rows with the columns of `fit`.

        Returns:
            A pandas or Polars frame if `X` is one, and otherwise an Arrow table. It has `score`, `base`, and
            `contribution_COLUMN` for each column that the model reads, in the order of `X`. `base` plus a row's
            contributions is the logit of its score, or a regression's value. With more than two classes, each class
            has its own such columns.
        """
        frame = self._checked_frame(X)
        explained = self.predictor_.explain(frame.rows(self._columns))
        return frame.in_same_library(explained.select(self._in_column_order(explained.column_names)))

    def save(self, path: PathLike) -> None:
        """Writes the model as a bundle, which `Predictor`, `jagline predict` and `jagline serve` load.

        Args:
            path: A folder or URI that is new, is empty, or holds an earlier bundle.

        Raises:
            UserError: If `path` holds anything else.
        """
        check_is_fitted(self)
        self._bundle.save(path)

    @property
    def predictor_(self) -> Predictor:
        """The fitted model, which finds its columns by name."""
        check_is_fitted(self)
        return self._bundle.predictor

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the mean absolute contribution, over 64 training rows. It is computed on each use."""
        predictor = self.predictor_
        explained = predictor.explain(self._importance_rows)
        totals = dict.fromkeys(self._columns, 0.0)
        for column in predictor.columns:
            # Each score has a base, and then this column's contribution.
            contributions = explanation_names(predictor.tasks, [column.name])[1::2]
            totals[self._column_holding(column.name)] += sum(np.abs(explained[name]).mean() for name in contributions)
        importances = np.array(list(totals.values()))
        return importances / (importances.sum() or 1.0)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_bundle")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _column_holding(self, model_column: str) -> str:
        """Returns the column of `X` that the model reads under this name. A struct `a`'s member `b` is `a.b`."""
        return max((name for name in self._columns if f"{model_column}.".startswith(f"{name}.")), key=len)

    def _in_column_order(self, names: list[str]) -> list[str]:
        """Returns an explanation's column names with the contributions in the order of `X`'s columns."""
        predictor = self.predictor_
        columns = [column.name for column in predictor.columns]
        columns.sort(key=lambda column: self._columns.index(self._column_holding(column)))
        ordered = explanation_names(predictor.tasks, columns)
        return [*names[: len(names) - len(ordered)], *ordered]

    def _scores(self, X: Any) -> np.ndarray:
        rows = self._checked_frame(X).rows(self._columns)
        return self.predictor_.predict(rows)

    def _run_config(self, keys: dict[str, Any]) -> RunConfig:
        """Returns `config` under `overrides`, under the plain parameters that are set, and under `keys`."""
        parameters = {}
        for parameter, key in _CONFIG_KEYS.items():
            value = getattr(self, parameter)
            if isinstance(value, np.random.RandomState):
                value = value.randint(2**31)
            if value is not None:
                parameters[key] = value.item() if isinstance(value, np.generic) else value
        config = load_config(self.config, self.overrides)
        if config.events.enabled or config.data.label or config.tasks.keys() - {TASK}:
            raise UserError(
                f"An estimator predicts y alone, as the task {TASK!r}. Leave data.label, events and other tasks out of "
                "its config, or call jagline.trainer.train."
            )
        return load_config(config, parameters | keys | {"train.tensorboard": False})

    def _train(self, config: RunConfig, splits: dict[str, pa.Table]) -> None:
        with tempfile.TemporaryDirectory(prefix="jagline-") as folder, isolated(bool(self.verbose)) as logged:
            run = Path(folder, "run")
            self.metrics_ = train(config, out=run, **splits)
            stored = StoredRun(run)
            encoder = stored.workload.encoder(stored.trained_config, stored.encoder.statistics)
            self._bundle = HeldBundle(write_bundle(stored.checkpoint, encoder, Path(folder, "bundle")))
        self.warnings_ = logged

    def _validation_rows(self, X: Any, y: Any, label: str) -> pa.Table:
        frame = Frame(X, self)
        self._check_columns(frame)
        y = _labels(y, frame)
        return frame.table(self._columns, {}).append_column(label, self._label_column(y))

    def _remember_columns(self, frame: Frame) -> None:
        self.n_features_in_ = frame.width
        self._columns = frame.names or [f"x{position}" for position in range(frame.width)]
        self.__dict__.pop("feature_names_in_", None)
        if frame.names:
            self.feature_names_in_ = np.array(frame.names, dtype=object)

    def _checked_frame(self, X: Any) -> Frame:
        check_is_fitted(self)
        frame = Frame(X, self)
        self._check_columns(frame)
        return frame

    def _check_columns(self, frame: Frame) -> None:
        """Applies scikit-learn's rules, in its words. Its own function refuses names that are not strings."""
        estimator = type(self).__name__
        had_names = hasattr(self, "feature_names_in_")
        if had_names and frame.names and frame.names != self._columns:
            raise UserError(_name_mismatch(self._columns, frame.names))
        if frame.width != self.n_features_in_:
            raise UserError(
                f"X has {frame.width} features, but {estimator} is expecting {self.n_features_in_} features as input."
            )
        if had_names and not frame.names:
            message = f"X does not have valid feature names, but {estimator} was fitted with feature names"
            warnings.warn(message, stacklevel=2)
        elif frame.names and not had_names:
            warnings.warn(f"X has feature names, but {estimator} was fitted without feature names", stacklevel=2)


def _labels(y: Any, frame: Frame) -> np.ndarray:
    """Returns `y` as an array with one label for each row of `frame`."""
    if hasattr(y, "to_numpy"):  # scikit-learn would turn pandas's nullable integers and booleans into floats
        y = np.asarray(y)
    labels = column_or_1d(y, warn=True)
    check_consistent_length(frame, labels)
    return labels


def _sample_of(features: pa.Table) -> pa.Table:
    """Returns a copy of a few rows, so that the estimator does not keep the whole table alive."""
    source = MemorySource(features)
    return sample_rows(Selection.everything(source), source.schema.names, _IMPORTANCE_ROWS, _MOST_READ_ROWS)


def _name_mismatch(fitted: Sequence[str], given: Sequence[str]) -> str:
    lines = ["The feature names should match those that were passed during fit."]
    if unseen := sorted(set(given) - set(fitted)):
        lines += ["Feature names unseen at fit time:", *(f"- {name}" for name in unseen[:5])]
    if missing := sorted(set(fitted) - set(given)):
        lines += ["Feature names seen at fit time, yet now missing:", *(f"- {name}" for name in missing[:5])]
    if not unseen and not missing:
        lines.append("Feature names must be in the same order as they were in fit.")
    return "\n".join(lines) + "\n"


def _unpacked(eval_set: Any) -> tuple[Any, Any, Any]:
    """Returns the `X`, `y` and `sample_weight` of an `eval_set`."""
    if isinstance(eval_set, list) and len(eval_set) == 1:
        eval_set = eval_set[0]
    if not isinstance(eval_set, tuple) or len(eval_set) not in (2, 3):
        raise UserError("eval_set must be one tuple, (X, y) or (X, y, sample_weight), or a list with one such tuple.")
    return eval_set[0], eval_set[1], eval_set[2] if len(eval_set) == 3 else None


def _weight_column(sample_weight: Any, rows: int) -> pa.Array:
    if sample_weight is None:
        return pa.array(np.ones(rows))
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise UserError(f"sample_weight has the shape {weights.shape}, but there are {rows} rows.")
    if weights.min() < 0 or not weights.any():
        raise UserError("sample_weight must hold no negative weight, and at least one weight that is not zero.")
    # Only the weights' ratios should matter, and the optimizers' defaults suit a mean of one.
    return pa.array(weights / weights.mean())
