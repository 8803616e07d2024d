"""`jagline inspect`: each column's profile and role, likely leakage, and drift."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.future import future_events
from jagline.batches.features.labels.registry import label_of
from jagline.batches.features.layout import layout_of
from jagline.batches.features.registry import feature_of
from jagline.batches.features.transforms.derived import transform_inputs
from jagline.batches.schema.columns import declare
from jagline.batches.schema.copies import copied_share
from jagline.batches.schema.explain import role
from jagline.batches.schema.fit import Fitted, fit
from jagline.batches.schema.splitting import structure_of
from jagline.batches.sources.base import Source
from jagline.batches.sources.opening import scoped
from jagline.configs.common.errors import UserError
from jagline.configs.loading import Overrides
from jagline.configs.run import RunConfig
from jagline.trainer import text
from jagline.trainer.diagnosis import leakage
from jagline.trainer.diagnosis.survey import Survey, survey
from jagline.trainer.insight.drift import column_drift
from jagline.trainer.runs.inputs import Data, job_config, open_rows


def inspect(
    data: Data, label: str | Sequence[str] | None = None, against: Data = None, overrides: Overrides = ()
) -> dict[str, Any]:
    """Returns what `jagline inspect --json` prints."""
    config, in_memory = job_config(None, overrides, label, train=data)
    source = open_rows(scoped(in_memory.get("train", config.data.train), config.data), config)
    fitted, notes = _fit_if_possible(source, config)
    if fitted:
        config = fitted.config
    other = None if against is None else open_rows(against, config, source)
    surveyed = survey(source, config.features, config.data.profile_rows)
    if surveyed.rows < source.rows:
        notes.append(f"The figures are from a sample of {surveyed.rows:,} of the {source.rows:,} rows.")

    tables = _tables_by_column(source, fitted) if fitted else {}
    bytes_by_table = {table["name"]: table["bytes"] for entries in tables.values() for table in entries}
    result = {
        "source": source.name,
        "rows": source.rows,
        "rows_read": surveyed.rows,
        "files": len(source.files),
        "columns": _column_profiles(surveyed, _roles(source, fitted) if fitted else None, tables),
        "skipped": dict(source.skipped),
        "notes": notes,
        "table_bytes": sum(bytes_by_table.values()),
        "leakage": _leakage(surveyed, fitted, notes) if fitted and config.tasks else None,
        "duplicate_share": _duplicate_share(surveyed, fitted) if fitted else None,
        "future_events": _future_events(surveyed, fitted) if fitted else {},
    }
    if other is not None:
        result["against"] = _drift(surveyed, survey(other, config.features, config.data.profile_rows))
    if (result["leakage"] is not None or other is not None) and 0 < len(surveyed.sample) < surveyed.rows:
        notes.append(f"Leakage and drift are judged on a sample of {len(surveyed.sample):,} rows.")
    return result


def _fit_if_possible(source: Source, config: RunConfig) -> tuple[Fitted | None, list[str]]:
    """Returns what `train` would infer, or None if it would refuse the data, with notes on either."""
    declare(source, config, {})  # A mistake in the keys is an error, unlike data that cannot train.
    for column in config.data.label:
        source.require(column)
    try:
        fitted = fit(source, config, needs_label=False)
    except UserError as error:
        if source.rows and (config.data.label or config.tasks):
            raise
        return None, [f"No roles are shown, as `train` would refuse this data. {error}"]
    return fitted, list(fitted.notes)


def _column_profiles(
    surveyed: Survey, roles: Mapping[str, str] | None, tables: Mapping[str, list[dict[str, Any]]]
) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "type": _type_name(column.kind),
            "role": None if roles is None else roles.get(name, "ignored"),
            **column.summary(surveyed.sample[name]),
            "tables": tables.get(name, []),
        }
        for name, column in surveyed.columns.items()
    }


def _type_name(kind: pa.DataType) -> str:
    if arrays.is_list(kind):
        return f"list<{_type_name(kind.value_type)}>"
    return {"double": "float64", "float": "float32"}.get(str(kind), str(kind).removeprefix("large_"))


def _roles(source: Source, fitted: Fitted) -> dict[str, str]:
    """Returns each column's role, under the source's spelling. Of a column's several roles, the last one set counts."""
    config = fitted.config
    data = fitted.config.data
    roles = {data.group: "group", data.time: "row time", data.weight: "sample weight"}
    roles |= {column: f"dropped: {why}" for column, why in fitted.dropped.items()}
    roles |= {column.name: "read by a transform" for column in transform_inputs(config)}
    roles |= {column: role(config, column) for column in config.features}
    roles |= {feature.weights: f"weights of {column}" for column, feature in config.features.items()}
    for name, sequence in config.sequences.items():
        roles |= {column: f"{roles[column]}, in sequence {name}" for column in sequence.columns}
        roles[sequence.times] = f"times of sequence {name}"
    roles |= {task.label: "label" for task in config.tasks.values()}
    return {source.find(column) or column: name for column, name in roles.items() if column is not None}


def _tables_by_column(source: Source, fitted: Fitted) -> dict[str, list[dict[str, Any]]]:
    """Returns each column's embedding tables, under the source's spelling."""
    config = fitted.config
    layout = layout_of(config, fitted.statistics.vocabulary_rows())
    tables: dict[str, list[dict[str, Any]]] = {}
    lookups = [(field.column, field.table) for field in layout.fields] + list(layout.id_columns.items())
    for column, name in dict.fromkeys(lookups):
        table = layout.tables[name]
        while column in config.transforms:  # its table is shown with the first column that it reads
            column = config.transforms[column].of[0]
        entry = {"name": name, "rows": table.rows, "dim": table.dim, "bytes": table.rows * table.row_bytes}
        tables.setdefault(source.require(column), []).append(entry)
    return tables


def _is_ordered(surveyed: Survey, column: str) -> bool:
    feature = surveyed.columns[column].feature
    return feature is None or feature_of(column, feature).ordered


def _model_columns(source: Source, fitted: Fitted) -> list[str]:
    return [source.require(column) for column in Encoder(fitted.config, fitted.statistics).columns()]


def _leakage(surveyed: Survey, fitted: Fitted, notes: list[str]) -> list[dict[str, str]]:
    """Returns the columns that may leak a label. `notes` gains a line for each label that cannot be tested."""
    source = surveyed.source
    flagged = []
    inputs = _model_columns(source, fitted)
    label_columns = [str(task.label) for task in fitted.config.tasks.values()]
    structure = structure_of(source, fitted.config.data, inputs, label_columns)
    independent = leakage.independent_rows(surveyed.sample, structure.shared_columns())
    for name, task in fitted.config.tasks.items():
        try:
            encoded = label_of(name, task).encode(surveyed.sample[source.require(str(task.label))].combine_chunks())
        except BadValueError as error:
            raise UserError(f"{source.name}, column {task.label!r}: {error.problem}") from None
        labels = np.where(independent, leakage.two_classes(encoded), np.nan)
        if not leakage.can_judge(labels):
            notes.append(f"Too few rows of each class of {task.label} to test for leakage.")
        for column in inputs:
            if finding := leakage.find_leakage(surveyed.values(column), labels, _is_ordered(surveyed, column)):
                reason = finding.reason + leakage.meaning_of_positive(encoded, task)
                flagged.append({"column": column, "task": name, "test": finding.test, "reason": reason})
    return flagged


def _duplicate_share(surveyed: Survey, fitted: Fitted) -> float:
    inputs = _model_columns(surveyed.source, fitted)
    labels = [surveyed.source.require(str(task.label)) for task in fitted.config.tasks.values()]
    return copied_share(surveyed.sample, None, inputs, labels)


def _future_events(surveyed: Survey, fitted: Fitted) -> dict[str, float]:
    """Returns, by sequence, the share of its events that are later than their row."""
    shares = {}
    row_time = str(fitted.config.data.time)
    for name, sequence in fitted.config.sequences.items():
        if times := sequence.times:
            columns = {
                column: surveyed.sample[surveyed.source.require(column)].combine_chunks()
                for column in (times, row_time)
            }
            late = future_events(columns, times, row_time)[0]
            if late.any():
                shares[name] = float(late.mean())
    return shares


def _drift(reference: Survey, other: Survey) -> dict[str, Any]:
    spellings = {column: other.source.find(column) for column in reference.columns}
    columns = {}
    for column, spelling in spellings.items():
        if spelling is not None:
            feature = reference.columns[column].feature
            is_id = feature is not None and feature_of(column, feature).table is not None
            figures = column_drift(reference, other, column, _is_ordered(reference, column), is_id)
            columns[column] = {"type": _type_name(other.columns[spelling].kind), **figures}
    return {
        "source": other.source.name,
        "rows": other.source.rows,
        "rows_sampled": len(other.sample),
        "columns": columns,
        "missing": [column for column, spelling in spellings.items() if spelling is None],
        "extra": [column for column in other.columns if column not in spellings.values()],
    }


def describe(result: Mapping[str, Any]) -> str:
    """Returns what `inspect` gave as text."""
    columns = result["columns"]
    heading = f"{result['source']}: {result['rows']:,} rows, {len(columns)} columns, {result['files']:,} file(s)."
    if result["table_bytes"]:
        heading += f" The tables need {text.size(result['table_bytes'])} with their optimizer state."
    header = ["column", "type", "nulls", "distinct", "lengths", "tables", "role", "values"]
    parts = [
        text.one_line(heading),
        text.table(header, [_row(name, column) for name, column in columns.items()], {2, 3, 4, 5}),
        text.bullets([*(f"Skipped {name}: {why}." for name, why in result["skipped"].items()), *result["notes"]]),
    ]
    if result["leakage"]:
        lines = [f"{flag['column']} (label {flag['task']}): {flag['reason']}." for flag in result["leakage"]]
        advice = "If a column is not known when you predict, leave it out with data.ignore=COLUMN."
        parts.append(f"Likely leakage:\n{text.bullets(lines)}\n{advice}")
    elif result["leakage"] is not None:
        parts.append("No column shows signs of leakage.")
    if share := result["duplicate_share"]:
        parts.append(
            f"Duplicates: {text.percent(share)} of the rows examined are copies of another. `train` keeps copies on "
            "one side of the split that it chooses."
        )
    for name, share in result["future_events"].items():
        parts.append(
            text.one_line(f"Sequence {name}: {text.percent(share)} of its events are later than their row's time.")
            + " Training drops them."
        )
    if against := result.get("against"):
        parts += _describe_drift(columns, against)
    return "\n\n".join(filter(None, parts))


def _row(name: str, column: Mapping[str, Any]) -> list[str]:
    lengths = column["lengths"]
    estimate_mark = "" if column["distinct_exact"] else "~"
    return [
        name,
        column["type"],
        text.percent(column["null_share"]),
        "-" if column["distinct"] is None else f"{estimate_mark}{column['distinct']:,}",
        f"{lengths['min']}/{lengths['mean']:.1f}/{lengths['max']}" if lengths else "-",
        text.size(sum(table["bytes"] for table in column["tables"])) if column["tables"] else "-",
        column["role"] or "-",
        _values_cell(column),
    ]


def _values_cell(column: Mapping[str, Any]) -> str:
    """Returns the three most frequent values, or the range of many numbers with the top one if that is frequent."""
    top = column["top"]
    frequent = [f"{text.spelled(entry['value'], 20)} ({text.percent(entry['share'])})" for entry in top[:3]]
    if column["min"] is None or column["distinct"] in (1, 2, 3):
        return ", ".join(frequent)
    value_range = f"{text.spelled(column['min'])} to {text.spelled(column['max'])}"
    return f"{value_range}, {frequent[0]}" if top and top[0]["share"] >= 0.01 else value_range


def _describe_drift(columns: Mapping[str, Any], against: Mapping[str, Any]) -> list[str]:
    most_drifted_first = sorted(against["columns"].items(), key=lambda item: -(item[1]["psi"] or 0))
    rows = [_drift_row(name, columns[name], drift) for name, drift in most_drifted_first]
    sampled = f", {against['rows_sampled']:,} sampled" if against["rows_sampled"] < against["rows"] else ""
    changes = []
    if against["missing"]:
        changes.append(f"It lacks: {', '.join(against['missing'])}.")
    if against["extra"]:
        changes.append(f"It adds: {', '.join(against['extra'])}.")
    return [
        text.one_line(f"Against {against['source']} ({against['rows']:,} rows{sampled}):"),
        text.table(["column", "PSI", "nulls", "unseen IDs", ""], rows, {1, 2, 3}),
        text.bullets(changes),
    ]


def _drift_row(name: str, column: Mapping[str, Any], drift: Mapping[str, Any]) -> list[str]:
    remarks = []
    if drift["drifted"]:
        remarks.append("drifted")
    if drift["type"] != column["type"]:
        remarks.append(f"now {drift['type']}")
    nulls = f"{text.percent(column['null_share'])} -> {text.percent(drift['null_share'])}"
    unseen = text.percent(drift["unseen_share"])
    if drift["unseen_share"] and not drift["unseen_exact"]:
        unseen = f"up to {unseen}"
    return [name, text.figure(drift["psi"], ".3f"), nulls, unseen, ", ".join(remarks)]
