"""Warm-up and decay, as one multiplier on every learning rate."""

import math

from jagline.configs.run import TrainConfig
from jagline.trainer.runs.state import Progress


def lr_multiplier(train: TrainConfig, progress: Progress, total_steps: int | None) -> float:
    """Returns the factor on the learning rates for the next step."""
    warmup = min((progress.step + 1) / train.warmup_steps, 1.0) if train.warmup_steps else 1.0
    if train.decay in ("none", "plateau") or total_steps is None:
        return warmup * progress.plateau_rate
    done = min(max(progress.step - train.warmup_steps, 0) / max(total_steps - train.warmup_steps - 1, 1), 1.0)
    left = 1 - done if train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return warmup * progress.plateau_rate * (train.decay_to + (1 - train.decay_to) * left)
