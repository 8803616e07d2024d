"""The registry of labels, by the name that `tasks.NAME.type` gives."""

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
    """Creates the task's label. A task that was stored without a type is binary."""
    label_class = LABELS.get(task.type or "binary", f"tasks.{name}.type")
    if not (isinstance(label_class, type) and issubclass(label_class, Label)):
        raise UserError(f"tasks.{name}.type: {task.type!r} must be a subclass of jagline.trainer.Task.")
    return label_class(name, task)
