"""The contexts. Each is imported on first use, so that a producer never loads torch."""

from jagline.configs.common.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    "jagline.trainer.persia",
    {
        "base_ctx": ("BaseCtx", "DataCtx", "PreprocessMode", "cnt_ctx"),
        "embedding_ctx": ("EmbeddingCtx", "InferCtx", "eval_ctx"),
        "train_ctx": ("TrainCtx",),
        "training_batch": ("PersiaTrainingBatch", "_prepare_feature"),
    },
)
