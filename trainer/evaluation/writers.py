"""The files that `predict` writes. Imports no torch."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.trainer.runs.files import replacing
from jagline.trainer.tasks.registry import Tasks

log = logging.getLogger("jagline")

_CHUNK_ROWS = 1 << 16
_JSON_KEY = "user_id"


def kept_columns(source: Source, tasks: Tasks, keep: Sequence[str], out: Path | None) -> list[str]:
    """The input columns that go beside the scores. Call it before scoring: it refuses what could not be written."""
    source = source.as_given()
    if out is not None:
        if out.is_dir() or any(Path(file.name).resolve() == out.resolve() for file in source.files):
            raise UserError(
                f"--out {out} is {'a folder' if out.is_dir() else 'one of the input files'}. Name a new file."
            )
        if out.suffix == ".json" and (len(keep) > 1 or (not keep and source.find(_JSON_KEY) is None)):
            raise UserError(f"{out} maps one key to each score. Name its column with a single --keep.")
        keep = keep or [_JSON_KEY] * (out.suffix == ".json")
    columns = list(dict.fromkeys(map(source.require, keep)))
    for column in set(columns) & set(tasks.column_names):
        raise UserError(f"Cannot keep the column {column!r}, because the scores have that name.")
    return columns


def beside_scores(
    source: Source, keep: Sequence[str], tasks: Tasks, scores: Iterable[np.ndarray]
) -> Iterator[pa.Table]:
    """The kept columns with their rows' scores, which come as [rows, scores] in the source's order. Never nothing."""
    source = source.as_given()
    schema = pa.schema([source.schema.field(column).with_nullable(True) for column in keep])
    chunks = (chunk for part in source.row_groups for chunk in source.read(part, keep, _CHUNK_ROWS))
    waiting, empty = schema.empty_table(), True

    def table(values: np.ndarray) -> pa.Table:
        nonlocal waiting
        while keep and waiting.num_rows < len(values):
            waiting = pa.concat_tables([waiting, pa.table(next(chunks)).cast(schema)])
        columns, waiting = waiting[: len(values)].columns, waiting[len(values) :]
        return pa.table([*columns, *tasks.columns(values).values()], [*keep, *tasks.column_names])

    for values in scores:
        for start in range(0, len(values), _CHUNK_ROWS):
            empty = False
            yield table(np.asarray(values[start : start + _CHUNK_ROWS]))
    if empty:
        yield table(np.zeros((0, tasks.width)))


def write_scores(out: Path, tables: Iterator[pa.Table]) -> None:
    """Parquet; or by the name's ending CSV, or the PCVR competition's JSON."""
    first = next(tables)
    with replacing(out) as path:
        if out.suffix == ".json":
            everything = pa.concat_tables([first, *tables])
            scores = dict(
                zip(map(str, everything.column(0).to_pylist()), everything.column(1).to_pylist(), strict=True)
            )
            if repeats := everything.num_rows - len(scores):
                log.warning(
                    "%s rows repeat an earlier %s; %s keeps the last score of each.",
                    f"{repeats:,}",
                    first.column_names[0],
                    out,
                )
            path.write_text(json.dumps({"predictions": scores}))
            return
        try:
            with (pyarrow.csv.CSVWriter if out.suffix == ".csv" else pq.ParquetWriter)(path, first.schema) as writer:
                writer.write_table(first)
                for table in tables:
                    writer.write_table(table)
        except pa.ArrowInvalid as error:
            raise UserError(f"Cannot write {out}: {error}. Write Parquet instead.") from None
