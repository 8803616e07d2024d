"""`jagline predict` for a bundle."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.planning.reading import located
from jagline.batches.sources.base import Source
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.opening import open_source
from jagline.trainer.evaluation.writers import beside_scores, kept_columns, write_scores
from jagline.trainer.serving.predictor import Predictor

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
    predictor.check_scores_rows()
    texts = [column.name for column in predictor.columns if column.text]
    lists = [column.name for column in predictor.columns if column.listed]
    text, contract = predictor.encoder.config.data.text, predictor.contract
    source = open_source(data, text, texts, None if contract.version else lists, contract, every_row=True)
    source = with_contract(source, contract)
    names = [source.require(column.name) for column in predictor.columns]
    names += filter(None, (source.find(column.name) for column in predictor.reader.optional))
    kept = kept_columns(source, predictor.dense.tasks, [keep] if isinstance(keep, str) else keep, path)
    tables = beside_scores(source, kept, predictor.dense.tasks, _scores(predictor, source, names))
    if path is None:
        return pa.concat_tables(tables)
    write_scores(path, tables)
    return None


def _scores(predictor: Predictor, source: Source, names: list[str]) -> Iterator[np.ndarray]:
    for part in source.row_groups:
        start = 0
        for chunk in source.read(part, names, _CHUNK_ROWS):
            try:
                yield predictor.score(predictor.read(chunk))
            except BadValueError as error:
                raise located(error, source, part, range(start, start + len(chunk))) from None
            start += len(chunk)
