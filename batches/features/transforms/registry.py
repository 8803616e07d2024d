"""The transforms by their config words."""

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


def transform_of(name: str, config: TransformConfig, fitted: Arrays | None = None) -> Transform:
    kind = TRANSFORMS.get(config.type, f"transforms.{name}.type")
    if not (isinstance(kind, type) and issubclass(kind, Transform)):
        raise UserError(f"transforms.{name}.type: {config.type!r} must be a subclass of jagline.batches.Transform.")
    return kind(name, config, fitted)
