"""Mixed precision: where it applies, and the layers that it must spare."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def autocast(precision: str, device_type: str, training: bool) -> AbstractContextManager[Any]:
    """Returns the autocast context for a step.

    A CPU always scores in fp32, as a bundle does, since without bf16 instructions it is many times slower in bf16.
    """
    if precision == "bf16" and (training or device_type != "cpu"):
        return torch.autocast(device_type, torch.bfloat16)
    return nullcontext()


def keep_logits_in_fp32(head: nn.Module, widths: Collection[int]) -> None:
    """Takes the head's last layers out of autocast.

    bf16 has 128 values between one power of two and the next, so rounded logits tie, and no later cast undoes that.
    The last layers are the linear ones of the logits' `widths`, in a user's head too, and any that set `makes_logits`.
    """
    for layer in head.modules():
        if getattr(layer, "makes_logits", isinstance(layer, nn.Linear) and layer.out_features in widths):
            layer.forward = partial(_in_fp32, layer.forward)


def _in_fp32(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return forward(*(tensor.float() for tensor in inputs))
