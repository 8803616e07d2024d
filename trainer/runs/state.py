"""How far a run has come: all of a checkpoint that is not a tensor. The same on every rank."""

from dataclasses import dataclass, field
from typing import Any

from jagline.configs.run import TrainConfig


@dataclass
class Progress:
    step: int = 0
    rows: int = 0
    epoch: int = 0  # the one under way, counted from 0
    epoch_step: int = 0
    trained: list[list[int]] = field(default_factory=list)  # the intervals of this epoch's rows that are done
    assigned: list[list[int]] = field(default_factory=list)  # the same, before their ends moved to those of requests
    earlier_steps: int = 0  # of the run that this one warm-started from
    checkpoints: int = 0
    validated_step: int = 0
    best: dict[str, Any] | None = None  # its step, checkpoint, value, metrics, skills and shares
    parent: dict[str, Any] = field(default_factory=dict)  # a warm start's: its `skills` then, and `valid` metrics now
    stale: int = 0  # validations since the best
    plateau_rate: float = 1.0
    stopped_early_under: list[int | None] | None = None  # the epochs, max_steps and patience in force at the time
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    id_counts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by column, over the first epoch
    tables: dict[str, dict[str, int]] = field(default_factory=dict)
    stream: dict[str, Any] = field(default_factory=dict)

    @property
    def keeps_parent(self) -> bool:
        """Whether a warm start's best model is still its parent."""
        return bool(self.best and self.best["step"] == 0)

    def finished(self, train: TrainConfig) -> str | None:
        """Why there is nothing more to train under this config, if that is so."""
        if self.stopped_early_under == limits(train):
            return f"it stopped early, as {train.patience} validations brought no gain"
        if train.max_steps is not None and self.step >= train.max_steps:
            return f"it has reached train.max_steps ({train.max_steps:,})"
        return f"it has trained its {self.epoch} epoch(s)" if self.epoch >= (train.epochs or 1) else None


def limits(train: TrainConfig) -> list[int | None]:
    return [train.epochs, train.max_steps, train.patience]
