"""`jagline inspect`: each column's profile and role, likely leakage, and drift."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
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
from jagline.trainer import text
from jagline.trainer.diagnosis import leakage
from jagline.trainer.diagnosis.survey import Survey, survey
from jagline.trainer.insight.drift import column_drift
from jagline.trainer.runs.inputs import Data, job_config, open_rows


def inspect(
    data: Data, label: str | Sequence[str] | None = None, against: Data = None, overrides: Overrides = ()
) -> dict[str, Any]:
    config, in_memory = job_config(None, overrides, label, train=data)
    source = open_rows(scoped(in_memory.get("train", config.data.train), config.data), config)
    declare(source, config, {})  # a mistake in the keys is an error, unlike data that cannot train
    for column in config.data.label:
        source.require(column)
    try:
        fitted: Fitted | None = fit(source, config, needs_label=False)
    except UserError as error:
        if source.rows and (config.data.label or config.tasks):
            raise
        fitted = None
        notes = [f"No roles are shown, as `train` would refuse this data. {error}"]
    if fitted:
        config = fitted.config
        notes = list(fitted.notes)
    other = None if against is None else open_rows(against, config, source)
    found = survey(source, config.features, config.data.profile_rows)
    if found.rows < source.rows:
        notes.append(f"The figures are from a sample of {found.rows:,} of the {source.rows:,} rows.")

    roles, tables = _roles(source, fitted) if fitted else ({}, {})
    columns = {
        name: {
            "type": _type_name(column.kind),
            "role": roles.get(name, "ignored") if fitted else None,
            **column.summary(found.sample[name]),
            "tables": tables.get(name, []),
        }
        for name, column in found.columns.items()
    }
    result = {"source": source.name, "rows": source.rows, "rows_read": found.rows, "files": len(source.files)}
    result |= {"columns": columns, "skipped": dict(source.skipped), "notes": notes}
    result["table_bytes"] = sum({table["name"]: table["bytes"] for own in tables.values() for table in own}.values())
    result["leakage"] = _leakage(found, fitted, notes) if fitted and config.tasks else None
    result["duplicate_share"] = _duplicate_share(found, fitted) if fitted else None
    result["future_events"] = _future_events(found, fitted) if fitted else {}
    if other is not None:
        result["against"] = _against(found, survey(other, config.features, config.data.profile_rows))
    if (result["leakage"] is not None or other is not None) and 0 < len(found.sample) < found.rows:
        notes.append(f"Leakage and drift are judged on a sample of {len(found.sample):,} rows.")
    return result


def _type_name(kind: pa.DataType) -> str:
    if arrays.is_list(kind):
        return f"list<{_type_name(kind.value_type)}>"
    return {"double": "float64", "float": "float32"}.get(str(kind), str(kind).removeprefix("large_"))


def _roles(source: Source, fitted: Fitted) -> tuple[dict[str, str], dict[str, list[dict[str, Any]]]]:
    """Each column's role and tables, by the source's spelling."""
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

    layout = layout_of(config, fitted.statistics.vocabulary_rows())
    tables: dict[str, list[dict[str, Any]]] = {}
    for column, name in dict.fromkeys([*((f.column, f.table) for f in layout.fields), *layout.id_columns.items()]):
        table = layout.tables[name]
        while column in config.transforms:  # its table is shown with the first column that it reads
            column = config.transforms[column].of[0]
        entry = {"name": name, "rows": table.rows, "dim": table.dim, "bytes": table.rows * table.row_bytes}
        tables.setdefault(source.require(column), []).append(entry)
    return {source.find(column) or column: what for column, what in roles.items() if column is not None}, tables


def _is_ordered(found: Survey, column: str) -> bool:
    feature = found.columns[column].feature
    return feature is None or feature_of(column, feature).ordered


def _leakage(found: Survey, fitted: Fitted, notes: list[str]) -> list[dict[str, str]]:
    source = found.source
    flagged = []
    inputs = [source.require(column) for column in Encoder(fitted.config, fitted.statistics).columns()]
    structure = structure_of(source, fitted.config.data, inputs, [str(t.label) for t in fitted.config.tasks.values()])
    independent = leakage.independent_rows(found.sample, structure.shared_columns())
    for name, task in fitted.config.tasks.items():
        try:
            labels = label_of(name, task).encode(found.sample[source.require(str(task.label))].combine_chunks())
        except BadValueError as error:
            raise UserError(f"{source.name}, column {task.label!r}: {error.problem}") from None
        labels = np.where(independent, leakage.two_classes(labels), np.nan)
        if not leakage.can_judge(labels):
            notes.append(f"Too few rows of each class of {task.label} to test for leakage.")
        for column in inputs:
            if finding := leakage.find_leakage(found.values(column), labels, _is_ordered(found, column)):
                flagged.append({"column": column, "task": name, **asdict(finding)})
    return flagged


def _duplicate_share(found: Survey, fitted: Fitted) -> float:
    inputs = [found.source.require(column) for column in Encoder(fitted.config, fitted.statistics).columns()]
    labels = [found.source.require(str(task.label)) for task in fitted.config.tasks.values()]
    return copied_share(found.sample, None, inputs, labels)


def _future_events(found: Survey, fitted: Fitted) -> dict[str, float]:
    """By sequence, the share of its events that are later than their row."""
    shares = {}
    row_time = str(fitted.config.data.time)
    for name, sequence in fitted.config.sequences.items():
        if times := sequence.times:
            columns = {
                column: found.sample[found.source.require(column)].combine_chunks() for column in (times, row_time)
            }
            if (late := future_events(columns, times, row_time)[0]).any():
                shares[name] = float(late.mean())
    return shares


def _against(ours: Survey, theirs: Survey) -> dict[str, Any]:
    spellings = {column: theirs.source.find(column) for column in ours.columns}
    columns = {}
    for column, other in spellings.items():
        if other is not None:
            feature = ours.columns[column].feature
            ids = feature is not None and feature_of(column, feature).table is not None
            figures = column_drift(ours, theirs, column, other, _is_ordered(ours, column), ids)
            columns[column] = {"type": _type_name(theirs.columns[other].kind), **figures}
    return {
        "source": theirs.source.name,
        "rows": theirs.source.rows,
        "rows_sampled": len(theirs.sample),
        "columns": columns,
        "missing": [column for column, other in spellings.items() if other is None],
        "extra": [column for column in theirs.columns if column not in spellings.values()],
    }


def describe(result: Mapping[str, Any]) -> str:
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
    top = column["top"]
    values = [f"{text.spelled(entry['value'], 20)} ({text.percent(entry['share'])})" for entry in top[:3]]
    if column["min"] is not None and (column["distinct"] or 4) > 3:
        frequent = values[: int(bool(top) and top[0]["share"] >= 0.01)]
        values = [f"{text.spelled(column['min'])} to {text.spelled(column['max'])}", *frequent]
    return [
        name,
        column["type"],
        text.percent(column["null_share"]),
        "-" if column["distinct"] is None else f"{'~' * (not column['distinct_exact'])}{column['distinct']:,}",
        f"{lengths['min']}/{lengths['mean']:.1f}/{lengths['max']}" if lengths else "-",
        text.size(sum(table["bytes"] for table in column["tables"])) if column["tables"] else "-",
        column["role"] or "-",
        ", ".join(values),
    ]


def _describe_drift(columns: Mapping[str, Any], against: Mapping[str, Any]) -> list[str]:
    rows = []
    for name, drift in sorted(against["columns"].items(), key=lambda item: -(item[1]["psi"] or 0)):
        remarks = ["drifted"] * drift["drifted"]
        remarks += [f"now {drift['type']}"] * (drift["type"] != columns[name]["type"])
        bound = "up to " if drift["unseen_share"] and not drift["unseen_exact"] else ""
        nulls = f"{text.percent(columns[name]['null_share'])} -> {text.percent(drift['null_share'])}"
        unseen = bound + text.percent(drift["unseen_share"])
        rows.append([name, text.figure(drift["psi"], ".3f"), nulls, unseen, ", ".join(remarks)])
    sampled = f", {against['rows_sampled']:,} sampled" * (against["rows_sampled"] < against["rows"])
    lines = [
        f"{what}: {', '.join(against[key])}."
        for key, what in (("missing", "It lacks"), ("extra", "It adds"))
        if against[key]
    ]
    return [
        text.one_line(f"Against {against['source']} ({against['rows']:,} rows{sampled}):"),
        text.table(["column", "PSI", "nulls", "unseen IDs", ""], rows, {1, 2, 3}),
        text.bullets(lines),
    ]
