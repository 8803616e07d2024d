"""From `model.name` to a head. Importing this module imports no torch."""

import inspect
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry
from jagline.configs.model import ModelConfig

if TYPE_CHECKING:
    from torch import nn

    from jagline.trainer.models.inputs import Shapes

HEADS: Registry[Any] = Registry(
    "head",
    {
        "gated": "jagline.trainer.models.gated:Gated",
        "mlp": "jagline.trainer.models.dnn:DNN",
        "deepfm": "jagline.trainer.models.deepfm:DeepFM",
        "dcnv2": "jagline.trainer.models.dcnv2:DCNv2",
        "dcnv3": "jagline.trainer.models.dcnv3:DCNv3",
        "rankmixer": "jagline.trainer.models.rankmixer:RankMixer",
        "dlrm": "jagline.trainer.models.dlrm:DLRM",
        "finalmlp": "jagline.trainer.models.finalmlp:FinalMLP",
        "din": "jagline.trainer.models.din:DIN",
        "transformer": "jagline.trainer.models.transformer:Transformer",
        "hyformer": "jagline.trainer.models.hyformer:HyFormer",
        "shared_bottom": "jagline.trainer.models.shared_bottom:SharedBottom",
        "mmoe": "jagline.trainer.models.mmoe:MMoE",
        "esmm": "jagline.trainer.models.esmm:ESMM",
    },
)


def is_builtin(name: str) -> bool:
    return HEADS.is_builtin(name)


def check_head_name(name: str) -> None:
    HEADS.check_name(name, "model.name")


def build_head(shapes: "Shapes", config: ModelConfig, read: set[str] | None = None) -> "nn.Module":
    """`read` gains the keys of `config` that the head looks at while it is built."""
    from torch import nn

    head = HEADS.get(config.name, "model.name")
    if not (isinstance(head, type) and issubclass(head, nn.Module)):
        raise UserError(f"model.name: {config.name!r} must be a subclass of torch.nn.Module.")
    try:
        inspect.signature(head).bind(shapes, config)
    except TypeError:
        raise UserError(
            f"model.name: {config.name!r} must have a constructor __init__(self, shapes, config)."
        ) from None
    return head(shapes, config if read is None or not is_builtin(config.name) else _watched(config, read))


def _watched(config: ModelConfig, read: set[str]) -> ModelConfig:
    class Watched(ModelConfig):
        def __getattribute__(self, key: str) -> Any:
            read.add(key)
            return super().__getattribute__(key)

    return Watched.model_construct(**dict(config))


def ignored_keys(config: ModelConfig, read: set[str]) -> list[str]:
    """Those that are set to no effect. A user's own head may read any key later on."""
    given = config.model_dump(exclude_defaults=True).keys() - {"name"}
    return sorted(given - read) if is_builtin(config.name) else []
