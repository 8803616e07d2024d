"""Shows training as it goes: a progress bar or log lines, TensorBoard scalars and a profiler trace."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from jagline.configs.run import TrainConfig
from jagline.trainer.runs.files import replacing
from jagline.trainer.storage.growing import growing_file
from jagline.trainer.tasks.metrics.registry import describe
from jagline.trainer.training.callbacks import Callback, TrainingState
from jagline.trainer.training.progress_bars import Bar, NotebookBar, open_bar

log = logging.getLogger("jagline")

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.2
_STEPS_BEFORE_TRACE = 3


def logging_callbacks(train: TrainConfig) -> list[Callback]:
    """Returns the built-in callbacks that the config asks for."""
    callbacks: list[Callback] = [Console()]
    if train.tensorboard:
        callbacks.append(TensorBoard())
    if train.trace_steps:
        callbacks.append(ProfilerTrace())
    return callbacks


class Console(Callback):
    """Shows the loss and the speed in a bar or, where there can be none, in a log line now and then.

    Each validation gets a log line too. In a notebook it goes into the bar instead, so that the cell stays short.
    """

    _bar: Bar | None = None

    def before_training(self, state: TrainingState) -> None:
        self._shown_at = time.monotonic()
        self._shown_rows = state.progress.rows
        self._last_validation = ""
        self._bar = open_bar(state.steps_per_epoch)

    def after_step(self, state: TrainingState) -> None:
        progress = state.progress
        elapsed = time.monotonic() - self._shown_at
        if state.loss is None or elapsed < (_BAR_SECONDS if self._bar else _LINE_SECONDS):
            return
        speed = (progress.rows - self._shown_rows) / elapsed
        text = f"Epoch {progress.epoch + 1}, step {progress.step:,}: loss {state.loss:.4f}, {speed:,.0f} rows/s"
        self._shown_at = time.monotonic()
        self._shown_rows = progress.rows
        if self._bar:
            self._bar.update(text + self._last_validation, progress.epoch_step)
        else:
            log.info("%s", text)

    def after_validation(self, state: TrainingState, metrics: dict[str, Any], best: bool) -> None:
        progress = state.progress
        if not progress.step:  # A warm start measures its parent before the first step.
            log.info("The parent: validation %s", describe(metrics))
            return
        figures = describe(metrics) + (" (best)" if best else "")
        text = f"Epoch {progress.epoch + 1}, step {progress.step:,}: validation {figures}"
        if isinstance(self._bar, NotebookBar):
            self._last_validation = f". Last validation: {figures}"
            self._bar.update(text, progress.epoch_step)
        else:
            log.info("%s", text)

    def close(self) -> None:
        if self._bar:
            self._bar.close()


class Curves(Callback):
    """Hands each new point of the run's history to `record`, as scalars by tag."""

    _progress: Any = None

    def record(self, step: int, scalars: dict[str, float]) -> None:
        raise NotImplementedError

    def before_training(self, state: TrainingState) -> None:
        self._progress = state.progress
        self._recorded = len(state.progress.history)

    def after_step(self, state: TrainingState) -> None:
        self._catch_up()

    def after_validation(self, state: TrainingState, metrics: dict[str, Any], best: bool) -> None:
        self._catch_up()

    def close(self) -> None:
        if self._progress is not None:
            self._catch_up()

    def _catch_up(self) -> None:
        for point in self._progress.history[self._recorded :]:
            self.record(point["step"], _scalars_of(point))
            self._recorded += 1


def _scalars_of(point: dict[str, Any]) -> dict[str, float]:
    """Returns the defined figures of a point of the history, by tag. A point is of training or of a validation."""
    validation = point.get("valid")
    if validation is None:
        scalars = {"train/loss": point["loss"], "train/lr": point["lr"]}
    elif tasks := validation.get("tasks"):
        scalars = {f"valid/{task}/{key}": value for task, metrics in tasks.items() for key, value in metrics.items()}
    else:
        scalars = {f"valid/{key}": value for key, value in validation.items()}
    return {tag: value for tag, value in scalars.items() if value is not None}


class TensorBoard(Curves):
    """Writes the events itself, as SummaryWriter's thread ends the job with a traceback when the disk is full."""

    _file: Any = None

    def before_training(self, state: TrainingState) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._path = state.folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        with self._stopping_on_failure():
            self._file = growing_file(self._path)
        self._write(file_version="brain.Event:2")
        # TensorBoard drops what earlier files hold from this step on, which a resumed run trains again.
        self._write(step=state.progress.step + 1, session_log=SessionLog(status=SessionLog.START))
        super().before_training(state)

    def record(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        super().close()
        self._close_file()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._file:
            with self._stopping_on_failure():
                RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("Training goes on without TensorBoard. Cannot write %s: %s.", self._path, error.strerror)
            self._close_file()

    def _close_file(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None


class ProfilerTrace(Callback):
    """Records `train.trace_steps` steps of each rank as a Chrome trace, once the slow first steps are over."""

    on_all_ranks = True
    _profiler: Any = None

    def before_training(self, state: TrainingState) -> None:
        path = state.folder / "trace" / f"rank-{state.engine.world.rank}.json"
        steps = state.config.train.trace_steps

        def save(trace: Any) -> None:
            with replacing(path) as temporary:
                trace.export_chrome_trace(str(temporary))

        self._profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=_STEPS_BEFORE_TRACE - 1, warmup=1, active=steps, repeat=1),
            on_trace_ready=save,
        )
        self._profiler.start()

    def after_step(self, state: TrainingState) -> None:
        self._profiler.step()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
