"""One training job, from a prepared config to `metrics.json`."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import pyarrow.parquet as pq
import torch

from jagline.batches.encode.counts import IdCounts
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.plan import STREAM_PLAN, DataPlan
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate_rows
from jagline.trainer.evaluation.retrieval import evaluate_baselines
from jagline.trainer.evaluation.scoring import report_out_of_range, scoring_reader
from jagline.trainer.evaluation.skill import skills_of
from jagline.trainer.evaluation.verdicts import retrieval_verdicts, verdicts
from jagline.trainer.runs.checkpoint import CheckpointWriter
from jagline.trainer.runs.files import replacing, write_file, write_json
from jagline.trainer.runs.folder import FORMAT, Checkpoint, RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.timing import TRAINING
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.callbacks import Callback, TrainingState, named_callbacks
from jagline.trainer.training.feeds import Feed, FileFeed
from jagline.trainer.training.logging_callbacks import logging_callbacks
from jagline.trainer.training.loop import Loop
from jagline.trainer.training.planning import training_plan
from jagline.trainer.training.warm_start import load_parent
from jagline.trainer.workloads.setup import Prepared

log = logging.getLogger("jagline")

_SMALL_STEP_VALUES = 1 << 17  # of a retrieval step's queries


class Trainer:
    def __init__(self, prepared: Prepared, run: RunFolder, world: World, callbacks: Sequence[Callback] = ()) -> None:
        self._prepared, self._run, self._world = prepared, run, world
        self._config, self._progress = prepared.encoder.config, prepared.progress
        self._first_step = prepared.progress.step
        self._plan: DataPlan | None = None
        Monitor(self._config)  # refuses a wrong metric before the tables are allocated
        self._published: dict[str, Any] = {}
        self._feed, self._readers = self._open_data()
        self._callbacks = self._all_callbacks(callbacks)
        self._engine = Engine(prepared.encoder, world)

    def run(self) -> dict[str, Any]:
        prepared, engine, progress, config = self._prepared, self._engine, self._progress, self._config
        self._announce()
        if prepared.resumed:
            engine.load(StoredTables(prepared.resumed.rank_folders))
        elif prepared.warm:
            self._start_from(prepared.warm)
        if self._world.broadcast(self._write_folder) and progress.best:
            progress.best, progress.stale = None, 0
        receipts = prepared.resumed.manifest["receipts"] if prepared.resumed else {}
        writer = CheckpointWriter(self._run, self._world, config.checkpoint.keep, prepared.constants, receipts)
        state = TrainingState(config, self._run.path, progress, engine, self._feed.steps_per_epoch)
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.callback(callback.close)
                callback.before_training(state)
            loop = Loop(state, self._feed, self._readers.get("valid"), writer, self._callbacks)
            if self._steps_are_small():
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

    def _steps_are_small(self) -> bool:
        """Whether more threads would only wait for each other. `train.threads` overrules it."""
        encoder, train = self._prepared.encoder, self._config.train
        if not isinstance(encoder, EventEncoder) or train.threads or self._world.device.type != "cpu":
            return False
        events = train.batch_size * encoder.targets_per_row / self._world.size
        return events * self._config.embedding.dim < _SMALL_STEP_VALUES

    def _start_from(self, parent: Checkpoint) -> None:
        load_parent(self._engine, parent, calibration="valid" in self._readers)
        if (best := parent.progress.best) and best["step"]:
            self._progress.parent["skills"] = best.get("skills") or skills_of(Tasks(parent.config), best["metrics"])
        else:  # its own validation rows may have been broken
            self._progress.parent["skills"] = parent.progress.parent.get("skills", {})

    def _all_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        config = self._config
        callbacks = [*logging_callbacks(config.train), *named_callbacks(config), *given]
        if config.publish.to:
            from jagline.trainer.training.publishing import Publishing

            valid = self._readers.get("valid")
            callbacks.append(
                publishing := Publishing(self._prepared.inputs.train, valid.plan.selection if valid else None)
            )
            self._published = publishing.summary
        return [callback for callback in callbacks if callback.on_all_ranks or self._world.is_rank_zero]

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
            if (
                resumed := self._prepared.resumed
            ) and not config.events.enabled:  # receipts keep the names that the files first had
                self._plan.files = [name for name, *_ in resumed.job["inputs"]["train"]]
            feed = FileFeed(WindowReader(self._plan, encoder, True, True, cache * 4 // 5, world.cores), world)
        selections = {
            "valid": Selection.everything(inputs.valid) if inputs.valid else held_out,
            "test": Selection.everything(inputs.test) if inputs.test else None,
        }
        readers = {}
        for name, selection in selections.items():
            if selection is not None:
                reader = scoring_reader(selection, encoder, world, True, cache // 5 if name == "valid" else 0)
                if reader.plan.rows:
                    readers[name] = reader
                elif selection is not held_out:
                    raise UserError(f"{selection.source.name} (data.{name}) has no rows.")
        return feed, readers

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
        run.mark()
        run.roll_back_to(resumed)
        write_file(run.path / "config.yaml", self._prepared.constants["config.yaml"])
        write_file(run.path / "plan.json", json.dumps(self._plan.to_dict() if self._plan else STREAM_PLAN))
        if resumed is None or best is None or best["checkpoint"] == resumed.path.name:
            return False
        if damage := Checkpoint(run.checkpoint_folder / best["checkpoint"]).damage():
            log.warning("The best checkpoint, %s, is damaged: %s. The best is chosen anew.", best["checkpoint"], damage)
        return damage is not None

    def _final_evaluation(self, best: Evaluation | None) -> dict[str, Any]:
        progress, engine, run = self._progress, self._engine, self._run
        kept_parent = bool(progress.best and progress.best["step"] == 0)
        results = {
            name: best
            if name == "valid" and best
            else evaluate_rows(engine, reader, name == "valid" and not kept_parent)
            for name, reader in self._readers.items()
        }
        seconds = progress.seconds
        trained = {
            "steps": progress.step,
            "rows": progress.rows,
            "rows_per_second": progress.rows / max(seconds.get(TRAINING, 0) + seconds.get("checkpoint", 0), 1e-9),
            "resumed_from_step": self._first_step,
            "epochs": progress.epoch,
            "best_step": progress.best["step"] if progress.best else progress.step,
            "world_size": self._world.size,
            "device": self._world.device.type,
            "seconds": seconds,
            **({"stream": progress.stream} if progress.stream else {}),
        }
        counts = {"train": progress.id_counts} | {
            name: {
                column: asdict(tally)
                for column, tally in result.counts.items()
                if column in engine.encoder.layout.id_columns or tally.ids or tally.future
            }
            for name, result in results.items()
        }
        metrics: dict[str, Any] = {
            "format": FORMAT,
            "train": trained,
            **{name: result.metrics for name, result in results.items()},
        }
        metrics |= {"tables": self._table_figures(), "ids": counts, "inputs": self._prepared.inputs.digest()}
        if "valid" in progress.parent:
            metrics["parent"] = {"valid": progress.parent["valid"], "kept": kept_parent}
        if self._published:
            metrics["publish"] = self._published
        if self._config.events.enabled and self._readers:
            metrics["baselines"] = evaluate_baselines(engine, self._prepared.inputs.train, self._readers)
        for name, tallies in counts.items():
            report_out_of_range({column: IdCounts(**tally) for column, tally in tallies.items()}, f"data.{name}")

        def write() -> dict[str, Any]:
            for name, result in results.items():
                title = "validation" if name == "valid" else name
                found = verdicts(engine.dense.tasks, title, result.metrics, result.scores)
                if "baselines" in metrics:
                    found = retrieval_verdicts(title, result.metrics, metrics["baselines"][name])
                for verdict in found:
                    log.warning("%s", verdict)
            for name in ("valid", "test"):
                path = run.path / "scores" / f"{name}.parquet"
                path.unlink(missing_ok=True)
                if name in results and results[name].scores is not None:
                    with replacing(path) as temporary:
                        pq.write_table(results[name].scores, temporary)
            write_json(run.path / "metrics.json", metrics)
            return metrics

        return dict(self._world.broadcast(write))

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
