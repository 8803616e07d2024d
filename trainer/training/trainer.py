"""One training job, from a prepared config to `metrics.json`."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from jagline.batches.encode.statistics import Statistics
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.seen import SeenRows
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.bundles.publisher import EnginePublisher
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.evaluation.scorer import Scorer
from jagline.trainer.evaluation.skill import broken_task, change, skills_of
from jagline.trainer.runs.files import write_file
from jagline.trainer.runs.folder import SEEN_ROWS, Checkpoint, RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.storage.locations import shown
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.callbacks import Callback, TrainingState, named_callbacks
from jagline.trainer.training.feeds import Feed, FileFeed
from jagline.trainer.training.final_pass import FinalPass
from jagline.trainer.training.logging_callbacks import logging_callbacks
from jagline.trainer.training.loop import Loop
from jagline.trainer.training.planning import training_plan
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.publishing import Publishing
from jagline.trainer.training.results import run_metrics, write_results
from jagline.trainer.training.warm_start import load_parent

log = logging.getLogger("jagline")


class Trainer:
    """Runs one job: the loop, the return to the best model, its final pass, its test and its results."""

    def __init__(self, prepared: Prepared, run: RunFolder, world: World, callbacks: Sequence[Callback] = ()) -> None:
        self._prepared = prepared
        self._run = run
        self._world = world
        self._config = prepared.encoder.config
        self._progress = prepared.progress
        self._first_step = 0 if prepared.won_search else prepared.progress.step
        self._plan: DataPlan | None = None
        Monitor(self._config)  # refuses a wrong metric before the tables are allocated
        self._publishing: Publishing | None = None
        self._feed, self._readers = self._open_data()
        self._callbacks = [*logging_callbacks(self._config.train), *named_callbacks(self._config), *callbacks]
        if isinstance(self._feed, Callback):
            self._callbacks.append(self._feed)
        self._engine = prepared.workload.engine(prepared.encoder, world)
        if self._config.publish.to:
            self._publishing = self._start_publishing()
            self._callbacks.append(self._publishing)
        self._callbacks = [callback for callback in self._callbacks if callback.on_all_ranks or world.is_rank_zero]

    def run(self) -> dict[str, Any]:
        """Trains, measures and publishes the model. Returns the content of `metrics.json`."""
        with self._started() as state:
            best = self._train(state)
            metrics = self._finish(state, best)
            for callback in self._callbacks:
                callback.after_training(state, metrics)
        return metrics

    def run_steps(self) -> None:
        """Trains and saves checkpoints, and leaves all that follows the last step to a later `run`."""
        with self._started() as state:
            self._train(state)

    @contextmanager
    def _started(self) -> Iterator[TrainingState]:
        """Loads the weights, writes the run's folder and starts the callbacks, which it closes afterwards."""
        prepared = self._prepared
        progress = self._progress
        config = self._config
        self._announce()
        if prepared.resumed:
            self._engine.load(StoredTables(prepared.resumed.rank_folders))
        elif prepared.warm:
            self._start_from(prepared.warm)
        world = self._world
        lost_best_checkpoint = world.broadcast(self._write_folder)
        if lost_best_checkpoint:
            progress.best = None
            progress.stale = 0
        state = TrainingState(config, self._run.path, progress, self._engine, self._feed.steps_per_epoch)
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.callback(callback.close)
                callback.before_training(state)
            if not config.train.threads and prepared.workload.steps_are_small(prepared.encoder, world):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            yield state

    def _finish(self, state: TrainingState, best: Evaluation | None) -> dict[str, Any]:
        """Restores the best model, gives it its final pass, tests it, and writes the results."""
        prepared = self._prepared
        final_rows = self._final_rows()
        if self._publishing:
            self._publishing.final_pass_follows = final_rows is not None
        self._go_back_to_best(state, learns_more=final_rows is not None)
        validation = self._complete(best)
        results = {"valid": validation} if validation else {}
        figures = {"tables": self._table_figures()}
        self._write_seen_rows(self._run, self._seen_rows)
        if final_rows is not None:
            figures["final_pass"] = self._final_pass(state, final_rows)
        if "test" in self._readers:
            results["test"] = self._measure("test")
        figures |= self._more_figures()
        if self._publishing:
            figures["publish"] = self._publishing.summary
        metrics = run_metrics(prepared, self._world, self._first_step, self._readers, results) | figures
        return write_results(prepared, self._run, self._world, metrics, results)

    def _scorer_of(self, reader: WindowReader) -> Scorer:
        return self._prepared.workload.engine_scorer(self._engine, reader)

    def _complete(self, best: Evaluation | None) -> Evaluation | None:
        """Called once the Engine has the chosen weights. Returns the model's validation, which may be `best`."""
        if best or "valid" not in self._readers:
            return best
        return evaluate(self._scorer_of(self._readers["valid"]), not self._progress.keeps_parent)

    def _measure(self, split: str) -> Evaluation:
        return evaluate(self._scorer_of(self._readers[split]))

    def _more_figures(self) -> dict[str, Any]:
        """Returns what a subclass adds to `metrics.json`."""
        return {}

    def _train(self, state: TrainingState) -> Evaluation | None:
        """Runs the loop. Returns the best model's validation, unless an earlier process made that."""
        progress = self._progress
        writer = self._prepared.checkpoint_writer(self._run, self._world)
        if not self._prepared.resumed:
            writer.check_room(self._engine.tables.pieces())
        validation = partial(self._scorer_of, self._readers["valid"]) if "valid" in self._readers else None
        loop = Loop(state, self._engine, self._feed, validation, writer, self._callbacks)
        loop.run(from_parent=self._parent_competes())
        log.info("Training ended after step %s: %s.", f"{progress.step:,}", progress.finished(self._config.train))
        return loop.best

    def _parent_competes(self) -> bool:
        """Whether a warm start's parent is the first model to beat.

        It is not if the job has a new task, of which the parent knows nothing. Nor is it if the parent remembers the
        validation rows, on which it would always win.
        """
        prepared = self._prepared
        if not prepared.warm or "valid" not in self._readers:
            return False
        same_tasks = prepared.warm.config.tasks.keys() == self._config.tasks.keys()
        if prepared.new_to_parent or not same_tasks:
            return same_tasks
        result = evaluate(self._scorer_of(self._readers["valid"]))
        now = skills_of(Tasks(self._config), result.metrics, result.scored)
        past = self._progress.parent["skills"]
        gains = [change(past[task], now[task]) if task in past else math.inf for task in now]  # in standard errors
        # Doing better than on its own data shows that the parent remembers the user's validation rows. Split-off rows
        # share any damage with the training rows, so there the parent is needed only if it does clearly worse.
        limit = 1 if prepared.inputs.valid else -1
        remembers: bool = self._world.broadcast(lambda: max(gains, default=0) > limit)
        self._progress.parent |= {"valid": result.metrics, "remembers": remembers}
        return not remembers

    def _final_rows(self) -> Selection | None:
        """Returns the held-out rows that the best model is to learn from, if it is to have a final pass."""
        if self._progress.best is None or self._parent_seems_broken():
            return None
        return self._prepared.workload.final_rows(self._prepared)

    def _parent_seems_broken(self) -> bool:
        """Whether a good parent looked useless on the held-out rows. Their labels are then probably broken."""
        progress = self._progress
        earlier = progress.parent.get("skills", {})
        broken = self._world.broadcast(lambda: broken_task(earlier, (progress.best or {}).get("skills", {})))
        return bool(broken) and progress.keeps_parent

    def _go_back_to_best(self, state: TrainingState, learns_more: bool) -> None:
        progress = self._progress
        for callback in self._callbacks:
            callback.after_last_step(state)
        if progress.best is None or progress.best["step"] == progress.step:
            return
        best = Checkpoint(self._run.checkpoint_folder / progress.best["checkpoint"])
        self._engine.load(StoredTables(best.rank_folders))
        if progress.keeps_parent and not learns_more and self._world.is_rank_zero:
            log.warning(
                "Training brought no real gain on the validation rows, so this run keeps its parent, %s, as "
                "its best model. Check the new rows and their labels.",
                shown(str(self._config.train.warm_start)),
            )
        for callback in self._callbacks:
            callback.after_restore(state)

    def _final_pass(self, state: TrainingState, rows: Selection) -> dict[str, Any]:
        """Trains on the held-out rows. Afterwards the Engine and the test reader are those of the final model."""
        prepared = self._prepared
        world = self._world
        if self._publishing:
            self._publishing.before_final_pass(state)
        self._release_model(state)
        steps_per_epoch = self._feed.steps_per_epoch or 1
        final = FinalPass(prepared, self._run, world, rows, steps_per_epoch, partial(self._final_statistics, rows))
        self._engine = state.engine = final.engine
        figures = final.run()
        seen = self._joined_record(self._seen_rows, rows)
        self._write_seen_rows(final.folder, seen)
        if "test" in self._readers:
            test = self._readers["test"].plan.selection
            self._readers["test"] = scoring_reader(test, final.prepared.encoder, world, labelled=True)
        if self._publishing:
            publisher = EnginePublisher(self._engine, final.prepared.progress, prepared.inputs.train)
            self._publishing.after_final_pass(publisher, final.prepared.progress, seen.to_bytes() if seen else None)
        return figures

    def _release_model(self, state: TrainingState) -> None:
        """Lets go of the Engine before the next is built, as two sets of tables may not fit."""
        del self._engine
        state.engine = None

    def _final_statistics(self, rows: Selection) -> Statistics:
        return self._prepared.workload.final_statistics(self._prepared, rows)

    @cached_property
    def _seen_rows(self) -> SeenRows | None:
        """The record of the rows that the model trains on, or None for a stream.

        It is read when first needed, so that it does not delay the first step.
        """
        return self._joined_record(self._prepared.parent_rows, self._plan.selection) if self._plan else None

    def _joined_record(self, earlier: SeenRows | None, rows: Selection) -> SeenRows | None:
        record = self._prepared.workload.seen_rows(self._prepared, rows, self._world)
        return earlier.joined(record) if earlier and record else record

    def _write_seen_rows(self, run: RunFolder, record: SeenRows | None) -> None:
        if record and self._world.is_rank_zero:
            write_file(run.path / SEEN_ROWS, record.to_bytes())

    def _start_from(self, parent: Checkpoint) -> None:
        """Loads the parent's weights, and notes how well the parent did on its own data."""
        load_parent(self._engine, self._prepared.workload, parent, calibration="valid" in self._readers)
        # A parent that kept its own parent has been measured soundly if it went on to a final pass.
        best = parent.progress.best
        had_final_pass = "checkpoint" in parent.progress.parent
        if best and (best["step"] or had_final_pass):
            self._progress.parent["skills"] = best.get("skills") or skills_of(Tasks(parent.config), best["metrics"])
        else:  # its own validation rows may have been broken
            self._progress.parent["skills"] = parent.progress.parent.get("skills", {})

    def _start_publishing(self) -> Publishing:
        publisher = EnginePublisher(self._engine, self._progress, self._prepared.inputs.train)
        validation = self._readers.get("valid")

        def seen_rows() -> bytes | None:
            return self._seen_rows.to_bytes() if self._seen_rows else None

        return Publishing(self._prepared, self._world, publisher, validation, self._scorer_of, seen_rows)

    def _open_data(self) -> tuple[Feed, dict[str, WindowReader]]:
        """Returns the training feed and the held-out readers by split.

        It is called before any table is allocated, so that a missing column is refused at once.
        """
        config = self._config
        encoder = self._prepared.encoder
        inputs = self._prepared.inputs
        world = self._world
        cache = config.data.cache if config.train.epochs > 1 else 0
        feed: Feed
        if self._prepared.stream:
            if any(task.listwise for task in Tasks(config)):
                raise UserError("A listwise loss needs files: a stream's batches may cut a request in two.")
            from jagline.trainer.training.stream_feed import StreamFeed

            feed = StreamFeed(self._prepared.stream, config.train.batch_size, world)
            held_out = None
        else:
            training, held_out = inputs.selections(config.data)
            self._plan = training_plan(training, config)
            if resumed := self._prepared.resumed:
                inputs.name_as_before(self._plan, resumed.job)
            reader = WindowReader(
                self._plan, encoder, labelled=True, training=True, cache_bytes=cache * 4 // 5, workers=world.cores
            )
            self._prepared.share_cache("train", reader)
            feed = FileFeed(reader, world)
        return feed, self._prepared.held_out_readers(held_out, world, cache // 5)

    def _announce(self) -> None:
        config = self._config
        world = self._world
        valid = self._readers.get("valid")
        log.info(
            "%s `%s` on %s (%s to validate), up to %d epoch(s), batch size %s, dimension %d, on %d %s rank(s).",
            "The search has trained the head" if self._prepared.won_search else "Training the head",
            config.model.name,
            f"{self._plan.rows:,} {self._prepared.workload.examples_name}" if self._plan else "a stream",
            f"{valid.plan.rows:,}" if valid else "none",
            config.train.epochs,
            f"{config.train.batch_size:,}",
            config.embedding.dim,
            world.size,
            world.device.type.upper(),
        )
        if (ignored := self._engine.dense.ignored_keys) and world.is_rank_zero:
            keys = ", ".join(f"model.{key}" for key in ignored)
            log.warning("The head %s does not use %s on this data.", config.model.name, keys)
        for line in self._engine.tables.plan.describe():
            log.info("Tables, %s", line)
        if self._prepared.resumed and not self._prepared.won_search:
            log.info("Resuming from step %s (%s).", f"{self._progress.step:,}", self._prepared.resumed.path)

    def _write_folder(self) -> bool:
        """Writes the run's config and plan on rank 0. Returns whether its best checkpoint so far has been lost."""
        run = self._run
        resumed = self._prepared.resumed
        best = self._progress.best
        self._prepared.write_folder(run, self._plan)
        if resumed is None or best is None or best["checkpoint"] == resumed.path.name:
            return False
        if damage := Checkpoint(run.checkpoint_folder / best["checkpoint"]).damage():
            log.warning("The best checkpoint, %s, is damaged: %s. The best is chosen anew.", best["checkpoint"], damage)
        return damage is not None

    def _table_figures(self) -> dict[str, dict[str, Any]]:
        tables = {}
        for name, spec in self._engine.tables.specs.items():
            figures: dict[str, Any] = {"rows": spec.rows, "dim": spec.dim, **self._progress.tables.get(name, {})}
            if spec.dynamic and "lookups" in figures:
                figures |= {
                    "occupancy": figures["touched"] / spec.rows,
                    "hit_rate": figures["hits"] / max(figures["lookups"], 1),
                }
                log.info(
                    "Dynamic table %s: %s of %s rows in use, hit rate %.1f%%, %s evictions.",
                    name,
                    f"{figures['touched']:,}",
                    f"{spec.rows:,}",
                    100 * figures["hit_rate"],
                    f"{figures['evicted']:,}",
                )
            tables[name] = figures
        return tables
