"""`train`, `evaluate` and `predict` in Python. Heavy imports wait until the input has been checked."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.loading import ConfigLike, Overrides
from jagline.trainer.bundles.bundle import publishing_to
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import Data, PathLike, streams, training_config
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.environment import check_environment, import_torchrec
from jagline.trainer.training.callbacks import Callback
from jagline.trainer.workloads.stored import StoredRun

if TYPE_CHECKING:
    import pyarrow as pa

    from jagline.trainer.runtime.distributed import World
    from jagline.trainer.workloads.setup import Prepared


log = logging.getLogger("jagline")


def train(
    config: ConfigLike = None,
    overrides: Overrides = (),
    *,
    out: PathLike,
    data: Data = None,
    valid: Data = None,
    test: Data = None,
    label: str | Sequence[str] | None = None,
    callbacks: Sequence[Callback] = (),
    events: Data = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    items: Data = None,
) -> dict[str, Any]:
    """Trains into the folder `out`, or resumes what is there. Returns the content of its `metrics.json`.

    With `events`, a log with the columns `user`, `item` and `time`, the model retrieves items.
    """
    configure_logging()
    roles = {"user": user, "item": item, "time": time}
    given, in_memory = training_config(
        config, overrides, label, data, events, roles, valid=valid, test=test, items=items
    )
    check_environment()
    from jagline.trainer.report.data_warnings import data_warnings
    from jagline.trainer.runtime.distributed import join
    from jagline.trainer.training.search import Search, discard_candidates, quiet
    from jagline.trainer.workloads.setup import prepare

    run, world = RunFolder(out), join(given.train)
    with ExitStack() as stack:
        if world.is_rank_zero:
            stack.enter_context(run.locked())
            if given.publish.to:
                stack.enter_context(publishing_to(given.publish.to, run))
        stream = None
        if streams(given):
            from jagline.trainer.training.stream_feed import opened

            stream = stack.enter_context(opened(given, world))
        prepared = prepare(given, in_memory, run, world, stream)
        if world.is_rank_zero and not (prepared.resumed or stream or prepared.encoder.config.events.enabled):
            for warning in data_warnings(prepared.encoder, prepared.inputs):
                log.warning("%s", warning)
        if search := Search.of(given, prepared):
            untested = {name: rows for name, rows in in_memory.items() if name != "test"}
            chosen = search.run(
                run, world, lambda trial, folder: run_prepared(prepare(trial, untested, folder, world), folder, world)
            )
            with quiet():
                prepared = prepare(given, in_memory, run, world, chosen=chosen)
        metrics = run_prepared(prepared, run, world, callbacks)
        if world.is_rank_zero:
            discard_candidates(run)
        return metrics


def run_prepared(
    prepared: "Prepared", run: RunFolder, world: "World", callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    reason, metrics = prepared.progress.finished(prepared.encoder.config.train), world.broadcast(run.metrics)
    current = prepared.progress.step, prepared.inputs.digest()
    if metrics and metrics.get("publish", {}).get("final_held_back") and not prepared.encoder.config.publish.hold_back:
        metrics = None  # the user has overruled that
    if reason and metrics and (metrics["train"]["steps"], metrics["inputs"]) == current:
        log.info("%s is already finished: %s. Raise train.epochs or train.max_steps to go on.", run.path, reason)
        return dict(metrics)
    import_torchrec()
    from jagline.trainer.training.trainer import Trainer

    return Trainer(prepared, run, world, callbacks).run()


def evaluate(run: PathLike, data: Data, overrides: Overrides = (), allow_custom_head: bool = False) -> dict[str, Any]:
    """The metrics of the run's best model on labelled rows, or on each user's last event in a log.

    `run` may be a bundle, as in `predict`.
    """
    if is_bundle(run):
        from jagline.trainer.serving.scoring.batch_scoring import evaluate_file
        from jagline.trainer.serving.scoring.recommender import Recommender, follow

        _check_no_overrides(run, overrides)
        if isinstance(model := follow(run, allow_custom_head).predictor, Recommender):
            from jagline.trainer.serving.scoring.evaluate_log import evaluate_log

            return evaluate_log(model, data)
        return evaluate_file(model, data)
    stored = StoredRun(run, overrides)
    if stored.encoder.config.events.enabled:
        return stored.evaluate_log(data)
    source = stored.open(data, labelled=True)
    return stored.load().evaluate(source)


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
    path, keep = None if out is None else Path(out), [keep] if isinstance(keep, str) else keep
    if is_bundle(run):
        from jagline.trainer.serving.scoring.batch_scoring import predict_file

        _check_no_overrides(run, overrides)
        return (
            predict_file(Path(run), data, path, keep, allow_custom_head) if os.environ.get("RANK", "0") == "0" else None
        )
    return StoredRun(run, overrides).predict(data, keep, path)


def _check_no_overrides(bundle: PathLike, overrides: Overrides) -> None:
    if overrides:
        raise UserError(f"{bundle} is a bundle, which has no config keys to set.")


def is_bundle(path: PathLike) -> bool:
    return Path(path, "bundle.json").is_file()
