"""The training loop. Each decision follows from `Progress` alone, so a resumed run makes the same ones."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.loading.windows import WindowReader
from jagline.configs.run import TrainConfig
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate_rows, total_counts
from jagline.trainer.runs.checkpoint import CheckpointWriter, checkpoint_name
from jagline.trainer.runs.state import Progress, limits
from jagline.trainer.runtime.timing import TRAINING, TimeBook
from jagline.trainer.training.callbacks import Monitor
from jagline.trainer.training.feeds import Feed

log = logging.getLogger("jagline")

_DYNAMIC_COUNTERS = ("lookups", "hits", "admitted", "evicted")


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint holds all that was trained."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def schedule_rate(train: TrainConfig, progress: Progress, total_steps: int | None) -> float:
    """The factor on all learning rates for the next step."""
    warm = min((progress.step + 1) / train.warmup_steps, 1.0) if train.warmup_steps else 1.0
    if train.decay in ("none", "plateau") or total_steps is None:
        return warm * progress.plateau_rate
    done = min(max(progress.step - train.warmup_steps, 0) / max(total_steps - train.warmup_steps - 1, 1), 1.0)
    left = 1 - done if train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return warm * (train.decay_to + (1 - train.decay_to) * left)


class Loop:
    def __init__(
        self,
        engine: Engine,
        feed: Feed,
        validation: WindowReader | None,
        progress: Progress,
        writer: CheckpointWriter,
        monitor: Monitor,
        after_step: Sequence[Callable[[Progress], None]] = (),
    ) -> None:
        """Each of `after_step` is called on all ranks, while the tables hold exactly the steps so far."""
        self._engine, self._feed, self._validation, self._progress = engine, feed, validation, progress
        self._writer, self._monitor, self._after_step = writer, monitor, after_step
        self._train, self._every = engine.config.train, engine.config.checkpoint
        planned = feed.steps_per_epoch and feed.steps_per_epoch * (self._train.epochs or 1)
        self._total_steps = min(filter(None, [planned, self._train.max_steps]), default=None)
        self._counts: dict[str, IdCounts] = {}
        self._times = TimeBook(progress.seconds, self._readings)
        self._signal, self._stopping = 0, False
        self._saved_at, self._saved_step = time.monotonic(), progress.step
        self.best: Evaluation | None = None  # if it was reached in this process
        if progress.stopped_early_under not in (None, limits(self._train)):
            progress.stopped_early_under, progress.stale = None, 0

    def run(self) -> None:
        progress = self._progress
        try:
            with self._catching_signals():
                self._take_stock()
                while not (progress.finished(self._train) or self._stopping):
                    self._run_epoch()
                if self._saved_step != progress.step:
                    self._save(wait=True)
                self._writer.wait()
        except Exception:
            self._writer.finish_commit()
            raise
        if self._stopping:
            log.info("Stopped after step %s, and saved. Run the same command again to resume.", f"{progress.step:,}")
            raise Interrupted(max(self._engine.world.all_gather(self._signal)))

    def _run_epoch(self) -> None:
        progress, epoch, tables = self._progress, self._progress.epoch, self._engine.tables
        if epoch and not progress.epoch_step:
            tables.reset([name for name, table in tables.specs.items() if table.reinitialize])
        with self._feed.open(progress, self._engine.maker) as batches:
            while progress.epoch == epoch and not (progress.finished(self._train) or self._stopping):
                with self._times.spent_on(TRAINING):
                    self._train_on(self._until_pause(batches))
                if not self._stopping:
                    self._take_stock()

    def _until_pause(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The pipeline reads ahead, so it is fed no batch that must not be trained before the next validation."""
        step = self._progress.step
        while not self._stopping and (batch := next(batches, None)) is not None:
            yield batch
            step += 1
            if self._pauses_at(step):
                return

    def _pauses_at(self, step: int) -> bool:
        every = self._train.eval_every_steps if self._validation else None
        return step == self._train.max_steps or bool(every and step % every == 0)

    def _train_on(self, batches: Iterator[Any]) -> None:
        engine, progress = self._engine, self._progress
        rate, first = self._prepare_step(), progress.step
        for batch in engine.train(batches, self._vote):
            progress.step += 1
            progress.epoch_step += 1
            progress.rows += batch.position.global_rows
            self._feed.record(batch.position)
            if progress.epoch == 0:
                add_counts(self._counts, batch.position.counts)
            self._monitor.trained(progress, engine.loss, batch.position.global_rows, rate)
            for hook in self._after_step:
                hook(progress)
            self._act_on(*engine.votes)
            rate = self._prepare_step()
        if progress.step == first:  # an idle stream: there is no step to carry the votes
            self._act_on(*map(any, zip(*engine.world.all_gather(self._vote()), strict=True)))

    def _act_on(self, signalled: bool, overdue: bool, save_failed: bool) -> None:
        progress = self._progress
        self._stopping |= signalled and self._feed.release()
        if save_failed:
            self._writer.wait()
        due = (overdue or self._periodic_save_due()) and progress.step != self._saved_step
        # Where `_take_stock` is about to run, it saves.
        if due and not (self._validation_due() or self._feed.exhausted(progress)):
            self._save(wait=False)

    def _periodic_save_due(self) -> bool:
        return bool(self._every.every_steps and self._progress.step % self._every.every_steps == 0)

    def _validation_due(self) -> bool:
        return self._progress.step > self._progress.validated_step and self._pauses_at(self._progress.step)

    def _prepare_step(self) -> float:
        rate = schedule_rate(self._train, self._progress, self._total_steps)
        self._engine.prepare_step(self._progress.earlier_steps + self._progress.step + 1, rate)
        return rate

    def _vote(self) -> list[bool]:
        minutes = self._every.every_minutes
        return [
            bool(self._signal),
            minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes,
            self._writer.failed,
        ]

    def _take_stock(self) -> None:
        """Between stretches of training: validates if that is due, ends the epoch if it is over, and saves."""
        progress, train = self._progress, self._train
        epoch_over = self._feed.exhausted(progress)
        if not (epoch_over or self._validation_due()):
            return
        improved = (
            self._validation is not None
            and progress.step > progress.validated_step
            and self._validate(self._validation)
        )
        progress.validated_step = progress.step
        if epoch_over:
            progress.epoch, progress.epoch_step, progress.trained = progress.epoch + 1, 0, []
        if train.patience is not None and progress.stale >= train.patience and not progress.finished(train):
            progress.stopped_early_under = limits(train)
        if (finished := progress.finished(train)) or epoch_over or improved or self._periodic_save_due():
            self._save(wait=bool(finished))

    def _validate(self, reader: WindowReader) -> bool:
        progress, train = self._progress, self._train
        with self._times.spent_on("validation"):
            result = evaluate_rows(self._engine, reader)
        value = _monitored(
            result.metrics, train.monitor, {name: task.weight for name, task in self._engine.config.tasks.items()}
        )
        if improved := (progress.best is None or value > progress.best["value"]):
            progress.best = {
                "step": progress.step,
                "checkpoint": checkpoint_name(progress),
                "value": value,
                "metrics": result.metrics,
            }
            progress.stale, self.best = 0, result
        else:
            progress.stale += 1
            progress.plateau_rate *= train.decay_to if train.decay == "plateau" else 1
        self._monitor.validated(progress, result.metrics, improved)
        return improved

    def _save(self, wait: bool) -> None:
        engine, progress = self._engine, self._progress
        with self._times.spent_on("final_checkpoint" if wait else "checkpoint"):
            receipts = self._feed.settle(progress)
            counts = {column: IdCounts(**tally) for column, tally in progress.id_counts.items()}
            add_counts(counts, total_counts(engine.world, self._counts))
            progress.id_counts, self._counts = {column: asdict(tally) for column, tally in counts.items()}, {}
            self._update_table_figures()
            self._writer.save(engine.tables.pieces(), engine.dense_state(), progress, receipts, wait)
        self._saved_at, self._saved_step = time.monotonic(), progress.step

    def _update_table_figures(self) -> None:
        tables, parts = self._progress.tables, self._engine.world.all_gather(self._engine.tables.health())
        for name in self._engine.tables.specs:
            figures = {key: value for key, value in tables.get(name, {}).items() if key in _DYNAMIC_COUNTERS}
            for key, value in (item for part in parts for item in part.get(name, {}).items()):
                figures[key] = figures.get(key, 0) + value
            tables[name] = figures
        for store in self._engine.tables.stores.values():
            store.counters.update(dict.fromkeys(_DYNAMIC_COUNTERS, 0))

    def _readings(self) -> dict[str, float]:
        clock, timers = self._engine.tables.clock, self._engine.timers.seconds
        return {
            "data": timers["data"],
            "communication": timers["communication"],
            "lookup": clock.lookup_seconds + clock.update_seconds,
        }

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first signal asks for a checkpoint and a stop. A second Ctrl-C stops at once."""

        def note(number: int, _: object) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _monitored(metrics: dict[str, Any], name: str, weights: dict[str, float]) -> float:
    """Higher is better. Several tasks count by their weights; a task without an AUC counts by its log loss."""
    tasks = metrics.get("tasks") or dict.fromkeys(weights, metrics)
    values = {
        task: found["auc"] if name == "auc" and found["auc"] is not None else -(found["logloss"] or 0)
        for task, found in tasks.items()
    }
    return float(sum(weights[task] * value for task, value in values.items()))
