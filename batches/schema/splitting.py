"""Chooses the split from the data, so that validation rows are as new to the model as its future rows will be."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jagline.batches.encode import arrays
from jagline.batches.planning.row_keys import row_keys, value_keys
from jagline.batches.planning.samples import leading_rows
from jagline.batches.planning.splits import MOST_TIED_ROWS, Selection, ordered_times
from jagline.batches.schema.columns import Declared
from jagline.batches.schema.copies import has_distant_copies
from jagline.batches.schema.roles import words
from jagline.batches.schema.structure import USER_WORDS, Structure
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.data import DataConfig
from jagline.configs.run import RunConfig

_MOST_VALIDATION_ROWS = 2_000_000
_HASHED_VALUES = 16_000_000
_FEWEST_HASHED_COLUMNS = 4
_MOST_HASHED_COLUMNS = 32
# A split by time may hold out this share of the rows, so that data of two days can validate on the second.
_LARGEST_TIME_SHARE = 0.55
_LARGE_GROUP = 100
_FEWEST_FRESH_ROWS = 200
_FEWEST_TIMED_ROWS = 50
_IDENTITY_SAMPLE = 20_000
_LIST_METRICS = ("ndcg", "recall", "mrr")


def with_split(
    source: Source, config: RunConfig, declared: Declared, labels: Sequence[str], trained_until: int | None = None
) -> RunConfig:
    """Returns the config with its split resolved.

    `trained_until` is the newest time among the rows of a model that this one will be compared with.
    """
    data = config.data
    if data.split == "last":
        raise UserError("data.split=last applies only to a log of events. For rows, leave data.split unset.")
    ratio = data.valid_ratio
    if ratio is None:
        ratio = float(f"{min(0.1, _MOST_VALIDATION_ROWS / source.rows):.2g}")
    group = data.group or (None if data.split == "user" else data.request)
    data = data.replace(valid_ratio=ratio, group=group)
    if data.split is None and ratio and not data.valid:
        chooser = _SplitChooser(source, config.replace(data=data), declared, labels)
        data = data.replace(**chooser.split_keys(trained_until), split_inferred=True)
    elif data.split is None:
        data = data.replace(split="random", split_inferred=None)
    elif data.split == "time" and data.split_inferred and ratio and not data.valid:
        data = data.replace(split_after=_renewed_cut(source, data, trained_until))
    if data.split in ("group", "content") and not data.split_by:
        if data.split == "group" and not data.group:
            raise UserError("data.split=group needs a column to split by. Set data.split_by.")
        data = data.replace(split_by=[data.group] if data.split == "group" else sorted(declared.features))
    return config.replace(data=data)


def describe_split(data: DataConfig) -> str | None:
    """Returns a sentence on which rows validate and why, if the run splits any off."""
    if data.valid or not data.valid_ratio:
        return None
    columns = data.split_by or []
    listed = ", ".join(columns[:4]) + (f" and {len(columns) - 4} more" if len(columns) > 4 else "")
    tied = f", and rows that agree in {listed} stay with the first of them" if columns else ""
    how, why = {
        "time": (f"by time: the newest rows by {data.time}{tied}", "the model's future rows will be later ones too"),
        "group": (f"by group: all rows of some values of {listed}", "rows of one group give each other's label away"),
        "user": (f"by group: all rows of some values of {data.group}", ""),
        "content": (f"by a hash of {listed}", "the rows have no event time or session, and copies must stay together"),
        "random": ("at random", "the rows have no event time or session, and equal ones are equal by chance"),
        "tail": ("from the last row groups", "the rows have no event time or session, and are too many to read twice"),
    }[data.split or "random"]
    return f"Validation rows are split off {how}" + (f", as {why}." if data.split_inferred and why else ".")


def cuts_groups(config: RunConfig) -> bool:
    """Returns whether an inferred split scatters the groups of `data.group`, and no list metric is asked for."""
    data = config.data
    keeps_groups = data.split in ("time", "tail") or data.split_by == [data.group]
    return bool(data.split_inferred and data.group and not (data.valid or keeps_groups or _asks_for_lists(config)))


def _asks_for_lists(config: RunConfig) -> bool:
    metrics = [*config.train.metrics, config.train.monitor or ""]
    return any(name in metric for metric in metrics for name in _LIST_METRICS)


def identity_columns(
    source: Source, data: DataConfig, inputs: Sequence[str], labels: Sequence[str]
) -> tuple[list[str], str | None]:
    """Returns the columns in which a row must differ from the training rows to be a new one, and the time column."""
    if data.split_by and data.valid_ratio and not data.valid:
        return data.split_by, data.time
    structure = structure_of(source, data, inputs, labels, _IDENTITY_SAMPLE)
    time = source.require(data.time) if data.time else next(iter(structure.event_times()), None)
    if session := data.request or structure.session():
        return [session], time
    columns = structure.identifying(_FEWEST_HASHED_COLUMNS) or []
    if columns and time and not structure.has_copies:
        columns = sorted({*columns, time})
    return columns, time


def _hashed_columns(rows: int) -> int:
    """Returns how many columns are worth hashing in this many rows."""
    return min(max(_HASHED_VALUES // max(rows, 1), _FEWEST_HASHED_COLUMNS), _MOST_HASHED_COLUMNS)


def structure_of(
    source: Source, data: DataConfig, inputs: Sequence[str], labels: Sequence[str], most_rows: int | None = None
) -> Structure:
    """Samples the source's first rows. It reads ignored columns too, as they may hold the time or the session."""
    scalars = [field.name for field in source.schema if not arrays.is_list(field.type) and field.name != data.weight]
    inputs = [source.require(name) for name in inputs]
    labels = [source.require(name) for name in labels]
    everything = Selection(source, source.row_groups, skip_unreadable=data.on_error == "skip")
    try:
        rows = leading_rows(everything, list(dict.fromkeys([*scalars, *inputs, *labels])), most_rows)
    except UserError:  # A bad value in a column that the model does not read must not stop the run.
        needed = [source.require(name) for name in (data.time, data.group, data.request) if name]
        rows = leading_rows(everything, list(dict.fromkeys([*needed, *inputs, *labels])), most_rows)
    return Structure(rows, inputs, labels)


class _SplitChooser:
    """Chooses the split for a config that sets none: by time if it can, else by group, else by content."""

    def __init__(self, source: Source, config: RunConfig, declared: Declared, labels: Sequence[str]) -> None:
        self._source = source
        self._config = config
        self._data = config.data
        self._ratio = config.data.valid_ratio or 0.0
        self._inputs = list(declared.features)
        self._labels = [source.require(label) for label in labels]
        self._structure = structure_of(source, config.data, self._inputs, labels)

    def split_keys(self, trained_until: int | None) -> dict[str, Any]:
        """Returns the keys of `data` that make the split."""
        source = self._source
        data = self._data
        structure = self._structure
        if len(structure.rows) < 2:
            return {"split": "random"}
        session = source.require(data.request) if data.request else structure.session()
        identifying = structure.identifying(_hashed_columns(source.rows))
        times = self._time_columns()
        tied = None  # Rows that agree in these columns must stay on one side of a split by time.
        if session:
            tied = [session]
        elif times and self._has_copies(identifying):
            tied = identifying
        for column in times:
            if keys := self._by_time(column, tied, trained_until):
                return keys
        if group := self._group(session):
            return {"split": "group", "split_by": [group]}
        # Hashed rows lie in every row group, so each validation would decode all of them again.
        large = source.rows * 0.1 > 2 * _MOST_VALIDATION_ROWS and len(source.row_groups) * self._ratio >= 1
        if large and not structure.has_copies:
            return {"split": "tail"}
        return {"split": "content", "split_by": identifying} if identifying else {"split": "random"}

    def _has_copies(self, columns: list[str] | None) -> bool:
        source = self._source
        if columns is None or not set(columns) <= set(self._structure.content):
            return False
        if self._structure.has_copies or not len(self._structure.rows) < source.rows <= MOST_TIED_ROWS:
            return self._structure.has_copies
        rows = Selection(source, source.row_groups, skip_unreadable=self._data.on_error == "skip")
        return has_distant_copies(rows, columns, self._labels)

    def _time_columns(self) -> list[str]:
        if self._data.time:
            return [self._source.require(self._data.time)]
        if self._source.rows < _FEWEST_TIMED_ROWS:
            return []
        # Sequences count their events' ages from `data.time`, which would bring an ignored column back into the model.
        has_lists = any(arrays.is_list(self._source.schema.field(name).type) for name in self._inputs)
        return [name for name in self._structure.event_times() if name in self._inputs or not has_lists]

    def _by_time(self, column: str, tied: list[str] | None, trained_until: int | None) -> dict[str, Any] | None:
        """Returns the keys of a split by this column, or None if its times cannot divide the rows usefully."""
        oversized = self._source.rows > MOST_TIED_ROWS
        try:
            ordered = ordered_times(self._source, column, None if oversized else tied, self._data.on_error == "skip")
        except UserError:
            if self._data.time:
                raise
            return None
        cut = _time_cut(ordered, self._ratio)
        if cut is None:
            return None
        times, present = arrays.seconds(self._structure.rows[column].combine_chunks())
        later = times > cut if present is None else (times > cut) & present
        if tied and oversized:
            if self._data.request:
                return self._requests_by_time(column, cut)
            # There are too many rows to tie together, so the cut must separate few of them by itself.
            keys = row_keys(self._structure.rows, tied)
            if np.isin(keys[later], keys[~later]).sum() > 0.05 * later.sum():
                return None
            tied = None
        if not tied and not self._leaves_classes_to_train(later):
            return None
        cut = _cut_after_earlier_model(cut, trained_until, ordered, self._source.rows)
        return {"split": "time", "time": self._data.time or column, "split_by": tied, "split_after": cut}

    def _requests_by_time(self, column: str, cut: int) -> dict[str, Any] | None:
        """Returns the keys of a split by time that ties no rows, or None unless each request has a single time."""
        rows = self._structure.rows
        request = self._source.require(str(self._data.request))
        if len(np.unique(row_keys(rows, [request, column]))) > len(np.unique(value_keys(rows[request]))):
            return None
        return {"split": "time", "time": self._data.time or column, "split_after": cut}

    def _leaves_classes_to_train(self, later: np.ndarray) -> bool:
        """Returns False if the time decides the label, as when one class was exported after the other."""
        labels = (value_keys(self._structure.rows[label]) for label in self._labels)
        return not any(len(np.unique(keys[~later])) == 1 < len(np.unique(keys)) for keys in labels)

    def _group(self, session: str | None) -> str | None:
        """Returns the column whose groups stay whole.

        Metrics within `data.group` need whole groups. But a user comes again, and a model should be measured on users
        that it knows, so users are cut unless such a metric is asked for.
        """
        data = self._data
        if data.request or not data.group:
            return session
        group = self._source.require(data.group)
        asked = _asks_for_lists(self._config)
        recurs = bool(USER_WORDS & set(words(group))) or self._structure.rows_per_group(group) >= _LARGE_GROUP
        enough = len(self._structure.rows) / self._structure.rows_per_group(group) * self._ratio >= 2
        return session or (group if enough and (asked or not recurs) else None)


def _renewed_cut(source: Source, data: DataConfig, trained_until: int | None) -> int | None:
    """Returns the cut for a resolved config, which may meet newer rows. On the same rows, it keeps its cut."""
    ordered = ordered_times(source, source.require(str(data.time)), data.split_by, data.on_error == "skip")
    cut = _time_cut(ordered, data.valid_ratio or 0.0)
    if cut is None:
        return None
    if data.split_after is not None and cut <= data.split_after < ordered[-1]:
        cut = data.split_after
    return _cut_after_earlier_model(cut, trained_until, ordered, source.rows)


def _cut_after_earlier_model(cut: int, trained_until: int | None, ordered: np.ndarray, rows: int) -> int:
    """Moves the cut to the end of an earlier model's rows, if enough rows are left after it.

    Rows that the earlier model has trained on cannot judge it, so holding them out would only handicap the new one.
    """
    if trained_until is None or trained_until <= cut:
        return cut
    return trained_until if np.mean(ordered > trained_until) * rows >= _FEWEST_FRESH_ROWS else cut


def _time_cut(ordered: np.ndarray, ratio: float) -> int | None:
    """Returns the last time that trains. Where times are as coarse as days, it takes the nearest change of time."""
    if len(ordered) < 2:
        return None
    held_out = min(max(round(len(ordered) * ratio), 1), len(ordered) - 1)
    last_time = ordered[len(ordered) - held_out - 1]
    previous_time = ordered[max(int(np.searchsorted(ordered, last_time)) - 1, 0)]
    for cut in (last_time, previous_time):
        if ratio / 3 <= np.mean(ordered > cut) <= max(_LARGEST_TIME_SHARE, 1.5 * ratio):
            return int(cut)
    return None
