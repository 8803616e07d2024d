"""Counted sources and their blend among a model's fitted arrays, by which they reach checkpoints and bundles."""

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
_HEADER = "source"  # groups of `Statistics.arrays`
_ARRAYS = "source_arrays"
_RANKER = "ranker"
_NEW_ITEM_RANKER = "new_item_ranker"


def counted_class(config: RunConfig) -> type[CountedSource] | None:
    """The source that `model.name` names, or None if it names a head. This imports a class of the user's."""
    named = HEADS.get(config.model.name, "model.name")
    return named if isinstance(named, type) and issubclass(named, CountedSource) else None


def source_class(name: str, config: RunConfig) -> tuple[type[CountedSource], SourceOptions]:
    """A counted source with its options: `model.options` for the model itself, and else those under its name there."""
    is_the_model = name == config.model.name
    kind = HEADS.get(name, "model.name" if is_the_model else "events.sources")
    if not (isinstance(kind, type) and issubclass(kind, CountedSource)):
        raise UserError(
            f"events.sources: {name} is no counted source. Choose among {', '.join(SOURCES)}, or name a subclass of "
            "CountedSource. The head is model.name."
        )
    return kind, kind.checked_options(config.model.options if is_the_model else config.model.options.get(name, {}))


def with_sources(statistics: Statistics, sources: Mapping[str, Arrays], blend: Blend | None = None) -> Statistics:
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
    """By name. A head that is alone has none."""
    groups = statistics.arrays
    if _HEADER not in groups:
        return {}
    check_format(groups[_HEADER]["format"][0], FORMAT, "The candidate source")
    arrays = groups.get(_ARRAYS, {})
    if groups[_HEADER]["format"][0] == 1:
        kind, options = source_class(config.model.name, config)
        return {config.model.name: (_Format1Knn if kind is ItemKnn else kind)(arrays, catalogue, options)}
    sources = {}
    # Only the classes that the config names have been checked for trust.
    named = [config.model.name, *(config.events.sources or [])]
    for name in [name for name in _header(groups)["sources"] if name in named]:
        kind, options = source_class(name, config)
        prefix = f"{name}/"
        fitted = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
        sources[name] = kind(fitted, catalogue, options)
    return sources


def stored_blend(statistics: Statistics) -> Blend | None:
    """None unless the model is a finished pipeline."""
    groups = statistics.arrays
    if "json" not in groups.get(_HEADER, {}):
        return None
    check_format(groups[_HEADER]["format"][0], FORMAT, "The candidate source")
    if (blend := _header(groups).get("blend")) is None:
        return None
    placement = Placement(**blend.pop("placement", {}), ranker=groups.get(_NEW_ITEM_RANKER, {}))
    return Blend(**blend, ranker=groups.get(_RANKER, {}), placement=placement)


def _settings(part: Blend | Placement) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part) if field.name != "ranker"}


def _header(groups: Mapping[str, Arrays]) -> Any:
    return json.loads(groups[_HEADER]["json"].tobytes())


class _Format1Knn(ItemKnn):
    """In format 1, each item of a history counted once, however old it was."""

    def scores(self, histories: EventLists) -> scipy.sparse.csr_array:
        return histories.matrix(len(self.catalogue)) @ self.matrix
