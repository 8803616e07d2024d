"""Fits counted sources on a job's events. That happens once, on rank 0, however many ranks there are."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.database import DEFAULT_MEMORY
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import EVENTS
from jagline.batches.events.split import starts_run
from jagline.configs.common.errors import UserError
from jagline.trainer.retrieval.candidates.base import Arrays, CountedSource, TrainingEvents
from jagline.trainer.retrieval.lists import EventLists
from jagline.trainer.retrieval.stored import source_class, stored_sources, with_sources
from jagline.trainer.runtime.distributed import World

log = logging.getLogger("jagline")

# The sources read 20 million events under the default `events.memory`. More memory raises that, but less does not lower
# it.
_EVENTS_PER_BYTE = 20e6 / DEFAULT_MEMORY
_TIME_QUANTILES = 10_000  # the size of the sample of times from which `lateness` is estimated


def training_events(
    folder: Path, encoder: EventEncoder, last_fold: int, most_events: float | None = None
) -> TrainingEvents:
    """Reads the events of the folds up to `last_fold`. If there are too many, it takes a random sample of the users."""
    memory = encoder.config.events.memory or DEFAULT_MEMORY
    limit = most_events or max(memory, DEFAULT_MEMORY) * _EVENTS_PER_BYTE
    parts: list[dict[str, np.ndarray]] = []
    for path in sorted((folder / EVENTS).glob("*.parquet")):  # users are assigned to these files by hash
        if sum(len(part["items"]) for part in parts) >= limit:
            if most_events is None:
                log.info(
                    "The counted sources read about %s of the events. Raise events.memory for more.", f"{limit:,.0f}"
                )
            break
        parts.append(_read_bucket(path, encoder, last_fold))
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    times = columns.pop("times")
    lateness = None
    if encoder.traits.shared_clock:
        quantiles = np.sort(times[:: max(len(times) // _TIME_QUANTILES, 1)])
        lateness = (1 - np.searchsorted(quantiles, times, "right") / max(len(quantiles), 1)).astype(np.float32)
    histories = EventLists(offsets_of(columns.pop("lengths")), **columns)
    return TrainingEvents(encoder.catalogue, memory, histories, lateness)


def _read_bucket(path: Path, encoder: EventEncoder, last_fold: int) -> dict[str, np.ndarray]:
    """Returns one file's events as the arrays of `EventLists`, with their `times` and each user's `lengths`."""
    table = pq.ParquetFile(path).read()
    items = encoder.catalogue.rows_of(table["item_key"].to_numpy())
    kept = (table["fold"].to_numpy() <= last_fold) & (items >= 0)
    events = {name: table[name].to_numpy()[kept] for name in table.column_names}
    lengths = np.diff(np.flatnonzero(starts_run(events["user_key"])), append=len(events["time"]))
    baskets = np.cumsum(starts_run(events["user_key"], events["time"]))
    ages = np.repeat(baskets[np.cumsum(lengths) - 1], lengths) - baskets
    return {
        "lengths": lengths,
        "items": items[kept],
        "times": events["time"],
        "ages": (ages * encoder.traits.ordered).astype(np.float32),
        "weights": encoder.encoded_weights(events.get("weight"), len(ages)),
        "types": encoder.encoded_types(events.get("type_key"), len(ages)),
    }


def fitted_arrays(
    names: Iterable[str], encoder: EventEncoder, events: TrainingEvents, parent: Statistics | None = None
) -> dict[str, Arrays]:
    """Fits the named sources, and returns the arrays of each.

    In a warm start, each source also carries over what the `parent`'s source of the same name knows.
    """
    inherited = stored_sources(Catalogue.stored_in(parent), encoder.config, parent) if parent else {}
    fitted: dict[str, Arrays] = {}
    for name in names:
        cls, options = source_class(name, encoder.config)
        arrays = cls.fit(events, options)
        for key, array in arrays.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise UserError(f"{cls.__name__}.fit must return NumPy arrays of numbers, and {key!r} is none.")
        if earlier := inherited.get(name):
            new_rows = encoder.catalogue.rows_of(canonical_keys(earlier.catalogue.items)[0])
            arrays = earlier.carried_into(arrays, new_rows)
        fitted[name] = arrays
    return fitted


def broadcast_sources(arrays: Mapping[str, Arrays], encoder: EventEncoder, world: World) -> dict[str, CountedSource]:
    """Returns the sources that rank 0's `arrays` describe, on every rank."""
    names = world.broadcast(lambda: list(arrays))
    statistics = with_sources(Statistics(), arrays)
    if world.size > 1:
        statistics = Statistics.from_bytes(world.broadcast_bytes(statistics.to_bytes()))
    config = encoder.config
    return stored_sources(encoder.catalogue, config.replace(events=config.events.replace(sources=names)), statistics)
