"""Puts a trained model to use: exports it, scores with it without TorchRec, and serves it over HTTP."""

from jagline.configs.common.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "exporting": ("export",),
        "state.dump": ("dump",),
        "scoring.predictor": ("Predictor",),
        "scoring.recommender": ("Recommender",),
    },
)
