"""A config's transforms together: what they read, and their results for some rows."""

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

# Sets a transform's arrays apart from those of the feature that reads its result.
ARRAY_PREFIX = "transform_"


def transforms_of(config: RunConfig, statistics: Statistics | None = None) -> list[Transform]:
    """Each after those that it reads."""
    graph = {name: own.of for name, own in config.transforms.items()}
    try:
        order = [name for name in TopologicalSorter(graph).static_order() if name in graph]
    except CycleError as error:
        raise UserError(f"transforms: {' reads '.join(reversed(error.args[1]))}, which has no end.") from None
    arrays = statistics.arrays if statistics else {}
    stored = {key.removeprefix(ARRAY_PREFIX): found for key, found in arrays.items() if key.startswith(ARRAY_PREFIX)}
    return [
        transform_of(
            name, config.transforms[name], {key: found[name] for key, found in stored.items() if name in found}
        )
        for name in order
    ]


def transform_inputs(config: RunConfig) -> list[InputColumn]:
    """The raw columns that the transforms read."""
    inputs = (column for transform in transforms_of(config) for column in transform.inputs())
    return [column for column in inputs if column.name not in config.transforms]


def with_derived(
    columns: Mapping[str, pa.Array], transforms: Iterable[Transform], training_rows: np.ndarray | None
) -> dict[str, pa.Array]:
    """The columns, and each transform's result under its name."""
    found = dict(columns)
    for transform in transforms:
        with reading(transform.config.of[0]):
            found[transform.name] = transform.apply(Operands([found[c] for c in transform.config.of], training_rows))
    return found
