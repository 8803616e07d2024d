"""The state of a run's tables, and where its time went."""

import math
from collections.abc import Mapping
from typing import Any

from jagline.batches.features.layout import layout_of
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
    """The expected share of IDs that have no hashed row to themselves in any of the `rounds` stacks."""
    if size == 1:
        return float(distinct > 1)
    return (-math.expm1(max(distinct - 1, 0) * math.log1p(-1 / size))) ** rounds


def table_health(record: RunRecord) -> list[dict[str, Any]]:
    """Those with a warning first, then the largest tables of IDs."""
    statistics = record.checkpoint.statistics
    layout = layout_of(record.config, statistics.vocabulary_rows())
    counts = record.metrics["ids"] if record.metrics else {"train": record.progress.id_counts}
    sampled = sum(rows for _, rows, _ in record.checkpoint.job["inputs"]["train"]) > record.config.data.profile_rows
    tables = []
    for name, spec in layout.tables.items():
        options = record.config.embedding.table(name)
        figures = record.progress.tables.get(name, {})
        columns = [column for column, table in layout.id_columns.items() if table == name]
        encoding = options.encoding if columns else "fixed"
        tallies = {split: [found[c] for c in columns if c in found] for split, found in counts.items()}
        held_out = [tally for split, found in tallies.items() if split != "train" for tally in found]
        distinct = statistics.distinct.get(name)
        touched = figures.get("touched")
        collisions = None
        rounds = options.hash_rounds
        if encoding == "hash" and (size := options.size):
            if touched is not None and (distinct is None or sampled):  # the rows that were hit tell how many IDs came
                distinct = max(round(-size * math.log(max(spec.rows - touched, 0.5) / spec.rows)), distinct or 0)
            collisions = None if distinct is None else collision_share(distinct, size, rounds)
        unseen = [_unseen(found) if encoding == "vocabulary" else None for found in (tallies["train"], held_out)]
        if spec.dynamic and figures.get("lookups"):
            unseen[0] = 1 - figures["hits"] / figures["lookups"]
        out_of_range = sum(tally["out_of_range"] for found in tallies.values() for tally in found)
        warnings = {
            "many IDs share a row: raise its size": (collisions or 0) > _MANY_COLLISIONS,
            "many held-out IDs are unseen": (unseen[1] or 0) > _MANY_UNSEEN,
            "IDs out of range count as missing": out_of_range,
            f"{figures.get('evicted', 0):,} rows evicted": figures.get("evicted"),
        }
        tables.append(
            {
                "name": name,
                "encoding": encoding,
                "rows": spec.rows,
                "dim": spec.dim,
                "bytes": ((touched or 0) if spec.dynamic else spec.rows) * spec.row_bytes,
                "touched": None if touched is None else touched / spec.rows,
                "collisions": collisions,
                "unseen": unseen,
                "out_of_range": out_of_range if columns else None,
                "warnings": [warning for warning, holds in warnings.items() if holds],
            }
        )
    return sorted(tables, key=lambda table: (not table["warnings"], table["encoding"] == "fixed", -table["bytes"]))


def _unseen(tallies: list[dict[str, Any]]) -> float | None:
    ids = sum(tally["ids"] for tally in tallies)
    return sum(tally["unseen"] for tally in tallies) / ids if ids else None


def time_spent(seconds: Mapping[str, float], world_size: int, device: str | None) -> dict[str, Any] | None:
    """The parts of the time, and a sentence on the largest."""
    spent = {key: seconds.get(key, 0.0) for key in _PARTS}
    spent["checkpoint"] += seconds.get("final_checkpoint", 0.0)
    spent["dense"] = max(seconds.get("training", 0.0) - spent["data"] - spent["lookup"] - spent["communication"], 0.0)
    if not (total := sum(spent.values())):
        return None
    largest = max(spent, key=lambda key: spent[key])
    sentence = f"The bottleneck is {_PARTS[largest]}, with {text.percent(spent[largest] / total)} of the time. "
    remarks = ["On one rank, communication is the routing of IDs to their tables."] * (world_size == 1)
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
