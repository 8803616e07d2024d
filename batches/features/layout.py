"""The layout that a resolved config's features add up to."""

from collections.abc import Mapping
from dataclasses import replace

from jagline.batches.features.base import Feature
from jagline.batches.features.registry import features_of, sequences_of
from jagline.batches.features.transforms.derived import transform_inputs
from jagline.configs.embedding import DEFAULT_DIM
from jagline.configs.layout import FieldSpec, Layout, natural_order, table_spec
from jagline.configs.run import RunConfig


def row_features(config: RunConfig) -> list[Feature]:
    """The features outside sequences, in the model's order."""
    features = features_of(config)
    return [features[column] for column in natural_order(features) if not features[column].in_sequence]


def row_fields(config: RunConfig) -> list[tuple[Feature, list[FieldSpec]]]:
    """Each with its fields. A derived one such as `price:bucket` gives way to a column or a table of that name."""
    taken = {
        name for feature in features_of(config).values() if feature.table for name in (feature.column, feature.table)
    }

    def distinct(field: FieldSpec) -> FieldSpec:
        collides = field.rows and {field.name, field.table} & taken
        return distinct(replace(field, name=f"{field.name}_", table=f"{field.table}_")) if collides else field

    return [(feature, list(map(distinct, feature.fields(config.embedding)))) for feature in row_features(config)]


def layout_of(config: RunConfig, vocabulary_rows: Mapping[str, int], pools: bool = True) -> Layout:
    sequences = tuple(sequence.spec(config.embedding) for sequence in sequences_of(config))
    features = row_features(config)
    fields = [field for _, own in row_fields(config) for field in own]
    one_hot = tuple(field for field in fields if not field.is_multi_hot)
    multi_hot = tuple(field for field in fields if field.is_multi_hot)
    known_rows = {**vocabulary_rows, **{field.table: field.rows for field in fields if field.rows}}
    names = [field.table for field in one_hot + multi_hot] + [table for spec in sequences for table in spec.tables]
    tables = {name: table_spec(config, name, known_rows.get(name)) for name in names}
    dense = {feature.column: feature.dense_width for feature in features if feature.dense_width}
    dim = config.embedding.dim or DEFAULT_DIM
    return Layout(tables, one_hot, multi_hot, sequences, dense, tuple(config.tasks), dim, pools)


def dictionary_columns(config: RunConfig) -> set[str]:
    """The columns that the encoder takes as dictionary arrays too, since it reads them only as IDs."""
    features = row_features(config)
    beside = [*(feature.inputs()[1:] for feature in features), *(s.inputs() for s in sequences_of(config))]
    others = {column.name for inputs in beside for column in inputs}
    others |= {column.name for column in transform_inputs(config)} | config.transforms.keys()
    others |= {str(config.data.weight), *(str(task.label) for task in config.tasks.values())}
    return {feature.column for feature in features if feature.takes_dictionaries} - others
