"""Bundles: export, scoring without TorchRec, the server, and updates while training."""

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
