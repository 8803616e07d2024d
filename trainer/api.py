"""`train`, `evaluate` and `predict` in Python. Heavy imports wait until the input has been checked."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from jagline.batches.sources.opening import scoped
from jagline.configs.loading import ConfigLike, Overrides
from jagline.trainer.bundles.bundle import publishing_to
from jagline.trainer.evaluation.shift import report_out_of_range, warn_of_shift
from jagline.trainer.evaluation.writers import kept_columns
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import Data, PathLike, on_all_ranks, streams, training_config
from jagline.trainer.runs.occupying import occupied
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.environment import check_environment
from jagline.trainer.runtime.slurm import take_rank_from_slurm
from jagline.trainer.storage.locations import LocationLike, location
from jagline.trainer.summary import Metrics, RunMetrics
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.callbacks import Callback
from jagline.trainer.workloads.stored import is_bundle, open_model

if TYPE_CHECKING:
    import pyarrow as pa

    from jagline.trainer.runtime.distributed import World
    from jagline.trainer.training.prepared import Prepared


log = logging.getLogger("jagline")


def train(
    config: ConfigLike = None,
    overrides: Overrides = (),
    *,
    out: LocationLike,
    data: Data = None,
    valid: Data = None,
    test: Data = None,
    label: str | Sequence[str] | None = None,
    callbacks: Sequence[Callback] = (),
    events: Data = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    type: str | None = None,
    target: str | Sequence[str] | None = None,
    weight: str | None = None,
    items: Data = None,
) -> RunMetrics:
    """Trains a model into the folder `out`, or resumes the run that is there.

    Give either labelled rows, as `data` and `label`, or a log, as `events`, `user` and `item`. Whatever the config
    leaves unset is inferred from them. Under torchrun, every rank makes the same call.

    Args:
        config: A `RunConfig`, a dict, or the path of a YAML file.
        overrides: Keys that replace the config's, as `key=value` strings or as a dict of dotted keys.
        out: The run's folder, on a disk or in an object store.
        data: The labelled training rows: a path, glob or URI, a list of those, an Arrow table or a DataFrame.
        valid: The rows on which the best model is picked. By default some are split off the training rows.
        test: Rows on which the finished model is measured, once.
        label: The column to predict, or several columns for several tasks.
        callbacks: `Callback` objects, which are called as training goes on.
        events: A log with a row for each event, in any form that `data` takes. The model then recommends items.
        user: The log's column of users or sessions.
        item: The log's column of items.
        time: The log's column that puts the events in order, if it has one.
        type: The log's column that tells kinds of event apart, such as views and purchases.
        target: The values of `type` that the model is to predict.
        weight: The log's column that says how much each event counts.
        items: A table of the items' attributes, with a row for each item.

    Returns:
        The content of the run's `metrics.json`, as a dict that a notebook shows as a table. `valid` and `test` hold
            the metrics of those rows.

    Raises:
        UserError: If the config or the data is wrong, or if `out` holds a run with another config or other data.

    Example:
        ```python
        from jagline.trainer import train

        metrics = train(data="train.parquet", test="test.parquet", label="label", out="runs/first")
        print(metrics["test"]["auc"])
        ```
    """
    take_rank_from_slurm()
    configure_logging()
    roles = {"user": user, "item": item, "time": time, "type": type, "target": target, "weight": weight}
    given, in_memory = training_config(
        config, overrides, label, data, events, roles, valid=valid, test=test, items=items
    )
    check_environment()
    from jagline.trainer.runtime.distributed import join
    from jagline.trainer.training.search import discard_candidates
    from jagline.trainer.workloads.setup import prepare

    run = RunFolder(out)
    world = join(given.train)
    with ExitStack() as stack:
        stack.enter_context(occupied(run, world))
        if given.publish.to and world.is_rank_zero:
            stack.enter_context(publishing_to(given.publish.to, run))
        stream = None
        if streams(given):
            from jagline.trainer.training.stream_feed import open_stream

            stream = stack.enter_context(open_stream(given, world, run))
        prepared = prepare(given, in_memory, run, world, stream)
        if not _is_finished(prepared, run, world):
            _examine(prepared, world)
        if search := prepared.workload.search(given, prepared):
            prepared = search.run(
                run,
                world,
                lambda folder, chosen: prepare(given, in_memory, folder, world, chosen=chosen),
                has_callbacks=bool(callbacks),
            )
        metrics = run_prepared(prepared, run, world, callbacks)
        if world.is_rank_zero:
            discard_candidates(run)
        return RunMetrics(metrics)


def run_prepared(
    prepared: "Prepared", run: RunFolder, world: "World", callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Trains a prepared job unless it is finished, and returns the content of its `metrics.json`."""
    if not _is_finished(prepared, run, world):
        return prepared.workload.train(prepared, run, world, callbacks)
    reason = prepared.progress.finished(prepared.encoder.config.train)
    log.info("%s is already finished: %s. Raise train.epochs or train.max_steps to go on.", run.path, reason)
    return dict(world.broadcast(run.metrics))


def _examine(prepared: "Prepared", world: "World") -> None:
    """Checks the data before any training is spent on it, and warns of what would flatter the model."""
    from jagline.trainer.training.served import check_same_purpose

    world.broadcast(lambda: check_same_purpose(prepared))
    prepared.findings = prepared.workload.examine(prepared, world)
    if world.is_rank_zero and not prepared.resumed:
        for warning in prepared.findings.warnings():
            log.warning("%s", warning)


def _is_finished(prepared: "Prepared", run: RunFolder, world: "World") -> bool:
    """Whether the run has nothing left to train, to score or to publish."""
    from jagline.trainer.training.served import awaits_publication

    config = prepared.encoder.config
    if not prepared.progress.finished(config.train):
        return False
    digest = prepared.inputs.digest()

    def has_results() -> bool:
        metrics = run.metrics()
        if metrics is None or metrics["train"]["steps"] != prepared.progress.step or metrics["inputs"] != digest:
            return False
        return not awaits_publication(config, metrics.get("publish"))

    return bool(world.broadcast(has_results))


def evaluate(run: PathLike, data: Data, overrides: Overrides = (), allow_custom_head: bool = False) -> Metrics:
    """Measures a trained model on labelled rows, or on each user's last event in a log.

    Args:
        run: A run, whose best model is taken, or a bundle.
        data: The rows or the log: a path, glob or URI, a list of those, an Arrow table or a DataFrame.
        overrides: Config keys that may change once a model is trained, such as `train.metrics` or `data.where`.
        allow_custom_head: Whether a bundle may import the classes of your own that it names.

    Returns:
        The metrics by name, and the number of `rows`. With several tasks, `tasks` holds the metrics of each.

    Raises:
        UserError: If `run` is neither a run nor a bundle, or `data` lacks a column or has a value that cannot be read.

    Example:
        ```python
        from jagline.trainer import evaluate

        print(evaluate("runs/first", "test.parquet")["auc"])
        ```
    """
    model = open_model(run, overrides, allow_custom_head)
    with model.workload.file_scorer(model, on_all_ranks(data, model.config)) as (name, scorer):
        from jagline.trainer.evaluation import evaluator

        result = evaluator.evaluate(scorer)
    report_out_of_range(result.counts, name)
    warn_of_shift(model.shares, result.counts, name)
    return Metrics(result.metrics)


def predict(
    run: PathLike,
    data: Data,
    out: PathLike | None = None,
    keep: Sequence[str] = (),
    overrides: Overrides = (),
    allow_custom_head: bool = False,
) -> "pa.Table | None":
    """Scores rows with a trained model.

    Args:
        run: A run, whose best model is taken, or a bundle.
        data: The rows, which need no label: a path, glob or URI, a list of those, an Arrow table or a DataFrame.
        out: A file to write the scores to. Its suffix sets the format.
        keep: Columns of `data` to copy into the result, such as an ID.
        overrides: Config keys that may change once a model is trained, such as `train.device` or `data.where`.
        allow_custom_head: Whether a bundle may import the classes of your own that it names.

    Returns:
        An Arrow table with a row for each input row, in order: the `keep` columns, and then the scores. It is `None`
            if `out` is given, and on every rank but the first.

    Raises:
        UserError: If `run` is neither a run nor a bundle, if its model recommends items, or if `data` lacks a column
            or has a value that cannot be read.

    Example:
        ```python
        from jagline.trainer import predict

        scores = predict("runs/first", "test.parquet", keep=["age"])
        print(scores["score"][:3])
        ```
    """
    take_rank_from_slurm()
    if is_bundle(run) and os.environ.get("RANK", "0") != "0":
        return None
    path = None if out is None else location(out)
    model = open_model(run, overrides, allow_custom_head)
    rows = scoped(data, model.config.data) if is_bundle(run) else on_all_ranks(data, model.config)
    source = model.open_rows(rows, labelled=False)
    kept = kept_columns(source, Tasks(model.config), [keep] if isinstance(keep, str) else keep, path, model.inputs)
    from jagline.trainer.evaluation.predict import predict_rows

    return predict_rows(model.row_scorer(source, labelled=False), source, kept, path, model.shares)
