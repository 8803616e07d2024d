"""The scikit-learn regressor."""

from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from jagline.trainer.estimators.base import JaglineEstimator


class JaglineRegressor(RegressorMixin, JaglineEstimator):
    """A scikit-learn regressor. It needs the `sklearn` extra.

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
        metrics_: What `train` returned, with the validation figures.
        warnings_: What `fit` warned of, such as a column that may leak the label.
        n_features_in_: The number of columns.
        feature_names_in_: The columns' names, if they had any.

    Example:
        ```python
        import numpy as np

        from jagline.trainer import JaglineRegressor

        X = np.random.default_rng(0).normal(size=(200, 3))
        y = X @ [1.0, 2.0, 0.0]
        print(JaglineRegressor(overrides={"tasks.label.loss": "huber"}).fit(X, y).score(X, y))
        ```
    """

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's predicted value, in the label's units.

        Args:
            X: Rows with the columns of `fit`.
        """
        return self._scores(X)

    def _fit_labels(self, y: np.ndarray) -> dict[str, Any]:
        return {"type": "regression"}

    def _label_column(self, y: np.ndarray) -> pa.Array:
        return pa.array(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"))
