"""The feature types by their config words, and a config's features as instances of them."""

from jagline.batches.features.base import Feature
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.sequence import EventSequence
from jagline.batches.features.transforms.derived import transform_inputs
from jagline.configs.common.registry import Registry
from jagline.configs.data import FeatureConfig
from jagline.configs.layout import natural_order
from jagline.configs.run import RunConfig

FEATURE_TYPES = Registry[Feature](
    "feature type",
    {
        "id": "jagline.batches.features.categorical:Categorical",
        "number": "jagline.batches.features.numeric:Numeric",
        "vector": "jagline.batches.features.vector:Vector",
        "time": "jagline.batches.features.time:Time",
        "text": "jagline.batches.features.text:Text",
    },
)


def feature_of(column: str, config: FeatureConfig, in_sequence: bool = False) -> Feature:
    """`config.type` must be set."""
    return FEATURE_TYPES.get(str(config.type), f"features.{column}.type")(column, config, in_sequence)


def feature_configs(config: RunConfig) -> dict[str, FeatureConfig]:
    """Those of the columns, and those of the transforms' results."""
    return config.features | {name: transform.feature for name, transform in config.transforms.items()}


def features_of(config: RunConfig) -> dict[str, Feature]:
    members = {column for sequence in config.sequences.values() for column in sequence.columns}
    return {name: feature_of(name, feature, name in members) for name, feature in feature_configs(config).items()}


def sequences_of(config: RunConfig) -> list[EventSequence]:
    """In the model's order."""
    return [_sequence(config, name) for name in natural_order(config.sequences)]


def model_columns(config: RunConfig) -> dict[str, InputColumn]:
    """The raw columns that the model reads: the features' own, and then those that they need beside."""
    inputs = [feature.inputs() for feature in features_of(config).values()]
    columns = {own.name: own for own, *_ in inputs}
    for listed in [*inputs, *(_sequence(config, name).inputs() for name in config.sequences), transform_inputs(config)]:
        for column in listed:
            columns.setdefault(column.name, column)
    return {name: column for name, column in columns.items() if name not in config.transforms}


def _sequence(config: RunConfig, name: str) -> EventSequence:
    members = [feature_of(column, config.features[column], True) for column in config.sequences[name].columns]
    return EventSequence(name, config.sequences[name], members, config.data.time)
