"""Heads as a user would write them, some of which spy or misbehave."""

import os
import signal

import torch
from torch import nn


class Tiny(nn.Module):
    def __init__(self, shapes, config):
        super().__init__()
        width = (len(shapes.fields) + sum(len(s.columns) for s in shapes.sequences)) * shapes.dim + shapes.dense
        norm = nn.BatchNorm1d(8) if config.batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(width, 8), norm, nn.Tanh(), nn.Linear(8, shapes.outputs))

    def forward(self, inputs):
        parts = [inputs.fields.flatten(1), inputs.dense]
        for events in inputs.sequences:
            decayed = events.embeddings.flatten(1) / (1 + events.positions[:, None])
            parts.append(decayed.new_zeros(len(events.lengths), decayed.shape[1]).index_add(0, events.rows, decayed))
        return self.layers(torch.cat(parts, 1))


class Spy(Tiny):
    """Logs the first dense value of every training row, and does what the environment asks at a given call."""

    calls = 0

    def __init__(self, shapes, config):
        super().__init__(shapes, config)
        self.never_used = nn.Linear(1, 1)

    def forward(self, inputs):
        rank = os.environ.get("RANK", "0")
        if self.training:
            self.calls += 1
            if log := os.environ.get("SPY_LOG"):
                with open(f"{log}.{rank}", "a") as file:
                    print(*(int(value) for value in inputs.dense[:, 0] if value), file=file)
            action, _, when = os.environ.get("SPY_ACTION", "").partition("@")
            first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
            if when == f"{self.calls}:{rank}" and first_try:
                if action == "raise":
                    raise ZeroDivisionError("the planted fault")
                os.kill(os.getpid(), signal.Signals[action])
        inputs.dense = inputs.dense / 1000
        return super().forward(inputs)


class WrongShape(Tiny):
    def forward(self, inputs):
        return super().forward(inputs).repeat(1, 3)


class Diverging(Tiny):
    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) * (float("nan") if self.calls == 4 else 1)
