"""The profile pass over the training rows, shared among ranks and threads by column.

Each column is still read in one order by one thread, so the result cannot depend on how many there are.
"""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.numpy

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.labels.profile import LabelProfile
from jagline.batches.keys import compiled
from jagline.batches.keys.hashing import uniform
from jagline.batches.planning.plan import DataPlan, RowRange
from jagline.batches.planning.reading import RowGroupReader, located
from jagline.batches.planning.splits import split
from jagline.batches.schema.profile import SAMPLE_SALT, ColumnProfile
from jagline.batches.sources.base import Source, UnreadableRowGroupError
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig, FeatureConfig

_PLAN_KEYS = {"valid", "valid_ratio", "train_ratio", "split", "time", "group", "on_error", "profile_rows"}
_PLAN_KEYS |= {"request", "split_by", "split_after"}


@dataclass(frozen=True)
class Ranks:
    """What the pass needs from a job's ranks. The default is one thread of one process."""

    rank: int = 0
    size: int = 1
    cores: int = 1
    broadcast: Callable[[bytes], bytes] = lambda content: content  # rank 0's bytes, on every rank
    gather: Callable[[bytes], list[bytes]] = lambda content: [content]  # every rank's bytes, on rank 0


@dataclass
class Profile:
    rows: int
    columns: dict[str, ColumnProfile]
    labels: dict[str, LabelProfile]


class _Error(NamedTuple):
    """A failure to read. The smallest is reported, so the message does not depend on how the work was shared."""

    first_row_id: int
    column_index: int  # -1 if the whole microshard failed
    message: str


@dataclass
class _Outcome:
    """The result of reading some of the columns. A microshard is named by its first row's number in the source."""

    rows: int = 0
    unreadable: list[int] = field(default_factory=list)
    errors: list[_Error] = field(default_factory=list)

    def add(self, other: "_Outcome") -> None:
        self.rows = max(self.rows, other.rows)
        self.unreadable += other.unreadable
        self.errors += other.errors

    def raise_first_error(self) -> None:
        if self.errors:
            raise UserError(min(self.errors).message)


def read_profile(
    plan: DataPlan, data: DataConfig, wanted: Mapping[str, tuple[FeatureConfig, int]], labels: list[str], ranks: Ranks
) -> Profile:
    """Profiles the plan's rows, or about `data.profile_rows` of them, spread over its row groups.

    It runs on rank 0, while the other ranks are in `help_profile`. `wanted` has each column's feature and the capacity
    of its counter.
    """
    source = plan.selection.source
    weights = {column: source.row_bytes([column]) for column in wanted} if ranks.size * ranks.cores > 1 else {}
    request: dict[str, Any] = {
        "data": data.model_dump(include=_PLAN_KEYS),
        "window_rows": plan.window_rows,
        "columns": {column: [feature.model_dump(), capacity] for column, (feature, capacity) in wanted.items()},
        "weights": weights,
        "unreadable": [],
    }
    while True:
        ranks.broadcast(json.dumps(request).encode())
        label_profiles = {label: LabelProfile() for label in labels}
        columns, outcome = _read_share(plan, request, label_profiles, ranks)
        for content in ranks.gather(b"")[1:]:
            rank_columns, rank_outcome = _unpacked(content, source, request)
            columns |= rank_columns
            outcome.add(rank_outcome)
        # A microshard that is damaged in one column must be skipped in all. Other threads have already counted it, so
        # the pass starts again.
        if not outcome.unreadable or ranks.size * ranks.cores == 1:
            break
        request["unreadable"] += outcome.unreadable
    outcome.raise_first_error()
    return Profile(outcome.rows, {column: columns[column] for column in wanted}, label_profiles)


def help_profile(source: Source, ranks: Ranks) -> None:
    """Profiles this rank's share of the columns whenever rank 0 asks, until that broadcasts empty bytes."""
    while content := ranks.broadcast(b""):
        request = json.loads(content)
        plan = DataPlan(split(source, DataConfig(**request["data"]))[0], request["window_rows"])
        ranks.gather(_packed(*_read_share(plan, request, {}, ranks)))


def training_columns(
    plan: DataPlan, columns: Sequence[str], row_limit: int
) -> Iterator[tuple[dict[str, pa.Array], np.ndarray]]:
    """Yields the plan's rows in order, or about `row_limit` of them, with their numbers in the source."""
    names = {name: plan.selection.source.require(name) for name in columns}
    outcome = _Outcome()
    row_ranges = _profiled_ranges(plan, row_limit)
    for row_range, rows, kept in _selected_rows(plan, row_ranges, [*names.values()], set(), set(), outcome):
        yield {name: rows.column(spelling) for name, spelling in names.items()}, kept + row_range.first_row_id
    outcome.raise_first_error()


def _read_share(
    plan: DataPlan, request: Mapping[str, Any], labels: Mapping[str, LabelProfile], ranks: Ranks
) -> tuple[dict[str, ColumnProfile], _Outcome]:
    """Profiles this rank's share of the columns. Its first thread also reads the labels."""
    source = plan.selection.source
    weights = request["weights"]
    row_limit = request["data"]["profile_rows"]
    unreadable = set(request["unreadable"])
    column_indices = {column: index for index, column in enumerate(dict.fromkeys([*request["columns"], *labels]))}
    rank_columns = _shares(list(request["columns"]), weights, ranks.size)[ranks.rank]
    profiles = {column: _empty_profile(source, request, column) for column in rank_columns}
    row_ranges = _profiled_ranges(plan, row_limit)
    stopped = threading.Event()
    compiled.count_work(min(plan.rows, row_limit) * sum(bool(profile.counter) for profile in profiles.values()))

    def read(columns: list[str], labels: Mapping[str, LabelProfile]) -> _Outcome:
        outcome = _Outcome()
        names = {name: source.require(name) for name in [*columns, *labels]}
        coded = {names[name] for name in columns if profiles[name].takes_dictionaries}
        coded -= {names[name] for name in labels}
        for row_range, rows, kept in _selected_rows(plan, row_ranges, [*names.values()], coded, unreadable, outcome):
            row_ids = kept + row_range.first_row_id
            draws = uniform(row_ids, SAMPLE_SALT) * min(plan.rows, row_limit)
            for name, spelling in names.items():
                try:
                    if name in columns:
                        profiles[name].add(rows.column(spelling), row_ids, draws)
                    if name in labels:
                        labels[name].add(rows.column(spelling))
                except BadValueError as error:
                    error.column = name
                    message = str(located(error, source, row_range.row_group, (kept + row_range.start).tolist()))
                    outcome.errors.append(_Error(row_range.first_row_id, column_indices[name], message))
            outcome.rows += len(kept)
            if outcome.errors or stopped.is_set():
                break
        return outcome

    first, *others = _shares(rank_columns, weights, ranks.cores)
    with ThreadPoolExecutor(ranks.cores, "jagline-profile") as pool:
        try:
            running = [pool.submit(read, columns, {}) for columns in others if columns]
            outcome = read(first, labels) if first or not ranks.rank else _Outcome()
            for future in running:
                outcome.add(future.result())
        finally:
            stopped.set()  # An interrupt then need not wait for the rest of the pass.
    return profiles, outcome


def _shares(columns: list[str], weights: Mapping[str, float], count: int) -> list[list[str]]:
    """Divides the columns into `count` lists of nearly equal weight."""
    shares: list[list[str]] = [[] for _ in range(count)]
    loads = np.zeros(count)
    for column in sorted(columns, key=lambda column: -weights.get(column, 1.0)):
        lightest = int(loads.argmin())
        shares[lightest].append(column)
        loads[lightest] += weights.get(column, 1.0)
    return shares


def _profiled_ranges(plan: DataPlan, row_limit: int) -> list[RowRange]:
    if plan.rows <= row_limit:
        return plan.row_ranges
    leases = DataPlan(plan.selection, min(plan.window_rows, row_limit), shuffle=True).leases(0)
    chosen = (row_range for lease in leases if lease.start < row_limit for row_range in lease.row_ranges)
    return sorted(chosen, key=lambda row_range: row_range.first_row_id)


def _selected_rows(
    plan: DataPlan,
    row_ranges: Sequence[RowRange],
    columns: list[str],
    coded: set[str],
    unreadable: set[int],
    outcome: _Outcome,
) -> Iterator[tuple[RowRange, pa.RecordBatch, np.ndarray]]:
    """Yields each microshard with its selected rows, and their indices in it.

    It stops a row group at a microshard in `unreadable`, and notes any new failure in `outcome`. The columns in `coded`
    may come as dictionaries.
    """
    selection = plan.selection
    columns = list(dict.fromkeys([*columns, *filter(None, [selection.column])]))
    for row_group, group_ranges in groupby(row_ranges, lambda row_range: row_range.row_group):
        reader = RowGroupReader(selection.source, row_group, columns, plan.decode_rows, coded - {selection.column})
        for row_range in group_ranges:
            if row_range.first_row_id in unreadable:
                break
            try:
                rows = reader.read(row_range.start, row_range.rows)
                mask = selection.mask(row_range.first_row_id, rows)
            except UserError as error:
                if isinstance(error, UnreadableRowGroupError) and selection.skip_unreadable:
                    outcome.unreadable.append(row_range.first_row_id)
                    break
                outcome.errors.append(_Error(row_range.first_row_id, -1, str(error)))
                return
            kept = np.arange(row_range.rows) if mask is None else np.flatnonzero(mask)
            yield row_range, rows if mask is None else rows.filter(mask), kept


def _empty_profile(source: Source, request: Mapping[str, Any], column: str) -> ColumnProfile:
    feature, capacity = request["columns"][column]
    return ColumnProfile(source.schema.field(column).type, FeatureConfig(**feature), capacity)


def _packed(profiles: Mapping[str, ColumnProfile], outcome: _Outcome) -> bytes:
    header = {"columns": list(profiles), "outcome": vars(outcome)}
    arrays = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for number, profile in enumerate(profiles.values()):
        arrays |= {f"{number}/{name}": array for name, array in profile.state().items()}
    return safetensors.numpy.save(arrays)


def _unpacked(content: bytes, source: Source, request: Mapping[str, Any]) -> tuple[dict[str, ColumnProfile], _Outcome]:
    arrays = safetensors.numpy.load(content)
    header = json.loads(arrays.pop("header").tobytes())
    states: list[dict[str, np.ndarray]] = [{} for _ in header["columns"]]
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        states[int(number)][name] = array
    profiles = {column: _empty_profile(source, request, column) for column in header["columns"]}
    for profile, state in zip(profiles.values(), states, strict=True):
        profile.load(state)
    outcome = _Outcome(**header["outcome"])
    outcome.errors = [_Error(*error) for error in outcome.errors]
    return profiles, outcome
