"""The labels by task type."""

from jagline.batches.features.labels.base import Label
from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry
from jagline.configs.tasks import TaskConfig

LABELS = Registry[Label](
    "task type",
    {
        "binary": "jagline.batches.features.labels.binary:BinaryLabel",
        "regression": "jagline.batches.features.labels.regression:RegressionLabel",
        "multiclass": "jagline.batches.features.labels.multiclass:MulticlassLabel",
        "retrieval": "jagline.batches.features.labels.retrieval:NextItemLabel",
    },
)


def label_of(name: str, task: TaskConfig) -> Label:
    """Tasks stored without a type are binary."""
    kind = LABELS.get(task.type or "binary", f"tasks.{name}.type")
    if not (isinstance(kind, type) and issubclass(kind, Label)):
        raise UserError(f"tasks.{name}.type: {task.type!r} must be a subclass of jagline.trainer.Task.")
    return kind(name, task)
