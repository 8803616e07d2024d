"""Explains rows by scoring mixtures of each row with the background."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import model_columns
from jagline.batches.side.table import SideTable
from jagline.configs.common.errors import UserError
from jagline.configs.section import Spellings
from jagline.trainer.explanation.background import ROWS, background_of
from jagline.trainer.explanation.columns import Form, as_lists, column_forms, connected, in_form, parallel_lists
from jagline.trainer.explanation.shapley import Orders
from jagline.trainer.tasks.registry import Tasks

if TYPE_CHECKING:
    from torch import Tensor

Columns = dict[str, pa.Array]
# Returns a model's outputs for rows that have the encoder's columns, those of side tables included.
Forward = Callable[[Columns], "Tensor"]

# These bound the memory of one part of the rows, and of one call of the model.
_MIXED_ROWS_PER_PART = 1 << 14
_OUTPUTS_PER_PART = 1 << 21
_BYTES_PER_CALL = 32 << 20


class Explanation(NamedTuple):
    """`base` plus the sum of a row's contributions is its logit, or a regression's value."""

    scores: np.ndarray  # [rows, scores]
    base: np.ndarray  # [rows, scores]
    contributions: np.ndarray  # [rows, input columns, scores]


class Explainer:
    """Computes Shapley values for a model's input columns. It holds no weights, and threads may share it.

    The players of the Shapley values are the input columns. Parallel lists make one player, whose share they split
    equally. A side table's columns are part of their key's player. Transforms are computed anew for every mixed row,
    so their effect goes to the columns that they read.

    Attributes:
        input_columns: The columns that a caller gives, in the order of the contributions.
    """

    def __init__(self, encoder: Encoder, input_columns: Sequence[str], side_tables: Sequence[SideTable]) -> None:
        self._config = encoder.config
        self._tasks = Tasks(self._config)
        self.input_columns = list(input_columns)
        self._forms = column_forms(self._config)
        self._listed = {name: column.listed for name, column in model_columns(self._config).items()}
        self._background = background_of(encoder)
        self._event_times = {
            sequence.times
            for sequence in self._config.sequences.values()
            if sequence.times and self._forms[sequence.times] is Form.SECONDS
        }
        names = list(dict.fromkeys([*self.input_columns, *self._forms]))
        links = [[name] for name in names] + parallel_lists(self._config) + _side_links(side_tables, names)
        players = [[name for name in members if name in names] for members in connected(links)]
        # The players are sorted by name, so that the sampled orders do not depend on the order of the columns.
        self.players = sorted(filter(None, players), key=min)
        self._player_of = {name: player for player, members in enumerate(self.players) for name in members}
        self._orders = Orders(len(self.players))
        self._column_names = explanation_names(self._tasks, self.input_columns)
        for name, count in Counter(self._column_names).items():
            if count > 1:
                raise UserError(f"Two contributions would both be written as {name!r}. Rename a task or a column.")

    @property
    def predictions_per_row(self) -> int:
        return len(self._orders) + 1

    def parts(self, rows: Columns) -> Iterator[Columns]:
        """Yields the rows in parts that are small enough for `explain`."""
        by_outputs = _OUTPUTS_PER_PART // (self._orders.steps * self._tasks.width)
        size = max(min(_MIXED_ROWS_PER_PART // self.predictions_per_row, by_outputs), 1)
        for start in range(0, _row_count(rows), size):
            yield {name: values.slice(start, size) for name, values in rows.items()}

    def explain(self, rows: Columns, forward: Forward, rows_per_call: int) -> Explanation:
        """Explains one of the `parts` of rows that have the encoder's columns."""
        count = _row_count(rows)
        pool = self._after_background(rows)
        # Mixed rows repeat a row many times, and one row may hold a very long list or text.
        largest_row_bytes = sum(rows[name].nbytes for name in pool)
        rows_per_call = max(min(rows_per_call, _BYTES_PER_CALL // max(largest_row_bytes, 1)), 1)

        outputs = forward(rows)
        background = self._tasks.explained_values(forward({name: values[:ROWS] for name, values in pool.items()}))
        mixed = np.empty((count * len(self._orders), self._tasks.width))
        for start in range(0, len(mixed), rows_per_call):
            numbers = np.arange(start, min(start + rows_per_call, len(mixed)))
            mixed[numbers] = self._tasks.explained_values(forward(self._mixed_rows(pool, numbers)))
        mixed_by_row = mixed.reshape(count, len(self._orders), self._tasks.width)
        by_player = self._orders.shapley_values(background, self._tasks.explained_values(outputs), mixed_by_row)

        players = np.array([self._player_of[name] for name in self.input_columns])
        contributions = by_player[:, players] / np.bincount(players)[players, None]
        return Explanation(self._tasks.scores(outputs), np.tile(background.mean(0), (count, 1)), contributions)

    def joined(self, parts: Sequence[Explanation]) -> Explanation:
        no_scores = np.zeros((0, self._tasks.width))
        empty = Explanation(no_scores, no_scores, np.zeros((0, len(self.input_columns), self._tasks.width)))
        return Explanation(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def table(self, explanation: Explanation) -> pa.Table:
        """Returns the columns that `predict` writes, and then each score's base and contributions."""
        scores = self._tasks.columns(explanation.scores)
        added = np.concatenate([explanation.base[:, None], explanation.contributions], axis=1)
        by_column = added.transpose(2, 1, 0).reshape(len(self._column_names), len(added))
        return pa.table([*scores.values(), *by_column], [*scores, *self._column_names])

    def empty_table(self) -> pa.Table:
        return self.table(self.joined([]))

    def _after_background(self, rows: Columns) -> Columns:
        """Returns each column as the background's values followed by those of `rows`, all in one form."""
        pool = {}
        for name, form in self._forms.items():
            values = in_form(rows[name], form, self._listed[name])
            background = self._background.get(name)
            if background is None:
                background = pa.nulls(ROWS, values.type)
            # Keys are stored unsigned, and a view gives them the sign that these rows' keys have.
            pool[name] = pa.concat_arrays([background.view(values.type), values])
        return pool

    def _mixed_rows(self, pool: Columns, numbers: np.ndarray) -> Columns:
        """Returns the mixed rows with these numbers, which count those of each explained row in turn."""
        explained_rows, mixtures = np.divmod(numbers, len(self._orders))
        sources = np.where(
            self._orders.takes_row[mixtures].T, ROWS + explained_rows, self._orders.background_rows[mixtures]
        )
        mixed = {name: values.take(sources[self._player_of[name]]) for name, values in pool.items()}
        for name in self._event_times:
            row_time = str(self._config.data.time)
            old_row_times = pool[row_time].take(sources[self._player_of[name]])
            mixed[name] = with_same_ages(mixed[name], old_row_times, mixed[row_time])
        return mixed


def explanation_names(tasks: Tasks, input_columns: Sequence[str]) -> list[str]:
    """Returns the names of each score's base and contributions: `score_NAME` has `base_NAME`, and so on."""
    names = []
    for score in tasks.score_names():
        suffix = score.removeprefix("score")
        names += [f"base{suffix}", *(f"contribution{suffix}_{column}" for column in input_columns)]
    return names


def with_same_ages(event_times: pa.Array, old_row_times: pa.Array, new_row_times: pa.Array) -> pa.Array:
    """Returns the times that events must have to be as old at the new row times as they were at the old ones.

    A model sees an event's age, which must not change just because a history has been given to another row.
    """
    old_seconds = arrays.seconds(old_row_times)[0]
    new_seconds = arrays.seconds(new_row_times)[0]
    shifts = np.where((old_seconds > 0) & (new_seconds > 0), new_seconds - old_seconds, 0)
    entries, lengths, _ = arrays.ListCutter(None).cut(event_times)
    seconds = arrays.seconds(entries)[0]
    return as_lists(pa.array(np.where(seconds > 0, seconds + np.repeat(shifts, lengths), seconds)), lengths)


def _side_links(side_tables: Sequence[SideTable], names: Sequence[str]) -> list[list[str]]:
    """Returns each side table's key with the columns that it adds, spelled as in `names` where they are among those."""
    spellings = Spellings(names)
    keys = Spellings(side.on for side in side_tables)
    links = []
    for side in side_tables:
        # An added column that the model does not read matters if it is the key of a later side table.
        added = [spellings.find(name) or keys.find(name) for name in side.schema.names]
        links.append([spellings.find(side.on) or side.on, *filter(None, added)])
    return links


def _row_count(rows: Mapping[str, pa.Array]) -> int:
    return len(next(iter(rows.values())))
