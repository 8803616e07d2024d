"""A config whose gaps are filled, which is what encoders, the trainer and bundles run on.

These classes narrow the types of the keys that schema inference always sets. Their defaults are for configs that were
written whole by hand, and for older runs.
"""

from typing import Any, Self, TypeVar, cast

from jagline.configs.data import DataConfig, FeatureConfig, SequenceConfig, Split
from jagline.configs.embedding import DEFAULT_DIM, EmbeddingConfig
from jagline.configs.events import EventsConfig
from jagline.configs.run import RunConfig, TrainConfig
from jagline.configs.section import Section
from jagline.configs.tasks import TaskConfig

Resolved = TypeVar("Resolved", bound=Section)


class ResolvedData(DataConfig):
    valid_ratio: float = 0.0
    split: Split = "random"
    window_rows: int = 4096


class ResolvedTrain(TrainConfig):
    epochs: int = 1
    batch_size: int = 4096


class ResolvedEmbedding(EmbeddingConfig):
    dim: int = DEFAULT_DIM


class ResolvedEvents(EventsConfig):
    max_length: int
    negatives: int
    in_batch_negatives: int
    valid_users: int

    @staticmethod
    def of(config: RunConfig) -> "ResolvedEvents":
        """Returns `config.events` with its narrower type. A log's defaults are set before the rest is resolved."""
        return cast(ResolvedEvents, config.events)


class ResolvedTask(TaskConfig):
    label: str
    type: str = "binary"


class ResolvedFeature(FeatureConfig):
    type: str


class ResolvedSequence(SequenceConfig):
    max_length: int = 256


class ResolvedConfig(RunConfig):
    data: ResolvedData = ResolvedData()
    tasks: dict[str, ResolvedTask]  # type: ignore[assignment]
    features: dict[str, ResolvedFeature]  # type: ignore[assignment]
    sequences: dict[str, ResolvedSequence]  # type: ignore[assignment]
    events: ResolvedEvents  # Its keys are set only if `events.enabled`.
    embedding: ResolvedEmbedding = ResolvedEmbedding()
    train: ResolvedTrain = ResolvedTrain()

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """Returns the config with the remaining defaults filled in. Every feature must already have its type."""
        tasks = {name: task.replace(label=task.label or name) for name, task in config.tasks.items()}
        sections: dict[str, Any] = {
            "data": _narrowed(ResolvedData, config.data),
            "tasks": {name: _narrowed(ResolvedTask, task) for name, task in tasks.items()},
            "features": {column: _narrowed(ResolvedFeature, feature) for column, feature in config.features.items()},
            "sequences": {name: _narrowed(ResolvedSequence, sequence) for name, sequence in config.sequences.items()},
            "embedding": _narrowed(ResolvedEmbedding, config.embedding),
            "events": ResolvedEvents.of(config),
            "train": _narrowed(ResolvedTrain, config.train),
        }
        return cast(Self, cls.model_construct(**dict(config) | sections))


def _narrowed(resolved_class: type[Resolved], section: Section) -> Resolved:
    """Returns the section as its resolved class, whose defaults replace None in the keys that the class narrows.

    In any other key None stays, as it may have a meaning of its own: `train.patience` is one.
    """
    narrowed_keys = resolved_class.__annotations__
    values = {key: value for key, value in section if value is not None or key not in narrowed_keys}
    return cast(Resolved, resolved_class.model_construct(**values))
