"""The files that `predict` writes. Imports no torch."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.trainer.runs.outputs import Input
from jagline.trainer.runs.table_files import check_table, format_of, opened, write_table
from jagline.trainer.tasks.registry import Tasks

_CHUNK_ROWS = 1 << 16
_JSON_KEY = "user_id"


def kept_columns(
    source: Source, tasks: Tasks, keep: Sequence[str], out: Location | None, inputs: Sequence[Input] = ()
) -> list[str]:
    """Returns the input columns that go beside the scores. Call it first: it refuses what could not be written."""
    if out is not None:
        score_columns = "|".join([r"score(_.*)?", "predictions", *map(re.escape, tasks.column_names)])
        check_table(out, [source.as_given(), *inputs], score_columns, "a file of scores")
        if format_of(out)[0] == ".json":
            keep = [_json_key(source.as_given(), tasks, keep, out)]
    return KeptColumns(source, keep, tasks.column_names).names


class KeptColumns:
    """Puts input columns in front of tables of results, which come in the order of the source's rows."""

    def __init__(self, source: Source, keep: Sequence[str], result_names: Sequence[str]) -> None:
        source = source.as_given()
        self.names = list(dict.fromkeys(map(source.require, keep)))
        for column in set(self.names) & set(result_names):
            raise UserError(f"Cannot keep the column {column!r}, because the scores have that name.")
        self._schema = pa.schema([source.schema.field(column).with_nullable(True) for column in self.names])
        self._chunks = (chunk for part in source.row_groups for chunk in source.read(part, self.names, _CHUNK_ROWS))
        self._waiting = self._schema.empty_table()

    def beside(self, results: pa.Table) -> pa.Table:
        """Returns the next rows' kept columns, followed by their `results`."""
        while self.names and len(self._waiting) < len(results):
            self._waiting = pa.concat_tables([self._waiting, pa.table(next(self._chunks)).cast(self._schema)])
        kept = self._waiting[: len(results)]
        self._waiting = self._waiting[len(results) :]
        return pa.table([*kept.columns, *results.columns], [*self.names, *results.column_names])


def _json_key(source: Source, tasks: Tasks, keep: Sequence[str], out: Location) -> str:
    """Returns the column that names the scores in a `.json`, which has room for one score a key."""
    if len(keep) > 1 or (not keep and source.find(_JSON_KEY) is None):
        raise UserError(f"{out} maps one key to each score. Name its column with a single --keep, or write .jsonl.")
    if len([*tasks]) > 1:
        raise UserError(f"{out} maps one key to each score, but the model has several tasks. Write .jsonl.")
    column = source.require(keep[0] if keep else _JSON_KEY)
    seen = set()
    for chunk in (chunk for part in source.row_groups for chunk in source.read(part, [column], _CHUNK_ROWS)):
        for key in map(str, chunk[0].to_pylist()):
            if key in seen:
                raise UserError(
                    f"{out} maps one key to each score, but several rows have {key!r:.60} in {column!r}. "
                    "Name a column of distinct values with --keep, or write .jsonl."
                )
            seen.add(key)
    return column


def beside_scores(
    source: Source, keep: Sequence[str], tasks: Tasks, scores: Iterable[np.ndarray]
) -> Iterator[pa.Table]:
    """Yields at least one table of the kept columns and the scores, which come as [rows, scores] in order."""
    kept = KeptColumns(source, keep, tasks.column_names)
    empty = True
    for values in scores:
        for start in range(0, len(values), _CHUNK_ROWS):
            empty = False
            yield kept.beside(pa.table(tasks.columns(np.asarray(values[start : start + _CHUNK_ROWS]))))
    if empty:
        yield kept.beside(pa.table(tasks.columns(np.zeros((0, tasks.width)))))


def write_scores(out: Location, tables: Iterator[pa.Table]) -> None:
    """Writes the tables in the format that the file's name says, where `.json` is the PCVR competition's."""
    if format_of(out)[0] != ".json":
        return write_table(out, tables)
    everything = pa.concat_tables(tables)
    scores = dict(zip(map(str, everything.column(0).to_pylist()), everything.column(1).to_pylist(), strict=True))
    with opened(out) as sink:
        sink.write(json.dumps({"predictions": scores}).encode())
