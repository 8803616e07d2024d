"""Holds a model against the one that is being served, on a sample of the validation rows."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.planning.splits import Selection
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.configs.extensions import own_classes
from jagline.configs.loading import load_config
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.bundles.follower import Follower, entries
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.delong import Difference, auc_difference
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.evaluation.scoring import score_rows, scoring_reader
from jagline.trainer.evaluation.skill import Skills, lost_task, skill
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.serving.scoring.recommender import load_model
from jagline.trainer.tasks.base import Task

log = logging.getLogger("jagline")

_SAMPLED_ROWS, _READ_ROWS = 50_000, 1_000_000
# Clearly worse is worse by this much, and beyond chance.
_AUC_MARGIN, _LOSS_MARGIN = 0.01, 0.05
_MEANING = ("type", "positive", "threshold", "classes")

Scores = dict[str, np.ndarray]  # by task, [rows, width]


class QualityGate:
    """All ranks call `objection`, between stretches of training. The rest of the state is rank 0's."""

    def __init__(self, engine: Engine, validation: Selection, folder: Path) -> None:
        self._engine, self._world, self._tasks = engine, engine.world, engine.dense.tasks
        self.skills: Skills = {}  # of the model that was judged last
        self._served_skills: Skills = {}  # on the validation rows of its own day
        self._served: Scores = {}
        served = served_model(folder, engine.config) if self._world.is_rank_zero else None
        source, encoder = validation.source, engine.encoder
        wanted = self._world.broadcast(lambda: [column.name for column in served.columns] if served else [])
        wanted += [*encoder.columns(labelled=True), *encoder.optional_columns(labelled=True)]
        columns = list(dict.fromkeys(filter(None, map(source.find, wanted))))
        rows = sample_rows(validation, columns, _SAMPLED_ROWS, _READ_ROWS)
        self._reader = scoring_reader(Selection.everything(MemorySource(rows)), encoder, self._world, True, 1 << 28)
        if served:
            shared = self._shared_tasks(served)
            self._served_skills = {name: own for name, own in served.skills.items() if name in shared}
            self._score_served(served, rows)
        self._world.barrier()

    def objection(self) -> str | None:
        """Why the engine's model must not be published. If there is no reason, it counts as served from now on."""
        parts = [torch.zeros(0, self._tasks.width + len(self._tasks) + 1, dtype=torch.float64)]
        for batch, outputs in score_rows(self._engine, self._reader, {}):
            columns = outputs, batch.labels[: len(outputs)], batch.weights[: len(outputs), None]
            parts.append(torch.cat([column.cpu().double() for column in columns], 1))
        gathered = self._world.gather(torch.cat(parts))
        reason: str | None = self._world.broadcast(lambda: self._judge(torch.cat(gathered)))
        return reason

    def _judge(self, rows: torch.Tensor) -> str | None:
        outputs, labels, weights = rows.split([self._tasks.width, len(self._tasks), 1], 1)
        if not np.isfinite(scores := self._tasks.scores(outputs)).all():
            return "its scores are not finite"
        self.skills, served_now, worse, better = {}, Skills(), None, Scores()
        for task, span, own in zip(self._tasks, self._tasks.spans, labels.numpy().T, strict=True):
            if not (known := ~np.isnan(own)).any():
                continue
            self.skills[task.name] = skill(task, own[known], scores[known, span])
            if (served := self._served.get(task.name)) is not None:
                served_now[task.name] = skill(task, own[known], served[known])
                weighing = np.nan_to_num(weights.numpy()[known, 0], nan=1.0)
                worse = worse or _worse(task, own[known], weighing, served[known], scores[known, span])
            # The bar never falls, or many small steps down would all pass.
            if served is None or self.skills[task.name][0] >= served_now[task.name][0]:
                better[task.name] = scores[:, span]
        if task_name := lost_task(self._served_skills, served_now, kept_share=-0.25):
            return f"the served model ranks {task_name} backwards on these rows, so their labels may be reversed"
        if not worse and (task_name := lost_task(self._served_skills, self.skills)):
            return f"it has under half the skill at {task_name} that the served model had, so the labels may be broken"
        if not worse:
            self._served |= better
        return worse

    def _shared_tasks(self, served: Predictor) -> set[str]:
        ours, theirs = self._engine.config.tasks, served.encoder.config.tasks
        names = ours.keys() & theirs.keys()
        return {
            name for name in names if all(getattr(ours[name], key) == getattr(theirs[name], key) for key in _MEANING)
        }

    def _score_served(self, served: Predictor, rows: pa.Table) -> None:
        try:
            scores = served.score(served.read(rows))
        except UserError as error:
            return log.warning("The served model cannot score the validation rows, so only its past counts. %s", error)
        spans = dict(zip(served.dense.tasks.names, served.dense.tasks.spans, strict=True))
        self._served = {name: scores[:, spans[name]] for name in self._shared_tasks(served)}


def served_model(folder: Path, config: RunConfig) -> Predictor | None:
    """The newest one in `folder`. It may import only those of the user's classes that `config` names too."""

    def load(bundle: Bundle) -> Predictor:
        theirs = own_classes(load_config(bundle.manifest["config"]), scoring=True).values()
        return load_model(bundle, allow_custom_head={*theirs} <= {*own_classes(config).values()})

    if not entries(folder):
        return None
    try:
        return Follower(folder, load).predictor
    except UserError as error:
        log.warning("New models cannot be compared with the one in %s. %s", folder, error)
        return None


def _worse(task: Task, labels: np.ndarray, weights: np.ndarray, served: np.ndarray, new: np.ndarray) -> str | None:
    if task.score_kind == "probability" and not task.config.soft:
        change = auc_difference(labels > 0, served[:, 0], new[:, 0])
        if change and change.high < 0 and change.difference < -_AUC_MARGIN:
            return f"its AUC on {task.name} is {-change.difference:.3f} below the served model's"
    before, after = (weights * _losses(task, labels, scores) for scores in (served, new))
    if len(labels) > 1:
        rise = Difference.of(float((after - before).mean()), float((after - before).std(ddof=1) / len(labels) ** 0.5))
        if rise.low > 0 and rise.difference > _LOSS_MARGIN * before.mean():
            title = "squared error" if task.score_kind == "amount" else "log loss"
            return f"its {title} on {task.name} is {after.mean():.4g}, and the served model's {before.mean():.4g}"
    return None


def _losses(task: Task, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    if task.score_kind == "amount":
        return np.square(scores[:, 0] - labels)
    scores = scores.clip(1e-7, 1 - 1e-7)
    if task.score_kind == "classes":
        return -np.log(scores[np.arange(len(labels)), labels.astype(np.int64)])
    return -labels * np.log(scores[:, 0]) - (1 - labels) * np.log1p(-scores[:, 0])
