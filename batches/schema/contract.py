"""Writes the input contract, which fixes how each column's values are read.

Before the fit, `with_drafted_rules` finds the times and lists that are stored as strings or integers. After it,
`settled_contract` writes a rule for every column that the model reads.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import is_list, is_text, numbers
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.registry import features_of, model_columns
from jagline.batches.schema.roles import TIME_WORDS, words
from jagline.batches.sources import cells
from jagline.batches.sources.base import Source, UnreadableRowGroupError
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.convert import PACKINGS, unpacked
from jagline.batches.sources.text.column_types import Inference
from jagline.configs.common.errors import UserError
from jagline.configs.contract import VERSION, ColumnRule, Contract, folded
from jagline.configs.data import FeatureConfig
from jagline.configs.run import RunConfig
from jagline.configs.section import Patterns, matching

log = logging.getLogger("jagline")

_PROBED_ROWS = 1024
_SAMPLED_ROWS = 1 << 17
_SAMPLED_GROUPS = 8
_SAMPLED_BYTES = 64 << 20
_DATE_WORDS = TIME_WORDS | {"hour", "day", "dt", "ds", "ymd"}
# This matches a string that may be a time or a list: it starts like an ISO date or with a bracket, has a separator
# between two numbers, or has a character that is used only as a separator.
_TIME_OR_LIST = r"^\s*(?:\d{4}-\d\d-\d\d|\[|\d+\s*[|;, ]\s*\d)|[\^\x01-\x06\x1c-\x1f]"


def with_drafted_rules(source: Source, config: RunConfig) -> Source:
    """Returns a source that reads strings and integers as the times and lists that they spell, where they do."""
    candidates = _candidates(source, config)
    probed = sampled_values(source, candidates, _PROBED_ROWS)
    likely = [name for name, wanted in candidates.items() if wanted or _may_be_times_or_lists(probed[name], name)]
    sample = sampled_values(source, likely, _SAMPLED_ROWS)
    rules = {}
    for name in likely:
        if is_text(sample[name].type):
            rule = _rule_for_strings(source, name, sample[name], candidates[name], config)
        else:
            rule = _rule_for_numbers(source, name, sample[name], candidates[name])
        if rule:
            rules[name] = rule
            if rule.separator:
                log.info("Column %r holds lists split at %r, unless data.text.strings names it.", name, rule.separator)
            if rule.packed:
                log.info("Column %r holds times as %s, unless its feature has another type.", name, rule.packed)
    return with_contract(source, Contract(columns=rules, nulls=config.data.text.nulls))


def settled_contract(source: Source, config: RunConfig, statistics: Statistics) -> Contract:
    """Returns the whole contract for a resolved `config`, fitted to `source`. Rules that it already has are kept."""
    data = config.data
    reading = source.reading
    labels = {str(task.label): "number" if task.type == "regression" else "id" for task in config.tasks.values()}
    uses: dict[Any, Any] = dict.fromkeys([data.group, *(join.key for join in data.joins)], "id")
    uses |= labels | {data.weight: "number", data.time: "time"}
    uses |= {name: column.kind for name, column in model_columns(config).items()}
    stored_rules = {folded(name): rule for name, rule in data.contract.columns.items()}
    rules = {}
    literal_ids = []  # columns of string IDs whose values were not trimmed, or checked for words such as `NA`
    for name in filter(None, uses):
        spelling = source.require(name)
        rule = _typed_rule(source.schema.field(spelling).type)
        drafted = reading.columns.get(spelling)
        stored = stored_rules.get(folded(name))
        if drafted:
            rule = rule.overlay(drafted)
        if stored:
            rule = rule.overlay(stored)
        elif rule.type == "text" and uses[name] == "id" and (not drafted or drafted.padded):
            literal_ids.append(name)
        use = "number" if name in labels and rule.type == "float" else uses[name]
        rules[name] = rule.replace(use=use, nulls=stored.nulls if stored else None, composed=None)
    _share_number_and_date_formats(rules, reading)

    nulls = next(given for given in (data.text.nulls, data.contract.nulls, list(cells.NULLS)) if given is not None)
    features = features_of(config)
    for name, values in sampled_values(source, literal_ids, _SAMPLED_ROWS).items():
        vocabulary = statistics.vocabularies.get(str(features[name].table)) if name in features else None
        rules[name] = _keeping_literal_ids(rules[name], values, nulls, None if vocabulary is None else vocabulary.keys)

    dialect = reading if reading.separator else data.contract
    label_names = dialect.names and [name for name in dialect.names if folded(name) in {*map(folded, labels)}]
    return Contract(
        version=VERSION if data.contract.composes else 1,  # A warm start must keep the IDs of the earlier run.
        nulls=nulls,
        separator=dialect.separator,
        quoting=dialect.quoting,
        names=dialect.names,
        labels=label_names,
        units=dialect.units,
        columns=rules,
    )


def _share_number_and_date_formats(rules: dict[str, ColumnRule], reading: Contract) -> None:
    """Gives a column that shows no decimal mark or date order that of the other columns, if they all agree."""
    for key, types in (("decimal", ("integer", "float")), ("day_first", ("time",))):
        formats = {getattr(rule, key) for rule in reading.columns.values()} - {None}
        if len(formats) == 1:
            for name, rule in rules.items():
                if rule.type in types and getattr(rule, key) is None:
                    rules[name] = rule.replace(**{key: min(formats)})


def _candidates(source: Source, config: RunConfig) -> dict[str, str | None]:
    """Returns the columns that may need a drafted rule, each with the use that the config asks of it, if any."""
    data = config.data
    labels = [*data.label, *(task.label or name for name, task in config.tasks.items())]
    left_alone = Patterns([*data.ignore, *labels, *data.text.strings])
    wanted_use = _wanted_uses(config)
    candidates: dict[str, str | None] = {}
    for field in source.schema:
        kind = field.type.value_type if is_list(field.type) else field.type
        name = field.name
        wanted = wanted_use(name) or ("id" if name in source.categorical else None)
        if left_alone.matching(name) or wanted == "id":
            continue
        may_be_date = wanted in ("time", "times") or (wanted != "number" and _DATE_WORDS & set(words(name)))
        if source.reading.rule(name) and wanted in ("list", "times") and not is_list(field.type):
            candidates[name] = wanted  # In this text file, the lists were too short to be recognised.
        elif kind in (pa.string(), pa.large_string()):
            if not source.reading.rule(name):
                candidates[name] = wanted
        elif may_be_date and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            candidates[name] = wanted
    return candidates


def _wanted_uses(config: RunConfig) -> Callable[[str], str | None]:
    """Returns a function that gives the use that the config asks of a column.

    That is `id`, `number`, `time`, `list`, `times` for a list of times, or None.
    """
    sequences = config.sequences.values()
    features = Patterns(config.features)
    by_name = {folded(name): feature for name, feature in reversed(config.features.items())}
    listed = [*config.data.text.lists, *(name for sequence in sequences for name in sequence.columns)]
    lists = Patterns([*listed, *filter(None, (feature.weights for feature in config.features.values()))])

    def wanted_use(column: str) -> str | None:
        feature = FeatureConfig()
        exact = by_name.get(folded(column), FeatureConfig())
        for pattern in features.matching(column):
            feature = feature.overlay(config.features[pattern])
        if matching(filter(None, (sequence.times for sequence in sequences)), column):
            return "times"
        if exact.multi or exact.pooling or exact.weights or feature.type == "vector" or lists.matching(column):
            return "list"
        if feature.type is None and matching(filter(None, [config.data.time]), column):
            return "time"
        if feature.type in (None, "id") and column.endswith((":token_seq", ":float_seq")):
            return "list"
        return "id" if feature.text or feature.type not in (None, "number", "time") else feature.type

    return wanted_use


def _may_be_times_or_lists(values: pa.Array, column: str) -> bool:
    if not is_text(values.type):
        return bool(_packing(values, column, declared=False))
    return bool(pc.match_substring_regex(values, _TIME_OR_LIST).true_count) or values.null_count == len(values)


def _rule_for_numbers(source: Source, column: str, values: pa.Array, wanted: str | None) -> ColumnRule | None:
    """Returns a rule if the numbers are packed dates, or if the config asks for lists and the column has none."""
    holds_lists = is_list(source.schema.field(column).type)
    rule = source.reading.rule(column) or _typed_rule(values.type)
    rule = rule.replace(listed=holds_lists or wanted in ("list", "times") or None)
    packed = None if wanted == "list" else _packing(values, column, declared=wanted in ("time", "times"))
    if packed:
        return rule.replace(use="time", packed=packed)
    return rule if rule.listed and not holds_lists else None


def _rule_for_strings(
    source: Source, column: str, values: pa.Array, wanted: str | None, config: RunConfig
) -> ColumnRule | None:
    """Returns a rule if the strings spell times, lists or wanted numbers, and None if they stay strings."""
    distinct = pc.unique(values.drop_null())
    if not len(distinct):
        return None
    holds_lists = is_list(source.schema.field(column).type)
    wants_times = wanted in ("time", "times")
    must_split = wanted in ("list", "times") and not holds_lists
    inference = Inference(source.name, {column: lambda: [distinct]}, config.data.text, ",", quiet=True)
    try:
        rule = inference.rule(column, listed=must_split or None)
    except UserError:
        if wanted is None:
            return None
        raise
    if holds_lists and rule.listed:
        return None
    rule = rule.replace(listed=holds_lists or rule.listed)
    if wants_times and rule.type == "integer" and not must_split:
        return rule.replace(use="time", packed=_packing(cells.plain_numbers(distinct), column, declared=True))
    has_iso_dates = rule.type == "time" and wanted is None and cells.ISO_DATE(distinct).null_count < len(distinct)
    if wants_times or has_iso_dates:
        return rule.replace(use="time") if rule.type in ("time", "integer") else None
    if wanted == "number":
        return rule.replace(use="number") if rule.type in ("integer", "float") else None
    # Ordinary text has commas and spaces too, so a typed file's strings are split at those only on request.
    is_evident_list = rule.type != "text" or rule.separator is None or rule.separator not in "|;, "
    if holds_lists or not rule.listed or not (must_split or is_evident_list):
        return None
    return rule.replace(use="number" if rule.type == "float" else "id")


def _packing(values: pa.Array, column: str, declared: bool) -> Any:
    """Returns a form, such as `YYMMDD`, in which all these integers are times, or None.

    Values of 0 and less are padding. `declared` says that the config asks for times.
    """
    given, _ = numbers(values)
    given = np.unique(given[given > 0])
    if not len(given) or (given != np.trunc(given)).any():
        return None
    fitting = [form for form in PACKINGS if not np.ma.is_masked(unpacked(given, form))]
    if not declared and not {"date", "day", "ymd"} & set(words(column)):
        fitting = [form for form in fitting if form != "YYMMDD"]
    return "YYMMDDHH" if "YYMMDDHH" in fitting and "hour" in words(column) else next(iter(fitting), None)


def _typed_rule(kind: pa.DataType) -> ColumnRule:
    """Returns the rule that follows from a column's Arrow type alone."""
    item = kind.value_type if is_list(kind) else kind
    tests = {
        "text": is_text,
        "boolean": pa.types.is_boolean,
        "time": pa.types.is_timestamp,
        "float": pa.types.is_floating,
    }
    name: Any = next((name for name, test in tests.items() if test(item)), "integer")
    return ColumnRule(type=name, listed=is_list(kind) or None, float32=item == pa.float32() or None)


def _keeping_literal_ids(
    rule: ColumnRule, values: pa.Array, nulls: list[str], vocabulary_keys: np.ndarray | None
) -> ColumnRule:
    """Returns a rule under which an ID that training had, such as `NA` or `Oslo `, is that ID in a text file too."""
    distinct = pc.unique(values).cast(pa.large_binary())
    null_words = pa.array(nulls, pa.large_binary())
    is_id = pc.is_in(null_words, distinct).to_numpy(zero_copy_only=False)
    if vocabulary_keys is not None:
        is_id = is_id | np.isin(canonical_keys(null_words)[0], vocabulary_keys)
    still_null = [word for word, word_is_id in zip(nulls, is_id, strict=True) if not word_is_id]
    padded = pc.match_substring_regex(distinct, r"^\s|\s$|\xc2\xa0$|^\xc2\xa0").true_count > 0
    return rule.replace(nulls=None if still_null == nulls else still_null, padded=padded or None)


def sampled_values(source: Source, columns: Collection[str], rows: int) -> dict[str, pa.Array]:
    """Returns each column's values, or its lists' entries, from about `rows` rows spread over the row groups."""
    if not columns:
        return {}
    batches = list(_sampled_batches(source, [source.require(name) for name in columns], rows))
    sample = {}
    for index, name in enumerate(columns):
        parts = [batch.column(index) for batch in batches]
        parts = [part.flatten() if is_list(part.type) else part for part in parts]
        same_type = [part for part in parts if part.type == parts[0].type]
        sample[name] = pa.concat_arrays(same_type) if parts else pa.nulls(0, pa.string())
    return sample


def _sampled_batches(source: Source, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
    groups = source.row_groups
    # Lists can be long, so the sample is bounded in bytes too.
    rows_per_group = min(rows, int(_SAMPLED_BYTES / source.row_bytes(columns)))
    if source.rows > rows:
        most_groups = _SAMPLED_GROUPS if rows > _PROBED_ROWS else 1
        groups = groups[:: math.ceil(len(groups) / most_groups)]
        rows_per_group //= len(groups)
    for group in groups:
        # A damaged row group is reported, or skipped, when training reads it.
        with suppress(UnreadableRowGroupError):
            yield next(source.read(group, columns, max(rows_per_group, 1)))
