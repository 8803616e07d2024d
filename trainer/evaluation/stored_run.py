"""A run on disk, about to score rows. Heavy imports wait until the rows have been checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from jagline.batches.features.encoder import Encoder
from jagline.batches.sources.base import Source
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
        self.encoder = Encoder(config, latest.statistics)

    def open(self, data: Data, labelled: bool) -> Source:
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
