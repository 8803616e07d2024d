"""On small data, trains a few candidates as ordinary runs, and picks the one that validates best."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.splits import split
from jagline.batches.schema import presets
from jagline.batches.schema.defaults import is_resolved
from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values
from jagline.configs.publish import PublishConfig
from jagline.configs.run import RunConfig
from jagline.trainer.runs.files import checksum, remove, write_json
from jagline.trainer.runs.folder import FORMAT, RunFolder
from jagline.trainer.runs.inputs import without_credentials
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.metrics.registry import describe
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.training.prepared import Prepared

log = logging.getLogger("jagline")

# With fewer, chance decides which candidate looks best.
_FEWEST_VALIDATION_ROWS = 1000
_FOLDER = ".candidates"

# Trains or resumes a config in a folder, and returns its metrics.
Train = Callable[[RunConfig, RunFolder], dict[str, Any]]


@dataclass
class Search:
    _given: RunConfig
    _prepared: Prepared
    _rows: int

    @staticmethod
    def of(given: RunConfig, prepared: Prepared) -> "Search | None":
        """If the job is to have one. `prepared` is the job as it would run without."""
        asked = given.train.search
        config = prepared.encoder.config
        inputs = prepared.inputs
        if asked is False or prepared.resumed or not (asked or presets.is_untuned(given)):
            return None
        if prepared.warm or prepared.stream or is_resolved(given):
            if asked:
                raise UserError(
                    "train.search needs a new model, trained on files, under a config that no run has resolved. "
                    "Leave the key out."
                )
            return None
        training, held_out = split(inputs.train, config.data)
        rows = DataPlan(training, config.data.window_rows).rows
        window = config.data.window_rows
        if not (asked or presets.is_small(config, rows)):
            return None
        validating = inputs.valid.rows if inputs.valid else DataPlan(held_out, window).rows if held_out else 0
        if asked and not validating:
            raise UserError("train.search needs validation rows. Pass --valid, or raise data.valid_ratio.")
        return Search(given, prepared, rows) if asked or validating >= _FEWEST_VALIDATION_ROWS else None

    def run(self, run: RunFolder, world: World, train: Train) -> RunConfig:
        """Returns the user's config under the best candidate's keys. A search that was stopped goes on where it was."""
        encoder = self._prepared.encoder
        given = self._given
        monitor = Monitor(encoder.config)
        given = given.replace(train=given.train.replace(monitor=encoder.config.train.monitor, search=False))
        given = given.replace(data=given.data.replace(pinned=encoder.config.data.pinned))  # the same rows for all
        tried = list(presets.candidates(encoder.config, self._rows, encoder.statistics.distinct))
        log.info("Trying %d candidates on the validation rows (train.search=false skips this).", len(tried))
        world.broadcast(run.mark)
        results = []
        contents = self._prepared.inputs.digest()
        for preset in tried:
            trial = _as_trial(preset.applied(given, self._given))
            # Another config, or other data, must not meet the candidate that an earlier command left.
            settings = config_values(without_credentials(trial))
            identity = json.dumps([settings, contents["train"], contents["valid"]], sort_keys=True).encode()
            folder = RunFolder(run.path / _FOLDER / f"{preset.name}-{world.all_gather(checksum(identity))[0][-8:]}")
            with quiet():
                results.append(train(trial, folder)["valid"])
            log.info("Candidate %s: validation %s", preset.name, describe(results[-1]))
        best = tried[max(range(len(tried)), key=lambda index: monitor(results[index]))]
        log.info("Chose %s by %s: %s. config.yaml holds its settings.", best.name, monitor.metric.title, best.meaning)
        record = {preset.name: result for preset, result in zip(tried, results, strict=True)}
        summary = {"format": FORMAT, "chosen": best.name, "monitor": monitor.name, "candidates": record}
        world.broadcast(lambda: write_json(run.path / "search.json", summary))
        return best.applied(given, self._given)


def discard_candidates(run: RunFolder) -> None:
    with suppress(OSError):
        remove(run.path / _FOLDER)


def _as_trial(config: RunConfig) -> RunConfig:
    """A candidate sees no test rows, and shows itself to nobody."""
    return config.replace(
        data=config.data.replace(test=[]),
        train=config.train.replace(tensorboard=False, trace_steps=0, callbacks=[], final_pass=False),
        checkpoint=config.checkpoint.replace(keep=1),
        publish=PublishConfig(),
    )


@contextmanager
def quiet() -> Iterator[None]:
    """For what has been said already, or what the chosen run will say."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
