"""`jagline predict` and `evaluate` for a bundle."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError, floats
from jagline.batches.encode.counts import IdCounts, count_missing
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.features.encoder import NO_GROUP
from jagline.batches.features.rows import reading
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.trainer.evaluation.shift import warn_of_shift
from jagline.trainer.evaluation.writers import beside_scores, kept_columns, write_scores
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.tasks.metrics.registry import metric_specs, outcomes_of

_CHUNK_ROWS = 4096


def predict_file(
    bundle: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str] | None = None,
    keep: Sequence[str] = (),
    allow_custom_head: bool = False,
) -> pa.Table | None:
    """One row per input row, in order: the `keep` columns, then the scores. Written to `out`, or else returned."""
    predictor, path = Predictor.load(bundle, allow_custom_head), None if out is None else Path(out)
    source = _open(predictor, data, every_row=True)
    kept = kept_columns(source, predictor.dense.tasks, [keep] if isinstance(keep, str) else keep, path)
    tables = beside_scores(source, kept, predictor.dense.tasks, (scores for _, _, scores in _scored(predictor, source)))
    if path is None:
        return pa.concat_tables(tables)
    write_scores(path, tables)
    return None


def evaluate_file(predictor: Predictor, data: Any) -> dict[str, Any]:
    """The tasks' own metrics, exactly. It keeps every row's scores in memory."""
    source, config, tasks = _open(predictor, data, every_row=False), predictor.encoder.config, predictor.dense.tasks
    group, weight = (name and source.find(name) for name in (config.data.group, config.data.weight))
    labels = [source.require(str(task.config.label)) for task in tasks]
    if not source.rows:
        raise UserError(f"{source.name} has no rows.")

    def targets(chunk: pa.RecordBatch) -> list[np.ndarray]:
        encoded = []
        for label, column in zip(predictor.encoder.labels, labels, strict=True):
            with reading(column):
                encoded.append(label.encode(chunk[column]))
        with reading(weight):
            weights = floats(chunk[weight]) if weight else np.ones(len(chunk))
        with reading(group):
            keys, present = canonical_keys(chunk[group] if group else pa.nulls(len(chunk), pa.int64()))
        groups = keys.view(np.int64) if present is None else np.where(present, keys.view(np.int64), NO_GROUP)
        return [np.stack(encoded, 1), weights, groups]

    parts = [
        [*own, outputs, scores]
        for own, outputs, scores in _scored(predictor, source, [*labels, group, weight], targets)
    ]
    truth, weights, groups, outputs, scores = map(np.concatenate, zip(*parts, strict=True))
    usable = config.data.replace(group=group, weight=weight if (weights >= 0).all() else None)
    results = []
    by_task = outcomes_of(tasks, truth, outputs, scores, groups)
    for task, specs, (known, rows) in zip(
        tasks, metric_specs(config.replace(data=usable), tasks), by_task, strict=True
    ):
        weighted = replace(rows, weights=weights[known].astype(np.float64), shared={})
        values = {spec.key: spec.measure(task, weighted if spec.weighted else rows) for spec in specs}
        results.append({"rows": len(rows.labels)} | {key: value and float(value) for key, value in values.items()})
    return results[0] | ({"tasks": dict(zip(tasks.names, results, strict=True))} if len(tasks) > 1 else {})


def _open(predictor: Predictor, data: Any, every_row: bool) -> Source:
    predictor.check_scores_rows()
    texts = [column.name for column in predictor.columns if column.text]
    lists = [column.name for column in predictor.columns if column.listed]
    text, contract = predictor.encoder.config.data.text, predictor.contract
    source = with_contract(
        open_source(data, text, texts, None if contract.version else lists, contract, every_row), contract
    )
    for column in predictor.columns:
        source.require(column.name)
    return source


def _scored(
    predictor: Predictor,
    source: Source,
    more: Sequence[str | None] = (),
    read: Callable[[pa.RecordBatch], Any] = lambda _: None,
) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """For each chunk, what `read` makes of it with the columns `more`, and its outputs and scores."""
    names = [*(source.find(column.name) for column in predictor.reader.all_columns), *more]
    counts: dict[str, IdCounts] = {}
    for part in source.row_groups:
        start = 0
        for chunk in source.read(part, list(dict.fromkeys(filter(None, names))), _CHUNK_ROWS):
            try:
                count_missing(counts, columns := predictor.read(chunk))
                outputs = predictor.outputs(columns, by_column=counts)
                yield read(chunk), outputs.numpy(), predictor.scores_of(outputs)
            except BadValueError as error:
                raise located(error, source, part, range(start, start + len(chunk))) from None
            start += len(chunk)
    warn_of_shift(predictor.shares, counts, source.name)
