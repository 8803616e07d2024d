"""The callback `mlflow`: a run's settings, curves and results in an MLflow tracking store."""

import json
import logging
import re
import time
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.configs.common.store_path import Location
from jagline.configs.loading import config_values, flatten
from jagline.configs.section import matching
from jagline.trainer.runs.files import write_json
from jagline.trainer.runs.inputs import without_credentials
from jagline.trainer.training.background import BackgroundCalls
from jagline.trainer.training.callbacks import TrainingState
from jagline.trainer.training.logging_callbacks import Curves

log = logging.getLogger("jagline")

FORMAT = 1
_BY_COLUMN = ("features.*", "transforms.*", "embedding.tables.*", "data.contract.*")  # in config.yaml alone
_LONGEST_VALUE = 500
_POINTS_PER_CALL = 1000  # the most that MLflow takes
_SEND_SECONDS = 10
_PATIENCE_SECONDS = 10
_LOCAL_PATIENCE_SECONDS = 120


@cache
def _calls_to(tracking_uri: str | None) -> BackgroundCalls:
    """Returns the process's one queue for this store, so that a search's trials do not each wait for a dead one."""
    return BackgroundCalls("jagline-mlflow")


class MLflow(Curves):
    """Logs a run to MLflow. A resumed job goes on in the same MLflow run.

    MLflow's client retries for minutes, so all calls are made in the background. What fails is sent again later.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str = "jagline",
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        require_extra("mlflow", "The callback mlflow", "mlflow")
        self._uri = tracking_uri
        self._experiment = experiment
        self._name = run_name
        self._tags = dict(tags or {})
        self._calls = _calls_to(tracking_uri)
        self._patience = _PATIENCE_SECONDS
        self._state: TrainingState | None = None  # while the job runs
        self._id = ""
        self._settings: list[Any] = []  # with `_points` and `_artifacts`, what the store has yet to get
        self._points: list[Any] = []
        self._artifacts: list[Location] = []
        self._status = "KILLED"
        self._is_closing = False
        self._error: Exception | None = None  # of the last attempt
        self._warned = False
        self._sent_at = time.monotonic()

    def before_training(self, state: TrainingState) -> None:
        import mlflow

        # A local store cannot be unreachable, and takes a while to create its tables.
        if urlsplit(self._uri or mlflow.get_tracking_uri()).scheme in ("", "file", "sqlite"):
            self._patience = _LOCAL_PATIENCE_SECONDS
        self._state = state
        self._calls.submit(self._send)
        if not self._calls.finish(self._patience):
            self._warn(f"it has not answered within {self._patience} seconds")
        elif self._error and not _is_outage(self._error):
            self._state = None
            raise UserError(f"train.callbacks: cannot log to MLflow: {self._error}")
        super().before_training(state)

    def record(self, step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        self._points += [Metric(_tag(tag), value, int(1000 * time.time()), step) for tag, value in scalars.items()]
        if time.monotonic() - self._sent_at > _SEND_SECONDS:
            self._sent_at = time.monotonic()
            if self._error:
                self._warn(self._error)
            self._calls.submit(self._send)

    def after_training(self, state: TrainingState, metrics: dict[str, Any]) -> None:
        final = flatten({"final": {split: metrics[split] for split in ("valid", "test") if split in metrics}})
        known = {key.replace(".", "/"): value for key, value in final.items() if value is not None}
        self.record(state.progress.step, known)
        self._artifacts = [state.folder / "config.yaml", state.folder / "metrics.json"]
        self._status = "FINISHED"

    def close(self) -> None:
        if self._state is None:
            return
        super().close()
        self._is_closing = True
        self._calls.submit(self._send)
        if not self._calls.finish(self._patience) or self._error:
            log.warning("MLflow lacks some of this run, whose folder has it all: %s", self._error or "no answer")
        self._state = None

    def _warn(self, cause: object) -> None:
        if not self._warned:
            log.warning("Training goes on without MLflow, which gets what it has missed once it answers: %s", cause)
        self._warned = True

    def _send(self) -> None:
        """Brings the store up to date. Runs in the background."""
        if (state := self._state) is None:
            return
        is_last = self._is_closing
        try:
            if not self._id:
                self._open_run(state)
                self._calls.note_progress()
            if self._settings:
                self._client.log_batch(self._id, params=self._settings)
                self._settings = []
            while points := self._points[:_POINTS_PER_CALL]:
                self._client.log_batch(self._id, points)
                del self._points[: len(points)]
                self._calls.note_progress()
            if is_last:
                for path in self._artifacts:
                    self._client.log_text(self._id, path.read_text(encoding="utf-8"), path.name)
                self._client.set_terminated(self._id, self._status)
                self._state = None
            self._error = None
        except Exception as error:
            self._error = error

    def _open_run(self, state: TrainingState) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        note = state.folder / "mlflow.json"
        earlier = json.loads(note.read_text())["run_id"] if note.exists() else None
        if earlier and client.search_runs([experiment], f"attributes.run_id = {earlier!r}"):
            client.update_run(earlier, "RUNNING")
            self._id = earlier
            return
        name = self._name or state.folder.resolve().name
        self._id = client.create_run(experiment, tags=self._tags, run_name=name).info.run_id
        settings = flatten(config_values(without_credentials(state.config)))
        kept = {_tag(key): str(value) for key, value in settings.items() if not matching(_BY_COLUMN, key)}
        self._settings = [Param(key, value[:_LONGEST_VALUE]) for key, value in kept.items()]
        if self._state:  # a job that has ended no longer holds its folder
            write_json(note, {"format": FORMAT, "run_id": self._id})


def _is_outage(error: Exception) -> bool:
    """Whether the server could not be reached, rather than having refused the job's options."""
    from requests import RequestException

    return isinstance(error.__context__, RequestException)


def _tag(name: str) -> str:
    """Returns the name without the characters that MLflow refuses."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
