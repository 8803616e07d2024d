"""How far a run has come. This is the part of a checkpoint that is not tensors, and it is the same on every rank."""

from dataclasses import dataclass, field
from typing import Any

from jagline.configs.run import TrainConfig


@dataclass
class Progress:
    """A run's position and results so far. The field names are the keys of a checkpoint's `progress.json`."""

    step: int = 0
    rows: int = 0  # the rows trained, over all epochs
    epoch: int = 0  # the epoch in progress, counted from 0
    epoch_step: int = 0  # the steps taken in this epoch
    # The [start, stop) intervals of this epoch's rows that are trained.
    trained: list[list[int]] = field(default_factory=list)
    # The same intervals as they were assigned to ranks, before their ends were moved to keep requests whole.
    assigned: list[list[int]] = field(default_factory=list)
    earlier_steps: int = 0  # the steps of the run that this one warm-started from
    checkpoints: int = 0  # how many have been saved
    validated_step: int = 0  # the step of the last validation
    # The best validation so far: its `step`, `checkpoint`, monitored `value`, `metrics`, `skills` and `shares`.
    best: dict[str, Any] | None = None
    # In a warm start, the parent's `skills` on its old data and its `valid` metrics on the new. In a final pass, the
    # `checkpoint` that the pass began from and its `epochs`.
    parent: dict[str, Any] = field(default_factory=dict)
    stale: int = 0  # the validations since the best one
    plateau_rate: float = 1.0  # the factor on the learning rate, which falls when validation stops improving
    # If the run stopped early, the `limits` that were in force. Under other limits it may train on.
    stopped_early_under: list[int | None] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)  # the logged losses and validations, by step
    seconds: dict[str, float] = field(default_factory=dict)  # the time spent, by activity
    id_counts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by column, over the first epoch
    tables: dict[str, dict[str, int]] = field(default_factory=dict)  # figures for the report, by embedding table
    stream: dict[str, Any] = field(default_factory=dict)  # the position in a stream

    @property
    def keeps_parent(self) -> bool:
        """Whether a warm start's best model is still its parent."""
        return bool(self.best and self.best["step"] == 0)

    @property
    def model_step(self) -> int:
        """The run's steps that went into this model. A final pass counts its own from 0, on top of the best model's."""
        is_final_pass = "checkpoint" in self.parent
        return self.step + (self.best["step"] if is_final_pass and self.best else 0)

    def finished(self, train: TrainConfig) -> str | None:
        """Returns why there is nothing more to train under this config, or None if there is more."""
        if self.stopped_early_under == limits(train):
            return f"it stopped early, as {train.patience} validations brought no gain"
        if train.max_steps is not None and self.step >= train.max_steps:
            return f"it has reached train.max_steps ({train.max_steps:,})"
        return f"it has trained its {self.epoch} epoch(s)" if self.epoch >= (train.epochs or 1) else None


def limits(train: TrainConfig) -> list[int | None]:
    """Returns the settings that decide how long a run trains."""
    return [train.epochs, train.max_steps, train.patience]
