"""Runs large linear layers through oneDNN, on processors where torch's default, MKL, leaves AVX-512 unused."""

from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below these, converting to and from oneDNN's tensors costs more than the faster product saves.
_FEWEST_PRODUCTS = 1 << 23
_NARROWEST = 32


@cache
def is_faster() -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernels and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def speed_up_linear_layers(head: nn.Module, batch_rows: int) -> None:
    """Routes the head's large layers through oneDNN, for fp32 training batches of `batch_rows` or one row fewer.

    Other inputs stay with MKL, because oneDNN compiles and keeps a kernel for each shape.
    """
    for layer in head.modules():
        if type(layer) is nn.Linear and is_faster():
            is_large = batch_rows * layer.weight.numel() >= _FEWEST_PRODUCTS
            if is_large and min(layer.weight.shape) >= _NARROWEST:
                layer.forward = partial(_forward, layer, batch_rows)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, batch_rows: int, input: Tensor) -> Tensor:
    is_batch = input.dim() == 2 and batch_rows - 1 <= len(input) <= batch_rows
    if layer.training and is_batch and input.dtype == torch.float32:
        return F.linear(input.to_mkldnn(), layer.weight, layer.bias).to_dense()
    return F.linear(input, layer.weight, layer.bias)
