"""The scikit-learn classifier."""

from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from jagline.batches.features.labels.profile import label_value
from jagline.batches.sources.cells import NULLS
from jagline.configs.common.errors import UserError
from jagline.trainer.estimators.base import JaglineEstimator


class JaglineClassifier(ClassifierMixin, JaglineEstimator):
    """A scikit-learn classifier for two or more classes. It needs the `sklearn` extra.

    With every parameter at its default, it trains as `jagline train` does with no config: on small data, it tries a few
    candidates and keeps the best. Setting one of the first five parameters turns that search off, as its key does.

    Args:
        model: The head, such as `dcnv2`, or a class of your own (`model.name`).
        epochs: The most passes over the rows (`train.epochs`).
        learning_rate: The head's learning rate (`train.optimizer.lr`).
        batch_size: The rows in each step (`train.batch_size`).
        embedding_dim: The width of the embeddings (`embedding.dim`).
        config: Any other settings, as a nested mapping, a YAML file or a `RunConfig`. The task is called `label`.
        overrides: Keys to set on top of `config`, such as `{"train.patience": 5}` or `["train.patience=5"]`.
        random_state: The seed of the weights and of the shuffle (`train.seed`). Without one the seed is 0, so a fit
            always repeats.
        verbose: Whether `fit` shows its log and a progress bar.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        metrics_: What `train` returned, with the validation figures.
        warnings_: What `fit` warned of, such as a column that may leak the label.
        n_features_in_: The number of columns.
        feature_names_in_: The columns' names, if they had any.

    Example:
        ```python
        import pandas as pd

        from jagline.trainer import JaglineClassifier

        X = pd.DataFrame({"age": [23, 41, 58, 35] * 50, "city": ["Oslo", "Lima", None, "Oslo"] * 50})
        y = ["no", "yes", "yes", "no"] * 50
        print(JaglineClassifier(epochs=3).fit(X, y).predict_proba(X[:2]))
        ```
    """

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the probabilities of the classes, as [rows, classes].

        Args:
            X: Rows with the columns of `fit`.
        """
        scores = self._scores(X)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's likeliest class.

        Args:
            X: Rows with the columns of `fit`.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _fit_labels(self, y: np.ndarray) -> dict[str, Any]:
        if y.dtype == object and pa.array(y, from_pandas=True).null_count:
            raise UserError("y has missing labels. Leave those rows out.")
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise UserError(f"y has only one class, {self.classes_[0]}. Training needs at least two.")
        names = _class_names(self.classes_)
        if len(names) == 2:
            return {"type": "binary", "negative": names[0], "positive": names[1]}
        return {"type": "multiclass", "classes": names}

    def _label_column(self, y: np.ndarray) -> pa.Array:
        if (unknown := ~np.isin(y, self.classes_)).any():
            raise UserError(f"eval_set has the label {y[unknown][0]}, which no training row has.")
        return pa.array(_class_names(self.classes_)).take(np.searchsorted(self.classes_, y))


def _class_names(classes: np.ndarray) -> list[Any]:
    """Returns what the bundle calls the classes: their labels, or their positions if it could not tell those apart.

    jagline reads labels from files of any origin, so to it `a` and `A` are one label, and `NA` is none.
    """
    labels = classes.tolist()
    canonical = set(map(label_value, labels))
    nulls = {None, *map(label_value, NULLS)}
    is_plain = all(isinstance(label, str | int | float) for label in labels)
    if is_plain and len(canonical - nulls) == len(labels):
        return labels
    return list(range(len(labels)))
