"""Builds a config's transforms in the order of their dependencies, and applies them to rows."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pyarrow as pa

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.rows import reading
from jagline.batches.features.transforms.base import Operands, Transform
from jagline.batches.features.transforms.registry import transform_of
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig

# In `Statistics.arrays`, this prefix separates a transform's arrays from those of the feature that reads its result.
ARRAY_PREFIX = "transform_"


def transforms_of(config: RunConfig, statistics: Statistics | None = None) -> list[Transform]:
    """Returns the config's transforms, with each one after those that it reads."""
    graph = {name: transform.of for name, transform in config.transforms.items()}
    try:
        order = [name for name in TopologicalSorter(graph).static_order() if name in graph]
    except CycleError as error:
        raise UserError(f"transforms: {' reads '.join(reversed(error.args[1]))}, which has no end.") from None
    return [transform_of(name, config.transforms[name], _learned_arrays(name, statistics)) for name in order]


def _learned_arrays(transform: str, statistics: Statistics | None) -> dict[str, np.ndarray]:
    """Returns what this transform's learner stored, under the names that the learner gave."""
    if statistics is None:
        return {}
    return {
        key.removeprefix(ARRAY_PREFIX): by_transform[transform]
        for key, by_transform in statistics.arrays.items()
        if key.startswith(ARRAY_PREFIX) and transform in by_transform
    }


def transform_inputs(config: RunConfig) -> list[InputColumn]:
    """Returns the raw columns that the transforms read."""
    inputs = (column for transform in transforms_of(config) for column in transform.inputs())
    return [column for column in inputs if column.name not in config.transforms]


def with_derived(
    columns: Mapping[str, pa.Array], transforms: Iterable[Transform], training_rows: np.ndarray | None
) -> dict[str, pa.Array]:
    """Returns the columns together with each transform's result, which goes under the transform's name."""
    all_columns = dict(columns)
    for transform in transforms:
        operands = Operands([all_columns[name] for name in transform.config.of], training_rows)
        with reading(transform.config.of[0]):
            all_columns[transform.name] = transform.apply(operands)
    return all_columns
