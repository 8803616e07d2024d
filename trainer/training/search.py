"""On small data, trains a few candidates one after another, and makes the one that validates best the run itself."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from jagline.batches.loading.windows import MicroshardCache
from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import split
from jagline.batches.schema import presets
from jagline.batches.schema.defaults import is_resolved
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import relative_name
from jagline.configs.loading import config_values
from jagline.configs.publish import PublishConfig
from jagline.configs.run import RunConfig
from jagline.trainer.runs.files import checksum, move, remove, write_file, write_json
from jagline.trainer.runs.folder import FORMAT, MANIFEST, RunFolder
from jagline.trainer.runs.inputs import without_credentials
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.environment import import_torchrec
from jagline.trainer.tasks.metrics.registry import describe
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.training.early_stopping import StopIfBehind
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.progress_bars import titled_bars

log = logging.getLogger("jagline")

# With fewer, chance decides which candidate looks best.
_FEWEST_VALIDATION_ROWS = 1000
_FOLDER = ".candidates"

# Prepares the user's job in a folder: under the given config, or as it was left if the folder has a checkpoint.
Prepare = Callable[[RunFolder, RunConfig], Prepared]


@dataclass
class Candidate:
    """A preset that has been trained, to its end or until it fell behind."""

    preset: presets.Preset
    config: RunConfig  # the user's config with the preset's keys
    folder: RunFolder
    progress: Progress

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of its best validation."""
        assert self.progress.best is not None
        return dict(self.progress.best["metrics"])


@dataclass
class Search:
    _given: RunConfig
    _prepared: Prepared
    _rows: int
    _caches: dict[str, MicroshardCache] = field(default_factory=dict)

    @staticmethod
    def of(given: RunConfig, prepared: Prepared) -> "Search | None":
        """Returns the job's search, if it is to have one. `prepared` is the job as it would run without."""
        requested = given.train.search
        config = prepared.encoder.config
        inputs = prepared.inputs
        if requested is False or prepared.resumed or not (requested or presets.is_untuned(given)):
            return None
        if prepared.warm or prepared.stream or is_resolved(given):
            if requested:
                raise UserError(
                    "train.search needs a new model, trained on files, under a config that no run has resolved. "
                    "Leave the key out."
                )
            return None
        training, held_out = split(inputs.train, config.data)
        rows = DataPlan(training, config.data.window_rows).rows
        if not (requested or presets.is_small(config, rows)):
            return None
        if inputs.valid:
            validation_rows = inputs.valid.rows
        else:
            validation_rows = DataPlan(held_out, config.data.window_rows).rows if held_out else 0
        if requested and not validation_rows:
            raise UserError("train.search needs validation rows. Pass --valid, or raise data.valid_ratio.")
        return Search(given, prepared, rows) if requested or validation_rows >= _FEWEST_VALIDATION_ROWS else None

    def run(self, run: RunFolder, world: World, prepare: Prepare, has_callbacks: bool) -> Prepared:
        """Trains the candidates, and returns the job that goes on in `run`. A stopped search goes on where it was.

        That job takes over the winner's checkpoints, and has no step left to train. But callbacks and the profiler
        have seen no candidate's steps, so for their sake the winner is trained again.
        """
        winner = self._find_winner(run, world, prepare)
        train = self._given.train
        keeps_training = not (has_callbacks or train.callbacks or train.trace_steps)
        self._caches.clear()
        if keeps_training:
            world.broadcast(lambda: _move_training(winner.folder, run))
        with quiet():
            prepared = prepare(run, winner.config)
        return replace(prepared, findings=self._prepared.findings, won_search=keeps_training)

    def _find_winner(self, run: RunFolder, world: World, prepare: Prepare) -> Candidate:
        encoder = self._prepared.encoder
        monitor = Monitor(encoder.config)
        to_try = presets.candidates(encoder.config, self._given, self._rows, encoder.statistics.distinct)
        log.info("Trying %d candidates on the validation rows (train.search=false skips this).", len(to_try))
        world.broadcast(run.mark)
        trained: list[Candidate] = []
        for preset in to_try:
            to_beat = max((monitor(candidate.metrics) for candidate in trained), default=None)
            candidate = self._train(preset, run, world, prepare, to_beat)
            trained.append(candidate)
            steps = f"{candidate.progress.step:,}"
            log.info("Candidate `%s`, %s steps: validation %s", preset.name, steps, describe(candidate.metrics))
        winner = max(trained, key=lambda candidate: monitor(candidate.metrics))
        log.info(
            "Chose `%s` by %s: %s. config.yaml holds its settings.",
            winner.preset.name,
            monitor.metric.title,
            winner.preset.meaning,
        )
        summary = {
            "format": FORMAT,
            "chosen": winner.preset.name,
            "monitor": monitor.name,
            "candidates": {candidate.preset.name: candidate.metrics for candidate in trained},
            "steps": {candidate.preset.name: candidate.progress.step for candidate in trained},
        }
        world.broadcast(lambda: write_json(run.path / "search.json", summary))
        return winner

    def _train(
        self, preset: presets.Preset, run: RunFolder, world: World, prepare: Prepare, to_beat: float | None
    ) -> Candidate:
        """Trains one candidate. Its checkpoints hold the whole config, so that they can become the run's."""
        import_torchrec()
        from jagline.trainer.training.trainer import Trainer

        config = self._config_of(preset)
        folder = self._folder_of(preset, config, run, world)
        with titled_bars(f"Candidate {preset.name}"), quiet():
            prepared = prepare(folder, config)
            encoder = prepared.workload.encoder(_without_outputs(prepared.encoder.config), prepared.encoder.statistics)
            inputs = replace(prepared.inputs, test=None)
            caches = None if preset.changes_encoding else self._caches
            prepared = replace(prepared, encoder=encoder, inputs=inputs, shared_caches=caches)
            if not prepared.progress.finished(encoder.config.train):
                callbacks = [] if to_beat is None else [StopIfBehind(to_beat, Monitor(encoder.config))]
                Trainer(prepared, folder, world, callbacks).run_steps()
        return Candidate(preset, config, folder, prepared.progress)

    def _config_of(self, preset: presets.Preset) -> RunConfig:
        """Returns the user's config with the preset's keys. All candidates share a monitor and a snapshot of rows."""
        given = self._given
        resolved = self._prepared.encoder.config
        shared = given.replace(
            train=given.train.replace(monitor=resolved.train.monitor, search=False),
            data=given.data.replace(pinned=resolved.data.pinned),
        )
        return preset.applied(shared, given)

    def _folder_of(self, preset: presets.Preset, config: RunConfig, run: RunFolder, world: World) -> RunFolder:
        """Names a candidate's folder by its config and data, so that another command's leftovers are not resumed."""
        contents = self._prepared.inputs.digest()
        settings = config_values(without_credentials(_without_outputs(config)))
        identity = json.dumps([settings, contents["train"], contents["valid"]], sort_keys=True).encode()
        digest = world.all_gather(checksum(identity))[0]
        return RunFolder(run.path / _FOLDER / f"{preset.name}-{digest[-8:]}")


def discard_candidates(run: RunFolder) -> None:
    with suppress(OSError):
        remove(run.path / _FOLDER)


def _without_outputs(config: RunConfig) -> RunConfig:
    """Returns the config without what only the winner does: testing, publishing, tracing and calling back."""
    return config.replace(
        data=config.data.replace(test=[]),
        train=config.train.replace(trace_steps=0, callbacks=[]),
        publish=PublishConfig(),
    )


def _move_training(candidate: RunFolder, run: RunFolder) -> None:
    """Makes a candidate's checkpoints the run's.

    They go last and oldest first. So if the job is killed in between, the run resumes from a whole earlier state.
    """
    companions = [candidate.path / "plan.json", candidate.path / "config.yaml"]
    companions += [*candidate.receipt_folder.glob("*.jsonl"), *(candidate.path / "tensorboard").glob("*")]
    for file in companions:
        write_file(run.path / str(relative_name(file, candidate.path)), file.read_bytes())
    run.checkpoint_folder.mkdir(exist_ok=True)
    for checkpoint in reversed(candidate.checkpoints()):
        move(checkpoint.path, run.checkpoint_folder / checkpoint.path.name, last=MANIFEST)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides log messages that have been shown already, or that the chosen run will show."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
