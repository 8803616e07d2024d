"""A counted source among a model's fitted arrays, by which it reaches checkpoints and bundles."""

from dataclasses import replace

import numpy as np

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.encoder import EventEncoder
from jagline.configs.common.versions import check_format
from jagline.configs.run import RunConfig
from jagline.trainer.models.registry import HEADS
from jagline.trainer.retrieval.candidates.base import Arrays, CountedSource

FORMAT = 1
_HEADER, _ARRAYS = "source", "source_arrays"  # groups of `Statistics.arrays`


def counted_class(config: RunConfig) -> type[CountedSource] | None:
    """The source that `model.name` names, or None if it names a head. This imports a class of the user's."""
    named = HEADS.get(config.model.name, "model.name")
    return named if isinstance(named, type) and issubclass(named, CountedSource) else None


def with_source(statistics: Statistics, arrays: Arrays) -> Statistics:
    stored = {_HEADER: {"format": np.array([FORMAT])}, _ARRAYS: dict(arrays)}
    return replace(statistics, arrays=statistics.arrays | stored)


def stored_source(encoder: EventEncoder) -> CountedSource | None:
    """The model's counted source, or None if the model is a trained head."""
    if (source := counted_class(encoder.config)) is None:
        return None
    arrays = encoder.statistics.arrays
    check_format(arrays[_HEADER]["format"][0], FORMAT, "The candidate source")
    return source(arrays.get(_ARRAYS, {}), encoder.catalogue, source.checked_options(encoder.config.model.options))
