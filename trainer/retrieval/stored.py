"""Stores counted sources and their blend among a model's `Statistics`, which every checkpoint and bundle includes."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
import scipy.sparse

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.catalogue import Catalogue
from jagline.configs.common.errors import UserError
from jagline.configs.common.versions import check_format
from jagline.configs.run import RunConfig
from jagline.trainer.models.registry import HEADS, SOURCES
from jagline.trainer.retrieval.candidates.base import Arrays, CountedSource, SourceOptions
from jagline.trainer.retrieval.candidates.item_knn import ItemKnn
from jagline.trainer.retrieval.content.new_items import Placement
from jagline.trainer.retrieval.lists import EventLists
from jagline.trainer.retrieval.ranked import Blend

FORMAT = 2  # format 1 held one source, and no blend
# The names of our groups in `Statistics.arrays`.
_HEADER = "source"
_ARRAYS = "source_arrays"
_RANKER = "ranker"
_NEW_ITEM_RANKER = "new_item_ranker"


def counted_class(config: RunConfig) -> type[CountedSource] | None:
    """Returns the counted source that `model.name` names, or None for a head. It may import a user's class."""
    cls = HEADS.get(config.model.name, "model.name")
    return cls if isinstance(cls, type) and issubclass(cls, CountedSource) else None


def source_class(name: str, config: RunConfig) -> tuple[type[CountedSource], SourceOptions]:
    """Returns a counted source's class and its checked options.

    The options are `model.options` if the source is the whole model, and otherwise `model.options.NAME`.
    """
    is_the_model = name == config.model.name
    cls = HEADS.get(name, "model.name" if is_the_model else "events.sources")
    if not (isinstance(cls, type) and issubclass(cls, CountedSource)):
        raise UserError(
            f"events.sources: {name} is no counted source. Choose among {', '.join(SOURCES)}, or name a subclass of "
            "CountedSource. The head is model.name."
        )
    return cls, cls.checked_options(config.model.options if is_the_model else config.model.options.get(name, {}))


def with_sources(statistics: Statistics, sources: Mapping[str, Arrays], blend: Blend | None = None) -> Statistics:
    """Returns `statistics` with the fitted arrays of these sources, and with their blend if there is one."""
    header: dict[str, Any] = {"sources": list(sources)}
    if blend:
        header["blend"] = _settings(blend) | {"placement": _settings(blend.placement)}
    stored = {
        _HEADER: {"format": np.array([FORMAT]), "json": np.frombuffer(json.dumps(header).encode(), np.uint8)},
        _ARRAYS: {f"{name}/{key}": array for name, arrays in sources.items() for key, array in arrays.items()},
        _RANKER: dict(blend.ranker) if blend else {},
        _NEW_ITEM_RANKER: dict(blend.placement.ranker) if blend else {},
    }
    return replace(statistics, arrays=statistics.arrays | stored)


def stored_sources(catalogue: Catalogue, config: RunConfig, statistics: Statistics) -> dict[str, CountedSource]:
    """Returns the counted sources that `statistics` holds, by name. A model that is only a head has none."""
    groups = statistics.arrays
    if _HEADER not in groups:
        return {}
    check_format(groups[_HEADER]["format"][0], FORMAT, "The candidate source")
    arrays = groups.get(_ARRAYS, {})
    if groups[_HEADER]["format"][0] == 1:
        cls, options = source_class(config.model.name, config)
        return {config.model.name: (_Format1Knn if cls is ItemKnn else cls)(arrays, catalogue, options)}
    sources = {}
    # Only the classes that the config names have been checked for trust.
    trusted_names = [config.model.name, *(config.events.sources or [])]
    for name in [name for name in _header(groups)["sources"] if name in trusted_names]:
        cls, options = source_class(name, config)
        prefix = f"{name}/"
        fitted = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
        sources[name] = cls(fitted, catalogue, options)
    return sources


def stored_blend(statistics: Statistics) -> Blend | None:
    """Returns the blend that `statistics` holds, or None unless the model is a finished pipeline."""
    groups = statistics.arrays
    if "json" not in groups.get(_HEADER, {}):
        return None
    check_format(groups[_HEADER]["format"][0], FORMAT, "The candidate source")
    if (blend := _header(groups).get("blend")) is None:
        return None
    placement = Placement(**blend.pop("placement", {}), ranker=groups.get(_NEW_ITEM_RANKER, {}))
    return Blend(**blend, ranker=groups.get(_RANKER, {}), placement=placement)


def _settings(part: Blend | Placement) -> dict[str, Any]:
    """Returns the fields that go into the JSON header. The ranker's files are stored as arrays instead."""
    return {field.name: getattr(part, field.name) for field in fields(part) if field.name != "ranker"}


def _header(groups: Mapping[str, Arrays]) -> Any:
    return json.loads(groups[_HEADER]["json"].tobytes())


class _Format1Knn(ItemKnn):
    """Scores as the release that wrote format 1 did: each item of a history counts once, however old it is."""

    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        return histories.matrix(len(self.catalogue)) @ self.matrix
