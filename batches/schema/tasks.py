"""Infers the kind of task that each label makes."""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.features.labels.base import LabelError
from jagline.batches.features.labels.binary import has_strays
from jagline.batches.features.labels.profile import LabelProfile
from jagline.batches.features.labels.registry import LABELS, label_of
from jagline.batches.features.labels.regression import RegressionLabel
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.configs.tasks import TaskConfig

_COMMON_KEYS = {"label", "type", "weight"}
# Up to this many whole numbers could as well be classes, or a binary label with mistakes in it.
_FEW_NUMBERS = 20


def declared_tasks(config: RunConfig) -> dict[str, TaskConfig]:
    """Returns the config's tasks, each with its label named, and a task for each of `data.label` that has none."""
    tasks = {name: task.replace(label=task.label or name) for name, task in config.tasks.items()}
    named = {task.label for task in tasks.values()}
    for label in config.data.label:
        if label not in named:
            if label in tasks:
                raise UserError(f"The label {label!r} is also the name of a task with another label. Rename that task.")
            tasks[label] = TaskConfig(label=label)
    if not tasks:
        raise UserError(
            "No label is set. Name its column with --label, or with data.label in the config. "
            "For a log of users and items, use `jagline train --events`."
        )
    # If `data.label` lists every label, it sets the order of the tasks, which ESMM and the metrics follow.
    if set(config.data.label) >= named:
        tasks = dict(sorted(tasks.items(), key=lambda item: config.data.label.index(str(item[1].label))))
    return tasks


def resolve_split_task(
    name: str, task: TaskConfig, profile: LabelProfile, held_out: Sequence[pa.Array], source: str
) -> tuple[TaskConfig, str]:
    """Works like `resolve_task`, but also uses the `held_out` labels if the training labels alone would refuse them.

    A class, or the only negative amount, may have landed among the validation rows, which is not the user's mistake.
    """
    try:
        resolved, note = resolve_task(name, task, profile, source)
        label = label_of(name, resolved)
        for labels in held_out:
            label.encode(labels)
    except UserError:
        if not held_out:
            raise
        whole = copy.deepcopy(profile)
        for labels in held_out:
            whole.add(labels)
        return resolve_task(name, task, whole, source)
    return resolved, note


def resolve_task(name: str, task: TaskConfig, profile: LabelProfile, source: str) -> tuple[TaskConfig, str]:
    """Returns the task with every gap filled, and a sentence that says how its label is read."""
    where = f"The label {task.label!r} in the training rows of {source}"
    if not profile.present:
        raise UserError(f"{where} is null in every row.")
    given = task.model_dump(exclude_defaults=True).keys() - _COMMON_KEYS
    kind, reason = (task.type, "") if task.type else _implied_type(name, task, given, profile)
    label = label_of(name, task.replace(type=kind))
    if extra := given - label.keys:
        raise UserError(
            f"tasks.{name}.{min(extra)} does not apply to a {kind} task. Remove it, or set tasks.{name}.type."
        )
    try:
        task, clause = label.fit(profile)
    except LabelError as error:
        raise UserError(f"{where} {error}") from None
    nulls = profile.counts[None]
    left_out = f"; {nulls:,} rows without a label are left out" if nulls and task.missing == "skip" else ""
    return task, f"Label {task.label}: {clause}{left_out}.{reason}"


def _implied_type(name: str, task: TaskConfig, given: set[str], profile: LabelProfile) -> tuple[str, str]:
    """Returns the type that the task's keys imply, or else its values, and a sentence on why for a guess."""
    if task.loss == "softmax":
        graded = profile.is_numeric and len(profile.present) > 2 and not has_strays(profile)
        return "regression" if graded and given <= RegressionLabel.keys else "binary", ""
    if task.loss is not None:
        return "binary" if task.loss in ("bce", "focal") else "regression", ""
    if given:
        return max(LABELS, key=lambda kind: len(given & LABELS.get(kind).keys)), ""
    values = profile.present
    fractions = any(isinstance(value, float) for value in values)
    mostly_numbers = sum(not isinstance(value, str) for value in values) > _FEW_NUMBERS
    if not (mostly_numbers or (fractions and profile.is_numeric)) or has_strays(profile):
        return "binary", ""
    why = "fractions" if fractions else "many distinct numbers"
    return "regression", f" It holds {why}; if it is no regression, set tasks.{name}.type."


def is_clustered(profile: LabelProfile, share: float = 0.2) -> bool:
    """Returns whether a row's position explains this share of its label's variance, as in data sorted by it."""
    values = {value for _, sample in profile.samples for value in sample} - {None}
    ranks = {value: rank for rank, value in enumerate(sorted(values, key=lambda value: (type(value) is str, value)))}
    samples = [np.array([ranks[value] for value in sample if value is not None]) for _, sample in profile.samples]
    everything = np.concatenate(samples)
    between = sum(len(sample) * (sample.mean() - everything.mean()) ** 2 for sample in samples if len(sample) >= 100)
    return bool(between > share * everything.var() * len(everything))
