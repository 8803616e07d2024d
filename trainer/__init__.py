"""Training, evaluation and prediction, as the command line does them."""

from jagline.configs.common.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "api": ("evaluate", "predict", "train"),
        "retrieval.prepare": ("prepare",),
        "tasks.base": ("Task",),
        "tasks.metrics.base": ("Metric", "Outcomes", "RowMetric", "SumMetric"),
        "training.callbacks": ("Callback", "TrainingState"),
        "serving.scoring.recommend": ("recommend",),
        "tuning.api": ("tune",),
        "serving": ("Predictor", "Recommender", "export"),
    },
)
