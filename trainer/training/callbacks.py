"""The hooks through which a job reports its steps, validations, saves and end. This module imports no torch."""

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
    """What a `Callback` is told about the job. The loop keeps it current, and callbacks must not change it.

    Attributes:
        config: The resolved config.
        folder: The run's folder. It is a `Path` or, for a run in an object store, has the same methods to read and
            write.
        progress: How far the run has come, such as its `step`, `epoch`, `rows`, `best` validation and `history`.
        engine: The model on its ranks, or `None` for a candidate source that is counted and not trained.
        steps_per_epoch: The steps in an epoch, or `None` on a stream.
        loss: The newest known training loss, which is up to `train.run_ahead` steps old.

    Example:
        ```python
        from jagline.trainer import Callback, TrainingState


        class PrintLoss(Callback):
            def after_step(self, state: TrainingState):
                if state.progress.step % 100 == 0:
                    print(state.progress.step, state.loss)
        ```
    """

    config: ResolvedConfig
    folder: Location
    progress: Progress
    engine: Any
    steps_per_epoch: int | None
    loss: float | None = None


class SaveAndStop(UserError):
    """Raised by a callback on all ranks alike. Training stops as on SIGTERM, and then the job fails with this."""


class Callback:
    """The base class of callbacks. Override the methods that you need. An exception in one ends the job.

    Pass an instance to `train`, or name the class in `train.callbacks`.

    Attributes:
        on_all_ranks: Whether every rank calls it. By default only rank 0 does.

    Example:
        ```python
        from jagline.trainer import Callback, train


        class PrintAuc(Callback):
            def after_validation(self, state, metrics, best):
                print(state.progress.step, metrics["auc"], best)


        train(None, ["train.epochs=2"], data="train.parquet", label="label", out="runs/watched", callbacks=[PrintAuc()])
        ```
    """

    on_all_ranks = False

    def before_training(self, state: TrainingState) -> None:
        """Is called before the first step. In a resumed run, `state.progress.step` is not 0."""

    def after_step(self, state: TrainingState) -> None:
        """Is called after each step, when the model has had exactly `state.progress.step` updates."""

    def pauses_at(self, state: TrainingState, step: int) -> bool:
        """Returns whether training must pause after `step`. Only callbacks that are `on_all_ranks` are asked."""
        return False

    def in_pause(self, state: TrainingState) -> None:
        """Is called while the pipeline holds no batch, so that a callback that is `on_all_ranks` may score rows."""

    def after_validation(self, state: TrainingState, metrics: dict[str, Any], best: bool) -> None:
        """Is called after each validation with its `metrics`, and whether they are the `best` so far."""

    def after_save(self, state: TrainingState, checkpoint: Location) -> None:
        """Is called once the state is copied. The folder `checkpoint` appears when the background write ends."""

    def after_last_step(self, state: TrainingState) -> None:
        """Is called when training has ended, while the model is still that of the last step."""

    def after_restore(self, state: TrainingState) -> None:
        """Is called once the model has gone back to the best checkpoint, unless the last step was the best."""

    def after_training(self, state: TrainingState, metrics: dict[str, Any]) -> None:
        """Is called at the end of a successful job. `metrics` is the content of `metrics.json`."""

    def close(self) -> None:
        """Is called last, however the job ends."""


CALLBACKS: Registry[Callback] = Registry("callback", {"mlflow": "jagline.trainer.training.mlflow_callback:MLflow"})


def named_callbacks(config: RunConfig) -> list[Callback]:
    """Creates the callbacks that `train.callbacks` names."""
    callbacks = []
    for name, options in config.train.callback_options():
        callback_class = CALLBACKS.get(name, "train.callbacks")
        if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
            raise UserError(f"train.callbacks: {name!r} must be a subclass of jagline.trainer.Callback.")
        signature = inspect.signature(callback_class)
        try:
            signature.bind(**options)
        except TypeError as error:
            choices = ", ".join(signature.parameters) or "none"
            raise UserError(f"train.callbacks: {name} {error}. Its options are: {choices}.") from None
        callbacks.append(callback_class(**options))
    return callbacks
