"""The state of a run's tables, and where its time went."""

import math
from collections.abc import Mapping
from typing import Any

from jagline.batches.features.layout import layout_of
from jagline.configs.layout import Layout
from jagline.trainer import text
from jagline.trainer.insight.record import RunRecord

_MANY_COLLISIONS = 0.5
_MANY_UNSEEN = 0.1
_PARTS = {
    "data": "waiting for data",
    "lookup": "table lookups and updates",
    "dense": "the dense model",
    "communication": "communication",
    "validation": "validation",
    "checkpoint": "checkpoints",
}
_ADVICE = {
    "data": "Give each rank more cores, read Parquet from a local disk, or raise data.cache.",
    "lookup": "A smaller embedding.dim, shorter sequences or more ranks would help most.",
    "dense": "A smaller model, a larger train.batch_size or a faster device would help most.",
    "communication": "A larger train.batch_size spreads that cost over more rows.",
    "validation": "Validate less often (train.eval_every_steps) or on fewer rows (data.valid_ratio).",
    "checkpoint": "Save less often (checkpoint.every_steps) or to a faster disk.",
}


def collision_share(distinct: int, size: int, rounds: int = 1) -> float:
    """Returns the expected share of IDs that have no hashed row to themselves in any of the `rounds` stacks."""
    if size == 1:
        return float(distinct > 1)
    return (-math.expm1(max(distinct - 1, 0) * math.log1p(-1 / size))) ** rounds


def table_health(record: RunRecord) -> list[dict[str, Any]]:
    """Returns the figures of each table: those with a warning first, and then the largest tables of IDs."""
    layout = layout_of(record.config, record.checkpoint.statistics.vocabulary_rows())
    tables = [_health_of(record, layout, name) for name in layout.tables]
    return sorted(tables, key=lambda table: (not table["warnings"], table["encoding"] == "fixed", -table["bytes"]))


def _health_of(record: RunRecord, layout: Layout, name: str) -> dict[str, Any]:
    spec = layout.tables[name]
    figures = record.progress.tables.get(name, {})
    touched = figures.get("touched")
    columns = [column for column, table in layout.id_columns.items() if table == name]
    encoding = record.config.embedding.table(name).encoding if columns else "fixed"
    in_training, in_held_out = _id_tallies(record, columns)
    unseen_in_training = _unseen_share(in_training) if encoding == "vocabulary" else None
    unseen_in_held_out = _unseen_share(in_held_out) if encoding == "vocabulary" else None
    if spec.dynamic and figures.get("lookups"):
        unseen_in_training = 1 - figures["hits"] / figures["lookups"]
    collisions = _collisions(record, name, spec.rows, touched) if encoding == "hash" else None
    out_of_range = sum(tally["out_of_range"] for tally in in_training + in_held_out)

    warnings = []
    if (collisions or 0) > _MANY_COLLISIONS:
        warnings.append("many IDs share a row: raise its size")
    if (unseen_in_held_out or 0) > _MANY_UNSEEN:
        warnings.append("many held-out IDs are unseen")
    if out_of_range:
        warnings.append("IDs out of range count as missing")
    if figures.get("evicted"):
        warnings.append(f"{figures['evicted']:,} rows evicted")
    stored_rows = (touched or 0) if spec.dynamic else spec.rows
    return {
        "name": name,
        "encoding": encoding,
        "rows": spec.rows,
        "dim": spec.dim,
        "bytes": stored_rows * spec.row_bytes,
        "touched": None if touched is None else touched / spec.rows,
        "collisions": collisions,
        "unseen": [unseen_in_training, unseen_in_held_out],
        "out_of_range": out_of_range if columns else None,
        "warnings": warnings,
    }


def _id_tallies(record: RunRecord, columns: list[str]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns these columns' tallies of IDs in the training rows, and in the held-out rows."""
    by_split = record.metrics["ids"] if record.metrics else {"train": record.progress.id_counts}
    in_training: list[dict[str, Any]] = []
    in_held_out: list[dict[str, Any]] = []
    for split, by_column in by_split.items():
        tallies = in_training if split == "train" else in_held_out
        tallies.extend(by_column[column] for column in columns if column in by_column)
    return in_training, in_held_out


def _unseen_share(tallies: list[dict[str, Any]]) -> float | None:
    ids = sum(tally["ids"] for tally in tallies)
    return sum(tally["unseen"] for tally in tallies) / ids if ids else None


def _collisions(record: RunRecord, name: str, rows: int, touched: int | None) -> float | None:
    options = record.config.embedding.table(name)
    if not options.size:
        return None
    distinct = record.checkpoint.statistics.distinct.get(name)
    training_rows = sum(file_rows for _, file_rows, _ in record.checkpoint.job["inputs"]["train"])
    counted_all = distinct is not None and training_rows <= record.config.data.profile_rows
    if touched is not None and not counted_all:
        # The share of rows that were never hit tells how many IDs came (linear counting).
        estimate = round(-options.size * math.log(max(rows - touched, 0.5) / rows))
        distinct = max(estimate, distinct or 0)
    return None if distinct is None else collision_share(distinct, options.size, options.hash_rounds)


def time_spent(seconds: Mapping[str, float], world_size: int, device: str | None) -> dict[str, Any] | None:
    """Returns the parts of the time with a sentence on the largest, or None if no time was recorded."""
    spent = {key: seconds.get(key, 0.0) for key in _PARTS}
    spent["checkpoint"] += seconds.get("final_checkpoint", 0.0)
    spent["dense"] = max(seconds.get("training", 0.0) - spent["data"] - spent["lookup"] - spent["communication"], 0.0)
    total = sum(spent.values())
    if not total:
        return None
    largest = max(spent, key=lambda key: spent[key])
    sentence = f"The bottleneck is {_PARTS[largest]}, with {text.percent(spent[largest] / total)} of the time. "
    remarks = []
    if world_size == 1:
        remarks.append("On one rank, communication is the routing of IDs to their tables.")
    if device == "cuda":
        remarks.append(
            "These are host-side times. A GPU works ahead of the host, and the one wait for it in each step counts as "
            "communication; set train.trace_steps to see the kernels."
        )
    advice = _ADVICE[largest]
    if device == "cuda" and largest == "communication":
        advice = "That includes the wait for the GPU's own work, which only a trace can tell apart."
    parts = [
        {"key": key, "name": _PARTS[key], "seconds": value, "share": value / total} for key, value in spent.items()
    ]
    return {"total": total, "parts": parts, "sentence": sentence + advice, "remarks": remarks}
