"""Holds a model against the one that is being served, on a sample of the validation examples."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.configs.extensions import own_classes
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.bundles.follower import Follower, entries
from jagline.trainer.bundles.model import LoadedModel, Loading
from jagline.trainer.evaluation.paired import compared_by, difference
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.evaluation.scorer import Scorer
from jagline.trainer.evaluation.skill import Skills, lost_task, skill
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.prepared import Prepared

log = logging.getLogger("jagline")

_READ_ROWS = 1_000_000
# Clearly worse is worse by this much, and beyond chance. The others are shares of the served model's figure.
_AUC_MARGIN = 0.01
_MARGINS = {"logloss": 0.05, "rmse": 0.025, "ndcg@10": 0.1}
_MEANING = ("type", "positive", "threshold", "classes")

# Gives a scorer of these examples, with the new model as it is at that moment.
ScorerOf = Callable[[WindowReader], Scorer]


class QualityGate:
    """All ranks call `rejection_reason`, between stretches of training. The rest of the state is rank 0's."""

    def __init__(self, prepared: Prepared, world: World, validation: Selection, scorer_of: ScorerOf) -> None:
        encoder = prepared.encoder
        self._workload = prepared.workload
        self._config = encoder.config
        self._tasks = Tasks(encoder.config)
        self._world = world
        self._scorer_of = scorer_of
        self.skills: Skills = {}  # of the model that was judged last
        self._served_skills: Skills = {}  # on the validation examples of its own day
        self._served: dict[str, Outcomes] = {}  # by task, for every sampled example
        served = self._served_model() if world.is_rank_zero else None
        wanted = world.broadcast(lambda: [column.name for column in served.columns] if served else [])
        wanted += [*encoder.columns(labelled=True), *encoder.optional_columns(labelled=True)]
        columns = list(dict.fromkeys(filter(None, map(validation.source.find, wanted))))
        sample = MemorySource(sample_rows(validation, columns, self._workload.gate_examples, _READ_ROWS))
        self._reader = scoring_reader(Selection.everything(sample), encoder, world, True, 1 << 28)
        if served:
            self._score_served(served, sample)
        world.barrier()

    def rejection_reason(self) -> str | None:
        """Why the new model must not be published. If there is no reason, it counts as served from now on."""
        scorer = self._scorer_of(self._reader)
        examples = scorer.gathered(scorer.batches({}))

        def judge() -> str | None:
            if not examples.outputs.isfinite().all():
                return "its scores are not finite"
            return self._judge(scorer.scored(examples))

        reason: str | None = self._world.broadcast(judge)
        return reason

    def _judge(self, scored: Scored) -> str | None:
        self.skills = {}
        served_now: Skills = {}
        new_bar: dict[str, Outcomes] = {}
        worse = None
        for index, task in enumerate(self._tasks):
            known = scored.known(index)
            if not known.any():
                continue
            new = scored.task(index)
            self.skills[task.name] = skill(task, new)
            if task.name in self._served:
                served = replace(self._served[task.name].take(known), labels=new.labels)
                served_now[task.name] = skill(task, served)
                weights = np.nan_to_num(np.asarray(scored.weights)[known], nan=1.0)
                worse = worse or _worse(task, replace(served, weights=weights), replace(new, weights=weights))
            # The bar never falls, or many small steps down would all pass.
            if task.name not in served_now or self.skills[task.name][0] >= served_now[task.name][0]:
                new_bar[task.name] = _of_every_example(scored, index)
        if task_name := lost_task(self._served_skills, served_now, kept_share=-0.25):
            return f"the served model ranks {task_name} backwards on these rows, so their labels may be reversed"
        if not worse and (task_name := lost_task(self._served_skills, self.skills)):
            return f"it has under half the skill at {task_name} that the served model had, so the data may be broken"
        if not worse:
            self._served |= new_bar
        return worse

    def _served_model(self) -> LoadedModel | None:
        """The newest in `publish.to`. It may import only those of the user's classes that this job names too."""
        folder = Path(str(self._config.publish.to))

        def load(bundle: Bundle) -> LoadedModel:
            trusted = {*own_classes(bundle.config, scoring=True).values()} <= {*own_classes(self._config).values()}
            if not self._workload.describes(bundle.config):
                raise UserError("It is a model of another kind.")
            return self._workload.model_class()(bundle, Loading(allow_custom_head=trusted))

        if not entries(folder):
            return None
        try:
            return Follower(folder, load).model
        except UserError as error:
            log.warning("New models cannot be compared with the one in %s. %s", folder, error)
            return None

    def _score_served(self, served: LoadedModel, sample: MemorySource) -> None:
        shared = _shared_tasks(self._config, served.encoder.config)
        self._served_skills = {name: served.skills[name] for name in shared if name in served.skills}
        try:
            scorer = self._workload.served_scorer(served, sample, self._config)
            scored = scorer.scored(scorer.joined(scorer.batches({})))
        except UserError as error:
            return log.warning("The served model cannot score the validation rows, so only its past counts. %s", error)
        self._served = {name: _of_every_example(scored, served.tasks.names.index(name)) for name in shared}


def _of_every_example(scored: Scored, index: int) -> Outcomes:
    """The task's scores, also for the examples that have no label for it."""
    return replace(scored, labels=np.zeros_like(scored.labels)).task(index)


def _shared_tasks(new: RunConfig, served: RunConfig) -> list[str]:
    return [
        name
        for name, task in new.tasks.items()
        if name in served.tasks and all(getattr(task, key) == getattr(served.tasks[name], key) for key in _MEANING)
    ]


def _worse(task: Task, served: Outcomes, new: Outcomes) -> str | None:
    """How the new model is clearly worse, if it is."""
    for spec in compared_by(task):
        if spec.key == "auc" and not task.config.soft:
            change = difference(task, served, new, spec)
            if change and change.high < 0 and change.difference < -_AUC_MARGIN:
                return f"its AUC on {task.name} is {-change.difference:.3f} below the served model's"
        elif spec.key in _MARGINS and (change := difference(task, served, new, spec)):
            before = spec.measure(task, served) or 0.0
            at_best = max(spec.kind.goodness(change.low), spec.kind.goodness(change.high))
            if at_best < 0 and abs(change.difference) > _MARGINS[spec.key] * before:
                after = before + change.difference
                return f"its {spec.title} on {task.name} is {after:.4f}, and the served model's {before:.4f}"
    return None
