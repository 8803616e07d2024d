"""The callback `mlflow`: a run's settings, curves and results in an MLflow tracking store."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.configs.loading import config_values, flatten
from jagline.configs.section import matching
from jagline.trainer.runs.files import write_json
from jagline.trainer.runs.inputs import without_credentials
from jagline.trainer.training.callbacks import TrainingState
from jagline.trainer.training.logging_callbacks import Curves

log = logging.getLogger("jagline")

FORMAT = 1
_BY_COLUMN = ("features.*", "transforms.*", "embedding.tables.*", "data.contract.*")  # in config.yaml alone
_LONGEST_VALUE = 500
_FLUSH_SECONDS = 10


class MLflow(Curves):
    """A resumed job goes on in the same MLflow run. Once training is under way, a store that fails does not end it."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str = "jagline",
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        require_extra("mlflow", "The callback mlflow", "mlflow")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._uri, self._experiment, self._name, self._tags = tracking_uri, experiment, run_name, dict(tags or {})
        self._id, self._status, self._warned = "", "KILLED", False
        self._points: list[Any] = []
        self._flushed_at = time.monotonic()

    def before_training(self, state: TrainingState) -> None:
        from mlflow import MlflowClient, MlflowException
        from mlflow.entities import Param

        try:
            self._client = client = MlflowClient(self._uri)
            found = client.get_experiment_by_name(self._experiment)
            experiment = found.experiment_id if found else client.create_experiment(self._experiment)
            note = state.folder / "mlflow.json"
            earlier = json.loads(note.read_text())["run_id"] if note.exists() else None
            if earlier and client.search_runs([experiment], f"attributes.run_id = {earlier!r}"):
                client.update_run(earlier, "RUNNING")
                self._id = earlier
            else:
                name = self._name or state.folder.resolve().name
                self._id = client.create_run(experiment, tags=self._tags, run_name=name).info.run_id
                write_json(note, {"format": FORMAT, "run_id": self._id})
                settings = flatten(config_values(without_credentials(state.config)))
                kept = {_tag(key): str(value) for key, value in settings.items() if not matching(_BY_COLUMN, key)}
                client.log_batch(self._id, params=[Param(key, value[:_LONGEST_VALUE]) for key, value in kept.items()])
        except (MlflowException, OSError) as error:
            raise UserError(f"train.callbacks: cannot log to MLflow: {error}") from None
        super().before_training(state)

    def record(self, step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        self._points += [Metric(_tag(tag), value, int(1000 * time.time()), step) for tag, value in scalars.items()]
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self._flush()

    def after_training(self, state: TrainingState, metrics: dict[str, Any]) -> None:
        final = flatten({"final": {split: metrics[split] for split in ("valid", "test") if split in metrics}})
        self.record(state.progress.step, {key.replace(".", "/"): own for key, own in final.items() if own is not None})
        for name in ("config.yaml", "metrics.json"):
            self._send(self._client.log_artifact, str(state.folder / name))
        self._status = "FINISHED"

    def close(self) -> None:
        if self._id:
            super().close()
            self._flush()
            self._send(self._client.set_terminated, self._status)

    def _flush(self) -> None:
        points, self._points = self._points, []
        self._send(self._client.log_batch, points)
        self._flushed_at = time.monotonic()

    def _send(self, call: Callable[..., Any], content: Any) -> None:
        try:
            call(self._id, content)
        except Exception as error:
            if not self._warned:
                log.warning("MLflow will lack some of this run: %s", error)
            self._warned = True


def _tag(name: str) -> str:
    """MLflow takes few characters in a name."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
