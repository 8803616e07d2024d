"""Writes the input contract: first what typed columns of strings and integers hide, and after the fit all of it."""

import logging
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
_DATE_WORDS = TIME_WORDS | {"hour", "day", "dt", "ds", "ymd"}
# The start of an ISO time or of a bracketed list, a mark that only lists have, or numbers with a mark between them.
_HINT = r"^\s*(?:\d{4}-\d\d-\d\d|\[|\d+\s*[|;, ]\s*\d)|[\^\x01-\x06\x1c-\x1f]"


def with_drafted_rules(source: Source, config: RunConfig) -> Source:
    """The source with the times and lists that its strings and integers spell, so that features are chosen by those."""
    data = config.data
    labels = [*data.label, *(task.label or name for name, task in config.tasks.items())]
    wishes: dict[str, str | None] = {}
    wish_of = _wishes(config)
    untouched = Patterns([*data.ignore, *labels, *data.text.strings])
    for field in source.schema:
        kind = field.type.value_type if is_list(field.type) else field.type
        name = field.name
        wish = wish_of(name) or ("id" if name in source.categorical else None)
        if untouched.matching(name) or wish == "id":
            continue
        dated = wish in ("time", "times") or (wish != "number" and _DATE_WORDS & set(words(name)))
        if source.reading.rule(name) and wish in ("list", "times") and not is_list(field.type):
            wishes[name] = wish  # a text file whose lists are all short
        elif kind in (pa.string(), pa.large_string()):
            wishes |= {} if source.reading.rule(name) else {name: wish}
        elif dated and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            wishes[name] = wish
    probed = sampled_values(source, wishes, _PROBED_ROWS)
    likely = [name for name, wish in wishes.items() if wish or _may_hide(probed[name], name)]
    sample = sampled_values(source, likely, _SAMPLED_ROWS)
    rules = {}
    for name in likely:
        if rule := _drafted(source, name, sample[name], wishes[name], config):
            rules[name] = rule
            if rule.separator:
                log.info("Column %r holds lists split at %r, unless data.text.strings names it.", name, rule.separator)
            if rule.packed:
                log.info("Column %r holds times as %s, unless its feature has another type.", name, rule.packed)
    return with_contract(source, Contract(columns=rules, nulls=data.text.nulls))


def settled_contract(source: Source, config: RunConfig, statistics: Statistics) -> Contract:
    """For a resolved `config`, and the `source` that it was fitted to. The rules that `config` has already stay."""
    data = config.data
    reading = source.reading
    labels = {str(task.label): "number" if task.type == "regression" else "id" for task in config.tasks.values()}
    uses: dict[Any, Any] = dict.fromkeys([data.group, *(join.key for join in data.joins)], "id")
    uses |= labels | {data.weight: "number", data.time: "time"}
    uses |= {name: column.kind for name, column in model_columns(config).items()}
    stored = {folded(name): rule for name, rule in data.contract.columns.items()}
    rules = {}
    unknown = []
    for name in filter(None, uses):
        kind = source.schema.field(spelling := source.require(name)).type
        found = reading.columns.get(spelling)
        rule = _typed_rule(kind).overlay(found) if found else _typed_rule(kind)
        if (rule.type, uses[name]) == ("text", "id") and folded(name) not in stored and (not found or found.padded):
            unknown.append(name)
        rule = rule.overlay(stored[folded(name)]) if folded(name) in stored else rule
        use = "number" if name in labels and rule.type == "float" else uses[name]
        rules[name] = rule.replace(
            use=use, nulls=stored[folded(name)].nulls if folded(name) in stored else None, composed=None
        )
    # A column that shows no decimal mark or date order takes that of its neighbours.
    for key, types in (("decimal", ("integer", "float")), ("day_first", ("time",))):
        if len(shown := {getattr(rule, key) for rule in reading.columns.values()} - {None}) == 1:
            gaps = (name for name, rule in rules.items() if rule.type in types and getattr(rule, key) is None)
            rules |= {name: rules[name].replace(**{key: min(shown)}) for name in gaps}
    nulls = next(given for given in (data.text.nulls, data.contract.nulls, list(cells.NULLS)) if given is not None)
    features = features_of(config)
    for name, values in sampled_values(source, unknown, _SAMPLED_ROWS).items():
        known = statistics.vocabularies.get(str(features[name].table)) if name in features else None
        rules[name] = _with_own_words(rules[name], values, nulls, None if known is None else known.keys)
    shape = reading if reading.separator else data.contract
    left_out = shape.names and [name for name in shape.names if folded(name) in {*map(folded, labels)}]
    return Contract(
        version=VERSION if data.contract.composes else 1,  # a warm start goes on with its parent's IDs
        nulls=nulls,
        separator=shape.separator,
        quoting=shape.quoting,
        names=shape.names,
        labels=left_out,
        units=shape.units,
        columns=rules,
    )


def _wishes(config: RunConfig) -> Callable[[str], str | None]:
    """What the config asks of a column: `id`, `number`, `time`, `list`, or `times` for a list of those."""
    sequences = config.sequences.values()
    features = Patterns(config.features)
    named = {folded(name): own for name, own in reversed(config.features.items())}
    listed = [*config.data.text.lists, *(name for sequence in sequences for name in sequence.columns)]
    lists = Patterns([*listed, *filter(None, (other.weights for other in config.features.values()))])

    def wish(column: str) -> str | None:
        feature = FeatureConfig()
        exact = named.get(folded(column), FeatureConfig())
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

    return wish


def _may_hide(values: pa.Array, column: str) -> bool:
    if not is_text(values.type):
        return bool(_packing(values, column, declared=False))
    return bool(pc.match_substring_regex(values, _HINT).true_count) or values.null_count == len(values)


def _drafted(source: Source, column: str, values: pa.Array, wish: str | None, config: RunConfig) -> ColumnRule | None:
    timed = wish in ("time", "times")
    own = source.reading.rule(column)
    listed = is_list(source.schema.field(column).type)
    if not is_text(values.type):
        packed = None if wish == "list" else _packing(values, column, timed)
        rule = (own or _typed_rule(values.type)).replace(listed=listed or wish in ("list", "times") or None)
        return rule.replace(use="time", packed=packed) if packed else rule if rule.listed and not listed else None
    if not len(distinct := pc.unique(values.drop_null())):
        return None
    inference = Inference(source.name, {column: lambda: [distinct]}, config.data.text, ",", quiet=True)
    wanted = wish in ("list", "times") and not listed
    try:
        rule = inference.rule(column, listed=wanted or None)
    except UserError:
        if wish is None:
            return None
        raise
    if listed and rule.listed:
        return None
    rule = rule.replace(listed=listed or rule.listed)
    if timed and rule.type == "integer" and not wanted:
        return rule.replace(use="time", packed=_packing(cells.plain_numbers(distinct), column, True))
    if timed or (rule.type == "time" and wish is None and cells.ISO_DATE(distinct).null_count < len(distinct)):
        return rule.replace(use="time") if rule.type in ("time", "integer") else None
    if wish == "number":
        return rule.replace(use="number") if rule.type in ("integer", "float") else None
    # A string that was saved as one is split only on strong signs.
    evident = rule.type != "text" or rule.separator is None or rule.separator not in "|;, "
    if listed or not rule.listed or not (wanted or evident):
        return None
    return rule.replace(use="number" if rule.type == "float" else "id")


def _packing(values: pa.Array, column: str, declared: bool) -> Any:
    """The form in which all these integers are times. Values of 0 and less are padding."""
    given = numbers(values)[0]
    if not len(given := np.unique(given[given > 0])) or (given != np.trunc(given)).any():
        return None
    fitting = [form for form in PACKINGS if not np.ma.is_masked(unpacked(given, form))]
    if not declared and not {"date", "day", "ymd"} & set(words(column)):
        fitting = [form for form in fitting if form != "YYMMDD"]
    return "YYMMDDHH" if "YYMMDDHH" in fitting and "hour" in words(column) else next(iter(fitting), None)


def _typed_rule(kind: pa.DataType) -> ColumnRule:
    item = kind.value_type if is_list(kind) else kind
    tests = {
        "text": is_text,
        "boolean": pa.types.is_boolean,
        "time": pa.types.is_timestamp,
        "float": pa.types.is_floating,
    }
    name: Any = next((name for name, test in tests.items() if test(item)), "integer")
    return ColumnRule(type=name, listed=is_list(kind) or None, float32=item == pa.float32() or None)


def _with_own_words(rule: ColumnRule, values: pa.Array, nulls: list[str], keys: np.ndarray | None) -> ColumnRule:
    """Where training had `NA` or `Oslo ` as an ID, it is that ID in a text file too."""
    distinct = pc.unique(values).cast(pa.large_binary())
    spellings = pa.array(nulls, pa.large_binary())
    met = pc.is_in(spellings, distinct).to_numpy(zero_copy_only=False)
    met = met if keys is None else met | np.isin(canonical_keys(spellings)[0], keys)
    kept = [word for word, known in zip(nulls, met, strict=True) if not known]
    padded = pc.match_substring_regex(distinct, r"^\s|\s$|\xc2\xa0$|^\xc2\xa0").true_count > 0
    return rule.replace(nulls=None if kept == nulls else kept, padded=padded or None)


def sampled_values(source: Source, columns: Collection[str], rows: int) -> dict[str, pa.Array]:
    """The values, or the items, of up to about `rows` rows, spread over the row groups."""
    if not columns:
        return {}
    batches = list(_batches(source, [source.require(name) for name in columns], rows))
    sample = {}
    for place, name in enumerate(columns):
        parts = [batch.column(place) for batch in batches]
        parts = [part.flatten() if is_list(part.type) else part for part in parts]
        alike = [part for part in parts if part.type == parts[0].type]
        sample[name] = pa.concat_arrays(alike) if parts else pa.nulls(0, pa.string())
    return sample


def _batches(source: Source, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
    groups = source.row_groups
    if source.rows > rows:
        groups = groups[:: -(-len(groups) // (_SAMPLED_GROUPS if rows > _PROBED_ROWS else 1))]
    # Lists can be long, so the sample is bounded in bytes too.
    each = max(min(rows, int((64 << 20) / source.row_bytes(columns))) // (len(groups) if source.rows > rows else 1), 1)
    for group in groups:
        with suppress(UnreadableRowGroupError):  # reported, or skipped, when its rows are read
            yield next(source.read(group, columns, each))
