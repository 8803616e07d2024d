"""The registry of transforms, by the name that `transforms.NAME.type` gives."""

from jagline.batches.features.transforms.base import Arrays, Transform
from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry
from jagline.configs.transforms import TransformConfig

TRANSFORMS = Registry[Transform](
    "transform",
    {
        "cross": "jagline.batches.features.transforms.cross:Cross",
        "count": "jagline.batches.features.transforms.counts:Count",
        "label_rate": "jagline.batches.features.transforms.counts:LabelRate",
        "difference": "jagline.batches.features.transforms.arithmetic:Difference",
        "ratio": "jagline.batches.features.transforms.arithmetic:Ratio",
        "contains": "jagline.batches.features.transforms.contains:Contains",
    },
)
"""The transforms by name. `@TRANSFORMS.register("name")` adds a `Transform` for the process that imports it."""


def transform_of(name: str, config: TransformConfig, fitted: Arrays | None = None) -> Transform:
    """Creates the transform that `config.type` names."""
    transform_class = TRANSFORMS.get(config.type, f"transforms.{name}.type")
    if not (isinstance(transform_class, type) and issubclass(transform_class, Transform)):
        raise UserError(f"transforms.{name}.type: {config.type!r} must be a subclass of jagline.batches.Transform.")
    return transform_class(name, config, fitted)
