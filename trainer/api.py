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
    """Trains into the folder or URI `out`, or resumes what is there. Returns the content of its `metrics.json`.

    With `events`, a log with the columns `user` and `item`, the model recommends items. `time` gives the events an
    order, `type` and its value `target` say which are to be predicted, and `weight` how much each one counts.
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
            from jagline.trainer.training.stream_feed import opened

            stream = stack.enter_context(opened(given, world, run))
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
    if not _is_finished(prepared, run, world):
        return prepared.workload.train(prepared, run, world, callbacks)
    reason = prepared.progress.finished(prepared.encoder.config.train)
    log.info("%s is already finished: %s. Raise train.epochs or train.max_steps to go on.", run.path, reason)
    return dict(world.broadcast(run.metrics))


def _examine(prepared: "Prepared", world: "World") -> None:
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
    current = prepared.progress.step, prepared.inputs.digest()

    def has_results() -> bool:
        metrics = run.metrics()
        if metrics is None or (metrics["train"]["steps"], metrics["inputs"]) != current:
            return False
        return not awaits_publication(config, metrics.get("publish"))

    return bool(world.broadcast(has_results))


def evaluate(run: PathLike, data: Data, overrides: Overrides = (), allow_custom_head: bool = False) -> Metrics:
    """The metrics of the run's best model on labelled rows, or on each user's last event in a log.

    `run` may be a bundle, as in `predict`.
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
    """One row per input row, in order: the `keep` columns, then the scores. Written to `out`, or else returned.

    `run` may be a bundle, whose own head class is imported only with `allow_custom_head`.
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
