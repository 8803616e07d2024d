"""A log as ranking reads it: with its label as a number, and its users in an order that is easy to share out."""

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.events.log import EVENT_ORDER, EventLog
from jagline.batches.features.labels.profile import LabelProfile
from jagline.batches.features.labels.registry import label_of
from jagline.batches.features.rows import reading
from jagline.batches.keys.hashing import salted
from jagline.batches.planning.reading import located
from jagline.batches.schema.tasks import resolve_task
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.events import EventsConfig
from jagline.configs.tasks import TaskConfig

# Decimals add up exactly, so a sum depends neither on threads nor on the events after it.
LABEL_MEAN = "(sum(label::DECIMAL(38, 12)) OVER {0})::DOUBLE / count(label) OVER {0}"
_LARGEST_LABEL = 1e16
_USER_SALT = 31
_CHUNK_ROWS = 1 << 16
_PROFILED_ROWS = 1 << 21


def user_hashes(keys: np.ndarray) -> np.ndarray:
    """Returns evenly spread hashes of the users' keys. No two keys share a hash."""
    return salted(keys, _USER_SALT)


class RankingLog(EventLog):
    """A log whose copy also has `user_hash` and, given a task, `label` as a number.

    The label as written is then the last of `extras`.
    """

    time: str

    def __init__(self, source: Source, events: EventsConfig, extras: list[str], task: TaskConfig | None) -> None:
        super().__init__(source, events, [*extras, str(task.label)] if task else extras)
        if self.time is None:
            raise UserError("Ranking rows need the log's time column. Name it with --time, or with events.time.")
        self._label = label_of(str(task.label), task) if task else None
        self.label = self.extras[-1] if task else None

    @property
    def timestamps(self) -> bool:
        return self.time_type is not None

    def sorted_events(self, condition: str) -> str:
        """Returns the query for the events whose users meet the SQL `condition`, sorted by user and then by time."""
        extras = [f"x{index}" for index in range(len(self.extras))]
        order = f"{EVENT_ORDER}, hash({', '.join(extras)})" if extras else EVENT_ORDER
        columns = ["user_hash", "item_key", "time", "tie", '"user"', "item", *extras]
        if self.label:
            columns += ["label", LABEL_MEAN.format("(PARTITION BY user_hash ORDER BY time)") + " AS label_mean"]
        return f"SELECT {', '.join(columns)} FROM events WHERE {condition} ORDER BY user_hash, {order}"

    def _copied(self, rows: pa.RecordBatch, part: int, items_needed: bool) -> pa.RecordBatch:
        copied = super()._copied(rows, part, items_needed)
        copied = copied.append_column("user_hash", pa.array(user_hashes(copied["user_key"].to_numpy())))
        if self._label is None:
            return copied
        with reading(self.label):
            labels = self._label.encode(rows[self.label]).astype(np.float64)
            huge = np.abs(labels) > _LARGEST_LABEL
            if huge.any():
                raise BadValueError(f"the label is beyond {_LARGEST_LABEL:g}. Scale it down.", int(huge.argmax()))
        return copied.append_column("label", pa.array(labels, from_pandas=True))


def label_rule(source: Source, name: str, task: TaskConfig) -> tuple[TaskConfig, str]:
    """Returns the task as training would resolve it, and a sentence on how its label is read."""
    column = source.require(str(task.label))
    profile = LabelProfile()
    for group in source.row_groups:
        start = 0
        for chunk in source.read(group, [column], _CHUNK_ROWS):
            try:
                with reading(column):
                    profile.add(chunk[0])
            except BadValueError as error:
                raise located(error, source, group, range(start, start + len(chunk))) from None
            start += len(chunk)
            del profile.samples[_PROFILED_ROWS // _CHUNK_ROWS :]
    task, note = resolve_task(name, task.replace(label=column), profile, source.name)
    if task.type not in ("binary", "regression"):
        raise UserError(
            f"Items are ranked by one number, but the label {column!r} is {task.type}. Name its good values with "
            f"tasks.{name}.positive, or set tasks.{name}.type=regression."
        )
    return task, note
