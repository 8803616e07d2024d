"""Shows training as it goes: a bar on a terminal, plain lines in a log, TensorBoard scalars and a profiler trace."""

import logging
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from jagline.configs.run import TrainConfig
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.metrics import describe

log = logging.getLogger("jagline")

_LINE_SECONDS = 10.0
_CURVE_POINTS_PER_EPOCH = 20
_LONGEST_CURVE_INTERVAL = 1000
_STEPS_BEFORE_TRACE = 3


class Monitor(ExitStack):
    def __init__(
        self, folder: Path, train: TrainConfig, world: World, steps_per_epoch: int | None, first_step: int
    ) -> None:
        super().__init__()
        self._train, self._is_rank_zero = train, world.is_rank_zero
        self._interval = min(max((steps_per_epoch or 2000) // _CURVE_POINTS_PER_EPOCH, 1), _LONGEST_CURVE_INTERVAL)
        self._losses: list[float] = []
        self._line = time.monotonic(), 0
        self._rows = 0
        self._events: Any = None
        self._bar: Any = None
        self._profiler: Any = None
        if world.is_rank_zero and train.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._events = self.enter_context(SummaryWriter(folder / "tensorboard", purge_step=first_step + 1))
        if world.is_rank_zero and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from rich import console, progress

            columns = [
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
            ]
            self._bar = self.enter_context(
                progress.Progress(*columns, console=console.Console(stderr=True), transient=True, refresh_per_second=4)
            )
            self._task = self._bar.add_task("", total=steps_per_epoch)
        if train.trace_steps:
            (folder / "trace").mkdir(exist_ok=True)
            self._profiler = self.enter_context(
                torch.profiler.profile(
                    schedule=torch.profiler.schedule(
                        wait=_STEPS_BEFORE_TRACE - 1, warmup=1, active=train.trace_steps, repeat=1
                    ),
                    on_trace_ready=lambda trace: trace.export_chrome_trace(
                        str(folder / "trace" / f"rank-{world.rank}.json")
                    ),
                )
            )

    def trained(self, progress: Progress, loss: float, rows: int, rate: float) -> None:
        self._losses.append(loss)
        self._rows += rows
        if self._profiler is not None:
            self._profiler.step()
        if progress.step % self._interval == 0:
            self._record(
                progress, {"loss": sum(self._losses) / len(self._losses), "lr": self._train.optimizer.lr * rate}
            )
            self._losses = []
        elapsed = time.monotonic() - self._line[0]
        if self._is_rank_zero and elapsed >= (0.2 if self._bar else _LINE_SECONDS):
            text = (
                f"Epoch {progress.epoch + 1}, step {progress.step:,}: loss {loss:.4f}, "
                f"{(self._rows - self._line[1]) / elapsed:,.0f} rows/s"
            )
            self._line = time.monotonic(), self._rows
            if self._bar:
                if progress.epoch_step < self._bar.tasks[0].completed:
                    self._bar.reset(self._task)
                self._bar.update(self._task, description=text, completed=progress.epoch_step)
            else:
                log.info("%s", text)

    def validated(self, progress: Progress, metrics: dict[str, Any], best: bool) -> None:
        self._record(progress, {"valid": metrics})
        log.info(
            "Epoch %d, step %s: validation %s%s",
            progress.epoch + 1,
            f"{progress.step:,}",
            describe(metrics),
            " (best)" * best,
        )

    def _record(self, progress: Progress, values: dict[str, Any]) -> None:
        progress.history.append({"step": progress.step, "epoch": progress.epoch, **values})
        if self._events is not None:
            valid = values.get("valid")
            scalars = (
                {f"train/{key}": value for key, value in values.items()}
                if valid is None
                else {
                    f"valid/{task}{key}": value
                    for task, metrics in (
                        {f"{name}/": m for name, m in valid.get("tasks", {}).items()} or {"": valid}
                    ).items()
                    for key, value in metrics.items()
                }
            )
            for tag, value in scalars.items():
                if value is not None:
                    self._events.add_scalar(tag, value, progress.step)
