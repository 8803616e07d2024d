"""Which value of a label is the positive one."""

from typing import Any

from jagline.batches.features.labels import label_value
from jagline.batches.schema.profile import LabelProfile
from jagline.configs.common.errors import UserError
from jagline.configs.data import LabelValue, TaskConfig
from jagline.configs.run import RunConfig

_POSITIVE_WORDS = {"yes", "y", "t", "positive", "pos", "click", "clicked", "converted", "conversion", "bought", "liked"}
_NEGATIVE_WORDS = {"no", "n", "f", "negative", "neg", "none", "not", "non"}


def declared_tasks(config: RunConfig) -> dict[str, TaskConfig]:
    """`tasks` with every label named, and a task for each of `data.label` that has none."""
    tasks = {name: task.replace(label=task.label or name) for name, task in config.tasks.items()}
    named = {task.label for task in tasks.values()}
    for label in config.data.label:
        if label not in named:
            if label in tasks:
                raise UserError(f"The label {label!r} is also the name of a task with another label. Rename that task.")
            tasks[label] = TaskConfig(label=label)
    if not tasks:
        raise UserError("No label is set. Name its column with --label, or with data.label in the config.")
    if set(config.data.label) >= named:  # `data.label` then gives the order, which ESMM and the flat metrics follow
        tasks = dict(sorted(tasks.items(), key=lambda item: config.data.label.index(str(item[1].label))))
    return tasks


def resolve_task(name: str, task: TaskConfig, profile: LabelProfile, source: str) -> tuple[TaskConfig, float, str]:
    """The task with its two values settled, its share of positive rows, and a sentence that says so."""
    counts = {value: count for value, count in profile.counts.most_common() if value is not None}
    where = f"The label {task.label!r} in the training rows of {source}"
    listed = ", ".join(repr(profile.spellings[value])[:40] for value in list(counts)[:5]) + (
        ", ..." if len(counts) > 5 else ""
    )
    if not counts:
        raise UserError(f"{where} is null in every row.")
    if task.positive is None:
        if len(counts) == 1:
            raise UserError(f"{where} has only one class, {listed}. Training needs positive and negative rows.")
        if len(counts) > 2 or (positive := _positive(counts, label_value(task.negative))) is None:
            raise UserError(
                f"{where} is not binary: it holds {listed}. Use 0/1, -1/1, booleans or two strings, "
                f"or name the positive value with tasks.{name}.positive=VALUE."
            )
        negative = next(value for value in counts if value != positive)
        task = task.replace(positive=_spelling(profile, positive), negative=_spelling(profile, negative))
    positives, nulls = counts.get(label_value(task.positive), 0), profile.counts[None]
    labelled = sum(counts.values()) + nulls * (task.missing == "negative")
    if positives in (0, labelled):
        raise UserError(
            f"{where} has only one class: {task.positive!r} is positive, and it holds {listed}. Check "
            f"tasks.{name}.positive."
        )
    left_out = f"; {nulls:,} rows without a label are left out" if nulls and task.missing == "skip" else ""
    return (
        task,
        positives / labelled,
        f"Label {task.label}: {task.positive!r} is positive ({positives / labelled:.1%} of rows){left_out}.",
    )


def is_clustered(profile: LabelProfile, task: TaskConfig, rate: float) -> bool:
    """Whether a row's place in the files explains much of its label, as in data that is sorted by it."""
    positive = label_value(task.positive)
    sizes = [(counts[positive], counts.total() - counts[None]) for counts in profile.by_microshard]
    spread = sum(total * (positives / total - rate) ** 2 for positives, total in sizes if total >= 100)
    return spread > 0.2 * rate * (1 - rate) * sum(total for _, total in sizes)


def _positive(counts: dict[Any, int], negative: Any) -> Any:
    common, rare = counts
    if negative is not None:
        return {common: rare, rare: common}.get(negative)
    if set(counts) in ({0, 1}, {-1, 1}):
        return 1
    if not all(isinstance(value, str) for value in counts):
        return None
    for value, other in ((rare, common), (common, rare)):
        if value in _POSITIVE_WORDS or other.replace("_", " ").replace("-", " ").split(" ")[0] in _NEGATIVE_WORDS:
            return value
    return max(counts) if counts[common] == counts[rare] else rare


def _spelling(profile: LabelProfile, value: Any) -> LabelValue:
    raw = profile.spellings[value]
    return raw.strip() if isinstance(raw, str) else raw if isinstance(raw, bool) else value  # type: ignore[no-any-return]
