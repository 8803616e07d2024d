"""The updates that follow backward, which has by then updated the sharded tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.embeddings.sharded import ShardedTables
from jagline.trainer.network.adam import AdamStep

_OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


class DenseOptimizer:
    """Updates the dense model and the data-parallel tables."""

    def __init__(self, dense: nn.Module, tables: ShardedTables, config: RunConfig) -> None:
        self._tables = tables
        self._options = config.train.optimizer
        self._clip_norm = config.train.clip_norm
        self._parameters = {name: weight for name, weight in dense.named_parameters() if weight.requires_grad}
        if not self._parameters:
            raise UserError(f"model.name: {config.model.name} has no parameter to train.")
        fused = {"fused": True} if self._options.name in ("adam", "adamw") else {}
        self._optimizer = _OPTIMIZERS[self._options.name](
            self._parameters.values(), lr=self._options.lr, weight_decay=self._options.weight_decay, **fused
        )
        self._adam_step: AdamStep | None = None

    def set_lr_multiplier(self, multiplier: float) -> None:
        self._optimizer.param_groups[0]["lr"] = self._options.lr * multiplier

    def zero_grad(self) -> None:
        # The optimizer's `zero_grad` would spend longer on its profiler hooks than on this loop.
        for parameter in self._parameters.values():
            parameter.grad = None

    def step(self) -> None:
        if self._clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
        gradients: list[Any] = [parameter.grad for parameter in self._parameters.values()]
        if self._adam_step and all(gradient is not None for gradient in gradients):
            self._adam_step(gradients)
        else:
            self._optimizer.step()
            self._adam_step = self._adam_step or AdamStep.of(self._optimizer)
        self._tables.update_data_parallel()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"optimizer/{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Loads the tensors named `optimizer/...`."""
        indices = {name: index for index, name in enumerate(self._parameters)}
        state: dict[int, dict[str, Any]] = {}
        for path, tensor in tensors.items():
            if path.startswith("optimizer/"):
                name, key = path.removeprefix("optimizer/").rsplit("/", 1)
                state.setdefault(indices[name], {})[key] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        self._adam_step = None
