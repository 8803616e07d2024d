"""Training, evaluation and prediction, as the command line does them."""

import os

from jagline.configs.common.lazy import lazy_exports

# Each of these libraries reports to its maker unless it finds its variable when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "api": ("evaluate", "predict", "train"),
        "insight.importance": ("feature_importance",),
        "insight.page": ("Report", "report"),
        "estimators.classifier": ("JaglineClassifier",),
        "estimators.regressor": ("JaglineRegressor",),
        "retrieval.candidates.base": ("CountedSource", "SourceOptions", "SparseSource"),
        "retrieval.lists": ("Candidates",),
        "retrieval.prepare": ("prepare",),
        "tasks.base": ("Task",),
        "tasks.metrics.base": ("Metric", "Outcomes", "RowMetric", "SumMetric"),
        "training.callbacks": ("Callback", "TrainingState"),
        "serving.scoring.explain": ("explain",),
        "serving.scoring.recommend": ("recommend",),
        "tuning.api": ("tune",),
        "serving": ("Predictor", "Recommender", "dump", "export"),
    },
)
