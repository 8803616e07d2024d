"""What is in `publish.to` when a job starts, and whether the job's model is of a kind that may replace it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline.batches.features.labels.profile import label_value
from jagline.configs.common.errors import UserError
from jagline.configs.contract import folded
from jagline.configs.run import RunConfig
from jagline.configs.tasks import TaskConfig
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.bundles.follower import entries, newest_base
from jagline.trainer.storage.locations import location, shown

if TYPE_CHECKING:
    from jagline.trainer.training.prepared import Prepared

OVERRULE = "To publish it anyway, run the command again with publish.hold_back=false."


def guarded_base(config: RunConfig) -> Bundle | None:
    """Returns the served model's base, if there is one and the job must not replace it unchecked."""
    folder = location(config.publish.to or "")
    if not (config.publish.to and config.publish.hold_back and folder.is_dir() and entries(folder)):
        return None
    try:
        return newest_base(folder)
    except UserError:  # no server can load it either
        return None


def awaits_publication(config: RunConfig, summary: Mapping[str, Any] | None) -> bool:
    """Whether a finished run has yet to offer its model to `publish.to`. `summary` is from its `metrics.json`."""
    if not config.publish.to:
        return False
    folder = location(config.publish.to).resolve()
    if summary is None or summary.get("to", str(folder)) != str(folder) or not (folder.is_dir() and entries(folder)):
        return True
    return bool(summary["final_held_back"] and not config.publish.hold_back)


def check_same_purpose(prepared: "Prepared") -> None:
    """Refuses a job whose model would answer the served model's callers with something else."""
    config = prepared.encoder.config
    if (base := guarded_base(config)) is None:
        return
    if not prepared.workload.describes(base.config):
        difference = "is a model of another kind"
    elif lost := [name for name, task in base.config.tasks.items() if not same_meaning(task, config.tasks.get(name))]:
        difference = f"predicts {lost[0]!r}, which this job does not, or not with the same label and type"
    else:
        return
    raise UserError(f"The model in {shown(str(config.publish.to))} {difference}. Choose another publish.to. {OVERRULE}")


def check_may_go_unjudged(prepared: "Prepared") -> None:
    """Refuses a job with nothing to compare on, unless it goes on publishing where it did before it was stopped."""
    config = prepared.encoder.config
    earlier = prepared.resumed.config.publish.to if prepared.resumed else None
    if guarded_base(config) and not (earlier and _same_place(earlier, str(config.publish.to))):
        raise UserError(
            f"This run has no validation rows on which to compare its model with the one in "
            f"{shown(str(config.publish.to))}. Train anew with some, or choose another publish.to. {OVERRULE}"
        )


def _same_place(stored: str, given: str) -> bool:
    """A stored URI has lost its credentials, so it is not opened."""
    return stored == shown(given) if "://" in stored else Path(stored).resolve() == location(given).resolve()


def same_meaning(served: TaskConfig, new: TaskConfig | None) -> bool:
    """A multi-class task keeps its meaning when classes come or go."""

    def meaning(task: TaskConfig) -> tuple[object, ...]:
        positives = task.positive if isinstance(task.positive, list) else [task.positive]
        return folded(task.label or ""), task.type, task.threshold, set(map(label_value, positives))

    return new is not None and meaning(served) == meaning(new)
