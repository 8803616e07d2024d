"""The four table optimizers as plain tensor operations, with FBGEMM's formulas.

They serve wherever FBGEMM's fused update does not: on a CPU, and for data-parallel and dynamic tables.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from jagline.configs.tables import OptimizerSpec, TableSpec

_BITS_LOST_IN_FP16 = 13  # float16 has this many fewer bits of mantissa than float32.
_MANY_ROWS = 1024
_FIRST_STEP = torch.ones(())  # Without a decay of the learning rate, Adagrad's step makes no difference.


def state_widths(optimizer: OptimizerSpec, width: int) -> dict[str, int]:
    """Returns the number of values per row in each of the optimizer's state tensors, in FBGEMM's order."""
    return {
        "sgd": {},
        "adagrad": {"squares": width},
        "rowwise_adagrad": {"row_squares": 1},
        "adam": {"mean": width, "variance": width},
    }[optimizer.name]


def weight_dtype(table: TableSpec) -> torch.dtype:
    return torch.float16 if table.dtype == "fp16" else torch.float32


def initial_state(optimizer: OptimizerSpec) -> float:
    return 0.0 if optimizer.name == "adam" else optimizer.initial_accumulator


def update_rows(
    optimizer: OptimizerSpec,
    lr: float,
    step: int,
    tensors: dict[str, Tensor],
    rows: Tensor,
    gradient: Tensor,
    bound: float | None = None,
) -> None:
    """Updates the distinct `rows` once.

    `tensors` holds "weight" and the optimizer's state, and `step` counts from 1.
    """
    used = {name: take_rows(tensor, rows).float() for name, tensor in tensors.items()}
    update_in_place(optimizer, lr, step, used, gradient.clone() if optimizer.name == "adam" else gradient)
    if bound is not None:
        used["weight"].clamp_(-bound, bound)
    if tensors["weight"].dtype == torch.float16:
        used["weight"] = _round_stochastically(used["weight"])
    for name, values in used.items():
        put_rows(tensors[name], rows, values)


def update_in_place(
    optimizer: OptimizerSpec,
    lr: float,
    step: int,
    tensors: dict[str, Tensor],
    gradient: Tensor,
    touched: Tensor | None = None,
) -> None:
    """Updates all rows of the float32 `tensors` once. Adam overwrites `gradient`, so as to allocate nothing.

    A zero gradient leaves a row alone, except under Adam, whose momentum would go on moving it. `touched` therefore has
    the shape [rows, 1], with 0 for the rows that Adam must skip and 1 for the others.
    """
    weights = tensors["weight"]
    if optimizer.name == "sgd":
        weights.add_(gradient, alpha=-lr)
    elif optimizer.name == "adam":
        share = 1.0 if touched is None else touched
        mean = tensors["mean"].lerp_(gradient, share * (1 - optimizer.beta1))
        variance = tensors["variance"].lerp_(gradient.square_(), share * (1 - optimizer.beta2))
        # Epsilon sits where torch.optim.SparseAdam has it, before the bias correction.
        denominator = torch.sqrt(variance, out=gradient).add_(optimizer.eps)
        if touched is not None:
            denominator.div_(touched)  # The denominator becomes infinite for a skipped row.
        lr *= math.sqrt(1 - optimizer.beta2**step) / (1 - optimizer.beta1**step)
        weights.addcdiv_(mean, denominator, value=-lr)
    elif optimizer.name == "adagrad" and weights.is_cpu:
        # This is the same formula as below, in one pass. torch's public wrapper would cost more than that saves.
        torch._fused_adagrad_(
            [weights],
            [gradient.contiguous()],
            [tensors["squares"]],
            [_FIRST_STEP],
            lr=lr,
            lr_decay=0.0,
            weight_decay=0.0,
            eps=optimizer.eps,
            maximize=False,
        )
    else:
        if optimizer.name == "adagrad":
            squares = tensors["squares"].addcmul_(gradient, gradient)
        else:
            squares = tensors["row_squares"].add_(gradient.square().mean(1, keepdim=True))
        weights.addcdiv_(gradient, squares.sqrt().add_(optimizer.eps), value=-lr)


def _round_stochastically(weights: Tensor) -> Tensor:
    """Rounds to float16 without bias, as FBGEMM does. Rounding to the nearest value would drop every small update."""
    bits = weights.view(torch.int32)
    bits += torch.randint_like(bits, 1 << _BITS_LOST_IN_FP16)
    bits &= -1 << _BITS_LOST_IN_FP16
    return weights.half()


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    if table.is_cpu and table.dtype == torch.float32 and len(rows) >= _MANY_ROWS:
        # This reads bags of one row each. Unlike index_select, that kernel prefetches rows.
        return F.embedding_bag(rows, table.detach(), torch.arange(len(rows)), mode="sum")
    return table.index_select(0, rows)


def put_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    if table.is_cpu and len(rows):
        # NumPy can move each row as a single item, in under half the time that index_copy_ takes.
        row = f"V{table.shape[1] * table.element_size()}"
        table.numpy().view(row).put(rows.numpy(), values.numpy().view(row))
    else:
        table.index_copy_(0, rows, values)
