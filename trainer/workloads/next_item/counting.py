"""Fits counted sources, on rank 0 and with no Engine: as a run's model, and as the baselines beside any model."""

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
from jagline.batches.features.encoder import Encoder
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
from jagline.trainer.workloads.next_item.fitting import fitted_arrays, shared, training_events
from jagline.trainer.workloads.next_item.inputs import inputs_of

log = logging.getLogger("jagline")

_BASELINE_EVENTS = 5_000_000


def baseline_metrics(prepared: Prepared, readers: Mapping[str, WindowReader], world: World) -> dict[str, Any]:
    """By split and baseline. A model is not its own baseline."""
    results: dict[str, Any] = {split: {} for split in readers}
    encoder = _encoder(prepared.encoder)
    names = [name for name in BASELINES if name != encoder.config.model.name]
    for name, source in _fitted(names if readers else [], prepared, RANKER_FOLD, world, _BASELINE_EVENTS).items():
        for split, reader in readers.items():
            if reader.encoder.statistics.arrays["catalogue"] is not encoder.statistics.arrays["catalogue"]:
                reader = scoring_reader(reader.plan.selection, encoder, world, True)  # after a final pass
            results[split][name] = evaluate(ListScorer.over(source, reader, world)).metrics
    return results


def count_source(prepared: Prepared, run: RunFolder, world: World, given: Sequence[Callback]) -> dict[str, Any]:
    """A whole job, which has one step. Returns the content of `metrics.json`."""
    config = prepared.encoder.config
    progress = prepared.progress
    if prepared.warm:
        raise UserError(f"{config.model.name} is counted anew each time. Leave train.warm_start out.")
    Monitor(config)  # refuses a wrong metric before the work
    callbacks = [*named_callbacks(config), *given]
    readers = prepared.held_out_readers(None, world, config.data.cache)
    log.info(
        "Fitting %s on %s training events.", config.model.name, f"{_encoder(prepared.encoder).catalogue.total_events:,}"
    )
    training = Selection.everything(prepared.inputs.train)
    source = _fit_model(prepared, SOURCE_FOLD, world)
    plan = DataPlan(training, config.data.window_rows)
    world.broadcast(partial(prepared.write_folder, run, plan))
    seen = prepared.workload.seen_rows(prepared, training, world)
    final_rows = prepared.workload.final_rows(prepared)
    publishing = None
    if config.publish.to:
        publisher = Publisher(prepared.encoder, world, None)
        scorer_of = partial(ListScorer.over, source, world=world)
        first_record = seen.to_bytes() if seen else None
        publishing = Publishing(prepared, world, publisher, readers.get("valid"), scorer_of, lambda: first_record)
        publishing.final_pass_follows = final_rows is not None
        callbacks.append(publishing)
    callbacks = [callback for callback in callbacks if callback.on_all_ranks or world.is_rank_zero]
    state = TrainingState(config, run.path, progress, None, 1)
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.close)
            callback.before_training(state)
        progress.step = 1
        progress.epoch = config.train.epochs
        progress.rows = plan.rows
        results = {}
        if "valid" in readers:
            results["valid"] = evaluate(ListScorer.over(source, readers["valid"], world))
            _record_validation(prepared, results["valid"])
            for callback in callbacks:
                callback.after_validation(state, results["valid"].metrics, True)
        final = prepared
        if final_rows is not None:
            if publishing:
                publishing.before_final_pass(state)
            final, source = _counted_again(prepared, final_rows, world)
            seen = prepared.workload.seen_rows(prepared, final_rows, world)
        if "test" in readers:
            readers["test"] = scoring_reader(readers["test"].plan.selection, final.encoder, world, True)
            results["test"] = evaluate(ListScorer.over(source, readers["test"], world))
        final.checkpoint_writer(run, world).save_without_weights(progress)
        if seen and world.is_rank_zero:
            write_file(run.path / SEEN_ROWS, seen.to_bytes())
        for callback in callbacks:
            callback.after_last_step(state)
        if publishing and final_rows is not None:
            record = seen.to_bytes() if seen else None
            publishing.after_final_pass(Publisher(final.encoder, world, None), replace(progress, step=0), record)
        metrics = run_metrics(prepared, world, 0, readers, results)
        metrics |= {"publish": publishing.summary} if publishing else {}
        metrics = write_results(prepared, run, world, metrics, results)
        for callback in callbacks:
            callback.after_training(state, metrics)
    return metrics


def _fit_model(prepared: Prepared, last_fold: int, world: World) -> CountedSource:
    """Fits the run's own source, and puts it into the encoders that `prepared` stores."""
    encoder = _encoder(prepared.encoder)
    name = encoder.config.model.name
    began = time.monotonic()
    source = _fitted([name], prepared, last_fold, world)[name]
    prepared.progress.seconds[TRAINING] = time.monotonic() - began
    prepared.encoder = EventEncoder(encoder.config, with_sources(encoder.statistics, {name: source.arrays}))
    prepared.constants = prepared.constants | {"encoders.safetensors": prepared.encoder.statistics.to_bytes()}
    return source


def _counted_again(prepared: Prepared, rows: Selection, world: World) -> tuple[Prepared, CountedSource]:
    log.info("Final pass: the source is now counted again, with the held-out events.")
    stored = prepared.workload.final_statistics(prepared, rows).to_bytes() if world.is_rank_zero else b""
    encoder = EventEncoder(prepared.encoder.config, Statistics.from_bytes(world.broadcast_bytes(stored)))
    final = replace(prepared, encoder=encoder)
    return final, _fit_model(final, HELD_OUT_FOLD, world)


def _record_validation(prepared: Prepared, result: Evaluation) -> None:
    config = prepared.encoder.config
    progress = prepared.progress
    progress.best = None  # a job that was killed after its checkpoint has one already
    skills = skills_of(Tasks(config), result.metrics)
    EarlyStopping(config.train, progress, Monitor(config)).observe(result.metrics, skills, shares_of(result.counts))
    progress.history = [{"step": progress.step, "epoch": 0, "valid": result.metrics}]


def _fitted(
    names: list[str], prepared: Prepared, last_fold: int, world: World, most_events: int | None = None
) -> dict[str, CountedSource]:
    encoder = _encoder(prepared.encoder)
    arrays = {}
    if names and world.is_rank_zero:
        events = training_events(inputs_of(prepared).folder, encoder, last_fold, most_events)
        arrays = fitted_arrays(names, encoder, events)
    return shared(arrays, encoder, world)


def _encoder(encoder: Encoder) -> EventEncoder:
    assert isinstance(encoder, EventEncoder)
    return encoder
