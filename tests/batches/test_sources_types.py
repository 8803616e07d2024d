"""Arrow's types become plain ones, alike from a file, from memory and through `plain_table`."""

import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from jagline.batches.sources import parquet
from jagline.batches.sources.opening import open_source
from jagline.batches.sources.plain import plain_table
from jagline.configs.common.errors import UserError

from support.forms import read_all, sample_table


def decimals(values, precision, scale):
    return pa.array([value and Decimal(value) for value in values], pa.decimal128(precision, scale))


ID = uuid.UUID(int=7).bytes
PAIR = pa.list_(pa.float32(), 2)
CASES = {
    "price": (decimals(["1.10", None, "-0.07"], 5, 2), {"x": [1.1, None, -0.07]}),
    "wide price": (decimals(["1.1", "0"], 38, 18), {"x": [1.1, 0.0]}),
    "wide count": (decimals(["3", None], 38, 0), {"x": [3, None]}),
    "unsigned id": (decimals([2**64 - 1, "1"], 20, 0), {"x": [2**64 - 1, 1]}),
    "scaled id": (decimals([2**60, 2**60 + 1], 30, 2), {"x": [2**60, 2**60 + 1]}),
    "very long id": (decimals([10**30, 10**30 + 1], 38, 2), {"x": [str(10**30), str(10**30 + 1)]}),
    "huge amount": (decimals([10**20, "0.5"], 38, 2), {"x": [1e20, 0.5]}),
    "decimal list": (
        pa.array([[Decimal(2**60 + 1)], None], pa.list_(pa.decimal128(38, 0))),
        {"x": [[2**60 + 1], None]},
    ),
    "date": (pa.array([date(9999, 12, 31), None]), {"x": [datetime(9999, 12, 31), None]}),
    "zone": (pa.array([3600 * 10**9 + 1], pa.timestamp("ns", "Asia/Tokyo")), {"x": [datetime(1970, 1, 1, 1)]}),
    "duration": (pa.array([timedelta(seconds=1.5)]), {"x": [1.5]}),
    "time of day": (pa.array([time(1, 0, 1)], pa.time32("ms")), {"x": [3601.0]}),
    "nulls": (pa.nulls(2), {"x": [None, None]}),
    "uuid": (pa.array([ID, None], pa.uuid()), {"x": [ID, None]}),
    "fixed lists": (pa.array([[1, 2], [3, 4]], PAIR), {"x": [[1.0, 2.0], [3.0, 4.0]]}),
    "null fixed list": (pa.array([[1, 2], None, [3, 4]], PAIR), {"x": [[1.0, 2.0], None, [3.0, 4.0]]}),
    "list view": (pa.ListViewArray.from_arrays([2, 0], [1, 2], [1, 2, 3]), {"x": [[3], [1, 2]]}),
    "runs": (pc.run_end_encode(pa.array(["a", "a", None])), {"x": ["a", "a", None]}),
    "dictionary list": (
        pa.array([["a"], ["b", "a"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        {"x": [["a"], ["b", "a"]]},
    ),
    "struct": (pa.array([{"a": 1, "b": {"c": ["p"]}}, None]), {"x.a": [1, None], "x.b.c": [["p"], None]}),
    "events": (
        pa.array([[{"a": 1, "b": "p"}, None], None, []]),
        {"x.a": [[1, None], None, []], "x.b": [["p", None], None, []]},
    ),
    "map": (
        pa.array([[("a", 0.5), ("b", None)], None, []], pa.map_(pa.string(), pa.float32())),
        {"x.keys": [["a", "b"], None, []], "x.values": [[0.5, None], None, []]},
    ),
    "map of structs": (
        pa.array([[(1, {"p": 2, "q": 3})]], pa.map_(pa.int8(), pa.struct({"p": pa.int8(), "q": pa.int8()}))),
        {"x.keys": [[1]], "x.values.p": [[2]], "x.values.q": [[3]]},
    ),
}
NOT_IN_PARQUET = {"list view", "runs", "null fixed list"}


@pytest.mark.parametrize("case", CASES)
def test_type(case, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_SCANNED_ROWS", 0)  # so that statistics are used where there are any
    array, expected = CASES[case]
    table = pa.table({"before": [[[1]]] * len(array), "x": pa.concat_arrays([array, array]).slice(len(array))})
    assert repr(plain_table(table).to_pydict()) == repr(expected)
    assert plain_table(table.slice(0, 0)).schema.names == list(expected)
    locations = [table]
    for statistics in () if case in NOT_IN_PARQUET else (True, False):
        locations.append(tmp_path / f"{statistics}.parquet")
        pq.write_table(table, locations[-1], row_group_size=1, write_statistics=statistics)
    for source in map(open_source, locations):
        assert repr(read_all(source, chunk_rows=1).to_pydict()) == repr(expected)
        assert source.files[0].fingerprint and source.row_bytes(list(expected)) >= 1
        for name, values in expected.items():
            assert [
                row for part in source.row_groups for row in next(source.read(part, [name], 9))[0].to_pylist()
            ] == values


def test_plain_columns_are_not_copied():
    batch = sample_table().to_batches()[0]
    for before, after in zip(batch.columns, plain_table(batch).columns, strict=True):
        assert before.buffers()[-1].address == after.buffers()[-1].address


def test_unusable_columns_are_skipped_with_a_reason():
    deep = 1
    for _ in range(40):
        deep = {"a": deep}
    columns = [[[[1]]], [deep], [pa.MonthDayNano([1, 2, 3])], [1], [2], [3], [4]]
    source = open_source(pa.table(columns, ["nested", "deep", "interval", "twice", "twice", "__index_level_0__", "ok"]))
    assert read_all(source).to_pydict() == {"ok": [4]}
    reasons = {"nested": "lists within", "deep": "32 levels", "interval": "cannot be a feature", "twice": "several"}
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=f"'{name}' .*{reason}"):
            source.require(name)


def test_data_frame():
    frame = pd.DataFrame({0: [1.0, float("nan")], "mixed": [7, "a"], "odd": [object(), 1]}, pd.Index([5, 6], name="id"))
    source = open_source(frame)
    assert read_all(source).to_pydict() == {"0": [1.0, None], "mixed": ["7", "a"]}
    assert list(source.skipped) == ["odd"]


def test_a_fingerprint_in_memory_follows_the_values():
    table = sample_table()
    rechunked = pa.concat_tables([table[:7], table[7:]])
    reordered = pa.concat_tables([table[7:], table[:7]])
    first, same, other = (open_source(rows).files[0].fingerprint for rows in (table, rechunked, reordered))
    assert first == same != other
