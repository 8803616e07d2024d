"""The typed, frozen config of a run, and the errors that all of jagline raises."""

from jagline.configs.common.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "common.errors": ("StoreError", "UserError"),
        "loading": ("load_config",),
        "model": ("ModelConfig",),
        "run": ("RunConfig",),
    },
)
