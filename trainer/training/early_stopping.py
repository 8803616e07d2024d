"""Decides which validation was the best, and when to stop waiting for a better one."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from jagline.configs.run import TrainConfig
from jagline.trainer.evaluation.shift import Shares
from jagline.trainer.evaluation.skill import Skills, broken_task
from jagline.trainer.runs.checkpoint import checkpoint_name
from jagline.trainer.runs.state import Progress, limits
from jagline.trainer.training.callbacks import Callback, TrainingState

# A candidate is credited with its recent pace for at most this many more validations, since gains shrink.
_VALIDATIONS_TO_CATCH_UP = 6


class EarlyStopping:
    """Keeps all its state in `progress`. `monitored` turns metrics into one figure, of which higher is better."""

    def __init__(self, train: TrainConfig, progress: Progress, monitored: Callable[[dict[str, Any]], float]) -> None:
        self._train = train
        self._progress = progress
        self._monitored = monitored
        if progress.stopped_early_under not in (None, limits(train)):  # the user has raised a limit to go on
            progress.stopped_early_under = None
            progress.stale = 0

    def observe(self, metrics: dict[str, Any], skills: Skills, shares: Shares) -> bool:
        """Records a validation, and returns whether it is the best. If so, this step must be saved next."""
        progress = self._progress
        value = self._monitored(metrics)
        is_higher = progress.best is not None and value > self._monitored(progress.best["metrics"])
        if progress.best is None or (is_higher and not self._beats_parent_by_forgetting(skills)):
            name = checkpoint_name(progress)
            progress.best = {"step": progress.step, "checkpoint": name, "value": value, "metrics": metrics}
            progress.best |= {"skills": skills, "shares": shares}
            progress.stale = 0
            return True
        progress.stale += 1
        if self._train.decay == "plateau":
            progress.plateau_rate *= self._train.decay_to
        return False

    def _beats_parent_by_forgetting(self, skills: Skills) -> bool:
        """On broken labels, a child beats its parent by forgetting all that the parent knew."""
        best = self._progress.best or {}
        earlier = self._progress.parent.get("skills", {})
        return best["step"] == 0 and all(broken_task(earlier, now) for now in (best["skills"], skills))

    def stop_if_out_of_patience(self) -> None:
        train = self._train
        progress = self._progress
        if train.patience is not None and progress.stale >= train.patience and not progress.finished(train):
            progress.stopped_early_under = limits(train)


class StopIfBehind(Callback):
    """Stops a search's candidate that would not reach the monitored value `to_beat` even at its recent pace.

    It judges by the run's history alone, so a resumed candidate stops at the same step.
    """

    on_all_ranks = True

    def __init__(self, to_beat: float, monitored: Callable[[dict[str, Any]], float]) -> None:
        self._to_beat = to_beat
        self._monitored = monitored

    def after_validation(self, state: TrainingState, metrics: dict[str, Any], best: bool) -> None:
        progress = state.progress
        train = state.config.train
        validations = [point for point in progress.history if "valid" in point]
        if len(validations) < 2 or not state.steps_per_epoch:
            return
        best_so_far = list(accumulate((self._monitored(point["valid"]) for point in validations), max))
        since = max(len(validations) - 3, 0)  # the pace is that of the last two intervals, as one is noisy
        gain_per_step = (best_so_far[-1] - best_so_far[since]) / (progress.step - validations[since]["step"])
        steps_left = train.epochs * state.steps_per_epoch - progress.step
        steps_credited = min(steps_left, _VALIDATIONS_TO_CATCH_UP * progress.step / len(validations))
        if best_so_far[-1] + gain_per_step * steps_credited < self._to_beat:
            progress.stopped_early_under = limits(train)
