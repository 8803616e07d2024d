"""From `model.name` to a head. Importing this module imports no torch."""

import importlib
import inspect
import os
import sys
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError, suggestion

if TYPE_CHECKING:
    from torch import nn

    from jagline.configs.model import ModelConfig
    from jagline.trainer.models.inputs import Shapes

HEADS = {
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
}


def is_builtin(name: str) -> bool:
    return name in HEADS


def check_head_name(name: str) -> None:
    """Refuses a name that is neither built in nor of the form `module:Class`. Imports nothing."""
    if is_builtin(name):
        return
    if ":" not in name:
        raise UserError(
            f"model.name: there is no head {name!r}. {suggestion(name.lower(), HEADS)} Name your own as module:Class."
        )
    module, _, attribute = name.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in [*module.split("."), attribute]):
        raise UserError(
            f"model.name: {name!r} is not of the form module:Class. "
            "For the class Net in heads/mine.py, write heads.mine:Net."
        )


def build_head(shapes: "Shapes", config: "ModelConfig") -> "nn.Module":
    from torch import nn

    check_head_name(config.name)
    module, _, attribute = HEADS.get(config.name, config.name).partition(":")
    if is_builtin(config.name):
        head = getattr(importlib.import_module(module), attribute)
    else:
        head = _import_own(module, attribute)
        if not (isinstance(head, type) and issubclass(head, nn.Module)):
            raise UserError(f"model.name: {config.name!r} must be a subclass of torch.nn.Module.")
        try:
            inspect.signature(head).bind(shapes, config)
        except TypeError:
            raise UserError(
                f"model.name: {config.name!r} must have a constructor __init__(self, shapes, config)."
            ) from None
    return head(shapes, config)


def _import_own(name: str, attribute: str) -> Any:
    # Appended, so that a file in the current folder cannot shadow a library.
    folder = os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserError(
                f"model.name: there is no module {name!r} in {folder} or among the installed packages. "
                "Run from the folder that holds it, or add that folder to PYTHONPATH."
            ) from error
        raise UserError(f"model.name: importing {name!r} failed with {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        classes = [key for key, value in vars(module).items() if isinstance(value, type) and value.__module__ == name]
        origin = getattr(module, "__file__", None) or name
        raise UserError(f"model.name: {origin} has no class {attribute!r}. {suggestion(attribute, classes)}")
    return getattr(module, attribute)
