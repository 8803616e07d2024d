"""A run on disk, about to score rows. Heavy imports wait until the rows have been checked."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from jagline.batches.events.encoder import encoder_of
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.loading import Overrides
from jagline.trainer.evaluation.writers import kept_columns
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import Data, PathLike, open_rows
from jagline.trainer.runs.resume import scoring_config
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.environment import import_torchrec
from jagline.trainer.tasks.registry import Tasks

if TYPE_CHECKING:
    from jagline.trainer.evaluation.predict import LoadedRun


class StoredRun:
    def __init__(self, path: PathLike, overrides: Overrides, checkpoint: Checkpoint | None = None) -> None:
        """The model is that of `checkpoint`, or else the best."""
        configure_logging()
        self._folder, self._model = RunFolder(path), checkpoint
        self.latest = latest = checkpoint or self._folder.latest(tensors=False)
        config = scoring_config(latest.config, overrides)
        self._folder.check_head_is_outside(config)
        self.encoder = encoder_of(config, latest.statistics)

    def open(self, data: Data, labelled: bool) -> Source:
        if self.encoder.config.events.enabled:
            raise UserError(f"{self._folder.path} retrieves items, and scores no rows. Use `jagline recommend`.")
        source = open_rows(data, self.encoder.config, every_row=not labelled)
        for column in self.encoder.columns(labelled):
            source.require(column)
        return source

    def load(self) -> "LoadedRun":
        import_torchrec()
        from jagline.trainer.evaluation.predict import LoadedRun
        from jagline.trainer.runtime.distributed import join

        world = join(self.encoder.config.train)
        return LoadedRun(Checkpoint(Path(world.broadcast(self._model_path))), self.encoder, world)

    def evaluate_log(self, data: Data) -> dict[str, Any]:
        """Each user's last event is held out, and the rest is the history."""
        from jagline.trainer.workloads.next_item.inputs import event_inputs, open_logs

        config = self.encoder.config
        unsplit = config.data.replace(valid=[], test=[], split=None, valid_ratio=None)
        config = config.replace(data=unsplit, events=config.events.replace(items=None, valid_users=1 << 62))
        logs, model = open_logs(config, {"train": data}), self.load()
        world = model.engine.world
        with ExitStack() as stack:
            folder = world.broadcast(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="jagline-")))
            if (held_out := event_inputs(logs, config, Path(folder, "rows"), world).valid) is None:
                raise UserError(f"{logs.train.name} has one event per user, so no event has a history.")
            return model.evaluate(held_out)

    def _model_path(self) -> str:
        self._model = self._model or self._folder.best()  # kept, and so held while the other ranks read it
        return str(self._model.path)

    def predict(self, data: Data, keep: Sequence[str] = (), out: Path | None = None) -> pa.Table | None:
        source = self.open(data, labelled=False)
        columns = kept_columns(
            source,
            Tasks(self.encoder.config),
            keep,
            out,
            [self.latest, *(join.path for join in self.encoder.config.data.joins)],
        )
        return self.load().predict(source, columns, out)
