"""The registry of feature types, and the functions that build a config's features from it."""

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
"""The feature types by name. `@FEATURE_TYPES.register("name")` adds a `Feature` for the process that imports it."""


def feature_of(column: str, config: FeatureConfig, in_sequence: bool = False) -> Feature:
    """Creates the feature that `config.type` names, which must be set."""
    feature_class = FEATURE_TYPES.get(str(config.type), f"features.{column}.type")
    return feature_class(column, config, in_sequence)


def feature_configs(config: RunConfig) -> dict[str, FeatureConfig]:
    """Returns the feature configs of the raw columns and of the transforms' results."""
    return config.features | {name: transform.feature for name, transform in config.transforms.items()}


def features_of(config: RunConfig) -> dict[str, Feature]:
    in_sequences = {column for sequence in config.sequences.values() for column in sequence.columns}
    return {name: feature_of(name, feature, name in in_sequences) for name, feature in feature_configs(config).items()}


def sequences_of(config: RunConfig) -> list[EventSequence]:
    """Returns the config's sequences, in the model's order."""
    return [_sequence(config, name) for name in natural_order(config.sequences)]


def model_columns(config: RunConfig) -> dict[str, InputColumn]:
    """Returns the raw columns that the model reads: first the features' own, and then all others that it needs."""
    feature_inputs = [feature.inputs() for feature in features_of(config).values()]
    sequence_inputs = [_sequence(config, name).inputs() for name in config.sequences]
    columns = {inputs[0].name: inputs[0] for inputs in feature_inputs}
    for inputs in [*feature_inputs, *sequence_inputs, transform_inputs(config)]:
        for column in inputs:
            columns.setdefault(column.name, column)
    return {name: column for name, column in columns.items() if name not in config.transforms}


def _sequence(config: RunConfig, name: str) -> EventSequence:
    sequence = config.sequences[name]
    members = [feature_of(column, config.features[column], in_sequence=True) for column in sequence.columns]
    return EventSequence(name, sequence, members, config.data.time)
