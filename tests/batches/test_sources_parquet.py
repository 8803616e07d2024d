"""Finding Parquet files, merging their schemas, and noticing damage and change."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.sources import limits
from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError

from support.forms import read_all


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def test_many_files_are_in_natural_order_and_none_stays_open(tmp_path):
    for number in range(120):
        write(tmp_path / f"day{number // 10}" / f"part-{number}.parquet", {"a": [number] * (number % 3)})
    source = open_source(tmp_path)
    abandoned = source.read(source.row_groups[1], ["a"], 1)
    next(abandoned)
    abandoned.close()
    assert read_all(source)["a"].to_pylist() == [number for number in range(120) for _ in range(number % 3)]
    assert (len(source.files), len(source.row_groups)) == (120, 80)
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


def test_ways_to_name_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a [1].parquet", {"a": [1]})
    write(tmp_path / "in" / "manifest.parquet", {"a": [2]})
    (tmp_path / "in" / "loop").symlink_to(tmp_path)
    for location, expected in [
        ("a [1].parquet", [1]),
        ((tmp_path / "a [1].parquet").as_uri(), [1]),
        ("*.parquet", [1]),
        ("**/*.parquet", [1, 2]),
        ("i?", [2]),
        (".", [1, 2]),
        (["in/", tmp_path / "a [1].parquet"], [2, 1]),
    ]:
        source = open_source(location)
        assert read_all(source)["a"].to_pylist() == expected, location
    assert open_source(source) is source


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("trian.parquet", "does not exist. Did you mean 'train.parquet'"),
        ("*.orc", "No file matches"),
        ("empty", "holds no data file"),
        (".", r"mixes Parquet \(.*train\.parquet\) and text \(.*more\.csv\)"),
        ("pipe", "pipe"),
        ("", "not a data location"),
        ([], "empty list"),
        ({"a": [1]}, "not a dict"),
        ("nothing://bucket/key", "Cannot open nothing://bucket/key"),
    ],
)
def test_unusable_locations(tmp_path, monkeypatch, location, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.parquet", {"a": [1]})
    (tmp_path / "more.csv").write_text("a\n1\n")
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match=message):
        open_source(location)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("day2.parquet", b"", "day2.parquet is empty"),
        ("part-1.parquet", b"", "part-1.parquet is empty"),
        ("day2.csv", b"", "day2.csv is empty"),
        ("day2.txt", b"a\n2\n", "day2.txt is not named like the data"),
        ("day1.csv.bak", b"a\n1\n", "day1.csv.bak is not named like the data"),
    ],
)
def test_a_folder_with_a_failed_write_or_a_doubtful_file_is_refused(tmp_path, name, content, message):
    if "parquet" in name:
        write(tmp_path / "day1.parquet", {"a": [1]})
    else:
        (tmp_path / "day1.csv").write_text("a\n1\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)


def test_rotated_files_are_read(tmp_path):
    for number, name in enumerate(["a.csv", "a.csv-20240501", "a.csv.1", "a.csv.2.gz"]):
        with pa.output_stream(tmp_path / name) as file:
            file.write(f"a\n{number}\n".encode())
    (tmp_path / "part-00001").touch()
    assert sorted(read_all(open_source(tmp_path))["a"].to_pylist()) == [0, 1, 2, 3]


def test_no_file_is_dropped_silently(tmp_path):
    write(tmp_path / "000000_0", {"a": [1]})
    (tmp_path / "000001_0").write_bytes(b"")
    (tmp_path / "notes.txt").write_text("hello")
    assert [file.rows for file in open_source(tmp_path).files] == [1, 0]
    (tmp_path / "000002_0").write_bytes(b"damaged from the first byte")
    with pytest.raises(UserError, match="000002_0 is not readable Parquet"):
        open_source(tmp_path)


def test_partition_columns(tmp_path):
    root = tmp_path / "lr=0.1" / "events"
    write(root / "day=2024-01-02/hour=07/shop=007/a=9/0.parquet", {"a": [1]})
    write(root / "day=2024-01-03/hour=13/shop=__HIVE_DEFAULT_PARTITION__/extra=1/0.parquet", {"a": [2]})
    source = open_source(root)
    first = {"a": 1, "day": datetime(2024, 1, 2), "hour": 7, "shop": "007"}
    assert read_all(source).to_pylist() == [first, {"a": 2, "day": datetime(2024, 1, 3), "hour": 13, "shop": None}]
    assert "is in no extra=... folder" in source.skipped["extra"]
    assert read_all(open_source(root / "day=2024-01-02" / "hour=07")).to_pylist() == [first]
    assert read_all(open_source(root, text_columns=["HOUR"]))["hour"].to_pylist() == ["07", "13"]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": [1]}, {}, r"2\.parquet lacks it"),
        ({}, {"x": [1]}, r"1\.parquet lacks it"),
        ({"x": [1]}, {"x": ["a"]}, r"string in .*2\.parquet but int64 in .*1\.parquet"),
        ({"x": [1]}, {"x": [[1]]}, r"a list of int64 in .*2\.parquet"),
        ({"x": [0.5]}, {"x": [2**53 + 1]}, r"2\.parquet is int64, and cannot become double"),
    ],
)
def test_a_lossy_difference_names_the_file_and_column(tmp_path, first, second, message):
    write(tmp_path / "1.parquet", {"a": [1], **first})
    write(tmp_path / "2.parquet", {"a": [2], **second})
    source = open_source(tmp_path)
    assert [next(source.read(part, ["a"], 9))["a"][0].as_py() for part in source.row_groups] == [1, 2]
    with pytest.raises(UserError, match=f"Column 'x' .*{message}"):
        [list(source.read(part, ["x"], 9)) for part in source.row_groups]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.nulls(1), pa.array(["a"])),
        (pa.nulls(1), pa.array([["a"]])),
        (pa.array([["a"]]), pa.nulls(1)),
        (pa.array([[]]), pa.array([["a"]])),
        (pa.nulls(1, pa.float64()), pa.array(["a"])),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64())),
        (pa.array([-1], pa.int8()), pa.array([255], pa.uint8())),
        (pa.array([True]), pa.array([2], pa.int8())),
    ],
)
def test_a_harmless_difference_keeps_every_value(tmp_path, first, second):
    source = open_source([write(tmp_path / "1.parquet", {"x": first}), write(tmp_path / "2.parquet", {"x": second})])
    found = [next(source.read(part, ["x"], 9))["x"].to_pylist() for part in source.row_groups]
    assert found == [first.to_pylist(), second.to_pylist()]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: data[:-60] + b"\xff" * 52 + data[-8:], lambda data: b""]
)
def test_a_damaged_footer_names_the_file(tmp_path, damage):
    path = write(tmp_path / "bad.parquet", {"a": [1]}, store_schema=False)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"bad\.parquet is not readable Parquet") as caught:
        open_source(path)
    assert not isinstance(caught.value, UnreadableRowGroupError)


def test_a_flipped_bit_spoils_only_its_own_column_and_row_group(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True, "row_group_size": 100}
    path = write(tmp_path / "bad.parquet", {"s": [{"a": row, "b": row} for row in range(300)]}, **options)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).data_page_offset + 400] ^= 1
    path.write_bytes(data)
    source = open_source(path)
    with pytest.raises(UnreadableRowGroupError, match=r"Row group 1 of .*bad\.parquet"):
        list(source.read(source.row_groups[1], ["s.a"], 1000))
    assert next(source.read(source.row_groups[1], ["s.b"], 1000))[0].to_pylist() == list(range(100, 200))
    assert next(source.read(source.row_groups[2], ["s.a"], 1000))[0].to_pylist() == list(range(200, 300))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_content_is_fingerprinted_and_watched(tmp_path, name):
    def save(values):
        if name.endswith("csv"):
            return (tmp_path / name).write_text("a\n" + "".join(f"{value}\n" for value in values))
        return write(tmp_path / name, {"a": values}, compression="none")

    path = tmp_path / name
    save([1, 2, 3, 4])
    source = open_source(path)
    fingerprint = source.files[0].fingerprint
    os.utime(path, (1, 1))
    source.check_unchanged()
    assert open_source(shutil.copy(path, tmp_path / f"copy-{name}")).files[0].fingerprint == fingerprint

    save([1, 3, 2, 4])  # the same size and statistics
    assert open_source(path).files[0].fingerprint != fingerprint
    for action in (source.check_unchanged, lambda: read_all(source)):
        with pytest.raises(UserError, match=f"{name} changed") as caught:
            action()
        assert not isinstance(caught.value, UnreadableRowGroupError)
    path.unlink()
    with pytest.raises(UserError, match="disappeared"):
        source.check_unchanged()


def test_a_huge_row_group_streams_in_bounded_memory(tmp_path):
    rows = 4_000_000
    path = write(tmp_path / "big.parquet", {"a": np.arange(rows)}, row_group_size=rows, compression="none")
    source = open_source(path)
    before = pa.total_allocated_bytes()
    peak = 0
    total = 0
    for batch in source.read(source.row_groups[0], ["a"], 10_000):
        peak = max(peak, pa.total_allocated_bytes() - before)
        total = total + batch[0].to_numpy().sum()
    assert (len(source.row_groups), total) == (1, rows * (rows - 1) // 2)
    assert peak < path.stat().st_size / 5


def test_threads_read_at_once(tmp_path):
    source = open_source(write(tmp_path / "rows.parquet", {"a": range(4000)}, row_group_size=100))
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda part: pa.Table.from_batches(source.read(part, ["a"], 9)), source.row_groups)
    assert pa.concat_tables(parts)["a"].to_pylist() == list(range(4000))


def test_row_bytes_is_the_decoded_size(tmp_path):
    table = pa.table({"history": [[7] * 200] * 500, "page": ["x" * 300] * 500})
    source = open_source(write(tmp_path / "rows.parquet", table))
    for name in table.column_names:
        assert source.row_bytes([name]) == pytest.approx(table[name].nbytes / 500, rel=0.1)


def test_limits(tmp_path):
    wide = {f"c{index}": pa.nulls(0) for index in range(limits.MAX_COLUMNS + 1)}
    long = {
        "a": pa.ListArray.from_arrays([0, limits.MAX_LIST_LENGTH + 1], np.zeros(limits.MAX_LIST_LENGTH + 1, np.int8))
    }
    for columns, message in ((wide, "limit is 20,000"), (long, "'a' .* limit is 1,000,000")):
        for location in (pa.table(columns), write(tmp_path / "rows.parquet", columns)):
            with pytest.raises(UserError, match=message):
                read_all(open_source(location))


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zstd", "use_dictionary": False}, {"compression": "lz4"}, {"data_page_version": "2.0"}],
)
def test_a_huge_list_in_a_tiny_file_is_refused_before_it_is_decoded(options, tmp_path):
    values = np.zeros(5_000_000, np.int8)
    lists = {
        "even": pa.ListArray.from_arrays(np.arange(1001) * 5000, values),
        "huge": pa.ListArray.from_arrays([*range(500), *range(len(values) - 500, len(values) + 1)], values),
    }
    pq.write_table(pa.table(lists), tmp_path / "a.parquet", **options)
    source = open_source(tmp_path / "a.parquet")
    assert len(next(source.read(source.row_groups[0], ["even"], 10))) == 10
    # The first ten rows are short, so only a look at the levels can tell.
    with pytest.raises(UserError, match=r"'huge' .* a list of about 4,99\d,\d+ values"):
        next(source.read(source.row_groups[0], ["huge"], 10))
