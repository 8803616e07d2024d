"""Object stores, against an S3-compatible server on loopback."""

import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.fs
import pytest

from jagline.batches.sources import listing
from jagline.batches.sources.opening import Scoped, open_source, redact
from jagline.configs.common.errors import UserError

from support import lakes
from support.forms import FORMS, read_all, sample_table

KEY = "dummy-key"
SECRET = "dummy/se+cret"


@pytest.fixture(scope="module")
def store():
    """A filesystem for filling the bucket, and a function from a key to its URI."""
    pytest.importorskip("moto")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            deadline = time.monotonic() + 60
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None and time.monotonic() < deadline, "the S3 server did not start"
                time.sleep(0.1)
            options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            filesystem = pyarrow.fs.S3FileSystem(
                access_key=KEY,
                secret_key=SECRET,
                endpoint_override=f"127.0.0.1:{port}",
                scheme="http",
                region="us-east-1",
                allow_bucket_creation=True,
            )
            filesystem.create_dir("clicks")
            yield filesystem, lambda key: f"s3://{KEY}:{SECRET}@clicks/{key}?{options}"
        finally:
            server.terminate()
            server.wait(30)


def upload(filesystem, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            with filesystem.open_output_stream(f"clicks/{prefix}/{path.relative_to(folder)}", compression=None) as out:
                out.write(path.read_bytes())


@pytest.mark.parametrize("form", ["small_row_groups", "spark_folder", "glob_of_partitions", "gzip"])
def test_a_bucket_reads_like_a_folder(store, tmp_path, form):
    filesystem, uri = store
    location = FORMS[form](sample_table(60), tmp_path)
    upload(filesystem, tmp_path, form)
    local = open_source(location)
    remote = open_source(uri(location.replace(str(tmp_path), form)))
    assert read_all(remote) == read_all(local)
    assert [file.fingerprint for file in remote.files] == [file.fingerprint for file in local.files]
    assert "dummy" not in f"{remote.name} {remote.files}"


def test_faults_are_explained_without_credentials(store, tmp_path):
    filesystem, uri = store
    FORMS["parquet"](sample_table(20), tmp_path)
    upload(filesystem, tmp_path, "live")
    source = open_source(uri("live"))
    (tmp_path / "rows.parquet").write_bytes(b"cut short")
    upload(filesystem, tmp_path, "live")
    for action, message in [
        (source.check_unchanged, "s3://clicks/live/rows.parquet changed"),
        (lambda: open_source(uri("live")), "s3://clicks/live/rows.parquet is not readable Parquet"),
        (lambda: open_source(uri("absent")), "s3://clicks/absent.* does not exist"),
        (lambda: open_source(uri("live/*.csv")), "No file matches"),
        (lambda: open_source(uri("live") + "&unknown=1"), "Cannot open s3://clicks/live"),
    ]:
        with pytest.raises(UserError, match=message) as caught:
            action()
        assert "dummy" not in str(caught.value)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://key:secret@bucket/a?region=x", "s3://bucket/a?region=x"),
        ("s3://key:se/c+r?et@bucket/a", "s3://bucket/a"),
        ("s3://key:12/secret@bucket/a", "s3://bucket/a"),
        ("s3://key:p@ss@bucket/mail=a@b/c", "s3://bucket/mail=a@b/c"),
        ("s3://bucket/a?access_key=k&secret_key=s&scheme=http", "s3://bucket/a?scheme=http"),
        ("abfs://box@account.example/a?sig=s", "abfs://box@account.example/a"),
        ("s3://bucket/mail=a@b/part-?.parquet", None),
        ("hdfs://node:8020/a@b", None),
        ("data/a:b@c?key=1", None),
    ],
)
def test_redact(uri, expected):
    assert redact(uri) == (expected or uri)


@pytest.mark.slow
def test_tables_in_a_store(store, tmp_path):
    from deltalake import DeltaTable, write_deltalake

    filesystem, uri = store
    rows = pa.table({"id": range(12), "shop": ["a b", "c%"] * 6})
    write_deltalake(tmp_path / "delta", rows, partition_by=["shop"])
    DeltaTable(tmp_path / "delta").delete("id = 3")
    table = lakes.iceberg_catalog(tmp_path).create_table("shop.clicks", rows.schema)
    table.append(rows)
    earlier = table.current_snapshot().snapshot_id
    lakes.iceberg_delete_file(table, [3])
    upload(filesystem, tmp_path, "lake")
    shutil.rmtree(tmp_path)
    for key, choice in [("lake/delta", "#version=0"), ("lake/shop/clicks", f"#snapshot={earlier}")]:
        source = open_source(Scoped(uri(key), where="shop = 'c%'"))
        chunks = [chunk for group in source.row_groups for chunk in source.read(group, ["id"], 9)]
        assert pa.concat_batches(chunks)["id"].to_pylist() == [1, 5, 7, 9, 11]
        assert open_source(uri(key) + choice).rows == 12
        assert SECRET not in str([source.name, source.files])


def test_a_folder_in_gcs_has_the_partitions_that_no_marker_stands_for():
    def listed(selector):
        keys = ["top.parquet", *(["day=1/a.parquet", "day=1/b.parquet", "day=2/h=0/c.parquet"] * selector.recursive)]
        return [pyarrow.fs.FileInfo(f"bucket/rows/{key}", pyarrow.fs.FileType.File) for key in keys]

    remote = listing._Remote("gs://anonymous@bucket/rows?endpoint_override=127.0.0.1:9&scheme=http")
    remote.filesystem = SimpleNamespace(type_name=remote.filesystem.type_name, get_file_info=listed)
    assert remote.children(remote.path) == [("top.parquet", False), ("day=1", True), ("day=2", True)]
