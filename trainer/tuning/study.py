"""A search with Optuna, whose trials are ordinary runs. The first is the run that `train` would make.

FOLDER/tune.json, study.journal, trials.csv, trials.png
FOLDER/best/         the best trial
FOLDER/trials/007/   each other one; a trial that has lost keeps its config and figures, but no checkpoint
"""

import json
import logging
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from jagline.configs.common.errors import UserError, lacks_space
from jagline.configs.common.store_path import Location, StorePath, copy_file
from jagline.configs.common.versions import check_format
from jagline.configs.loading import load_config
from jagline.configs.run import RunConfig
from jagline.trainer.api import run_prepared, train
from jagline.trainer.runs.files import move, remove, write_json
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import Inputs
from jagline.trainer.runtime.distributed import join
from jagline.trainer.storage.working import working_folder
from jagline.trainer.tasks.monitor import Monitor
from jagline.trainer.training.callbacks import Callback, TrainingState
from jagline.trainer.training.search import quiet
from jagline.trainer.tuning import space as spaces
from jagline.trainer.tuning.results import write_results
from jagline.trainer.workloads.choice import workload_of
from jagline.trainer.workloads.setup import prepare

log = logging.getLogger("jagline")

FORMAT = 1
MARKER = "tune.json"
_TRIAL = "trial.json"
_JOURNAL = "study.journal"
# This file exists while `best` is being moved. A store cannot rename, so a kill may leave half a copy.
_MOVING = ".moving"
_RANDOM_TRIALS = 6
_TRIALS_BEFORE_PRUNING = 4


class _FolderLock:
    """Replaces Optuna's lock file, which would outlive a kill. The lock on the whole folder keeps others out."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None: ...


class _Pruning(Callback):
    """Reports a trial's best metric to Optuna after each validation, and stops the trial if Optuna says so."""

    def __init__(self, trial: optuna.Trial, monitor: Monitor) -> None:
        self._trial = trial
        self._monitor = monitor
        self.best: dict[str, Any] | None = None  # the metrics of the best validation so far

    def after_validation(self, state: TrainingState, metrics: dict[str, Any], best: bool) -> None:
        self.best = (state.progress.best or {})["metrics"]
        self._trial.report(self._monitor(self.best), sum("valid" in point for point in state.progress.history))
        if self._trial.should_prune():
            raise optuna.TrialPruned


class Study:
    """A search in `folder`, new or resumed. The caller must hold the folder's lock."""

    def __init__(
        self, folder: Location, given: RunConfig, in_memory: Mapping[str, Any], space: spaces.Space | None
    ) -> None:
        self._folder = folder
        self._given = given
        self._in_memory = in_memory
        marker = folder / MARKER
        stored: dict[str, Any] = (
            json.loads(marker.read_text()) if marker.exists() else {"format": FORMAT, "space": space}
        )
        check_format(stored["format"], FORMAT, folder)
        if stored["space"] != space:
            raise UserError(f"Cannot resume {folder}, because the search space has changed. Choose another --out.")
        write_json(marker, stored)
        # On a later call this only checks that the config and the rows are the same.
        first = self._run_of(0)
        rows = {"data" if name == "train" else name: frame for name, frame in in_memory.items()}
        if "valid" not in train(given, out=first.path, **rows):
            raise UserError("Tuning needs validation rows. Pass --valid, or raise data.valid_ratio.")
        self._default = first.latest(tensors=False)
        self._monitor = Monitor(self._default.config)
        self._workload = workload_of(self._default.config)
        if space is None:
            self._workload.check_can_tune(self._default.config)
        self._space = space or spaces.default_space(self._default.config, given)
        self._inputs: Inputs | None = None
        self._study = self._open_journal()

    def run(self, trials: int) -> dict[str, Any]:
        """Runs trials until the folder has this many, and returns the result of `tune`."""
        while len(self._finished()) < trials:
            number = len(self._finished())
            # The seed depends on the trial's number, so that a resumed search does not draw its first trials again.
            seed = (self._given.train.seed + number) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
            leader = self._best()
            self._run_trial(self._study.ask(spaces.distributions(self._space)), number)
            self._log_trial(number)
            for loser in {leader, number} - {0, self._best()}:
                self._remove_checkpoints(loser)
        self._promote(self._best())
        result = self._result()
        write_results(self._folder, result)
        return result | {"metrics": RunFolder(self._folder / "best").metrics()}

    def _log_trial(self, number: int) -> None:
        trial = self._result()["trials"][-1]
        figure = "" if trial["value"] is None else f", {self._monitor.name} {trial['value']:.5f}"
        log.info("Trial %d: %s%s%s", number, trial["state"], figure, " (best)" if self._best() == number else "")

    def _remove_checkpoints(self, number: int) -> None:
        run = self._run_of(number)
        if not (run.path / _TRIAL).exists():  # A trial that has been `best` is kept, since the user may rely on it.
            remove(run.checkpoint_folder)
            remove(run.final_pass.path)

    def _open_journal(self) -> optuna.Study:
        path = working_folder(self._folder) / _JOURNAL
        stored = self._folder / _JOURNAL
        if stored != path and stored.exists():
            copy_file(stored, path)
        if path.exists():  # A kill may have cut its last line short.
            with path.open("r+b") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
        lock: Any = _FolderLock()
        study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(path), lock)),
            study_name="jagline",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=2),
            load_if_exists=True,
        )
        if not study.trials:
            study.add_trial(self._default_trial())
        for killed in study.get_trials(states=[TrialState.RUNNING]):
            study.enqueue_trial(killed.params)  # Its run resumes from its last checkpoint.
            study.tell(killed.number, state=TrialState.FAIL)
        return study

    def _default_trial(self) -> FrozenTrial:
        """Returns the finished default run as trial 0, with its learning curve for the pruner."""
        parameters = spaces.parameters_of(self._space, self._default.config)
        distributions = spaces.distributions(self._space)
        values = [self._monitor(point["valid"]) for point in self._default.progress.history if "valid" in point]
        metrics = (self._run_of(0).metrics() or {})["valid"]
        return optuna.trial.create_trial(
            params=parameters,
            distributions={key: distributions[key] for key in parameters},
            value=self._monitor(metrics),
            intermediate_values=dict(enumerate(accumulate(values, max), 1)),
            user_attrs={"trial": 0, "metrics": metrics},
        )

    def _store_journal(self) -> None:
        """Uploads the journal of a search in an object store, since Optuna can only append to a local file."""
        path = working_folder(self._folder) / _JOURNAL
        if path != self._folder / _JOURNAL:
            copy_file(path, self._folder / _JOURNAL)

    def _run_trial(self, trial: optuna.Trial, number: int) -> None:
        pruning = _Pruning(trial, self._monitor)
        state = TrialState.COMPLETE
        value = None
        trial.set_user_attr("trial", number)
        self._store_journal()
        try:
            with quiet():
                metrics = self._train(spaces.settings_of(self._space, trial.params), self._run_of(number), pruning)
            pruning.best = metrics["valid"]
            value = self._monitor(metrics["valid"])
        except optuna.TrialPruned:
            state = TrialState.PRUNED
        except UserError as error:
            # A full disk is not the trial's fault. The trial stays open, so that the same command resumes it.
            if lacks_space(error):
                raise
            log.warning("Trial %d failed. %s", number, error)
            trial.set_user_attr("error", str(error))
            pruning.best = None
            state = TrialState.FAIL
        trial.set_user_attr("metrics", pruning.best)
        self._study.tell(trial, value, state)
        self._store_journal()

    def _train(self, settings: dict[str, Any], run: RunFolder, pruning: Callback) -> dict[str, Any]:
        default = self._default.config
        given = self._given
        profiled = None
        if spaces.needs_profile(self._space) or given.train.warm_start or not self._workload.shares_profile:
            # All trials must see the same version of the rows.
            given = given.replace(data=given.data.replace(pinned=default.data.pinned))
            config = load_config(given, {"train.monitor": default.train.monitor, "train.search": False, **settings})
        else:
            # The locations come from the user's config, since the stored one has lost any credentials.
            data = default.data.replace(train=given.data.train, valid=given.data.valid, joins=given.data.joins)
            config = default.replace(data=data, train=default.train.replace(callbacks=given.train.callbacks))
            config = load_config(config, settings)
            self._inputs = self._inputs or Inputs.open(config, self._in_memory)
            profiled = self._default.statistics, self._inputs
        world = join(config.train)
        with run.locked():
            return run_prepared(prepare(config, self._in_memory, run, world, profiled=profiled), run, world, [pruning])

    def _finished(self) -> list[FrozenTrial]:
        """Returns the trials that have ended, without those that a kill has interrupted."""
        ended = self._study.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL])
        return [trial for trial in ended if trial.state != TrialState.FAIL or "error" in trial.user_attrs]

    def _best(self) -> int:
        return int(self._study.best_trial.user_attrs["trial"])

    def _promoted_trial(self) -> int | None:
        """Returns the number of the trial that is in the folder `best`, if any."""
        path = self._folder / "best" / _TRIAL
        return int(json.loads(path.read_text())["trial"]) if path.exists() else None

    def _run_of(self, number: int) -> RunFolder:
        return RunFolder(self._folder / "best" if number == self._promoted_trial() else self._trial_folder(number))

    def _trial_folder(self, number: int) -> Location:
        return self._folder / "trials" / f"{number:03d}"

    def _promote(self, number: int) -> None:
        """Moves a trial into the folder `best`, and the one that was there back among the others."""
        best = self._folder / "best"
        earlier = self._promoted_trial()
        if earlier == number:
            return
        moving = self._folder / _MOVING
        if earlier is not None:
            with RunFolder(best).locked():
                moving.write_bytes(b"")
                move(best, self._trial_folder(earlier), last=_TRIAL)
        if moving.exists() and isinstance(best, StorePath):
            remove(best)
        if best.exists():
            raise UserError(f"{best} is not a trial of this search, so it stays as it is. Move it away.")
        write_json(self._trial_folder(number) / _TRIAL, {"format": FORMAT, "trial": number})
        moving.write_bytes(b"")
        move(self._trial_folder(number), best, last=_TRIAL)
        moving.unlink()

    def _result(self) -> dict[str, Any]:
        trials = []
        kind = self._monitor.metric.kind
        for trial in self._finished():
            metrics = trial.user_attrs["metrics"]
            state = trial.state.name.lower().replace("fail", "failed")
            value = metrics and self._monitor(metrics) * (1 if kind.higher_is_better else -1)
            settings = spaces.settings_of(self._space, trial.params)
            trials.append(
                {
                    "trial": trial.user_attrs["trial"],
                    "state": state,
                    "value": value,
                    "settings": settings,
                    "valid": metrics,
                }
            )
        return {
            "monitor": self._monitor.name,
            "higher_is_better": bool(kind.higher_is_better),
            "space": self._space,
            "best": self._best(),
            "trials": trials,
        }
