"""`train`, `evaluate` and `predict` in Python. Heavy imports wait until the input has been checked."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.loading import ConfigLike, Overrides, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.evaluation.writers import kept_columns
from jagline.trainer.models.registry import check_head_name
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY, open_rows, streams
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.environment import check_environment, import_torchrec

if TYPE_CHECKING:
    import pyarrow as pa

    from jagline.batches.sources.base import Source
    from jagline.trainer.evaluation.predict import LoadedRun

log = logging.getLogger("jagline")

PathLike = str | os.PathLike[str]
# A file, folder, glob or URI, a list of those, an Arrow table, or a pandas DataFrame.
Data = Any


def job_config(
    config: ConfigLike, overrides: Overrides = (), label: str | Sequence[str] | None = None, **splits: Data
) -> tuple[RunConfig, dict[str, Data]]:
    """The config with the data and labels written into it, and the splits that are in memory."""
    given, in_memory = load_config(config, overrides), {}
    changes: dict[str, Any] = {"label": [label] if isinstance(label, str) else list(label)} if label else {}
    for name, data in splits.items():
        if isinstance(data, str | os.PathLike | list | tuple):
            changes[name] = [os.fspath(item) for item in (data if isinstance(data, list | tuple) else [data])]
        elif data is not None:
            changes[name], in_memory[name] = [IN_MEMORY], data
    check_head_name(given.model.name)
    return given.replace(data=given.data.replace(**changes)), in_memory


def train(
    config: ConfigLike = None,
    overrides: Overrides = (),
    *,
    out: PathLike,
    data: Data = None,
    valid: Data = None,
    test: Data = None,
    label: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Trains into the folder `out`, or resumes what is there. Returns the content of its `metrics.json`."""
    configure_logging()
    given, in_memory = job_config(config, overrides, label, train=data, valid=valid, test=test)
    check_environment()
    from jagline.trainer.runtime.distributed import join
    from jagline.trainer.training.setup import prepare

    run, world = RunFolder(out), join(given.train)
    with ExitStack() as stack:
        if world.leads:
            stack.enter_context(run.locked())
        stream = None
        if streams(given):
            from jagline.trainer.training.stream_feed import opened

            stream = stack.enter_context(opened(given, world))
        prepared = prepare(given, in_memory, run, world, stream)
        reason, metrics = prepared.progress.finished(prepared.encoder.config.train), world.decide(run.metrics)
        current = prepared.progress.step, prepared.inputs.digest()
        if reason and metrics and (metrics["train"]["steps"], metrics["inputs"]) == current:
            log.info("%s is already finished: %s. Raise train.epochs or train.max_steps to go on.", out, reason)
            return dict(metrics)
        import_torchrec()
        from jagline.trainer.training.trainer import Job

        return Job(prepared, run, world).run()


def evaluate(run: PathLike, data: Data, overrides: Overrides = ()) -> dict[str, Any]:
    """The metrics of the run's best model on labelled rows."""
    stored = StoredRun(run, overrides)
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
        from jagline.trainer.serving.batch_scoring import predict_file

        if overrides:
            raise UserError(f"{run} is a bundle, which has no config keys to set.")
        return (
            predict_file(Path(run), data, path, keep, allow_custom_head) if os.environ.get("RANK", "0") == "0" else None
        )
    stored = StoredRun(run, overrides)
    source = stored.open(data, labelled=False)
    columns = kept_columns(source, stored.encoder.layout.tasks, keep, path)
    return stored.load().predict(source, columns, path)


def is_bundle(path: PathLike) -> bool:
    return Path(path, "bundle.json").is_file()


class StoredRun:
    def __init__(self, path: PathLike, overrides: Overrides) -> None:
        from jagline.batches.features.encoder import Encoder
        from jagline.trainer.runs.resume import scoring_config

        configure_logging()
        self._folder = RunFolder(path)
        latest = self._folder.latest(tensors=False)
        config = scoring_config(latest.config, overrides)
        self._folder.check_head_is_outside(config)
        self.encoder = Encoder(config, latest.statistics)

    def open(self, data: Data, labelled: bool) -> "Source":
        source = open_rows(data, self.encoder.config)
        for column in self.encoder.columns(labelled):
            source.require(column)
        return source

    def load(self) -> "LoadedRun":
        import_torchrec()
        from jagline.trainer.evaluation.predict import LoadedRun
        from jagline.trainer.runtime.distributed import join

        world = join(self.encoder.config.train)
        return LoadedRun(Checkpoint(Path(world.decide(lambda: str(self._folder.best().path)))), self.encoder, world)
