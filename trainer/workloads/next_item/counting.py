"""Fits counted sources, on rank 0 and with no Engine: as a run's whole model, or as baselines for another model."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import HELD_OUT_FOLD, RANKER_FOLD, SOURCE_FOLD
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.publisher import Publisher
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate
from jagline.trainer.evaluation.list_scoring import ListScorer
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.evaluation.shift import shares_of
from jagline.trainer.evaluation.skill import skills_of
from jagline.trainer.evaluation.verdicts import BASELINES
from jagline.trainer.retrieval.candidates.base import CountedSource
from jagline.trainer.retrieval.stored import with_sources
from jagline.trainer.runs.files import write_file
from jagline.trainer.runs.folder import SEEN_ROWS, RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.timing import TRAINING
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.callbacks import Callback, TrainingState, named_callbacks
from jagline.trainer.training.early_stopping import EarlyStopping
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.publishing import Publishing
from jagline.trainer.training.results import run_metrics, write_results
from jagline.trainer.workloads.next_item.fitting import broadcast_sources, fitted_arrays, training_events
from jagline.trainer.workloads.next_item.inputs import event_encoder, inputs_of

log = logging.getLogger("jagline")

_BASELINE_EVENTS = 5_000_000  # the baselines are fitted on a sample of users with about this many events


def baseline_metrics(prepared: Prepared, readers: Mapping[str, WindowReader], world: World) -> dict[str, Any]:
    """Returns the metrics of each baseline, by split and name. A model is not compared with itself."""
    results: dict[str, Any] = {split: {} for split in readers}
    encoder = event_encoder(prepared.encoder)
    names = [name for name in BASELINES if name != encoder.config.model.name]
    for name, source in _fit_sources(names if readers else [], prepared, RANKER_FOLD, world, _BASELINE_EVENTS).items():
        for split, reader in readers.items():
            # After a final pass, the reader has a larger catalogue than the one that the baselines were fitted with.
            if reader.encoder.statistics.arrays["catalogue"] is not encoder.statistics.arrays["catalogue"]:
                reader = scoring_reader(reader.plan.selection, encoder, world, True)
            results[split][name] = evaluate(ListScorer.over(source, reader, world)).metrics
    return results


def count_source(prepared: Prepared, run: RunFolder, world: World, given: Sequence[Callback]) -> dict[str, Any]:
    """Runs a whole job whose model is a counted source, with the `given` callbacks. Returns its `metrics.json`."""
    config = prepared.encoder.config
    if prepared.warm:
        raise UserError(f"{config.model.name} is counted anew each time. Leave train.warm_start out.")
    Monitor(config)  # refuses a wrong metric before any work is done
    return _CountingJob(prepared, run, world, [*named_callbacks(config), *given]).run()


class _CountingJob:
    """Goes through a training job's stages for a counted source. Callbacks see it as a job of one step."""

    def __init__(self, prepared: Prepared, run: RunFolder, world: World, callbacks: list[Callback]) -> None:
        config = prepared.encoder.config
        self._prepared = prepared
        self._run = run
        self._world = world
        self._readers = prepared.held_out_readers(None, world, config.data.cache)
        events = event_encoder(prepared.encoder).catalogue.total_events
        log.info("Fitting %s on %s training events.", config.model.name, f"{events:,}")
        self._source = _fit_model(prepared, SOURCE_FOLD, world)
        training_rows = Selection.everything(prepared.inputs.train)
        self._plan = DataPlan(training_rows, config.data.window_rows)
        world.broadcast(partial(prepared.write_folder, run, self._plan))
        self._seen = prepared.workload.seen_rows(prepared, training_rows, world)
        self._final_rows = prepared.workload.final_rows(prepared)
        self._publishing = self._start_publishing() if config.publish.to else None
        if self._publishing:
            callbacks = [*callbacks, self._publishing]
        self._callbacks = [callback for callback in callbacks if callback.on_all_ranks or world.is_rank_zero]
        self._state = TrainingState(config, run.path, prepared.progress, None, 1)
        self._results: dict[str, Evaluation] = {}

    def run(self) -> dict[str, Any]:
        progress = self._prepared.progress
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.callback(callback.close)
                callback.before_training(self._state)
            progress.step = 1
            progress.epoch = self._prepared.encoder.config.train.epochs
            progress.rows = self._plan.rows
            if "valid" in self._readers:
                self._validate()
            final = self._prepared if self._final_rows is None else self._final_pass(self._final_rows)
            if "test" in self._readers:
                self._test(final)
            self._save(final)
            return self._write_results()

    def _start_publishing(self) -> Publishing:
        publisher = Publisher(self._prepared.encoder, self._world, None)
        scorer_of = partial(ListScorer.over, self._source, world=self._world)
        record = self._seen_record()
        validation = self._readers.get("valid")
        publishing = Publishing(self._prepared, self._world, publisher, validation, scorer_of, lambda: record)
        publishing.final_pass_follows = self._final_rows is not None
        return publishing

    def _seen_record(self) -> bytes | None:
        return self._seen.to_bytes() if self._seen else None

    def _validate(self) -> None:
        result = evaluate(ListScorer.over(self._source, self._readers["valid"], self._world))
        self._results["valid"] = result
        _record_validation(self._prepared, result)
        for callback in self._callbacks:
            callback.after_validation(self._state, result.metrics, True)

    def _final_pass(self, rows: Selection) -> Prepared:
        if self._publishing:
            self._publishing.before_final_pass(self._state)
        final, self._source = _refit_for_final_pass(self._prepared, rows, self._world)
        self._seen = self._prepared.workload.seen_rows(self._prepared, rows, self._world)
        return final

    def _test(self, final: Prepared) -> None:
        reader = scoring_reader(self._readers["test"].plan.selection, final.encoder, self._world, True)
        self._readers["test"] = reader
        self._results["test"] = evaluate(ListScorer.over(self._source, reader, self._world))

    def _save(self, final: Prepared) -> None:
        """Writes the run's one checkpoint, and publishes the model if a final pass has changed it."""
        progress = self._prepared.progress
        final.checkpoint_writer(self._run, self._world).save_without_weights(progress)
        if self._seen and self._world.is_rank_zero:
            write_file(self._run.path / SEEN_ROWS, self._seen.to_bytes())
        for callback in self._callbacks:
            callback.after_last_step(self._state)
        if self._publishing and self._final_rows is not None:
            publisher = Publisher(final.encoder, self._world, None)
            self._publishing.after_final_pass(publisher, replace(progress, step=0), self._seen_record())

    def _write_results(self) -> dict[str, Any]:
        metrics = run_metrics(self._prepared, self._world, 0, self._readers, self._results)
        if self._publishing:
            metrics["publish"] = self._publishing.summary
        metrics = write_results(self._prepared, self._run, self._world, metrics, self._results)
        for callback in self._callbacks:
            callback.after_training(self._state, metrics)
        return metrics


def _fit_model(prepared: Prepared, last_fold: int, world: World) -> CountedSource:
    """Fits the run's own source on the folds up to `last_fold`, and stores it in the encoders of `prepared`."""
    encoder = event_encoder(prepared.encoder)
    name = encoder.config.model.name
    began = time.monotonic()
    source = _fit_sources([name], prepared, last_fold, world)[name]
    prepared.progress.seconds[TRAINING] = time.monotonic() - began
    prepared.encoder = EventEncoder(encoder.config, with_sources(encoder.statistics, {name: source.arrays}))
    prepared.constants = prepared.constants | {"encoders.safetensors": prepared.encoder.statistics.to_bytes()}
    return source


def _refit_for_final_pass(prepared: Prepared, rows: Selection, world: World) -> tuple[Prepared, CountedSource]:
    """Fits the source again on all events. Returns the job with its new encoders, and the new source."""
    log.info("Final pass: the source is now counted again, with the held-out events.")
    stored = prepared.workload.final_statistics(prepared, rows).to_bytes() if world.is_rank_zero else b""
    encoder = EventEncoder(prepared.encoder.config, Statistics.from_bytes(world.broadcast_bytes(stored)))
    final = replace(prepared, encoder=encoder)
    return final, _fit_model(final, HELD_OUT_FOLD, world)


def _record_validation(prepared: Prepared, result: Evaluation) -> None:
    """Records the result in the run's progress as its best, and only, validation."""
    config = prepared.encoder.config
    progress = prepared.progress
    progress.best = None  # a job that resumes after its checkpoint was saved would have one already
    skills = skills_of(Tasks(config), result.metrics)
    EarlyStopping(config.train, progress, Monitor(config)).observe(result.metrics, skills, shares_of(result.counts))
    progress.history = [{"step": progress.step, "epoch": 0, "valid": result.metrics}]


def _fit_sources(
    names: list[str], prepared: Prepared, last_fold: int, world: World, most_events: int | None = None
) -> dict[str, CountedSource]:
    """Fits the named sources on rank 0, and returns them on every rank."""
    encoder = event_encoder(prepared.encoder)
    arrays = {}
    if names and world.is_rank_zero:
        events = training_events(inputs_of(prepared).folder, encoder, last_fold, most_events)
        arrays = fitted_arrays(names, encoder, events)
    return broadcast_sources(arrays, encoder, world)
