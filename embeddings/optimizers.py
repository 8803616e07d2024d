"""The four table optimizers as plain tensor operations on touched rows, with FBGEMM's formulas.

They serve wherever FBGEMM's fused update does not: on a CPU, and for data-parallel and dynamic tables.
"""

import math

from torch import Tensor

from jagline.configs.tables import OptimizerSpec


def state_widths(optimizer: OptimizerSpec, width: int) -> dict[str, int]:
    """The optimizer's state, by name, as values per row. The order is FBGEMM's."""
    return {
        "sgd": {},
        "adagrad": {"squares": width},
        "rowwise_adagrad": {"row_squares": 1},
        "adam": {"mean": width, "variance": width},
    }[optimizer.name]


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
    """One update of distinct `rows`. `tensors` holds "weight" and the state; `step` counts from 1."""
    weights = tensors["weight"].index_select(0, rows)
    if optimizer.name == "sgd":
        weights.add_(gradient, alpha=-lr)
    elif optimizer.name == "adam":
        mean = tensors["mean"].index_select(0, rows).lerp_(gradient, 1 - optimizer.beta1)
        variance = tensors["variance"].index_select(0, rows).lerp_(gradient.square(), 1 - optimizer.beta2)
        _put(tensors["mean"], rows, mean)
        _put(tensors["variance"], rows, variance)
        # Epsilon sits where torch.optim.SparseAdam has it, before the bias correction.
        lr *= math.sqrt(1 - optimizer.beta2**step) / (1 - optimizer.beta1**step)
        weights.addcdiv_(mean, variance.sqrt_().add_(optimizer.eps), value=-lr)
    else:
        state = tensors["squares" if optimizer.name == "adagrad" else "row_squares"]
        squares = state.index_select(0, rows)
        if optimizer.name == "adagrad":
            squares.addcmul_(gradient, gradient)
        else:
            squares += gradient.square().mean(1, keepdim=True)
        _put(state, rows, squares)
        weights.addcdiv_(gradient, squares.sqrt_().add_(optimizer.eps), value=-lr)
    _put(tensors["weight"], rows, weights if bound is None else weights.clamp_(-bound, bound))


def _put(table: Tensor, rows: Tensor, values: Tensor) -> None:
    if table.is_cpu and len(rows):
        # NumPy moves a row as one item, in under half the time that index_copy_ takes.
        row = f"V{table.shape[1] * table.element_size()}"
        table.numpy().view(row).put(rows.numpy(), values.numpy().view(row))
    else:
        table.index_copy_(0, rows, values)
