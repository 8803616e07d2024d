"""Typed, frozen run configuration."""

from jagline.configs.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__, {"errors": ("UserError",), "loading": ("load_config",), "model": ("ModelConfig",), "run": ("RunConfig",)}
)
