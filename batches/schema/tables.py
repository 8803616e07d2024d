"""Chooses each table's encoding, size and vocabulary, within the memory budget."""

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
_MOST_RARE_KEYS = 4_000_000  # over all tables, at 12 bytes each


@dataclass
class _Choice:
    """The encoding and size chosen for one table."""

    settings: TableConfig
    rows: int
    shrinkable: bool  # whether it may be hashed into fewer rows to fit the budget
    distinct: int | None = None  # the number of distinct IDs, if they were counted
    vocabulary: Vocabulary | None = None
    rare: tuple[np.ndarray, np.ndarray] | None = None  # the keys that have no row yet, ascending, and their counts
    complete: bool = False  # whether too few IDs are rare to train the out-of-vocabulary row


class ResolvedTables(NamedTuple):
    embedding: EmbeddingConfig
    statistics: Statistics
    notes: list[str]


def needs_counts(options: TableConfig, limit: int | None) -> bool:
    """Returns whether a table's size or vocabulary depends on the IDs in the data."""
    if options.encoding == "dynamic" or (options.encoding != "vocabulary" and limit is not None):
        return False
    return options.encoding in (None, "vocabulary") or options.size is None


def resolve_tables(
    config: RunConfig, profiles: Mapping[str, ColumnProfile], known: Statistics, seen_share: float, rows: int
) -> ResolvedTables:
    """Chooses every table's settings, and fits the vocabularies.

    Args:
        config: The config, with its features resolved.
        profiles: The profile of each column.
        known: In a warm start, the earlier statistics, whose vocabularies then grow. The result adds to a copy.
        seen_share: The share of the training rows that the profile pass has read.
        rows: The number of training rows.
    """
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
    distinct = known.distinct | {
        table: choice.distinct for table, choice in choices.items() if choice.distinct is not None
    }
    fitted = {table: choice.vocabulary for table, choice in choices.items() if choice.vocabulary is not None}
    vocabularies = {table: earlier for table, earlier in known.vocabularies.items() if table in choices} | fitted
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
        choices[table] = _Choice(TableConfig(encoding="hash", size=cap), cap, shrinkable=False)

    statistics = replace(
        known,
        arrays=known.arrays | _rare_key_arrays(choices),
        vocabularies=vocabularies,
        complete=[table for table in complete if table in vocabularies],
        distinct=distinct,
    )
    settings = {
        table: embedding.tables.get(table, TableConfig()).overlay(choice.settings) for table, choice in choices.items()
    }
    return ResolvedTables(embedding.replace(tables=embedding.tables | settings), statistics, notes)


def _rare_key_arrays(choices: Mapping[str, _Choice]) -> dict[str, dict[str, np.ndarray]]:
    """Returns the most frequent of the keys that have no row yet, and their counts, for a warm start to add to."""
    rare = {table: choice.rare for table, choice in choices.items() if choice.rare is not None and len(choice.rare[0])}
    most = _largest_cap([(len(keys), 1) for keys, _ in rare.values()], _MOST_RARE_KEYS)
    arrays: dict[str, dict[str, np.ndarray]] = {RARE_KEYS: {}, RARE_COUNTS: {}}
    for table, (keys, counts) in rare.items():
        if len(keys) > most:
            # Ties are broken by a hash that differs from day to day, so that no ID is always the one to go.
            kept = np.sort(np.argpartition(-counts - uniform(keys, len(keys)), most)[:most])
            keys = keys[kept]
            counts = counts[kept]
        arrays[RARE_KEYS][table] = keys
        arrays[RARE_COUNTS][table] = counts.astype(np.int32)
    return arrays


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
    shrinkable = options.size is None and options.encoding in (None, "hash")
    if options.encoding == "dynamic":
        return _Choice(TableConfig(encoding="dynamic", size=options.size or _DYNAMIC_CAPACITY), 0, shrinkable=False)
    limits = [feature.limit for feature in features if feature.limit is not None]
    limit = max(limits) if len(limits) == len(features) else None
    if not needs_counts(options, limit):
        size = options.size or max(limit or 0, 1)
        encoding = options.encoding or ("identity" if size >= (limit or 0) else "hash")
        return _Choice(TableConfig(encoding=encoding, size=size), size, shrinkable)

    counters = [counter for column in columns if (counter := profiles[column].counter) is not None]
    keys, counts = summed([counter.counts() for counter in counters])
    exact = all(counter.exact for counter in counters)
    distinct = len(keys) if exact else max(len(keys), *(counter.distinct for counter in counters))
    if options.encoding == "identity":
        largest_key = int(keys[keys < MAX_TABLE_ROWS].max(initial=0))
        largest = max(largest_key, *(profiles[column].maximum for column in columns))
        if largest >= MAX_TABLE_ROWS:
            raise UserError(
                f"Table {table!r} has the ID {largest:,.0f}, too large for encoding=identity. Use hash or vocabulary."
            )
        size = int(largest) + 1
        return _Choice(TableConfig(encoding="identity", size=size), size, shrinkable=False, distinct=distinct)
    # By the Good-Turing estimate, the share of IDs seen once is how often the unread rows bring a new one.
    open_ended = seen_share < 1 and np.count_nonzero(counts == 1) > 0.02 * counts.sum()
    if options.encoding == "hash" or (options.encoding is None and (open_ended or not exact)):
        size = options.size or min(max(int(4 * distinct / seen_share**0.5), _FEWEST_HASHED_ROWS), MAX_TABLE_ROWS)
        return _Choice(TableConfig(encoding="hash", size=size), size, shrinkable, distinct)

    if all(feature_of(column, config.features[column]).ordered for column in columns):
        default_min_count = _NUMBER_MIN_COUNT
    else:
        default_min_count = 2 if rows < 1_000_000 else 5
    choice = _vocabulary_choice(table, options, options.min_count or default_min_count, keys, counts, statistics)
    return replace(choice, shrinkable=shrinkable, distinct=distinct)


def _vocabulary_choice(
    table: str, options: TableConfig, min_count: int, new_keys: np.ndarray, new_counts: np.ndarray, known: Statistics
) -> _Choice:
    """Gives a row to each key with at least `min_count` occurrences, after the rows of any earlier vocabulary."""
    keys = new_keys
    counts = new_counts
    earlier_keys = known.arrays.get(RARE_KEYS, {}).get(table)
    if earlier_keys is not None:  # Counts add up over warm starts.
        earlier_counts = known.arrays[RARE_COUNTS][table].astype(np.int64)
        keys, counts = summed([(new_keys, new_counts), (earlier_keys.copy(), earlier_counts)])
    frequent = np.flatnonzero(counts >= min_count)
    frequent = frequent[group(counts.max(initial=0) - counts[frequent]).order]  # the most frequent first
    earlier = known.vocabularies.get(table, Vocabulary(np.zeros(0, np.uint64)))
    room = None if options.size is None else max(options.size, earlier.rows) - 1
    vocabulary = Vocabulary(earlier.grown(keys[frequent]).keys[:room])
    is_rare = vocabulary.lookup(keys) == OOV_ROW
    new_is_rare = is_rare if earlier_keys is None else vocabulary.lookup(new_keys) == OOV_ROW
    return _Choice(
        TableConfig(encoding="vocabulary", min_count=min_count),
        vocabulary.rows,
        shrinkable=False,
        vocabulary=vocabulary,
        rare=(keys[is_rare], counts[is_rare]),
        complete=bool(new_counts[new_is_rare].sum() < (options.unseen_rate or 0) * new_counts.sum()),
    )


def _largest_cap(tables: list[tuple[int, int]], budget: int) -> int:
    """Returns the highest limit on rows at which the tables fit the budget. Each is its rows and bytes per row."""
    bytes_per_row = sum(size for _, size in tables)
    for rows, size in sorted(tables):
        if rows * bytes_per_row > budget:
            return min(max(budget // bytes_per_row, _FEWEST_HASHED_ROWS), MAX_TABLE_ROWS)
        budget -= rows * size
        bytes_per_row -= size
    return MAX_TABLE_ROWS
