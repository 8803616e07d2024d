"""What happens after a step, a validation, a save and the end. Imports no torch."""

import inspect
from dataclasses import dataclass
from typing import Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry
from jagline.configs.common.store_path import Location
from jagline.configs.resolved import ResolvedConfig
from jagline.configs.run import RunConfig
from jagline.trainer.runs.state import Progress


@dataclass
class TrainingState:
    """One object for the whole job, which the loop keeps current. Callbacks read it, and change nothing in it."""

    config: ResolvedConfig
    folder: Location  # a `Path`, or for a run in a store one with the same methods for reading and writing
    progress: Progress
    engine: Any  # the Engine, or None for a counted source
    steps_per_epoch: int | None  # None for a stream
    loss: float | None = None  # the newest known, which is up to `train.run_ahead` steps old


class SaveAndStop(UserError):
    """Raised by a callback on all ranks alike. Training stops as on SIGTERM, and then the job fails with this."""


class Callback:
    """Called on rank 0 alone, unless `on_all_ranks` is set. An exception ends the job."""

    on_all_ranks = False

    def before_training(self, state: TrainingState) -> None:
        """Also when a run resumes, and then `state.progress.step` is not 0."""

    def after_step(self, state: TrainingState) -> None:
        """The model holds exactly `state.progress.step` steps."""

    def pauses_at(self, state: TrainingState, step: int) -> bool:
        """Whether the pipeline must run empty after this step. Asked only of callbacks that are `on_all_ranks`."""
        return False

    def in_pause(self, state: TrainingState) -> None:
        """The pipeline is empty, so a callback that is `on_all_ranks` may score rows."""

    def after_validation(self, state: TrainingState, metrics: dict[str, Any], best: bool) -> None: ...

    def after_save(self, state: TrainingState, checkpoint: Location) -> None:
        """The state is captured. The folder appears once the write in the background ends."""

    def after_last_step(self, state: TrainingState) -> None:
        """Training has come to its end, and the model is still that of the last step."""

    def after_restore(self, state: TrainingState) -> None:
        """The model has gone back to the best checkpoint. Not called when the last step was the best."""

    def after_training(self, state: TrainingState, metrics: dict[str, Any]) -> None:
        """`metrics` is the content of `metrics.json`."""

    def close(self) -> None:
        """However the job ends."""


CALLBACKS: Registry[Callback] = Registry("callback", {"mlflow": "jagline.trainer.training.mlflow_callback:MLflow"})


def named_callbacks(config: RunConfig) -> list[Callback]:
    callbacks = []
    for name, options in config.train.callback_options():
        kind = CALLBACKS.get(name, "train.callbacks")
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise UserError(f"train.callbacks: {name!r} must be a subclass of jagline.trainer.Callback.")
        try:
            (signature := inspect.signature(kind)).bind(**options)
        except TypeError as error:
            choices = ", ".join(signature.parameters) or "none"
            raise UserError(f"train.callbacks: {name} {error}. Its options are: {choices}.") from None
        callbacks.append(kind(**options))
    return callbacks
