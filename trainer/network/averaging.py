"""A moving average of the dense weights, which is the model that scores. Tables are too large to keep twice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_STEPS_PER_UPDATE = 4


class WeightAverage:
    """Averages over about the last `steps` steps, or the latter half of a shorter run. With 0 it does nothing."""

    def __init__(self, dense: nn.Module, steps: int) -> None:
        self._steps = steps
        self._weights = {name: weight.data for name, weight in dense.named_parameters() if steps}
        self._means = {name: weight.clone() for name, weight in self._weights.items()}

    def update(self, step: int) -> None:
        if self._weights and (step <= _STEPS_PER_UPDATE or step % _STEPS_PER_UPDATE == 0):
            share = min(_STEPS_PER_UPDATE / min(self._steps, (step + _STEPS_PER_UPDATE) / 2), 1.0)
            torch._foreach_lerp_(list(self._means.values()), list(self._weights.values()), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the average in place of the trained weights, for the length of the block."""
        trained = {name: weight.clone() for name, weight in self._weights.items()}
        self._set_weights(self._means)
        try:
            yield
        finally:
            self._set_weights(trained)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the average under `model/` and the weights under `trained/`, so that only training knows of both."""
        trained = {f"trained/{name}": weight for name, weight in self._weights.items()}
        return trained | {f"model/{name}": mean for name, mean in self._means.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes the average from the model, which must have loaded already, and then restores the trained weights.

        If `tensors` has none named `trained/...`, training goes on from the average.
        """
        for name, weight in self._weights.items():
            self._means[name].copy_(weight)
            weight.copy_(tensors.get(f"trained/{name}", weight))

    def _set_weights(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(values[name])
