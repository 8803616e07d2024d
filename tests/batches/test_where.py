"""`data.where` keeps the rows that a plain loop keeps, and reads only what might match."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.opening import Scoped, open_source
from jagline.batches.sources.parquet import ParquetSource
from jagline.configs import UserError
from jagline.configs.contract import ColumnRule, Contract
from jagline.configs.data import Pinned

START = datetime.datetime(2024, 5, 1)
PINNED = Pinned(now=int(datetime.datetime(2024, 5, 20, 12, tzinfo=datetime.UTC).timestamp()))


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    rng = np.random.default_rng(0)
    numbers = np.arange(600)
    table = pa.table(
        {
            "id": numbers,
            "big": pa.array(numbers.astype(np.uint64) + np.uint64(2**63 - 300)),
            "time": pa.array([START + datetime.timedelta(hours=int(n)) for n in numbers], pa.timestamp("ms")),
            "level": pa.array(numbers // 100, mask=numbers % 250 == 7),
            "price": np.where(numbers % 90 == 0, np.nan, numbers / 10),
            "Code": [str(number // 40) for number in numbers],
            "user": [{"age": int(age)} for age in rng.integers(18, 60, 600)],
            "tags": [["a", "b"][: number % 3] for number in numbers],
        }
    )
    path = tmp_path_factory.mktemp("where") / "clicks.parquet"
    pq.write_table(table, path, row_group_size=50)
    return path, table


def ids(location, where, chunk_rows=16):
    source = open_source(Scoped(location, PINNED, where))
    chunks = [chunk for group in source.row_groups for chunk in source.read(group, ["id"], chunk_rows)]
    assert sum(map(len, chunks)) == source.rows and max(map(len, chunks)) <= chunk_rows
    return [number for chunk in chunks for number in chunk["id"].to_pylist()]


# Each with the number of the 12 row groups whose rows must be looked at.
CONDITIONS = [
    ("id >= 130", lambda row: row["id"] >= 130, 1),
    ("149.5 < id AND id <= 310", lambda row: 149.5 < row["id"] <= 310, 1),
    ("id IN (3, 577) OR id BETWEEN 200 AND 249", lambda row: row["id"] in (3, 577, *range(200, 250)), 2),
    ("big > 9223372036854775817", lambda row: row["big"] > 2**63 + 9, 1),
    ("time >= now() - INTERVAL 3 DAY", lambda row: row["time"] >= datetime.datetime(2024, 5, 17, 12), 1),
    ("time >= current_date - 3", lambda row: row["time"] >= datetime.datetime(2024, 5, 17), 1),
    ("time < '2024-05-02T00:00:00+02:00'", lambda row: row["time"] < datetime.datetime(2024, 5, 1, 22), 1),
    ("time::DATE = '2024-05-04'", lambda row: row["time"].day == 4, 1),
    ("hour(time) = 3", lambda row: row["time"].hour == 3, 12),
    ("level <> 2", lambda row: row["level"] not in (2, None), 3),
    ("level <= 2", lambda row: row["level"] in (0, 1, 2), 2),
    ("NOT level <= 2", lambda row: row["level"] in (3, 4, 5), 3),
    ("level IS NULL", lambda row: row["level"] is None, 3),
    ("price > 40", lambda row: row["price"] > 40, 4),
    ("price IS NULL", lambda row: row["id"] % 90 == 0, 12),
    ("code = '9'", lambda row: row["Code"] == "9", 2),
    ("code::INT >= 9", lambda row: int(row["Code"]) >= 9, 12),  # as text, 10 is less than 9
    ("code = 10", lambda row: row["Code"] == "10", 12),
    ("user.age < 20", lambda row: row["user"]["age"] < 20, 10),
    (
        "len(list_filter(tags, lambda c0: c0 = 'b')) > 0 AND id < 70",
        lambda row: "b" in row["tags"] and row["id"] < 70,
        2,
    ),
    ("id < level * 110", lambda row: row["level"] is not None and row["id"] < row["level"] * 110, 12),
]


@pytest.mark.parametrize(("where", "keeps", "looked_at"), CONDITIONS, ids=[case[0] for case in CONDITIONS])
def test_a_condition_keeps_its_rows(clicks, monkeypatch, where, keeps, looked_at):
    path, table = clicks
    expected = [row["id"] for row in table.to_pylist() if keeps(row)]
    assert ids(path, where) == ids(table, where) == expected
    read = ParquetSource.read
    groups = []
    monkeypatch.setattr(ParquetSource, "read", lambda *given: groups.append(given[1]) or read(*given))
    monkeypatch.setattr(ParquetSource, "row_bytes", lambda *_: 8)
    open_source(Scoped(path, PINNED, where))
    assert len(groups) <= looked_at


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_partitions_that_cannot_match_are_never_opened(tmp_path, form):
    write = pq.write_table if form == "parquet" else pyarrow.csv.write_csv
    for day, shop in [(17, "x"), (18, "7"), (19, "7")]:
        (folder := tmp_path / f"day=2024-05-{day}" / f"shop={shop}").mkdir(parents=True)
        write(pa.table({"id": [day, -day]}), folder / f"part.{form}")
    where = "day > current_date - 3 AND id > 0"
    files = open_source(Scoped(tmp_path, PINNED, where)).files
    next(tmp_path.glob("day=2024-05-17/*/*")).write_bytes(b"\0damaged")
    assert ids(tmp_path, where) == [18, 19] and ids(tmp_path, "shop LIKE '7%' AND id < 0") == [-18, -19]
    assert open_source(Scoped(tmp_path, PINNED, where)).files == files
    assert open_source(Scoped(tmp_path, PINNED, where.replace("id > 0", "id < 0"))).files != files


def test_a_stored_column_wins_over_its_folder(tmp_path):
    for shop in (1, 2):
        (tmp_path / f"shop={shop}").mkdir()
        pq.write_table(pa.table({"id": [shop], "shop": [3 - shop]}), tmp_path / f"shop={shop}" / "part.parquet")
    assert ids(tmp_path, "shop = 1") == [2]


def test_errors_name_the_row_in_its_file_and_damage_is_never_let_through(tmp_path):
    path = tmp_path / "rows.parquet"
    table = pa.table({"id": range(8), "price": [*"123456", "seven", "8"]})
    pq.write_table(table, path, row_group_size=4, write_page_checksum=True, compression="none")
    rules = Contract(columns={"price": ColumnRule(type="float", use="number")})
    source = with_contract(open_source(Scoped(path, where="id % 2 = 0")), rules)
    with pytest.raises(UserError, match="column 'price', row 7"):
        list(source.read(source.row_groups[1], ["price"], 8))
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(0).column(0).data_page_offset - 1] ^= 1
    path.write_bytes(content)
    source = open_source(Scoped(path, where="id % 2 = 0"))
    with pytest.raises(UnreadableRowGroupError):
        list(source.read(source.row_groups[0], ["price"], 8))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("id >", "syntax error"),
        ("idd > 1", "no column 'idd'. Did you mean 'id'"),
        ('code = "ids"', "single quotes"),
        ("id + 1", "true or false for each row"),
        ("max(id) > 1", "data.where cannot be"),
        ("id > 1, id < 5", "one condition"),
        ("id > 1 FROM other", "one condition"),
        ("id > 1; SELECT 1", "one condition"),
        ("id > 1 oops", "'oops' is left over"),
        ("id IN (SELECT 1)", "cannot hold a subquery"),
        ("random() < 0.1", "varies between calls"),
        ("time > ago(INTERVAL 1 DAY)", "cannot pin ago"),
        ("time > 'yesterday'", "yesterday"),
        ("id > 1000", "No row of .* matches data.where"),
    ],
)
def test_a_wrong_condition_is_named(clicks, where, message):
    with pytest.raises(UserError, match=message):
        open_source(Scoped(clicks[0], PINNED, where))
