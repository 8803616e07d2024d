"""A config whose gaps are filled: what encoders, the trainer and bundles run on."""

from typing import Any, Self, TypeVar, cast

from jagline.configs.data import DataConfig, FeatureConfig, SequenceConfig, Split
from jagline.configs.embedding import DEFAULT_DIM, EmbeddingConfig
from jagline.configs.events import EventsConfig
from jagline.configs.run import RunConfig, TrainConfig
from jagline.configs.section import Section
from jagline.configs.tasks import TaskConfig

Resolved = TypeVar("Resolved", bound=Section)

# Schema inference sets all of these. The defaults serve configs that are written whole by hand, and older runs.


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
        """Retrieval's defaults are set before its log is read, and so before the rest is resolved."""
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
    events: ResolvedEvents  # with none of its keys unless `enabled`
    embedding: ResolvedEmbedding = ResolvedEmbedding()
    train: ResolvedTrain = ResolvedTrain()

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """Every feature of `config` must have its type."""
        tasks = {name: task.replace(label=task.label or name) for name, task in config.tasks.items()}
        sections: dict[str, Any] = {
            "data": _as(ResolvedData, config.data),
            "tasks": {name: _as(ResolvedTask, task) for name, task in tasks.items()},
            "features": {column: _as(ResolvedFeature, feature) for column, feature in config.features.items()},
            "sequences": {name: _as(ResolvedSequence, sequence) for name, sequence in config.sequences.items()},
            "embedding": _as(ResolvedEmbedding, config.embedding),
            "events": ResolvedEvents.of(config),
            "train": _as(ResolvedTrain, config.train),
        }
        return cast(Self, cls.model_construct(**dict(config) | sections))


def _as(kind: type[Resolved], section: Section) -> Resolved:
    """None stays where it has a meaning of its own, as for `train.patience`."""
    narrowed = kind.__annotations__
    values = {key: value for key, value in section if value is not None or key not in narrowed}
    return cast(Resolved, kind.model_construct(**values))
