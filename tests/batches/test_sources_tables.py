"""Delta and Iceberg tables give the rows that their own clients give."""

import datetime
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.types import LongType, StringType

from jagline.batches.sources.opening import Scoped, open_source, pinned, scoped
from jagline.batches.sources.plain import plain_table
from jagline.configs import UserError
from jagline.configs.loading import load_config

from support import finish, lakes, start


def rows(first, count):
    numbers = range(first, first + count)
    return pa.table(
        {
            "id": pa.array(numbers, pa.int64()),
            "day": [datetime.date(2024, 5, 1 + number % 3) for number in numbers],
            "shop": [[None, "007", "a b/%é"][number % 5 % 3] for number in numbers],
            "time": pa.array([number * 3_600_000_123 for number in numbers], pa.timestamp("us", "UTC")),
            "count": pa.array(numbers, pa.int32()),
            "price": pa.array([Decimal(number) / 4 for number in numbers], pa.decimal128(30, 2)),
            "tags": [[f"t{number}"] * (number % 3) for number in numbers],
            "user": [{"age": number, "city": f"c{number % 2}"} for number in numbers],
            "seen": [[{"item": number}] * (number % 3) for number in numbers],
            "bag": pa.array([[("k", number)] for number in numbers], pa.map_(pa.string(), pa.int64())),
        }
    )


SCHEMA = rows(0, 3).schema


def ours(location, chunk_rows=7):
    source = open_source(location)
    chunks = [chunk for group in source.row_groups for chunk in source.read(group, source.schema.names, chunk_rows)]
    found = [row for chunk in chunks for row in chunk.to_pylist()]
    assert len(found) == source.rows == sum(group.rows for group in source.row_groups)
    return found


def by_id(found):
    return sorted(found if isinstance(found, list) else plain_table(found).to_pylist(), key=lambda row: row["id"])


def as_a_run_reads(location):
    return scoped(str(location), pinned(load_config({"data": {"train": str(location)}})).data)


def delta_rows(folder, version=None):
    return by_id(pa.table(DeltaTable(folder, version).scan()))


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_delta_with_appends_deletes_and_an_added_column(tmp_path, mapping):
    settings = {"delta.enableDeletionVectors": "true"} if mapping == "none" else {"delta.columnMapping.mode": mapping}
    write_deltalake(tmp_path, rows(0, 90), partition_by=["day", "shop"], configuration=settings)
    if mapping == "none":
        lakes.delta_deletion_vector(tmp_path, [0, 2])
        assert len(delta_rows(tmp_path)) == 90 - 2 * 9
    write_deltalake(tmp_path, rows(90, 30), mode="append")
    earlier = DeltaTable(tmp_path).version()
    run = as_a_run_reads(tmp_path)
    files = open_source(run).files

    DeltaTable(tmp_path).delete("id in (50, 100)")
    DeltaTable(tmp_path).update({"count": "-1"}, predicate="id = 101")
    wider = rows(120, 10).append_column("extra", [["x"] * 10])
    if mapping == "none":
        write_deltalake(tmp_path, wider, mode="append", schema_mode="merge")
    else:
        lakes.delta_rename_and_add(tmp_path, "count", "clicks", added="extra")
        write_deltalake(tmp_path, wider.rename_columns({"count": "clicks"}), mode="append")
    DeltaTable(tmp_path).create_checkpoint()
    pq.write_table(rows(999, 1), tmp_path / "part-of-a-failed-write.parquet")

    found = by_id(ours(tmp_path))
    assert found == delta_rows(tmp_path)
    assert [row["extra"] for row in found[-11:]] == [None] + ["x"] * 10 and not {50, 100} & {row["id"] for row in found}
    assert by_id(ours(run)) == by_id(ours(f"{tmp_path}#version={earlier}")) == delta_rows(tmp_path, earlier)
    assert open_source(run).files == files
    where = "day = '2024-05-02' AND (shop = '007' OR id > 100) AND time < '1970-01-06 05:00:00'"
    expected = pa.table(DeltaTable(tmp_path).scan(predicate=where))
    assert by_id(ours(Scoped(tmp_path, where=where))) == by_id(expected) != []


def test_delta_reads_rows_in_the_order_of_their_commits_and_prunes_by_its_log(tmp_path):
    for first in range(0, 50, 10):
        write_deltalake(tmp_path, rows(first, 10), mode="append")
        oldest = DeltaTable(tmp_path, 0).file_uris()[0]
    assert [row["id"] for row in ours(tmp_path)] == list(range(50))
    Path(oldest).unlink()
    assert [row["id"] for row in ours(Scoped(tmp_path, where="id >= 47"))] == [47, 48, 49]
    # The log has this time cut off at the millisecond.
    assert [row["id"] for row in ours(Scoped(tmp_path, where="time >= '1970-01-03 01:00:00.006027'"))] == [49]
    with pytest.raises(UserError, match=r"is gone, although this snapshot .* vacuum"):
        open_source(tmp_path)


def test_what_delta_cannot_give_rightly_is_refused(tmp_path):
    table = tmp_path / "lake" / "table"
    write_deltalake(table, rows(0, 30), partition_by=["day"], configuration={"delta.enableDeletionVectors": "true"})
    assert open_source(tmp_path / "lake").rows == 30  # nothing is removed yet, so its files are its rows
    lakes.delta_deletion_vector(table, [1])
    for part in (tmp_path / "lake", table / "day=2024-05-01", f"{table}/*/*.parquet", [table, table]):
        with pytest.raises(UserError, match=r"files of a Delta table, .* deleted .* Give that table's folder"):
            open_source(part)
    for choice, message in [("#version=9", "read version 9 of"), ("#snapshot=1", "names no version")]:
        with pytest.raises(UserError, match=message):
            open_source(f"{table}{choice}")
    write_deltalake(
        miscounted := tmp_path / "miscounted", rows(0, 9), configuration={"delta.enableDeletionVectors": "true"}
    )
    lakes.delta_deletion_vector(miscounted, [1], cardinality=2)
    with pytest.raises(UserError, match=r"[Dd]eletion vector"):
        open_source(miscounted)
    features = {"readerFeatures": ["timeMachine"], "writerFeatures": ["timeMachine"]}
    lakes.delta_commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(UserError, match="timeMachine"):
        open_source(table)


def test_an_empty_table_has_its_columns(tmp_path):
    DeltaTable.create(tmp_path / "delta", SCHEMA, partition_by=["day"])
    table = lakes.iceberg_catalog(tmp_path).create_table("shop.clicks", SCHEMA)
    for location in (tmp_path / "delta", lakes.iceberg_folder(table)):
        source = open_source(as_a_run_reads(location))
        assert source.rows == 0 and source.schema.names == plain_table(rows(0, 3)).schema.names


def test_iceberg_with_appends_deletes_and_a_changed_schema(tmp_path, monkeypatch):
    table = lakes.iceberg_catalog(tmp_path).create_table("shop.clicks", SCHEMA)
    folder = lakes.iceberg_folder(table)
    table.append(rows(0, 20))
    lakes.iceberg_delete_file(table, [1, 3], "vector")
    with table.update_spec() as spec:
        spec.add_identity("day")
    table.append(rows(20, 40))
    table.delete("id = 30")
    lakes.iceberg_delete_file(table, [0, 3])
    before = table.scan().to_arrow()
    assert len(before) == 59 - 3 - 3 * 2
    earlier = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_tag(earlier, "audited").commit()
    run = as_a_run_reads(folder)

    with table.update_schema() as schema:
        schema.add_column("extra", StringType())
        schema.add_column(("seen", "rank"), LongType())
        schema.rename_column("user.age", "years")
        schema.update_column("count", LongType())
        schema.delete_column("shop")
    with table.update_schema() as schema:
        schema.add_column("shop", StringType())  # another column, under the name of the one that was dropped
    assert by_id(ours(folder)) == by_id(table.scan().to_arrow())
    added = [{"id": 2**40, "day": datetime.date(2024, 6, 1), "count": 2**40, "extra": "x", "shop": "new"}]
    table.append(pa.Table.from_pylist(added, table.schema().as_arrow()))

    monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG.config", {"catalog": {"lake": table.catalog.properties}})
    expected = by_id(table.scan().to_arrow())
    assert [row["shop"] for row in expected] == [None] * len(before) + ["new"]
    for location in (folder, table.metadata_location, "iceberg://lake/shop.clicks"):
        assert by_id(ours(location)) == expected
    for location in (run, f"{folder}#snapshot={earlier}", "iceberg://lake/shop.clicks#snapshot=audited"):
        assert by_id(ours(location)) == by_id(before)
    matching = table.scan("day = '2024-05-02' and count > 25").to_arrow()
    assert by_id(ours(Scoped(folder, where="day = '2024-05-02' AND count > 25"))) == by_id(matching) != []

    moved = shutil.move(folder, tmp_path / "moved")
    assert by_id(ours(moved)) == expected and by_id(ours(Scoped(moved, run.pinned))) == by_id(before)
    for path in Path(moved, "data").glob("**/*.parquet"):
        if "2024-06-01" not in str(path):
            path.unlink()
    assert by_id(ours(Scoped(moved, where="day > '2024-05-20'"))) == expected[-1:]


def test_iceberg_reads_added_files_by_their_names_and_partitions(tmp_path):
    data = rows(0, 6).select(["id", "count", "tags"])
    pq.write_table(data, tmp_path / "added.parquet")
    table = lakes.iceberg_catalog(tmp_path).create_table("shop.clicks", data.schema)
    table.add_files([f"file://{tmp_path}/added.parquet"])
    with table.update_schema() as schema:
        schema.rename_column("count", "clicks")
    for first in (6, 12):
        table.append(rows(first, 6).select(["id", "count", "tags"]).rename_columns({"count": "clicks"}))
    assert ours(lakes.iceberg_folder(table)) == by_id(table.scan().to_arrow())


def test_what_iceberg_cannot_give_rightly_is_refused(tmp_path):
    table = lakes.iceberg_catalog(tmp_path).create_table("shop.clicks", SCHEMA)
    folder = lakes.iceberg_folder(table)
    table.append(rows(0, 5))
    run = as_a_run_reads(folder)
    lakes.iceberg_delete_file(table, [0], "equality")
    table.maintenance.expire_snapshots().by_id(table.snapshots()[0].snapshot_id).commit()
    cases = [
        (folder, "has equality deletes"),
        (run, "which has expired"),
        (f"{folder}/data", "files of an Iceberg table"),
        (f"{folder}#snapshot=7", "no snapshot, tag or branch '7'"),
        ("iceberg://lake", "names no table"),
    ]
    for location, message in cases:
        with pytest.raises(UserError, match=message):
            open_source(location)
    table.catalog.drop_table("shop.clicks")
    table.catalog.create_table("shop.clicks", SCHEMA)
    with pytest.raises(UserError, match="Only the catalog knows"):
        open_source(folder)


def test_plain_files_need_no_client_and_a_table_names_its_extra(tmp_path, monkeypatch):
    pq.write_table(rows(0, 3), tmp_path / "rows.parquet")
    script = "import sys; from jagline.batches.sources.opening import *; open_source(sys.argv[1]); print(*sys.modules)"
    imported = finish(start([sys.executable, "-c", script, tmp_path])).stdout.split()
    assert "pyarrow" in imported and not {"deltalake", "pyiceberg", "confluent_kafka", "duckdb"}.intersection(imported)
    write_deltalake(tmp_path / "table", rows(0, 3))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"is a Delta table, .* `delta` extra"):
        open_source(tmp_path / "table")
