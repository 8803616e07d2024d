"""One training job, from a prepared config to `metrics.json`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.plan import DataPlan
from jagline.configs.common.errors import UserError
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate
from jagline.trainer.evaluation.skill import skills_of
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.callbacks import Callback, TrainingState, named_callbacks
from jagline.trainer.training.feeds import Feed, FileFeed
from jagline.trainer.training.logging_callbacks import logging_callbacks
from jagline.trainer.training.loop import Loop
from jagline.trainer.training.planning import training_plan
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.results import run_metrics, write_results
from jagline.trainer.training.warm_start import load_parent

log = logging.getLogger("jagline")


class Trainer:
    def __init__(self, prepared: Prepared, run: RunFolder, world: World, callbacks: Sequence[Callback] = ()) -> None:
        self._prepared, self._run, self._world = prepared, run, world
        self._config, self._progress = prepared.encoder.config, prepared.progress
        self._first_step = prepared.progress.step
        self._plan: DataPlan | None = None
        Monitor(self._config)  # refuses a wrong metric before the tables are allocated
        self._published: dict[str, Any] = {}
        self._feed, self._readers = self._open_data()
        self._callbacks = [*logging_callbacks(self._config.train), *named_callbacks(self._config), *callbacks]
        self._engine = prepared.workload.engine(prepared.encoder, world)
        self._scorer_of = partial(prepared.workload.engine_scorer, self._engine)
        if self._config.publish.to:
            self._callbacks.append(self._publishing())
        self._callbacks = [callback for callback in self._callbacks if callback.on_all_ranks or world.is_rank_zero]

    def run(self) -> dict[str, Any]:
        prepared, engine, progress, config = self._prepared, self._engine, self._progress, self._config
        self._announce()
        if prepared.resumed:
            engine.load(StoredTables(prepared.resumed.rank_folders))
        elif prepared.warm:
            self._start_from(prepared.warm)
        if self._world.broadcast(self._write_folder) and progress.best:
            progress.best, progress.stale = None, 0
        writer = prepared.checkpoint_writer(self._run, self._world)
        state = TrainingState(config, self._run.path, progress, engine, self._feed.steps_per_epoch)
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.callback(callback.close)
                callback.before_training(state)
            validation = partial(self._scorer_of, self._readers["valid"]) if "valid" in self._readers else None
            loop = Loop(state, engine, self._feed, validation, writer, self._callbacks)
            if not config.train.threads and prepared.workload.steps_are_small(prepared.encoder, self._world):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            # A parent knows nothing of a new task.
            loop.run(from_parent=bool(prepared.warm and prepared.warm.config.tasks.keys() == config.tasks.keys()))
            log.info("Training ended after step %s: %s.", f"{progress.step:,}", progress.finished(config.train))
            for callback in self._callbacks:
                callback.after_last_step(state)
            if progress.best and progress.best["step"] != progress.step:
                best = Checkpoint(self._run.checkpoint_folder / progress.best["checkpoint"])
                engine.load(StoredTables(best.rank_folders))
                if progress.best["step"] == 0 and self._world.is_rank_zero:
                    log.warning(
                        "Training brought no real gain on the validation rows, so this run keeps its parent, %s, as "
                        "its best model. Check the new rows and their labels.",
                        config.train.warm_start,
                    )
                for callback in self._callbacks:
                    callback.after_restore(state)
            metrics = self._final_evaluation(loop.best)
            for callback in self._callbacks:
                callback.after_training(state, metrics)
        return metrics

    def _start_from(self, parent: Checkpoint) -> None:
        load_parent(self._engine, self._prepared.workload, parent, calibration="valid" in self._readers)
        if (best := parent.progress.best) and best["step"]:
            self._progress.parent["skills"] = best.get("skills") or skills_of(Tasks(parent.config), best["metrics"])
        else:  # its own validation rows may have been broken
            self._progress.parent["skills"] = parent.progress.parent.get("skills", {})

    def _publishing(self) -> Callback:
        from jagline.trainer.bundles.publisher import EnginePublisher
        from jagline.trainer.training.publishing import Publishing

        publisher = EnginePublisher(self._engine, self._progress, self._prepared.inputs.train)
        publishing = Publishing(self._prepared, self._world, publisher, self._readers.get("valid"), self._scorer_of)
        self._published = publishing.summary
        return publishing

    def _open_data(self) -> tuple[Feed, dict[str, WindowReader]]:
        """Before any table is allocated, so that a missing column is refused at once."""
        config, encoder, inputs, world = self._config, self._prepared.encoder, self._prepared.inputs, self._world
        cache = config.data.cache if config.train.epochs > 1 else 0
        feed: Feed
        if self._prepared.stream:
            if any(task.listwise for task in Tasks(config)):
                raise UserError("A listwise loss needs files: a stream's batches may cut a request in two.")
            from jagline.trainer.training.stream_feed import StreamFeed

            feed, held_out = StreamFeed(self._prepared.stream, config.train.batch_size, world), None
        else:
            training, held_out = inputs.selections(config.data)
            self._plan = training_plan(training, config)
            if resumed := self._prepared.resumed:
                self._plan.files = inputs.receipt_names(resumed.job)
            feed = FileFeed(WindowReader(self._plan, encoder, True, True, cache * 4 // 5, world.cores), world)
        return feed, self._prepared.held_out_readers(held_out, world, cache // 5)

    def _announce(self) -> None:
        config, world, valid = self._config, self._world, self._readers.get("valid")
        log.info(
            "Training %s on %s (%s to validate), up to %d epoch(s), batch size %s, dimension %d, on %d %s rank(s).",
            config.model.name,
            f"{self._plan.rows:,} rows" if self._plan else "a stream",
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
        if self._prepared.resumed:
            log.info("Resuming from step %s (%s).", f"{self._progress.step:,}", self._prepared.resumed.path)

    def _write_folder(self) -> bool:
        """Returns whether the best checkpoint so far has been lost."""
        run, resumed, best = self._run, self._prepared.resumed, self._progress.best
        self._prepared.write_folder(run, self._plan)
        if resumed is None or best is None or best["checkpoint"] == resumed.path.name:
            return False
        if damage := Checkpoint(run.checkpoint_folder / best["checkpoint"]).damage():
            log.warning("The best checkpoint, %s, is damaged: %s. The best is chosen anew.", best["checkpoint"], damage)
        return damage is not None

    def _final_evaluation(self, best: Evaluation | None) -> dict[str, Any]:
        """`best` is the best model's validation, if this process made it."""
        results = {}
        for name, reader in self._readers.items():
            if name == "valid" and best:
                results[name] = best
            else:
                results[name] = evaluate(self._scorer_of(reader), name == "valid" and not self._progress.keeps_parent)
        metrics = run_metrics(self._prepared, self._world, self._first_step, self._readers, results)
        metrics["tables"] = self._table_figures()
        if self._published:
            metrics["publish"] = self._published
        return write_results(self._prepared, self._run, self._world, metrics, results)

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
