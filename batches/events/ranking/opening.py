"""Decides how a log and its item table are read for ranking rows."""

import logging
from typing import NamedTuple

import pyarrow as pa

from jagline.batches.events.log import EventLog
from jagline.batches.events.ranking.log import RankingLog, label_rule
from jagline.batches.events.ranking.rows import column_names, unused_name
from jagline.batches.schema.tasks import declared_tasks
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.prepare import FORMAT, PrepareConfig
from jagline.configs.run import RunConfig
from jagline.configs.tasks import TaskConfig

logger = logging.getLogger("jagline")

_DEFAULT_NEGATIVES = 8
_DEFAULT_HISTORY = 50


class RankingSettings(NamedTuple):
    log: RankingLog
    settings: PrepareConfig  # with every gap filled
    task_name: str  # empty without a label


def ranking_settings(plain: EventLog, config: RunConfig, label: str | None) -> RankingSettings:
    """Checks the config against the log, and resolves the settings for its rows."""
    source = plain.source
    given = config.prepare
    if not source.rows:
        raise UserError(f"{source.name} has no events.")
    if config.events.type or config.events.weight:
        raise UserError("events.type and events.weight do not apply to prepared rows. Name that column with --label.")
    name, task = _label_task(plain, config, [label] if label else config.data.label)
    others = [column for column in plain.other_columns if task is None or column != task.label]
    context = list(dict.fromkeys(map(source.require, given.context or [])))
    for column in set(context) - set(others):
        raise UserError(f"prepare.context: {column!r} is the log's user, item, time or label already.")
    settings = PrepareConfig(
        negatives=None if task else given.negatives or _DEFAULT_NEGATIVES,
        history=given.history or _DEFAULT_HISTORY,
        context=context or None,
        parts=given.parts,
        format=FORMAT,
        user=plain.user,
        item=plain.item,
        time=plain.time,
        task=task,
    )
    # An impression keeps its columns. Beside a negative they would describe another item, and so give it away.
    built = column_names(settings).values()
    carried = [column for column in others if unused_name(column, built) == column] if task else context
    if unused := [column for column in others if column not in context]:
        listed = ", ".join(unused[:8]) + (", ..." if len(unused) > 8 else "")
        logger.info("Not used: %s. Name in prepare.context those known before the item is chosen.", listed)
    log = RankingLog(source, config.events, carried, task)
    return RankingSettings(log, settings.replace(timestamps=log.timestamps), name)


def _label_task(log: EventLog, config: RunConfig, labels: list[str]) -> tuple[str, TaskConfig | None]:
    """Returns the name of the label's task and the resolved task, or an empty name and None without a label."""
    if not labels:
        if config.tasks.keys() - {"label"}:
            raise UserError("`tasks` is set, but no label is. Name its column with --label.")
        return "", None
    tasks = declared_tasks(config.replace(data=config.data.replace(label=labels)))
    if len(tasks) > 1:
        raise UserError(f"prepare takes one label, but there are the tasks {' and '.join(map(repr, tasks))}.")
    if config.prepare.negatives:
        raise UserError("With --label the rows are the log's own impressions. Remove prepare.negatives.")
    ((name, task),) = tasks.items()
    if log.source.require(str(task.label)) not in log.other_columns:
        raise UserError(f"The label {task.label!r} cannot also be the log's user, item or time.")
    task, note = label_rule(log.source, name, task)
    logger.info("%s", note)
    return name, task


def renamed_attributes(source: Source, log: RankingLog, settings: PrepareConfig) -> pa.Table:
    """Returns the whole item table, with its columns renamed where the rows already use their names."""
    key = source.require(log.item)
    taken = [log.user, log.item, log.time, *log.extras, *column_names(settings).values()]
    columns = {}
    for field in source.schema:
        chunks = [chunk[0] for group in source.row_groups for chunk in source.read(group, [field.name], 1 << 16)]
        name = log.item if field.name == key else unused_name(field.name, taken)
        taken.append(name)
        columns[name] = pa.chunked_array([chunk.cast(field.type, safe=False) for chunk in chunks], field.type)
    return pa.table(columns)
