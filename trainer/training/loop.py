"""The training loop. Each decision follows from `Progress` alone, so a resumed run makes the same ones."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.loading.training_batch import TrainingBatch
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate
from jagline.trainer.evaluation.scorer import Scorer, total_counts
from jagline.trainer.evaluation.shift import shares_of
from jagline.trainer.evaluation.skill import skills_of
from jagline.trainer.network.step_guard import Votes
from jagline.trainer.runs.checkpoint import CheckpointWriter, checkpoint_name
from jagline.trainer.runtime.timing import TRAINING, TimeBook
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.training.callbacks import Callback, SaveAndStop, TrainingState
from jagline.trainer.training.early_stopping import EarlyStopping
from jagline.trainer.training.feeds import Feed
from jagline.trainer.training.schedules import lr_multiplier
from jagline.trainer.training.signals import WARNINGS, Interrupted, Signals

log = logging.getLogger("jagline")

_DYNAMIC_COUNTERS = ("lookups", "hits", "admitted", "evicted")
_CURVE_POINTS_PER_EPOCH = 20
_LONGEST_CURVE_INTERVAL = 1000


class Loop:
    """Trains in stretches of steps. A stretch ends with its epoch or at a validation, and leaves the pipeline empty."""

    def __init__(
        self,
        state: TrainingState,
        engine: Engine,
        feed: Feed,
        validation: Callable[[], Scorer] | None,
        writer: CheckpointWriter,
        callbacks: Sequence[Callback],
        finish: Callable[[], None] = lambda: None,
    ) -> None:
        """`validation` gives a scorer of the validation rows, with the model as it is at that moment.

        `finish` is called after the last epoch, and what it does to the model is part of the last checkpoint.
        """
        self._finish = finish
        self._state = state
        self._engine = engine
        self._progress = state.progress
        self._feed = feed
        self._validation = validation
        self._writer = writer
        self._callbacks = callbacks
        self._train = state.config.train
        self._checkpointing = state.config.checkpoint
        self._early_stopping = EarlyStopping(self._train, self._progress, Monitor(state.config))
        planned = feed.steps_per_epoch and feed.steps_per_epoch * self._train.epochs
        self._total_steps = min(filter(None, [planned, self._train.max_steps]), default=None)
        self._curve_interval = min(
            max((feed.steps_per_epoch or 2000) // _CURVE_POINTS_PER_EPOCH, 1), _LONGEST_CURVE_INTERVAL
        )
        self._losses: list[float] = []  # the losses since the curve's last point
        self._rates: deque[float] = deque()  # the learning rates of the steps whose loss is still on the device
        self._counts: dict[str, IdCounts] = {}
        self._times = TimeBook(self._progress.seconds, self._readings)
        self._signals = Signals()
        self._votes = Votes()
        self._stopping = False
        self._saved_at = time.monotonic()
        self._saved_step = self._progress.step
        self._failure: SaveAndStop | None = None
        self.best: Evaluation | None = None  # the best validation, unless an earlier process made it

    def run(self, from_parent: bool = False) -> None:
        """Trains until the run is finished or stopped. With `from_parent`, the model as it is is the first to beat."""
        progress = self._progress
        try:
            with self._signals.caught():
                if from_parent and self._validation:
                    self._validate(self._validation)
                    self._save_if_due(milestone=True)
                self._validate_and_save()  # a run may have stopped just before that
                while not self._done():
                    self._run_epoch()
                self._save_if_due(last=True)
                self._writer.wait()
        except Exception:
            self._writer.finish_commit()
            raise
        if self._failure:
            raise self._failure
        received = max(self._engine.world.all_gather(self._signals.received))
        # A warning that came with the last step also ends the job, since what follows may not fit the time left.
        if self._stopping or received in WARNINGS:
            log.info("Stopped after step %s, and saved. Run the same command again to resume.", f"{progress.step:,}")
            raise Interrupted(received)

    def _done(self) -> bool:
        return self._stopping or self._progress.finished(self._train) is not None

    def _run_epoch(self) -> None:
        progress = self._progress
        epoch = self._progress.epoch
        tables = self._engine.tables
        if epoch and not progress.epoch_step:
            tables.reset([name for name, table in tables.specs.items() if table.reinitialize])
        with self._feed.open(progress, self._engine.maker) as batches:
            while progress.epoch == epoch and not self._done():
                with self._times.spent_on(TRAINING):
                    self._train_stretch(self._engine.timed(self._until_pause(batches)))
                if not self._stopping:
                    self._validate_and_save()
                    with self._stopping_on_failure():
                        for callback in self._callbacks:
                            callback.in_pause(self._state)

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except SaveAndStop as failure:
            self._failure = self._failure or failure

    def _until_pause(self, batches: Iterator[TrainingBatch]) -> Iterator[TrainingBatch]:
        """Yields the batches up to the next pause. The pipeline reads ahead, so it must not be given later ones."""
        step = self._progress.step
        while not self._stopping and (batch := next(batches, None)) is not None:
            yield batch
            step += 1
            if self._pauses_at(step) or self._callback_pauses_at(step):
                return

    def _callback_pauses_at(self, step: int) -> bool:
        return any(callback.on_all_ranks and callback.pauses_at(self._state, step) for callback in self._callbacks)

    def _pauses_at(self, step: int) -> bool:
        every = self._train.eval_every_steps if self._validation else None
        return step == self._train.max_steps or bool(every and step % every == 0)

    def _train_stretch(self, batches: Iterator[TrainingBatch]) -> None:
        engine = self._engine
        progress = self._progress
        first_step = progress.step
        while True:
            multiplier = lr_multiplier(self._train, progress, self._total_steps)
            batch = engine.train_step(batches, progress.earlier_steps + progress.step + 1, multiplier, self._vote())
            if batch is None:
                break
            progress.step += 1
            progress.epoch_step += 1
            progress.rows += batch.position.global_rows
            self._feed.record(batch.position)
            if progress.epoch == 0:
                add_counts(self._counts, batch.position.counts)
            self._rates.append(self._train.optimizer.lr * multiplier)
            self._take_results()
            with self._stopping_on_failure():
                for callback in self._callbacks:
                    callback.after_step(self._state)
            self._act_on(self._votes)
        self._take_results(flush=True)
        # The last steps' votes come too late to be read, and an idle stream has no step to carry them.
        if progress.step == first_step or engine.run_ahead:
            votes_by_rank = engine.world.all_gather(self._vote())
            self._act_on(Votes._make(map(any, zip(*votes_by_rank, strict=True))))

    def _vote(self) -> Votes:
        """Returns this rank's wishes to stop or save, which reach the other ranks with the step's loss."""
        self._writer.check_lease()
        minutes = self._checkpointing.every_minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return Votes(stop=bool(self._signals.received or self._failure), save=overdue, save_failed=self._writer.failed)

    def _take_results(self, flush: bool = False) -> None:
        """Puts the losses that the device has delivered on the curve, and notes the newest votes."""
        progress = self._progress
        for result in self._engine.guard.results(flush):
            self._state.loss = result.loss
            self._votes = result.votes
            rate = self._rates.popleft()
            self._losses.append(result.loss)
            step = result.step - progress.earlier_steps
            if step % self._curve_interval == 0:
                loss = sum(self._losses) / len(self._losses)
                self._losses = []
                progress.history.append({"step": step, "epoch": progress.epoch, "loss": loss, "lr": rate})

    def _act_on(self, votes: Votes) -> None:
        self._stopping |= votes.stop and self._feed.release()
        if votes.save_failed:
            self._writer.wait()
        if not (self._validation_due() or self._feed.exhausted(self._progress)):  # else the stretch's end is next
            self._save_if_due(overdue=votes.save)

    def _validation_due(self) -> bool:
        return self._progress.step > self._progress.validated_step and self._pauses_at(self._progress.step)

    def _epoch_validates(self) -> bool:
        epoch = self._progress.epoch + 1
        return epoch % (self._train.eval_every_epochs or 1) == 0 or epoch >= self._train.epochs

    def _validate_and_save(self) -> None:
        """Validates if that is due, ends the epoch if it is over, and saves. It is called between stretches."""
        progress = self._progress
        epoch_over = self._feed.exhausted(progress)
        if not (epoch_over or self._validation_due()):
            return
        improved = False
        due = self._validation_due() or self._epoch_validates()
        if self._validation is not None and due and progress.step > progress.validated_step:
            improved = self._validate(self._validation)
        progress.validated_step = progress.step
        if epoch_over:
            progress.epoch += 1
            progress.epoch_step = 0
            progress.trained = []
        self._early_stopping.stop_if_out_of_patience()
        if progress.finished(self._train):
            self._finish()
        finished = self._done()
        self._save_if_due(milestone=(epoch_over and due) or improved or finished, last=finished)

    def _validate(self, validation: Callable[[], Scorer]) -> bool:
        """Validates the model, and returns whether it is the best so far."""
        progress = self._progress
        with self._times.spent_on("validation"):
            result = evaluate(validation(), validation=progress.step > 0)  # a parent stays as it was
        if progress.step == 0:
            progress.parent["valid"] = result.metrics
        # Only rank 0 has the scores, and every rank must judge alike.
        skills = self._engine.world.broadcast(
            lambda: skills_of(self._engine.dense.tasks, result.metrics, result.scored)
        )
        if improved := self._early_stopping.observe(result.metrics, skills, shares_of(result.counts)):
            self.best = result
        progress.history.append({"step": progress.step, "epoch": progress.epoch, "valid": result.metrics})
        for callback in self._callbacks:
            callback.after_validation(self._state, result.metrics, improved)
        return improved

    def _save_if_due(self, milestone: bool = False, overdue: bool = False, last: bool = False) -> None:
        """Saves a checkpoint if one is due. A `milestone` gets one even if there was no step since the last."""
        step = self._progress.step
        every = self._checkpointing.every_steps
        is_due = last or overdue or bool(every and step % every == 0)
        if milestone or (is_due and step != self._saved_step):
            self._save(wait=last)

    def _save(self, wait: bool) -> None:
        engine = self._engine
        progress = self._progress
        self._take_results(flush=True)  # raises after a bad step
        path = self._state.folder / "checkpoints" / checkpoint_name(progress)
        with self._times.spent_on("final_checkpoint" if wait else "checkpoint"):
            receipts = self._feed.checkpoint(progress)
            counts = {column: IdCounts(**tally) for column, tally in progress.id_counts.items()}
            add_counts(counts, total_counts(engine.world, self._counts))
            progress.id_counts = {column: asdict(tally) for column, tally in counts.items()}
            self._counts = {}
            self._update_table_figures()
            self._writer.save(engine.tables.pieces(), engine.dense_state(), progress, receipts, wait)
        self._saved_at = time.monotonic()
        self._saved_step = progress.step
        self._votes = self._votes._replace(save=False)
        for callback in self._callbacks:
            callback.after_save(self._state, path)

    def _update_table_figures(self) -> None:
        tables = self._progress.tables
        health_by_rank = self._engine.world.all_gather(self._engine.tables.health())
        for name in self._engine.tables.specs:
            figures = {key: value for key, value in tables.get(name, {}).items() if key in _DYNAMIC_COUNTERS}
            for health in health_by_rank:
                for key, value in health.get(name, {}).items():
                    figures[key] = figures.get(key, 0) + value
            tables[name] = figures
        for store in self._engine.tables.stores.values():
            store.counters.update(dict.fromkeys(_DYNAMIC_COUNTERS, 0))

    def _readings(self) -> dict[str, float]:
        """Returns the seconds so far that the Engine has spent on each part of a step."""
        clock = self._engine.tables.clock
        timers = self._engine.timers.seconds
        return {
            "data": timers["data"],
            "communication": timers["communication"],
            "lookup": clock.lookup_seconds + clock.update_seconds,
        }
