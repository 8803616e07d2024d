"""Finds what ties rows to one another: an event time, sessions, and the columns in which copies agree."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.planning.row_keys import combined, distinct, value_keys
from jagline.batches.schema.copies import alike_by_chance, copied_share
from jagline.batches.schema.roles import FIRST_SECOND, ID_WORDS, LAST_SECOND, TIME_WORDS, words

_EVENT_WORDS = TIME_WORDS | {"event", "unix", "epoch", "utc", "ms", "dt", "ds", "day", "hour", "when"}
_CLOCK_WORDS = _EVENT_WORDS | {"created", "logged", "occurred"}
# A time with one of these in its name belongs to a person or a thing, and not to the row's event.
_ATTRIBUTE_WORDS = {
    *("birth", "birthday", "birthdate", "born", "dob", "signup", "registered", "registration", "joined", "join"),
    *("since", "until", "first", "last", "previous", "prev", "next", "release", "released", "founded", "hired"),
    *("hire", "built", "expiry", "expires", "expiration", "due", "user", "customer", "account", "member", "item"),
    *("product",),
}
_SESSION_WORDS = {"session", "sessionid", "sess", "request", "requestid", "req", "search", "srch", "qid", "visit"}
_SESSION_WORDS |= {"slate", "pageview", "auction", "basket"}
# These are not sessions. They occur again in future rows, so what a model remembers about one is no leak.
_CATALOGUE_WORDS = {"item", "product", "sku", "shop", "store", "ad", "campaign", "category", "brand", "movie", "video"}
USER_WORDS = {"user", "userid", "uid", "customer", "member", "visitor", "account", "client"}

_LONGEST_SPAN = 20 * 365 * 86_400
_MOSTLY_PRESENT = 0.9
_NEARLY_UNIQUE = 0.9
_FEWEST_GROUPS = 30
_FEWEST_SCATTERED_GROUPS = 100
_LARGEST_SCATTERED_GROUP = 25  # in rows, on average
# Labels may differ within a session at most this much, relative to how much they differ between any two rows.
_MOST_DISAGREEMENT = 0.3
_FEWEST_CHANCE_DISAGREEMENTS = 20
_FEW_CLASSES = 20


class Structure:
    """Analyses a sample of `rows`, in the order of their source. `inputs` are the columns that a model may read."""

    def __init__(self, rows: pa.Table, inputs: Sequence[str], labels: Sequence[str]) -> None:
        self.rows = rows
        self._inputs = sorted(inputs)
        self._labels = list(labels)
        self._scalars = [
            field.name for field in rows.schema if not arrays.is_list(field.type) and field.name not in labels
        ]
        self._keys = {name: value_keys(rows[name]) for name in dict.fromkeys([*self._scalars, *inputs])}
        self._distinct = {name: len(distinct(keys)) for name, keys in self._keys.items()}

    def event_times(self) -> list[str]:
        """Returns the columns that may hold the time of each row's event, the likeliest first."""
        columns = [name for name, times in self._time_columns.items() if self._is_event_time(name, times)]
        return sorted(columns, key=lambda name: (not _EVENT_WORDS.issuperset(words(name)), len(words(name))))

    @cached_property
    def content(self) -> list[str]:
        """The inputs in which a copy agrees with its original: all but row IDs, times and constants."""
        varied = (name for name in self._inputs if self._distinct[name] > 1)
        return [name for name in varied if name not in self._time_columns and not self._is_row_id(name)]

    @cached_property
    def has_copies(self) -> bool:
        return bool(copied_share(self.rows, None, self.content, self._labels))

    def identifying(self, fewest: int) -> list[str] | None:
        """Returns columns that tell these rows apart but for their copies, or None if rows are often alike by chance.

        Past the `fewest` most varied columns, it takes only as many as are needed, since each costs a pass.
        """
        for columns in (self.content, [name for name in self._inputs if self._distinct[name] > 1]):
            if not alike_by_chance(self.rows, columns, self._labels):
                # Columns of similar variety are ordered by name, so that tomorrow's rows likely give the same choice.
                ranked = sorted(columns, key=lambda name: (name not in self._scalars, -self._variety(name)))
                count = fewest
                wanted = 0.999 * self._combinations(ranked) if count < len(ranked) else 0
                while count < len(ranked) and self._combinations(ranked[:count]) < wanted:
                    count *= 2
                return sorted(ranked[:count])
        return None

    def session(self) -> str | None:
        """Returns the column of a session or request: one that is named so, or whose small groups share their label."""
        columns = [name for name in self._scalars if self._has_groups(name) and self._is_session(name)]
        return min(columns, key=self._distinct.__getitem__, default=None)

    def shared_columns(self) -> list[str]:
        """Returns the columns in which rows agree if they are of one session, or copies. Empty if there are neither."""
        session = self.session()
        if session:
            return [session]
        return self.content if self.has_copies else []

    def rows_per_group(self, name: str) -> float:
        return len(self.rows) / self._distinct[name]

    def _variety(self, name: str) -> int:
        """Returns a coarse measure of the column's distinct values, which a few more of them rarely change."""
        return self._distinct[name].bit_length() // 2

    def _combinations(self, columns: Sequence[str]) -> int:
        return len(distinct(combined(self._keys[name] for name in columns)))

    def _present(self, name: str) -> np.ndarray:
        present = canonical_keys(self.rows[name].combine_chunks())[1]
        return np.ones(len(self.rows), bool) if present is None else present

    def _is_row_id(self, name: str) -> bool:
        if name not in self._scalars or self._distinct[name] < _NEARLY_UNIQUE * len(self.rows):
            return False
        if not pa.types.is_floating(self.rows[name].type):
            return True
        values = arrays.numbers(self.rows[name].combine_chunks())[0]
        return bool((values == np.trunc(values)).all())

    @cached_property
    def _time_columns(self) -> dict[str, np.ndarray]:
        """The seconds of each column that holds times of any meaning, without the missing ones."""
        seconds = {name: _seconds(name, self.rows[name].combine_chunks()) for name in self._scalars}
        return {name: times for name, times in seconds.items() if times is not None}

    def _is_event_time(self, name: str, times: np.ndarray) -> bool:
        named = set(words(name))
        if len(times) < _MOSTLY_PRESENT * len(self.rows) or named & _ATTRIBUTE_WORDS:
            return False
        if named and named <= _EVENT_WORDS:
            return True
        earliest, latest = np.quantile(times, [0.01, 0.99])
        if latest - earliest >= _LONGEST_SPAN:
            return False
        return not any(self._is_attribute_of(name, other) for other in self._scalars)

    def _is_attribute_of(self, time: str, entity: str) -> bool:
        """Returns whether `time` is an attribute of `entity`, as a sign-up date is of a user.

        A session may have a single time too, but its rows lie together, whereas an entity's are spread over the sample.
        """
        repeats = len(self.rows) - self._distinct[entity]
        if entity in self._time_columns or _names_session(entity) or repeats < 0.2 * len(self.rows):
            return False
        if not set(words(entity)) & (USER_WORDS | _CATALOGUE_WORDS) and self._lies_together(entity):
            return False
        return self._combinations([entity, time]) - self._distinct[entity] < 0.01 * repeats

    def _lies_together(self, name: str) -> bool:
        """Returns whether rows with the same value mostly follow one another."""
        keys = self._keys[name]
        return bool(np.count_nonzero(keys[1:] == keys[:-1]) > 0.8 * (len(keys) - self._distinct[name]))

    def _has_groups(self, name: str) -> bool:
        return (
            _FEWEST_GROUPS <= self._distinct[name] <= len(self.rows) - _FEWEST_GROUPS
            and self._present(name).mean() >= _MOSTLY_PRESENT
            # A value that a large share of the rows have, such as an amount of 0, is no session.
            and np.unique(self._keys[name], return_counts=True)[1].max() <= 0.2 * len(self.rows)
        )

    def _is_session(self, name: str) -> bool:
        if _names_session(name):
            return True
        small = (
            self._distinct[name] >= _FEWEST_SCATTERED_GROUPS and self.rows_per_group(name) <= _LARGEST_SCATTERED_GROUP
        )
        if set(words(name)) & _CATALOGUE_WORDS or not (small or self._lies_together(name)):
            return False
        # Copies share their label too, and say nothing about groups.
        rows = self._originals[self._present(name)[self._originals]]
        values = self._keys[name][rows]
        if not arrays.is_text(self.rows[name].type):
            values = arrays.numbers(self.rows[name].combine_chunks())[0][rows]
        order = np.argsort(values, kind="stable")
        same = values[order][1:] == values[order][:-1]
        for disagreement, chance in self._label_differences(rows[order]):
            shared = same.any() and disagreement[same].mean() <= _MOST_DISAGREEMENT * chance
            # Where neighbouring values agree as well, the column is an amount that decides the label.
            smooth = not same.all() and disagreement[~same].mean() <= 0.5 * chance
            named = bool(set(words(name)) & ID_WORDS)
            if shared and (named or not smooth) and same.sum() * chance >= _FEWEST_CHANCE_DISAGREEMENTS:
                return True
        return False

    @cached_property
    def _originals(self) -> np.ndarray:
        """The indices of the rows that are not copies of an earlier row."""
        if not self.has_copies:
            return np.arange(len(self.rows))
        return np.sort(np.unique(combined(self._keys[name] for name in self.content), return_index=True)[1])

    def _label_differences(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        """Yields for each label how much each of `rows` differs from the next, and how much any two rows do."""
        for values, is_amount in self._label_values:
            chosen = values[rows]
            if is_amount:
                yield np.square(np.diff(chosen)), 2 * float(values.var())
            else:
                shares = np.bincount(values) / len(values)
                yield chosen[1:] != chosen[:-1], 1 - float(shares @ shares)

    @cached_property
    def _label_values(self) -> list[tuple[np.ndarray, bool]]:
        """Each label's values, and whether it is an amount. Amounts are ranks from 0 to 1, and classes are numbers."""
        targets = []
        for label in self._labels:
            column = self.rows[label].combine_chunks()
            numeric = not (arrays.is_text(column.type) or arrays.is_list(column.type))
            values = arrays.numbers(column)[0] if numeric else value_keys(column)
            _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
            if numeric and len(counts) > _FEW_CLASSES:
                targets.append(((counts.cumsum() - counts / 2)[codes] / len(codes), True))
            else:
                targets.append((codes, False))
        return targets


def _names_session(name: str) -> bool:
    """Returns whether the name is that of a session, as `session_id` and `search` are, but not `session_length`."""
    named = [word for word in words(name) if word not in ID_WORDS]
    return bool(named) and (named[-1] in _SESSION_WORDS or words(name)[-2:] == ["query", "id"])


def _seconds(name: str, column: pa.Array) -> np.ndarray | None:
    """Returns the times that the column holds, or None if it holds something else."""
    named = words(name)
    try:
        if arrays.is_text(column.type):
            arrays.parsed_times(column[:16])  # Most text fails here already, which is cheap.
            column = arrays.parsed_times(column)
        if not (pa.types.is_timestamp(column.type) or _CLOCK_WORDS.intersection(named)):
            return None
        times, present = arrays.seconds(column)
    except (BadValueError, pa.ArrowInvalid):
        return None
    times = times if present is None else times[present]
    if not len(times) or pa.types.is_timestamp(column.type):
        return times if len(times) else None
    earliest, latest = np.quantile(times, [0.01, 0.99])
    # A clock may also count from its own start. `time` alone is as often a duration, unless the rows are in its order.
    counts_up = named == ["time"] and bool((np.diff(times) >= 0).all())
    since_1970 = earliest >= FIRST_SECOND and latest <= LAST_SECOND
    return times if since_1970 or counts_up or named in (["timestamp"], ["event", "time"]) else None
