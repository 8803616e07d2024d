"""Builds the `Layout` of tables and model inputs from a resolved config's features."""

from collections.abc import Mapping
from dataclasses import replace

from jagline.batches.features.base import Feature
from jagline.batches.features.registry import features_of, sequences_of
from jagline.batches.features.transforms.derived import transform_inputs
from jagline.configs.embedding import DEFAULT_DIM
from jagline.configs.layout import FieldSpec, Layout, natural_order, table_spec
from jagline.configs.run import RunConfig


def row_features(config: RunConfig) -> list[Feature]:
    """Returns the features that are not part of a sequence, in the model's order."""
    features = features_of(config)
    return [features[column] for column in natural_order(features) if not features[column].in_sequence]


def row_fields(config: RunConfig) -> list[tuple[Feature, list[FieldSpec]]]:
    """Returns each of `row_features` with its fields.

    A generated field such as `price:bucket` gets a `_` at its end if a column or a table already has its name.
    """
    embedded = [feature for feature in features_of(config).values() if feature.table]
    taken = {name for feature in embedded for name in (feature.column, feature.table)}

    def with_free_name(field: FieldSpec) -> FieldSpec:
        while field.rows and {field.name, field.table} & taken:
            field = replace(field, name=f"{field.name}_", table=f"{field.table}_")
        return field

    return [(feature, list(map(with_free_name, feature.fields(config.embedding)))) for feature in row_features(config)]


def layout_of(config: RunConfig, vocabulary_rows: Mapping[str, int], pools: bool = True) -> Layout:
    sequences = tuple(sequence.spec(config.embedding) for sequence in sequences_of(config))
    features = row_features(config)
    fields = [field for _, feature_fields in row_fields(config) for field in feature_fields]
    one_hot = tuple(field for field in fields if not field.is_multi_hot)
    multi_hot = tuple(field for field in fields if field.is_multi_hot)
    known_rows = {**vocabulary_rows, **{field.table: field.rows for field in fields if field.rows}}
    table_names = [field.table for field in one_hot + multi_hot] + [
        table for spec in sequences for table in spec.tables
    ]
    tables = {name: table_spec(config, name, known_rows.get(name)) for name in table_names}
    dense = {feature.column: feature.dense_width for feature in features if feature.dense_width}
    dim = config.embedding.dim or DEFAULT_DIM
    return Layout(tables, one_hot, multi_hot, sequences, dense, tuple(config.tasks), dim, pools)


def dictionary_columns(config: RunConfig) -> set[str]:
    """Returns the columns that the encoder also accepts as dictionary arrays, because it reads them only as IDs."""
    features = row_features(config)
    other_inputs = [column for feature in features for column in feature.inputs()[1:]]
    other_inputs += [column for sequence in sequences_of(config) for column in sequence.inputs()]
    other_inputs += transform_inputs(config)
    read_otherwise = {column.name for column in other_inputs} | config.transforms.keys()
    read_otherwise |= {str(config.data.weight), *(str(task.label) for task in config.tasks.values())}
    return {feature.column for feature in features if feature.takes_dictionaries} - read_otherwise
