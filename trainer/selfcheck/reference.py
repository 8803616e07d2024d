"""A small job with one-hot, multi-hot and sequence features, and the same job in plain PyTorch on the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagline.trainer.models.inputs import Inputs

TABLES = ("user", "item", "tags")
DIM = 8
BATCH = 24
STEPS = 5
_RATES = {"sgd": 2.0, "adagrad": 0.05, "rowwise_adagrad": 0.05, "adam": 0.02}
_HEAD_RATE = 0.3
_BETAS = (0.8, 0.9)
# This is far above rounding noise, which Adagrad's first step would otherwise magnify where a gradient is nearly zero.
_EPS = 1e-3


class Head(nn.Module):
    def __init__(self, *_: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4 * DIM, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, inputs: Inputs) -> Tensor:
        (events,) = inputs.sequences
        decayed = events.embeddings[:, 0].float() / (1 + events.positions[:, None])
        history = decayed.new_zeros(len(events.lengths), DIM).index_add(0, events.rows, decayed)
        logits: Tensor = self.layers(torch.cat([inputs.fields.flatten(1), history], 1))
        return logits


@dataclass(frozen=True)
class Job:
    optimizer: str = "adagrad"
    ids: int = 37  # per table
    events: int = 5  # the longest history

    def rows(self) -> pa.Table:
        rng = np.random.default_rng(0)
        count = BATCH * STEPS

        def lists(longest: int) -> list[list[int]]:
            return [rng.integers(0, self.ids, rng.integers(0, longest + 1)).tolist() for _ in range(count)]

        user, item = rng.integers(0, self.ids, (2, count))
        return pa.table(
            {"user": user, "item": item, "tags": lists(3), "history": lists(self.events), "label": user % 2}
        )

    def config(self) -> dict[str, Any]:
        rule = {"name": self.optimizer, "lr": _RATES[self.optimizer], "eps": _EPS}
        return {
            "data": {"label": "label", "shuffle": False, "valid_ratio": 0},
            "features": {name: {"type": "id"} for name in TABLES}
            | {"tags": {"type": "id", "pooling": "sum"}, "history": {"table": "item"}},
            "sequences": {"history": {"columns": ["history"], "newest": "first", "max_length": self.events}},
            "embedding": {
                "dim": DIM,
                "encoding": "identity",
                "size": self.ids,
                "init_range": [-0.3, 0.3],
                "cpu_update": "fbgemm",
                "optimizer": rule | {"beta1": _BETAS[0], "beta2": _BETAS[1]},
            },
            "model": {"name": f"{__name__}:Head"},
            "train": {
                "batch_size": BATCH,
                "epochs": 1,
                "optimizer": {"name": "sgd", "lr": _HEAD_RATE},
                "tensorboard": False,
            },
        }

    def trained(self, start: dict[str, Tensor], fused_adam: bool) -> dict[str, Tensor]:
        """Trains in plain PyTorch from the weights `start`, and returns the tables and the head."""
        tables = {name: start[name].clone().requires_grad_() for name in TABLES}
        state = {name: torch.zeros(2, *table.shape) for name, table in tables.items()}
        head = Head()
        head.load_state_dict({name: start[name] for name in head.state_dict()})
        records = self.rows().to_pylist()
        for step in range(1, STEPS + 1):
            batch = records[(step - 1) * BATCH : step * BATCH]
            logits = head.layers(torch.stack([_inputs(tables, row) for row in batch]))[:, 0]
            F.binary_cross_entropy_with_logits(logits, torch.tensor([float(row["label"]) for row in batch])).backward()
            with torch.no_grad():
                for parameter in head.parameters():
                    assert parameter.grad is not None
                    parameter.sub_(_HEAD_RATE * parameter.grad)
                    parameter.grad = None
                for name, table in tables.items():
                    assert table.grad is not None
                    used = table.grad.any(1)
                    change, state[name][:, used] = self._update(
                        table.grad[used], state[name][:, used], step, fused_adam
                    )
                    table[used] -= _RATES[self.optimizer] * change
                    table.grad = None
        return {name: table.detach() for name, table in tables.items()} | head.state_dict()

    def _update(self, gradient: Tensor, state: Tensor, step: int, fused_adam: bool) -> tuple[Tensor, Tensor]:
        """Returns the step of these rows before the learning rate, and their new optimizer state."""
        mean, squares = state
        if self.optimizer == "sgd":
            return gradient, state
        if self.optimizer == "adam":
            mean += (1 - _BETAS[0]) * (gradient - mean)
            squares += (1 - _BETAS[1]) * (gradient**2 - squares)
            correction = (1 - _BETAS[1] ** step) ** 0.5
            # FBGEMM adds epsilon after the bias correction, and torch.optim.SparseAdam before it.
            denominator = squares.sqrt() / correction + (_EPS if fused_adam else _EPS / correction)
            return mean / (1 - _BETAS[0] ** step) / denominator, state
        squares += gradient**2 if self.optimizer == "adagrad" else (gradient**2).mean(1, keepdim=True)
        return gradient / (squares.sqrt() + _EPS), state


def _inputs(tables: dict[str, Tensor], row: dict[str, Any]) -> Tensor:
    """Returns the head's input for one row. One-hot fields come first, and each kind is sorted by name."""
    events = tables["item"][row["history"]]
    history = (events / torch.arange(1, len(events) + 1)[:, None]).sum(0)
    tags = tables["tags"][row["tags"]].sum(0)
    return torch.cat([tables["item"][row["item"]], tables["user"][row["user"]], tags, history])
