import random
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jagline.batches.side import storage
from jagline.batches.side.files import ParquetStorage, open_side_table
from jagline.batches.side.joined import with_joins
from jagline.batches.side.storage import FeatureStorage, ThreadedFuture, register_storage_wrapper, wrap_storage
from jagline.batches.side.table import SideTable
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.stream import JoinConfig

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=7)
    return path


def joined(rows, *joins):
    return with_joins(open_source(pa.table(rows) if isinstance(rows, dict) else rows), [JoinConfig(**j) for j in joins])


def read(source, columns=None):
    columns = source.schema.names if columns is None else columns
    batches = [batch for part in source.row_groups for batch in source.read(part, columns, 5)]
    assert all(batch.schema.types == [source.schema.field(name).type for name in columns] for batch in batches)
    return pa.Table.from_batches(batches).to_pydict()


@pytest.mark.parametrize("kind", ["tensor", "array", "memmap", "big-endian", "fortran"])
def test_storages_fetch_rows(kind):
    np.save("m.npy", MATRIX)
    stored = {
        "tensor": torch.tensor(MATRIX),
        "array": MATRIX,
        "memmap": np.load("m.npy", mmap_mode="r"),
        "big-endian": MATRIX.astype(">f4"),
        "fortran": np.asfortranarray(MATRIX),
    }
    wrapped = wrap_storage(stored[kind])
    assert wrap_storage(wrapped) is wrapped and not wrapped.requires_ddp()
    for indices in ([3, 0, 3], [[1], [2]], [], 2):
        indices = torch.tensor(indices, dtype=torch.int32)
        rows = wrapped.fetch(indices, "cpu", pin_memory=True)
        assert torch.equal(rows, torch.tensor(MATRIX)[indices])
        rows += 1  # a copy, so the next round still sees the stored values
    assert wrapped.fetch(torch.tensor([1]), torch.device("meta")).device.type == "meta"
    for index in (-1, 4):
        with pytest.raises(IndexError, match=f"Index {index} is outside"):
            wrapped.fetch(torch.tensor([0, index]), "cpu")
    with pytest.raises(UserError, match="integer indices"):
        wrapped.fetch(torch.tensor([True, False, True, True]), "cpu")


def test_wrappers_and_dicts_of_storages(monkeypatch):
    monkeypatch.setattr(storage, "_WRAPPERS", dict(storage._WRAPPERS))
    with pytest.raises(UserError, match=r"A range cannot be a feature storage.*register_storage_wrapper"):
        wrap_storage({"steps": range(5)})

    @register_storage_wrapper(range)
    class RangeStorage(FeatureStorage):
        def __init__(self, values):
            self.values = values

        def fetch(self, indices, device, pin_memory=False, scale=1):
            return scale * torch.tensor(self.values)[indices]

        def requires_ddp(self):
            return True

    both = wrap_storage({"steps": range(10, 20), "vectors": MATRIX})
    assert isinstance(both.storages["steps"], RangeStorage) and both.requires_ddp()
    rows = both.fetch({"steps": torch.tensor([1, 2]), "vectors": torch.tensor([3])}, "cpu", scale=2)
    assert {name: tensor.tolist() for name, tensor in rows.items()} == {"steps": [22, 24], "vectors": [[9, 10, 11]]}
    with pytest.raises(UserError, match="Did you mean 'steps'"):
        both.fetch({"step": torch.tensor([0])}, "cpu")


def test_a_future_starts_at_once_and_passes_on_errors():
    started = threading.Event()
    future = ThreadedFuture(lambda a, b: started.set() or a + b, (1, 2))
    assert started.wait(10) and future.wait() == future.wait() == 3
    with pytest.raises(ZeroDivisionError):
        ThreadedFuture(divmod, [1, 0]).wait()


def test_a_parquet_storage_fetches_by_key():
    columns = {"count": [2**60 + 1, None, 3], "price": [0.5, 1.5, None], "vector": [[1.0, 2.0], None, [5.0, 6.0]]}
    write("items.parquet", item=[-7, 2**62, 0], word=["a", "b", "c"], tags=[[1], [], [2, 3]], **columns)
    rows = ParquetStorage("items.parquet", "item", list(columns)).fetch(torch.tensor([0, 99, -7, 2**62]), "cpu")
    assert rows["count"].tolist() == [3, -1, 2**60 + 1, -1]
    np.testing.assert_array_equal(rows["price"], [np.nan, np.nan, 0.5, 1.5])
    np.testing.assert_array_equal(rows["vector"], [[5, 6], [np.nan] * 2, [1, 2], [np.nan] * 2])
    for column, message in (("word", "is text"), ("tags", "several lengths")):
        with pytest.raises(UserError, match=message):
            ParquetStorage("items.parquet", "item").fetch(torch.tensor([0]), "cpu", columns=[column])


def test_joined_rows_equal_a_join_by_dictionary():
    rng = random.Random(0)
    ids = [0, 2**64 - 1, 2**53, 2**53 + 1, *(rng.getrandbits(64) for _ in range(26))]
    items = {key: (rng.choice(["x", "y", "z", None]), [rng.random()] * rng.randrange(3)) for key in ids[:20]}
    margins = {"x": 0.25, "y": 0.5}
    brands, tags = zip(*items.values(), strict=True)
    write("items.parquet", id=pa.array(list(items), pa.uint64()), brand=brands, tags=tags, unused=[0] * 20)
    write("brands.parquet", item_brand=list(margins), margin=list(margins.values()))
    keys = [rng.choice([*ids, None]) for _ in range(100)]
    history = [rng.choice([None, rng.choices([*ids, None], k=rng.randrange(4))]) for _ in keys]
    write("rows.parquet", Item=pa.array(keys, pa.uint64()), history=pa.array(history, pa.list_(pa.uint64())))
    side = {"path": "items.parquet", "side_key": "id", "columns": ["brand", "ta*"]}
    source = joined(
        "rows.parquet",
        {**side, "key": "item", "prefix": "item_"},
        {"path": "brands.parquet", "key": "item_brand"},
        {**side, "key": "history", "prefix": "seen_"},
    )

    def item(key):
        return items.get(key, (None, None))

    expected = {
        "Item": keys,
        "history": history,
        "item_brand": [item(key)[0] for key in keys],
        "item_tags": [item(key)[1] for key in keys],
        "margin": [margins.get(item(key)[0]) for key in keys],
        "seen_brand": [None if seen is None else [item(key)[0] for key in seen] for seen in history],
    }
    assert read(source) == expected and source.rows == 100 and "holds lists" in source.skipped["seen_tags"]
    assert list(read(source, ["margin", "history"]).items()) == [("margin", expected["margin"]), ("history", history)]
    assert sum(batch.num_rows for batch in source.read(source.row_groups[0], [], 5)) == 7
    assert source.row_bytes(["Item", "item_tags"]) > source.row_bytes(["Item"])
    assert read(with_joins(open_source("rows.parquet"), source.side_tables)) == expected

    batch = pq.read_table("rows.parquet").combine_chunks().to_batches()[0].slice(3)
    for table in source.side_tables:
        used = [name for name in table.schema.names if name in expected]
        pq.write_table(table.to_arrow(used), "stored.parquet")
        batch = SideTable.from_arrow(pq.read_table("stored.parquet")).join(batch)
    assert batch.to_pydict() == {name: values[3:] for name, values in expected.items()}


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([3, None, 0, 8], pa.int8()),
        pa.array([3.0, float("nan"), 0.0, 3.5]),
        pa.array(["3", "", "0", "03"]).dictionary_encode(),
    ],
)
def test_keys_match_however_they_are_stored(keys):
    table = SideTable(pa.table({"user": [0, 3], "age": [20, 30]}), "user")
    assert table.join(pa.record_batch({"user": keys}))["age"].to_pylist() == [30, None, 20, None]
    assert table.join(pa.record_batch({"user": keys[:0]})).num_rows == 0


def test_a_csv_side_table_keeps_text_keys(tmp_path):
    (tmp_path / "users.csv").write_text("user,age\n007,30\n7,40\n")
    assert read(joined({"user": ["7", "007", "07"]}, {"path": "users.csv", "key": "user"}))["age"] == [40, 30, None]


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8"])
def test_vectors_by_row_number_and_by_keys(dtype):
    np.save("clip.npy", MATRIX.astype(dtype))
    vectors = MATRIX.tolist()
    source = joined({"item": [3, -1, 4, None, 0]}, {"path": "clip.npy", "key": "item"})
    assert read(source)["clip"] == [vectors[3], None, None, None, vectors[0]]
    np.save("keys.npy", np.array(["d", "cc", "b", "a"]))
    write("keys.parquet", sku=["d", "cc", "b", "a"])
    for keys in ("keys.npy", "keys.parquet"):
        source = joined({"item": ["a", "e", "d"]}, {"path": "clip.npy", "key": "item", "keys": keys, "name": "v"})
        assert read(source)["v"] == [vectors[3], None, vectors[0]]
        stored = SideTable.from_arrow(source.side_tables[0].to_arrow())
        assert stored.join(pa.record_batch({"item": ["cc", "e"]}))["v"].to_pylist() == [vectors[1], None]
    fetched = open_side_table(JoinConfig(path="clip.npy", key="item")).fetch(torch.tensor([9, 2]), "cpu")
    np.testing.assert_array_equal(fetched["clip"], [[np.nan] * 3, vectors[2]])


def test_a_changed_side_table_changes_the_files():
    def files(age, middle):
        write("users.parquet", user=[1], age=[age])
        np.save("v.npy", np.where(np.arange(300_000) == 123_456, middle, 0.0).reshape(-1, 3))
        return joined({"user": [1]}, {"path": "users.parquet", "key": "user"}, {"path": "v.npy", "key": "user"}).files

    first = files(30, 1)
    assert [file.rows for file in first] == [1, 0, 0] and files(30, 1) == first
    assert [a == b for a, b in zip(first, files(31, 1), strict=True)] == [True, False, True]
    assert [a == b for a, b in zip(first, files(30, 2), strict=True)] == [True, True, False]


def test_a_file_rewritten_while_in_use_is_refused():
    np.save("v.npy", MATRIX)
    source = joined(write("rows.parquet", user=[3]), {"path": "v.npy", "key": "user"})
    np.save("v.npy", MATRIX[:1])
    with pytest.raises(UserError, match=r"v\.npy changed"):
        read(source)
    write("rows.parquet", user=[3, 4])
    with pytest.raises(UserError, match=r"rows\.parquet changed"):
        source.check_unchanged()


def test_an_empty_or_unrelated_side_table_gives_missing_values_and_a_warning(caplog):
    write("users.parquet", user=pa.array([], pa.int64()), age=pa.array([], pa.float32()))
    assert read(joined({"user": range(1200)}, {"path": "users.parquet", "key": "user"}))["age"] == [None] * 1200
    assert caplog.text.count("Only 0.0% of the values of 'user' in the in-memory table are keys of users.parquet") == 1


@pytest.mark.parametrize(("rows", "known", "warned"), [(4000, 80, True), (50, 1, True), (50, 30, False), (5, 0, False)])
def test_a_side_table_that_matches_few_rows_is_named(caplog, rows, known, warned):
    write("users.parquet", user=[str(n) if n < known else f"u{n}" for n in range(rows)], age=[1.0] * rows)
    joined({"user": range(rows)}, {"path": "users.parquet", "key": "user"})
    assert ("Only 2.0%" in caplog.text and "users.parquet" in caplog.text) if warned else not caplog.text


@pytest.mark.parametrize(
    ("join", "message"),
    [
        ({"side_key": "twice"}, "duplicate key 5 in column 'twice', rows 0 and 2"),
        ({"side_key": "gaps"}, "Row 1 of users.parquet has no value"),
        ({"side_key": "lists"}, "holds lists"),
        ({"columns": ["Clicks"]}, "Both the rows and users.parquet have a column 'Clicks'"),
        ({"columns": ["agee"]}, "no column 'agee'. Did you mean 'age'"),
        ({"columns": ["user"]}, "would add no column"),
        ({"key": "usr"}, "no column 'usr'"),
        ({"keys": "short.npy"}, "only a .npy matrix"),
        ({"path": "v.npy", "keys": "short.npy"}, "4 rows but 2 keys"),
        ({"path": "v.npy", "key": "seen"}, "one key per row"),
        ({"path": "v.npy", "columns": ["a"]}, "no named columns"),
        ({"path": "short.npy"}, "Save a matrix"),
        ({"path": "objects.npy"}, "Cannot read objects.npy"),
        ({"path": "absent.npy"}, "Cannot read absent.npy"),
    ],
)
def test_bad_joins_are_refused(join, message):
    columns = {"twice": [5, 6, 5], "gaps": [1, None, 2], "lists": [[1], [2], [3]], "Clicks": [0] * 3, "age": [0] * 3}
    write("users.parquet", user=[1, 2, 3], **columns)
    np.save("v.npy", MATRIX)
    np.save("short.npy", np.arange(2))
    np.save("objects.npy", np.array([[{}]]))
    with pytest.raises(UserError, match=message):
        joined({"user": [1], "clicks": [0], "seen": [[1]]}, {"path": "users.parquet", "key": "user", **join})


@pytest.mark.slow
def test_serving_can_join_without_torchrec():
    code = "import sys, jagline.batches.side.files, jagline.batches.side.joined; sys.exit('torchrec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
