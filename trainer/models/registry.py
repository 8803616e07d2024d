"""From `model.name` to a head. Importing this module imports no torch."""

import inspect
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry

if TYPE_CHECKING:
    from torch import nn

    from jagline.configs.model import ModelConfig
    from jagline.trainer.models.inputs import Shapes

HEADS: Registry[Any] = Registry(
    "head",
    {
        "gated": "jagline.trainer.models.gated:Gated",
        "mlp": "jagline.trainer.models.dnn:DNN",
        "deepfm": "jagline.trainer.models.deepfm:DeepFM",
        "dcnv2": "jagline.trainer.models.dcnv2:DCNv2",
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


def build_head(shapes: "Shapes", config: "ModelConfig") -> "nn.Module":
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
    return head(shapes, config)
