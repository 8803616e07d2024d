"""Lets a model that has been chosen and measured learn from its held-out examples too.

The pass is a small run of its own inside the run's folder, with its own plan, checkpoints and receipts. So it resumes
like any run, and the run above it can still be trained further from where it stopped.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.splits import Selection
from jagline.configs.run import TrainConfig
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.evaluation.evaluator import recentre
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.runs.checkpoint import CheckpointWriter
from jagline.trainer.runs.files import remove
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.callbacks import TrainingState
from jagline.trainer.training.feeds import FileFeed
from jagline.trainer.training.logging_callbacks import Console
from jagline.trainer.training.loop import Loop
from jagline.trainer.training.planning import training_plan
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.schedules import lr_multiplier
from jagline.trainer.training.warm_start import load_parent

log = logging.getLogger("jagline")


def chosen_checkpoint(progress: Progress, run: RunFolder, world: World) -> Checkpoint:
    """Returns an ended run's best checkpoint or, if it had no validation, its last. All ranks call it."""
    name = progress.best["checkpoint"] if progress.best else world.broadcast(lambda: run.checkpoints()[0].path.name)
    return Checkpoint(run.checkpoint_folder / name)


class FinalPass:
    """All ranks make one and call `run`. `rows` are the held-out examples, as training reads them."""

    def __init__(
        self,
        main: Prepared,
        run: RunFolder,
        world: World,
        rows: Selection,
        steps_per_epoch: int,
        statistics: Callable[[], Statistics],
    ) -> None:
        """Rank 0 calls `statistics` for the final model's encoders, unless the pass resumes."""
        self._world = world
        self._rows = rows
        self.folder = run.final_pass
        self._chosen = chosen_checkpoint(main.progress, run, world)
        found = world.broadcast(self._checkpoint_to_resume)
        resumed = self.folder.checkpoint_named(found) if found else None
        stored = b""
        if world.is_rank_zero:
            stored = (resumed.statistics if resumed else statistics()).to_bytes()
        stored = world.broadcast_bytes(stored)
        config = main.encoder.config
        self._plan = training_plan(rows, config)
        if main.resumed:
            main.inputs.name_as_before(self._plan, main.resumed.job)
        progress = resumed.progress if resumed else self._first_progress(main, steps_per_epoch)
        self._train = self._settings(config.train, max(progress.parent["epochs"], 1))
        averaging = config.train.replace(average_steps=self._train.average_steps)
        encoder: Encoder = main.workload.encoder(config.replace(train=averaging), Statistics.from_bytes(stored))
        constants = main.constants | {"encoders.safetensors": stored}
        self.prepared = replace(main, encoder=encoder, progress=progress, resumed=resumed, constants=constants)
        self.engine = main.workload.engine(encoder, world)

    def run(self) -> dict[str, Any]:
        """Trains the pass, and returns its figures for `metrics.json`."""
        prepared = self.prepared
        progress = prepared.progress
        world = self._world
        takes_steps = progress.parent["epochs"] > 0
        learner = "the best model now learns" if takes_steps else "the counts and label rates now learn"
        held_out = f"{self._plan.rows:,} held-out {prepared.workload.examples_name}"
        log.info("Final pass: %s from the %s too.", learner, held_out)
        if prepared.resumed:
            self.engine.load(StoredTables(prepared.resumed.rank_folders))
        else:
            load_parent(self.engine, prepared.workload, self._chosen, calibration=True)
        world.broadcast(lambda: prepared.write_folder(self.folder, self._plan))
        writer = prepared.checkpoint_writer(self.folder, world)
        if takes_steps:
            self._take_steps(writer)
        elif not prepared.resumed:
            writer.save(self.engine.tables.pieces(), self.engine.dense_state(), progress, receipts=[], wait=True)
        return {"rows": self._plan.rows, "epochs": progress.epoch, "steps": progress.step}

    def _take_steps(self, writer: CheckpointWriter) -> None:
        prepared = self.prepared
        progress = prepared.progress
        world = self._world
        config = prepared.encoder.config
        cache = config.data.cache if progress.parent["epochs"] > 1 else 0
        reader = WindowReader(
            self._plan, prepared.encoder, labelled=True, training=True, cache_bytes=cache, workers=world.cores
        )
        feed = FileFeed(reader, world)
        state = TrainingState(
            config.replace(train=self._train), self.folder.path, progress, self.engine, feed.steps_per_epoch
        )
        console = Console()
        console.before_training(state)
        try:
            Loop(state, self.engine, feed, None, writer, [console] if world.is_rank_zero else [], self._recentre).run()
        finally:
            console.close()

    def _checkpoint_to_resume(self) -> str | None:
        """Returns the name of the checkpoint to resume. It deletes a pass that began from an older best model."""
        if resumed := self.folder.following(self._chosen):
            return self.folder.name_of(resumed)
        if self.folder.exists:
            remove(self.folder.path)
        return None

    def _first_progress(self, main: Prepared, steps_per_epoch: int) -> Progress:
        """Returns the progress of a new pass, which has as many epochs as the best model had, up to a limit."""
        config = main.encoder.config
        chosen = self._chosen.progress
        planned = min(filter(None, [steps_per_epoch * config.train.epochs, config.train.max_steps]))
        epochs_to_best = math.ceil(chosen.step / steps_per_epoch) or config.train.epochs
        epochs = min(epochs_to_best, main.workload.most_final_epochs(config))
        if any(table.reinitialize for table in main.encoder.layout.tables.values()):
            epochs = 1
        if config.train.final_pass == "tallies":
            epochs = 0
        return Progress(
            earlier_steps=chosen.earlier_steps + chosen.step,
            best=main.progress.best,
            parent={"checkpoint": self._chosen.path.name, "epochs": epochs},
            plateau_rate=lr_multiplier(config.train.replace(warmup_steps=0), chosen, planned),
        )

    def _settings(self, train: TrainConfig, epochs: int) -> TrainConfig:
        """Returns the pass's `train` section. Its learning rate decays, since no validation will pick the best step."""
        steps = epochs * math.ceil(self._plan.rows / (train.batch_size or 1))
        average_steps = min(train.average_steps or 0, steps // 2)  # a longer average would hardly move
        return train.replace(
            epochs=epochs,
            max_steps=None,
            patience=None,
            eval_every_epochs=epochs,
            warmup_steps=0,
            decay="linear",
            decay_to=0.1,
            average_steps=average_steps if average_steps >= 4 else 0,
        )

    def _recentre(self) -> None:
        prepared = self.prepared
        if prepared.encoder.config.train.calibrate:
            reader = scoring_reader(self._rows, prepared.encoder, self._world, labelled=True)
            recentre(prepared.workload.engine_scorer(self.engine, reader))
