"""Opens a log, and the tables that name its items, under the input contract."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from jagline.batches.encode.arrays import is_text
from jagline.batches.events.log import EventLog, role_columns
from jagline.batches.schema.contract import with_drafted_rules
from jagline.batches.sources.base import Source
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.opening import open_source
from jagline.configs.contract import ColumnRule, Contract
from jagline.configs.data import DataConfig
from jagline.configs.run import RunConfig
from jagline.configs.text import TextConfig


@dataclass(frozen=True)
class LogRules:
    """How a model reads a log. Items and times go by their role, since a later log may name their columns anew."""

    item: ColumnRule | None = None
    time: ColumnRule | None = None
    user_features: dict[str, ColumnRule] = field(default_factory=dict)

    @classmethod
    def stored_in(cls, config: RunConfig) -> Self:
        """Returns the rules of a trained model. A config that has not been trained has none."""
        contract = config.data.contract.under(config.data.text)
        events = config.events
        features = {name: rule for name in events.user_features or [] if (rule := contract.rule(name))}
        return cls(contract.rule(str(events.item)), contract.rule(str(events.time)), features)

    def filled_from(self, log: EventLog) -> "LogRules":
        """Fills the missing rules from `log`, so that its held-out logs and item table are read in the same way."""
        textual = is_text(log.source.schema.field(log.item).type)
        item = self.item or ColumnRule(type="text" if textual else "integer", nulls=[] if textual else None)
        time = log.source.reading.rule(log.time) if log.time else None
        dated = time.replace(use="time") if time and time.type == "time" else None
        return LogRules(item, self.time or dated, self.user_features)


def open_log(
    location: Any, config: RunConfig, rules: LogRules, extras: Sequence[str] = (), trained_on: bool = False
) -> EventLog:
    """Opens the log with the columns that `config` names. `extras` are further columns to carry along.

    `trained_on` says that `rules` were made from this very log, so its text IDs pass as they are.
    """
    user, item, time = role_columns(config.events)
    known = dict(rules.user_features)
    if item and rules.item:
        known[item] = rules.item
    if time and rules.time:
        known[time] = rules.time
    texts = [column for column, feature in config.features.items() if feature.text]
    source = _open_with_ids(location, config.data.text, [user, item], known, texts)
    # A time rule tells only how to read text. Numbers keep their own unit.
    values = {name: rule for name, rule in known.items() if name != time}
    source = with_contract(source, Contract(columns=values), trained_on)
    if time:
        source = _with_times(source, source.require(time), config.data.text, rules.time)
    return EventLog(source, config.events, extras)


def open_item_table(location: Any, config: RunConfig, rules: LogRules) -> Source:
    """Opens a table of items, and reads its item column like the log's. If that is its only one, any name will do."""
    item = str(config.events.item)
    # Options that name the columns describe the log's file alone.
    text = TextConfig() if config.data.text.columns else config.data.text
    texts = [column for column, feature in config.features.items() if feature.text]
    source = _open_with_header(location, text, texts, Contract(), item)
    key = source.schema.names[0] if len(source.schema) == 1 else source.require(item)
    known = {key: rules.item} if rules.item else {}
    return with_contract(_open_with_ids(location, text, [key], known, texts), Contract(columns=known))


def _open_with_ids(
    location: Any, text: TextConfig, id_columns: Sequence[str], known: dict[str, ColumnRule], texts: Sequence[str]
) -> Source:
    """Opens a source whose IDs stay as written unless they are integers, even if they look like lists or dates."""
    others = {name: rule for name, rule in known.items() if name not in id_columns}
    source = _open_with_header(location, text, texts, Contract(columns=others), id_columns[-1])
    misread = {}
    for name in id_columns:
        column = source.require(name)
        kind = source.schema.field(column).type
        may_be_integer = name not in known or known[name].type != "text"
        if source.reading.rule(column) and not (is_text(kind) or (may_be_integer and pa.types.is_integer(kind))):
            misread[column] = ColumnRule(type="text")
    if not misread:
        return source
    return _open_with_header(location, text, texts, Contract(columns=others | misread), id_columns[-1])


def _open_with_header(location: Any, text: TextConfig, texts: Sequence[str], contract: Contract, item: str) -> Source:
    """Opens a source, taking a text file's first line as its header if that names the `item` column.

    Above IDs that are text, a header looks like any other row.
    """
    source = open_source(location, text, texts, contract)
    if source.find(item) is None and source.reading.names and text.header is None and not text.columns:
        with_header = open_source(location, text.replace(header=True, skip_lines=text.skip_lines or 0), texts, contract)
        return with_header if with_header.find(item) else source
    return source


def _with_times(source: Source, column: str, text: TextConfig, known: ColumnRule | None) -> Source:
    """Returns a source that parses a typed file's text column of times, as it would a text file's."""
    if not is_text(source.schema.field(column).type):
        return source
    others = [name for name in source.schema.names if name != column]
    drafted = with_drafted_rules(source, RunConfig(data=DataConfig(time=column, ignore=others, text=text)))
    rule = drafted.reading.rule(column)
    if rule is None or rule.type != "time":
        plain_numbers = _starts_with_numbers(source, column)
        rule = ColumnRule(type="float", use="number") if plain_numbers else ColumnRule(type="time", use="time")
    if known and rule.day_first is None:
        rule = rule.replace(day_first=known.day_first)
    return with_contract(source, Contract(columns={column: rule}))


def _starts_with_numbers(source: Source, column: str) -> bool:
    try:
        for group in source.row_groups[:1]:
            next(source.read(group, [column], 1024)).column(0).cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True
