"""Each table's encoding, size and vocabulary, within the memory budget."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jagline.batches.encode.statistics import RARE_COUNTS, RARE_KEYS, Statistics
from jagline.batches.encode.vocabulary import OOV_ROW, Vocabulary
from jagline.batches.features.layout import layout_of
from jagline.batches.features.registry import feature_of
from jagline.batches.keys.grouping import group
from jagline.batches.keys.hashing import uniform
from jagline.batches.schema.counter import summed
from jagline.batches.schema.profile import ColumnProfile
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.embedding import EmbeddingConfig, TableConfig
from jagline.configs.layout import MAX_TABLE_ROWS
from jagline.configs.run import RunConfig
from jagline.configs.section import matches

_DYNAMIC_CAPACITY = 100_000_000
_FEWEST_HASHED_ROWS = 16
_NUMBER_MIN_COUNT = 10
_RARE_KEYS = 4_000_000  # kept over all tables, at 12 bytes each


@dataclass
class _Choice:
    settings: TableConfig
    rows: int
    shrinkable: bool
    distinct: int | None = None  # the IDs met, where they were counted
    vocabulary: Vocabulary | None = None
    rare: tuple[np.ndarray, np.ndarray] | None = None  # the keys that have no row yet, ascending, and their counts
    complete: bool = False  # whether too few IDs are rare to train the out-of-vocabulary row


class ResolvedTables(NamedTuple):
    embedding: EmbeddingConfig
    statistics: Statistics
    notes: list[str]


def needs_counts(options: TableConfig, limit: int | None) -> bool:
    """Whether a table's size or vocabulary depends on the IDs in the data."""
    if options.encoding == "dynamic" or (options.encoding != "vocabulary" and limit is not None):
        return False
    return options.encoding in (None, "vocabulary") or options.size is None


def resolve_tables(
    config: RunConfig, profiles: Mapping[str, ColumnProfile], known: Statistics, seen_share: float, rows: int
) -> ResolvedTables:
    """Also `known` with the tables' statistics, and notes. Its vocabularies grow. `seen_share` of `rows` were read."""
    embedding = config.embedding
    draft = layout_of(config, {})
    for pattern in embedding.tables:
        if pattern not in draft.tables and not any(matches(pattern, table) for table in draft.tables):
            raise UserError(f"embedding.tables: there is no table {pattern!r}. {suggestion(pattern, draft.tables)}")
    columns: dict[str, list[str]] = {}
    for column, table in draft.id_columns.items():
        columns.setdefault(table, []).append(column)
    choices = {
        table: _choose(table, config, names, profiles, known, seen_share, rows) for table, names in columns.items()
    }
    distinct = known.distinct | {table: c.distinct for table, c in choices.items() if c.distinct is not None}
    fitted = {table: choice.vocabulary for table, choice in choices.items() if choice.vocabulary is not None}
    vocabularies = {table: own for table, own in known.vocabularies.items() if table in choices} | fitted
    complete = [table for table in known.complete if table not in fitted]
    complete += [table for table in fitted if choices[table].complete]

    notes = []
    row_bytes = {table: draft.tables[table].row_bytes for table, choice in choices.items() if choice.shrinkable}
    cap = _largest_cap([(choices[table].rows, size) for table, size in row_bytes.items()], embedding.budget)
    if shrunk := [table for table in row_bytes if choices[table].rows > cap]:
        listed = ", ".join(f"{table} ({choices[table].rows:,})" for table in shrunk)
        notes.append(
            f"Hashed down to {cap:,} rows each, to fit embedding.budget ({embedding.budget / 1e9:.1f} GB): {listed}."
        )
    for table in shrunk:
        distinct.setdefault(table, choices[table].rows)
        vocabularies.pop(table, None)
        choices[table] = _Choice(TableConfig(encoding="hash", size=cap), cap, False)
    complete = [table for table in complete if table in vocabularies]
    rare = {table: choice.rare for table, choice in choices.items() if choice.rare is not None and len(choice.rare[0])}
    most = _largest_cap([(len(keys), 1) for keys, _ in rare.values()], _RARE_KEYS)
    arrays: dict[str, dict[str, np.ndarray]] = known.arrays | {RARE_KEYS: {}, RARE_COUNTS: {}}
    for table, (keys, counts) in rare.items():
        # Among equal counts by a hash that differs from day to day, so that no ID is always the one to go.
        kept = (
            slice(None)
            if len(keys) <= most
            else np.sort(np.argpartition(-counts - uniform(keys, len(keys)), most)[:most])
        )
        arrays[RARE_KEYS][table], arrays[RARE_COUNTS][table] = keys[kept], counts[kept].astype(np.int32)
    statistics = replace(known, arrays=arrays, vocabularies=vocabularies, complete=complete, distinct=distinct)
    settled = {
        table: embedding.tables.get(table, TableConfig()).overlay(choice.settings) for table, choice in choices.items()
    }
    return ResolvedTables(embedding.replace(tables=embedding.tables | settled), statistics, notes)


def _choose(
    table: str,
    config: RunConfig,
    columns: list[str],
    profiles: Mapping[str, ColumnProfile],
    statistics: Statistics,
    seen_share: float,
    rows: int,
) -> _Choice:
    options = config.embedding.table(table)
    features = [config.features[column] for column in columns]
    free = options.size is None and options.encoding in (None, "hash")
    if options.encoding == "dynamic":
        return _Choice(TableConfig(encoding="dynamic", size=options.size or _DYNAMIC_CAPACITY), 0, False)
    limits = [feature.limit for feature in features if feature.limit is not None]
    limit = max(limits) if len(limits) == len(features) else None
    if not needs_counts(options, limit):
        size = options.size or max(limit or 0, 1)
        encoding = options.encoding or ("identity" if size >= (limit or 0) else "hash")
        return _Choice(TableConfig(encoding=encoding, size=size), size, free)

    counters = [counter for column in columns if (counter := profiles[column].counter) is not None]
    keys, counts = summed([counter.counts() for counter in counters])
    exact = all(counter.exact for counter in counters)
    distinct = len(keys) if exact else max(len(keys), *(counter.distinct for counter in counters))
    if options.encoding == "identity":
        largest = max(0, *(profiles[column].maximum for column in columns), *keys[keys < MAX_TABLE_ROWS].tolist()[-1:])
        if largest >= MAX_TABLE_ROWS:
            raise UserError(
                f"Table {table!r} has the ID {largest:,.0f}, too large for encoding=identity. Use hash or vocabulary."
            )
        return _Choice(TableConfig(encoding="identity", size=int(largest) + 1), int(largest) + 1, False, distinct)
    # Good and Turing: the share of IDs met once estimates how often the unread rows bring a new one.
    open_ended = seen_share < 1 and np.count_nonzero(counts == 1) > 0.02 * counts.sum()
    if options.encoding == "hash" or (options.encoding is None and (open_ended or not exact)):
        size = options.size or min(max(int(4 * distinct / seen_share**0.5), _FEWEST_HASHED_ROWS), MAX_TABLE_ROWS)
        return _Choice(TableConfig(encoding="hash", size=size), size, free, distinct)

    only_numbers = all(feature_of(column, config.features[column]).ordered for column in columns)
    min_count = options.min_count or (_NUMBER_MIN_COUNT if only_numbers else 2 if rows < 1_000_000 else 5)
    met = keys, counts
    if (earlier := statistics.arrays.get(RARE_KEYS, {}).get(table)) is not None:  # counts add up over warm starts
        keys, counts = summed([met, (earlier.copy(), statistics.arrays[RARE_COUNTS][table].astype(np.int64))])
    frequent = np.flatnonzero(counts >= min_count)
    frequent = frequent[group(counts.max(initial=0) - counts[frequent])[0]]  # the most frequent first
    known = statistics.vocabularies.get(table, Vocabulary(np.zeros(0, np.uint64)))
    room = None if options.size is None else max(options.size, known.rows) - 1
    vocabulary = Vocabulary(known.grown(keys[frequent]).keys[:room])
    rare = vocabulary.lookup(keys) == OOV_ROW
    unseen = met[1][rare if earlier is None else vocabulary.lookup(met[0]) == OOV_ROW].sum()
    complete = bool(unseen < (options.unseen_rate or 0) * met[1].sum())
    settings = TableConfig(encoding="vocabulary", min_count=min_count)
    return _Choice(settings, vocabulary.rows, free, distinct, vocabulary, (keys[rare], counts[rare]), complete)


def _largest_cap(tables: list[tuple[int, int]], budget: int) -> int:
    """The most rows per table with which tables of these (rows, bytes per row) fit."""
    wider = sum(size for _, size in tables)
    for rows, size in sorted(tables):
        if rows * wider > budget:
            return min(max(budget // wider, _FEWEST_HASHED_ROWS), MAX_TABLE_ROWS)
        budget = budget - rows * size
        wider = wider - size
    return MAX_TABLE_ROWS
