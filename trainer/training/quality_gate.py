"""Compares a model with the one that is being served, on a sample of the validation examples.

Where both can be scored on examples that neither has seen, a paired test decides. Otherwise each model's skill on its
own validation examples is compared.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.configs.extensions import own_classes
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.bundles.model import LoadedModel, Loading
from jagline.trainer.evaluation.paired import compared_by, difference
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.evaluation.scored import Scored
from jagline.trainer.evaluation.scorer import Scorer
from jagline.trainer.evaluation.skill import Skills, broken_task, change, has_skill, lost_task, skill
from jagline.trainer.runtime.distributed import World
from jagline.trainer.storage.locations import location
from jagline.trainer.tasks.base import Task
from jagline.trainer.tasks.metrics.base import Outcomes
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.served import guarded_base, same_meaning
from jagline.trainer.training.streams.base import serialized

log = logging.getLogger("jagline")

_READ_ROWS = 1_000_000
_CACHE_BYTES = 1 << 28
# A model is clearly worse if it is worse beyond chance, and by a margin. That of the AUC is absolute, and the others
# are shares of the served model's figure.
_AUC_MARGIN = 0.01
_MARGINS = {"logloss": 0.05, "rmse": 0.025, "ndcg@10": 0.1}
_NEAR_PERFECT_SKILL = 0.9
_GAIN_OVER_POPULARITY = "beyond popularity"  # among the skills: the gain in NDCG over the impersonal model

# Gives a scorer of these examples, with the new model as it is at that moment.
ScorerOf = Callable[[WindowReader], Scorer]


class QualityGate:
    """Decides whether a model may be published.

    All ranks call the public methods, between stretches of training. Only rank 0 keeps the state.
    """

    def __init__(self, prepared: Prepared, world: World, scorer_of: ScorerOf) -> None:
        self._prepared = prepared
        self._workload = prepared.workload
        self._config = prepared.encoder.config
        self._tasks = Tasks(self._config)
        self._world = world
        self._scorer_of = scorer_of
        self.skills: Skills = {}  # the skills of the model that was judged last
        self._follower: Follower[LoadedModel] | None = None
        self._served_skills: Skills = {}  # the served model's, on its own validation examples
        self._served: dict[str, Outcomes] = {}  # by task, for every sampled example
        self._unseen = True  # whether the served model is known not to have trained on the sample
        self._equally_hard = True  # whether the sample is as hard as the served model's own validation examples
        self._new_leak: str | None = None
        self._impersonal: Outcomes | None = None
        self._served_gain: list[float] | None = None  # the served model's own gain over the impersonal one

    def take_examples(self, validation: Selection | None, arriving: bool = False) -> None:
        """Samples the examples to judge on, and has the served model score them. Only rank 0 needs `validation`.

        Examples that are `arriving` on a stream are new to any model. More will come, so the served one stays loaded.
        """
        content = serialized(self._sample(validation)) if validation and self._world.is_rank_zero else b""
        sample = MemorySource(pa.ipc.open_stream(self._world.broadcast_bytes(content)).read_all())
        self._reader = scoring_reader(
            Selection.everything(sample), self._prepared.encoder, self._world, labelled=True, cache_bytes=_CACHE_BYTES
        )
        if self._follower:
            self._score_served(self._follower.model, sample)
        if self._world.is_rank_zero and (
            impersonal_scorer := self._workload.impersonal_scorer(self._prepared.encoder, sample)
        ):
            self._impersonal = impersonal_scorer.scored(impersonal_scorer.joined(impersonal_scorer.batches({}))).task(0)
        if arriving:
            self._unseen = True
        else:
            self._follower = None
        self._world.barrier()

    def _sample(self, validation: Selection) -> pa.Table:
        encoder = self._prepared.encoder
        wanted = [*encoder.columns(labelled=True), *encoder.optional_columns(labelled=True)]
        self._served = {}
        if base := guarded_base(self._config):
            validation, self._unseen, self._equally_hard = self._workload.common_ground(
                self._prepared, base, validation
            )
            self._follow_served()
            skills = self._follower.model.skills if self._follower else base.manifest.get("skills", {})
            self._served_skills = {name: skills[name] for name in self._config.tasks if name in skills}
            self._served_gain = skills.get(_GAIN_OVER_POPULARITY)
            self._new_leak = _new_leak(self._prepared.findings.leaks, base, self._served_skills)
            wanted += [column["name"] for column in base.manifest["columns"]]
        columns = list(dict.fromkeys(filter(None, map(validation.source.find, wanted))))
        return sample_rows(validation, columns, self._workload.gate_examples, _READ_ROWS)

    def rejection_reason(self) -> str | None:
        """Returns why the new model must not be published. If there is no reason, it counts as served from now on."""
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
        next_to_beat: dict[str, Outcomes] = {}
        worse = None
        unproven = None
        for index, task in enumerate(self._tasks):
            known = scored.known(index)
            if not known.any():
                continue
            new = scored.task(index)
            self.skills[task.name] = skill(task, new)
            paired = None
            if task.name in self._served:
                served = replace(self._served[task.name].take(known), labels=new.labels)
                served_now[task.name] = skill(task, served)
                weights = np.nan_to_num(np.asarray(scored.weights)[known], nan=1.0)
                paired = _worse(task, replace(served, weights=weights), replace(new, weights=weights))
            fair = self._is_fair(task.name, served_now)
            if fair:
                worse = worse or paired
            elif paired or task.name not in served_now:
                unproven = unproven or self._below_served_record(task.name, served_now)
            # The scores to beat never get worse, or many small steps down would all pass.
            if not fair or self.skills[task.name][0] >= served_now[task.name][0]:
                next_to_beat[task.name] = _of_every_example(scored, index)
        if task_name := lost_task(self._served_skills, served_now, kept_share=-0.25):
            return f"the served model ranks {task_name} backwards on these rows, so their labels may be reversed"
        collapsed = self._collapsed(scored)
        if reason := self._new_leak or worse or self._broken() or collapsed or unproven:
            return reason
        self._served |= next_to_beat
        self._unseen = True
        return None

    def _is_fair(self, task: str, served_now: Skills) -> bool:
        """Whether the two models can be compared on these examples.

        A served model that may have seen them is taken not to have, if it does no better here than it did on its own.
        """
        if task not in served_now or self._unseen:
            return task in served_now
        past = self._served_skills.get(task)
        return self._equally_hard and past is not None and served_now[task][0] <= past[0]

    def _broken(self) -> str | None:
        """Returns a reason if the new model has lost most of the skill that the served one had."""
        task = broken_task(self._served_skills, self.skills)
        # A skill that a random split has flattered is no bar for an honest one.
        if task is None or (not self._equally_hard and has_skill(self.skills[task])):
            return None
        return f"it has under half the skill at {task} that the served model had, so the data may be broken"

    def _collapsed(self, scored: Scored) -> str | None:
        """Returns a reason if a recommender no longer beats popularity.

        A log whose items are shuffled still teaches popularity, and on that log no other model does better.
        """
        task = self._tasks[0]
        if self._impersonal is None or not (gain := difference(task, self._impersonal, scored.task(0))):
            return None
        now = self.skills[_GAIN_OVER_POPULARITY] = [gain.difference, gain.error]
        if self._served_gain is not None:
            fell = has_skill(self._served_gain) and change(self._served_gain, now) < -2
        else:  # an earlier release recorded no gain
            past = self._served_skills.get(task.name)
            fell = past is not None and change(past, self.skills[task.name]) < -2
        if fell and not has_skill(now):
            return "it does no better than recommending the popular items, so the log may be broken"
        return None

    def _below_served_record(self, task: str, served_now: Skills) -> str | None:
        """Returns a reason if the new model's skill is clearly below what the served one had on its own examples."""
        now = self.skills[task]
        if (past := self._served_skills.get(task)) is None or not self._equally_hard:
            blind = task in served_now and has_skill(served_now[task]) and not has_skill(now)
            return f"it shows no skill at {task}, and the served model does" if blind else None
        if change(past, now) < -2 and past[0] - now[0] > 2 * _AUC_MARGIN:
            return f"its skill at {task} is {now[0]:.3f}, and the served model had {past[0]:.3f} on its own day"
        return None

    def _follow_served(self) -> None:
        """Loads the newest model in `publish.to`. It may import only custom classes that this job names too."""
        folder = location(str(self._config.publish.to))

        def load(bundle: Bundle) -> LoadedModel:
            trusted = {*own_classes(bundle.config, scoring=True).values()} <= {*own_classes(self._config).values()}
            return self._workload.model_class()(bundle, Loading(allow_custom_head=trusted))

        if self._follower:
            return self._follower.poll()
        try:
            self._follower = Follower(folder, load)
        except UserError as error:
            log.warning("The model in %s cannot be loaded, so only its past counts. %s", folder, error)

    def _score_served(self, served: LoadedModel, sample: MemorySource) -> None:
        shared = _shared_tasks(self._config, served.encoder.config)
        try:
            scorer = self._workload.served_scorer(served, sample, self._config)
            scored = scorer.scored(scorer.joined(scorer.batches({})))
        except UserError as error:
            return log.warning("The served model cannot score the validation rows, so only its past counts. %s", error)
        self._served = {name: _of_every_example(scored, served.tasks.names.index(name)) for name in shared}


def _of_every_example(scored: Scored, index: int) -> Outcomes:
    """Returns the task's scores, including those of the examples that have no label for it."""
    return replace(scored, labels=np.zeros_like(scored.labels)).task(index)


def _shared_tasks(new: RunConfig, served: RunConfig) -> list[str]:
    return [
        name
        for name, task in new.tasks.items()
        if name in served.tasks
        and same_meaning(served.tasks[name], task)
        and served.tasks[name].classes == task.classes
    ]


def _new_leak(leaks: Mapping[str, str], served: Bundle, served_skills: Skills) -> str | None:
    """Returns a reason if a column newly leaks the label. The user has accepted those that the served model had."""
    accepted = served.manifest.get("leaks", [])
    if any(skill > _NEAR_PERFECT_SKILL for skill, _ in served_skills.values()):  # earlier releases listed no leaks
        accepted = [*accepted, *served.config.features]
    return next((f"its column {column!r} may leak the label" for column in leaks if column not in accepted), None)


def _worse(task: Task, served: Outcomes, new: Outcomes) -> str | None:
    """Returns how the new model is clearly worse than the served one, if it is."""
    for spec in compared_by(task):
        if spec.key == "auc" and not task.config.soft:
            gain = difference(task, served, new, spec)
            if gain and gain.high < 0 and gain.difference < -_AUC_MARGIN:
                return f"its AUC on {task.name} is {-gain.difference:.3f} below the served model's"
        elif spec.key in _MARGINS and (gain := difference(task, served, new, spec)):
            before = spec.measure(task, served) or 0.0
            at_best = max(spec.kind.goodness(gain.low), spec.kind.goodness(gain.high))
            if at_best < 0 and abs(gain.difference) > _MARGINS[spec.key] * before:
                after = before + gain.difference
                return f"its {spec.title} on {task.name} is {after:.4f}, and the served model's {before:.4f}"
    return None
