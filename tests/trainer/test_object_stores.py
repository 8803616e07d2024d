"""The storage layer against a local S3 server: paths, uploads, outages and leases."""

import itertools
import json
import random
import threading
import time
import tracemalloc

import pyarrow as pa
import pyarrow.fs
import pytest

from jagline.batches.stream.journal import Journal
from jagline.batches.stream.queue import StreamItem
from jagline.batches.stream.wire import write_batch
from jagline.configs import StoreError, UserError
from jagline.configs.common.store_path import ObjectInfo, StorePath, relative_name
from jagline.trainer.bundles.bundle import MODEL, Bundle, BundleWriter, check_writable
from jagline.trainer.runs.files import checksum, locked, move, remove, write_file
from jagline.trainer.runs.sealed_folder import appearing
from jagline.trainer.runtime.console import without_secrets
from jagline.trainer.storage import s3 as s3_module
from jagline.trainer.storage.lease import Lease, is_leased
from jagline.trainer.storage.locations import location
from jagline.trainer.storage.store import ArrowStore

from support.s3 import KEY, SECRET, s3_server


@pytest.fixture(scope="module")
def server():
    with s3_server() as running:
        yield running


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setenv("JAGLINE_OUTAGE_SECONDS", "1")
    monkeypatch.setenv("JAGLINE_LEASE_SECONDS", "1")
    return server.new_bucket()


@pytest.fixture(params=["s3", "any file system of Arrow's"])
def root(request, bucket, tmp_path):
    if request.param == "s3":
        return location(f"{bucket}/a folder")
    return StorePath(ArrowStore("hdfs://node", pyarrow.fs.LocalFileSystem(), str(tmp_path / "hdfs")), "a folder")


def test_a_store_behaves_like_a_disk(root, tmp_path):
    def observe(folder):
        def names(paths):
            return sorted(relative_name(path, folder) for path in paths)

        for name in ("a.json", "ab/é 100%.txt", "ab/c/deep.json", "abc/other.json", "gone/x", "old/1", "old/s/2"):
            write_file(folder / name, name)
        remove(folder / "gone")
        remove(folder / "never")
        move(folder / "old", folder / "new", last="1")
        (folder / "abc" / "other.json").write_text("again")
        with pytest.raises(FileNotFoundError):
            (folder / "a").read_bytes()
        paths = [folder / name for name in ("a", "a.json", "ab", "ab/c", "gone", "old", "new/s/2")]
        return [
            [(path.exists(), path.is_file(), path.is_dir(), path.suffix, path.parent == folder) for path in paths],
            [names(found) for found in (folder.iterdir(), folder.glob("ab*/*.json"), folder.rglob("*.json"))],
            [(folder / name).read_text() for name in ("ab/é 100%.txt", "abc/other.json", "new/s/2")],
            ((folder / "a.json").stat().st_size, checksum(folder / "a.json"), names((folder / "never").glob("*"))),
        ]

    assert observe(root) == observe(tmp_path / "disk")


@pytest.mark.slow
def test_a_large_object_goes_up_in_parts_and_reads_from_anywhere(server, bucket):
    rng = random.Random(0)
    content = rng.randbytes(17 << 20)
    path = location(bucket) / "large"
    failures = iter([True, False, True])
    server.before = lambda request: "partNumber" in request.args and next(failures, False)
    with path.open("wb") as file:
        for start in range(0, len(content), 3_000_001):
            file.write(content[start : start + 3_000_001])
        assert not path.exists()
    assert server.read("large") == content and next(failures, None) is None
    with path.open("rb") as file:
        for size in (1, 5000, 1 << 20, 3 << 20, len(content)):
            file.seek(start := rng.randrange(len(content)))
            assert file.read(size) == content[start : start + size]
    with pytest.raises(ZeroDivisionError), path.open("wb") as file:
        file.write(content[: 9 << 20])
        raise ZeroDivisionError
    assert path.stat().st_size == len(content) and not server.unfinished_uploads()


def test_an_upload_holds_only_a_few_parts(bucket, monkeypatch):
    def slowly(self, operation, **_):
        time.sleep(0.005)
        return {"UploadId": "1", "ETag": "1"}

    monkeypatch.setattr(s3_module.S3Store, "call", slowly)
    piece = bytes(32 << 20)
    tracemalloc.start()
    with (location(bucket) / "large").open("wb") as file:
        for _ in range(10):
            file.write(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 << 20


@pytest.mark.slow
def test_a_short_outage_is_ridden_out_and_a_long_one_is_no_missing_file(server, bucket):
    path = location(bucket) / "file"
    every_other = itertools.cycle([True, False, False])
    server.before = lambda _: next(every_other)
    path.write_bytes(b"content")
    assert path.read_bytes() == b"content" and list(path.parent.iterdir()) == [path]
    server.before = lambda _: True
    for action in (path.exists, path.read_bytes, path.unlink, lambda: path.write_bytes(b"")):
        with pytest.raises(StoreError, match=f"{path}, as the store does not answer"):
            action()
    server.before = None
    assert path.read_bytes() == b"content"


def test_wrong_addresses_are_explained_without_credentials(server, bucket, monkeypatch):
    login = f"s3://{KEY}:{SECRET}@"
    options = f"?endpoint_override={server.address}&scheme=http&region=us-east-1"
    for action, kind, message in [
        (lambda: write_file(location(f"{login}no-such-bucket/a{options}"), ""), StoreError, "s3://no-such-bucket/a"),
        (lambda: location(f"{login}{server.bucket}/a{options}&wrong=1"), UserError, f"Cannot open {bucket}/a"),
        (lambda: location(f"{login}{server.bucket}/../a{options}"), UserError, "not a place in a store"),
        (lambda: location("s3:///a"), UserError, "not a place in a store"),
        (lambda: location(f"https://{KEY}:{SECRET}@127.0.0.1/a"), UserError, "cannot lie at https://"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            action()
        assert "dummy" not in str(caught.value)
    monkeypatch.setenv("JAGLINE_OUTAGE_SECONDS", "soon")
    with pytest.raises(UserError, match="JAGLINE_OUTAGE_SECONDS must be a number"):
        location(bucket)


def test_no_message_shows_a_key_whoever_wrote_it():
    message = f"Cannot use s3://{KEY}:{SECRET}@b/run, nor abfs://box@account/a?sv=1&sig=dummy for it."
    assert without_secrets(message) == "Cannot use s3://b/run, nor abfs://box@account/a?sv=1 for it."


def another_job(uri):
    """The same folder, through a store of its own."""
    another_job.count = getattr(another_job, "count", 0) + 1
    return location(uri + "/" * another_job.count)


def test_of_jobs_that_start_together_one_gets_the_lease(server, bucket):
    folders = [another_job(f"{bucket}/run") for _ in range(3)]
    all_have_looked = threading.Barrier(len(folders))
    outcomes = []

    def hold_first_writes(request):
        if "If-None-Match" in request.headers:
            all_have_looked.wait(30)

    def job(folder):
        try:
            with locked(folder, "--out"):
                while len(outcomes) < len(folders) - 1:
                    time.sleep(0.01)
                outcomes.append("ran")
        except UserError as error:
            outcomes.append(str(error))

    server.before = hold_first_writes
    threads = [threading.Thread(target=job, args=[folder], daemon=True) for folder in folders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert outcomes[2] == "ran" and all(f"is using {bucket}/run" in refusal for refusal in outcomes[:2])
    assert not is_leased(folders[0])


@pytest.mark.slow
def test_a_silent_jobs_lease_runs_out_and_it_then_writes_no_more(server, bucket, monkeypatch):
    def like_minio(request):
        """It lets a condition pass on an object that is not there."""
        if "If-Match" in request.headers and "run/.lock" not in server.objects():
            del request.environ["HTTP_IF_MATCH"]

    server.before = like_minio
    first, second, third = (another_job(f"{bucket}/run") for _ in range(3))
    with pytest.raises(StoreError, match="lost its lease"), monkeypatch.context() as patch:
        patch.setattr(Lease, "_keep_renewing", lambda self: None)
        with locked(first, "--out"):
            patch.undo()
            write_file(first / "file", "first")
            upload = (first / "large").open("wb")
            upload.write(b"begun in time")
            with locked(second, "--out"):
                write_file(second / "file", "second")
                for action in (upload.close, (first / "file").unlink, lambda: write_file(first / "new", "")):
                    with pytest.raises(StoreError, match="lost its lease"):
                        action()
            write_file(first / "file", "first, after the second has ended")
    with pytest.raises(StoreError, match="lost its lease"):
        write_file(first / "file", "from a thread that outlives the job")
    with pytest.raises(StoreError, match="lost its lease"), monkeypatch.context() as patch:
        patch.setattr(Lease, "_keep_renewing", lambda self: None)
        with locked(third, "--out"):
            with locked(second, "--out"):
                pass
            write_file(third / "file", "frozen through all of another job")
    assert server.objects() == ["run/.lock", "run/file"] and server.read("run/file") == b"second"


@pytest.mark.slow
def test_a_lease_outlasts_lost_answers_and_an_outage_in_which_nobody_took_it(server, bucket):
    folder = location(f"{bucket}/run")
    lost = iter([True, False, True])
    server.after = lambda request: request.method == "PUT" and next(lost, False)
    with locked(folder, "--out"):
        server.before = lambda _: True
        time.sleep(1.2)
        server.before = None
        write_file(folder / "file", "still ours")
    assert server.objects() == ["run/.lock", "run/file"]


def test_a_store_without_conditional_writes_is_refused(server, root, monkeypatch):
    server.before = lambda request: bool(request.environ.pop("HTTP_IF_MATCH", None)) and None
    with pytest.raises(UserError, match="no conditional writes"), locked(root, "--out"):
        pass
    monkeypatch.setenv("JAGLINE_NO_LOCK", "1")
    with locked(root, "--out"):
        assert not root.exists()


def test_a_listing_in_gcs_has_the_folders_that_no_marker_stands_for(monkeypatch):
    keys = ["run/a", "run/b/1", "run/b/2", "run/c/d/3"]
    monkeypatch.setattr(ArrowStore, "list", lambda *_, recursive: [ObjectInfo(key, True, 1, 0) for key in keys])
    store = location("gs://anonymous@bucket/run?endpoint_override=127.0.0.1:9&scheme=http").store
    found = [(info.key, info.is_file) for info in store.list("run", recursive=False)]
    assert found == [("run/a", True), ("run/b", False), ("run/c", False)]


@pytest.mark.slow
def test_a_streams_acknowledged_batches_wait_in_the_store(server, bucket):
    def append(number):
        batch = pa.record_batch({"n": [number] * 3})
        return journal.append(StreamItem(batch, b"", "sender", number), write_batch(batch))

    def replayed(positions):
        return [(item.batch["n"][0].as_py(), item.place.trained_rows) for item in Journal(folder, positions).replay()]

    folder = location(f"{bucket}/stream")
    journal = Journal(folder, {})
    places = [append(number) for number in range(3)]
    server.before = lambda _: True
    with pytest.raises(OSError, match="does not answer"):
        append(3)
    server.before = None
    append(4)
    assert replayed({}) == [(0, 0), (1, 0), (2, 0), (4, 0)]
    journal.advance(places[2], 1, 3)
    journal.prune(positions := journal.positions())
    assert replayed(positions) == [(2, 1), (4, 0)] and len(server.objects()) == 2


def write_bundle(path, files):
    with appearing(path, check_writable(path, MODEL, "--out")) as folder:
        writer = BundleWriter(folder, kind=MODEL)
        for name, content in files.items():
            writer.write(name, content)
        writer.seal()


@pytest.mark.parametrize("in_store", [False, True])
def test_a_bundle_with_sub_folders_replaces_only_its_own_files(in_store, bucket, tmp_path):
    path = location(f"{bucket}/bundle") if in_store else tmp_path / "bundle"
    write_bundle(path, {"a": b"1", "sources/x/b": b"2", "ranker/c": b"3"})
    write_file(path / "sources" / "notes.txt", "mine")
    write_bundle(path, {"a": b"4", "sources/y/b": b"5"})
    files = {relative_name(file, path) for file in path.rglob("*") if file.is_file()}
    assert files == {"bundle.json", "a", "sources/y/b", "sources/notes.txt"}
    assert Bundle(path).read("sources/y/b") == b"5"
    with pytest.raises(UserError, match=r"notes\.txt was not written by jagline"):
        write_bundle(path, {"sources/notes.txt": b"6"})


@pytest.mark.slow
def test_a_half_uploaded_bundle_is_never_read_and_the_next_export_clears_it(server, bucket):
    path = location(f"{bucket}/bundle")
    write_bundle(path, {"a": b"1", "old": b"2"})
    server.before = lambda request: request.path.endswith("/b")
    with pytest.raises(StoreError):
        write_bundle(path, {"a": b"3", "b": b"4", "c": b"5"})
    server.before = None
    with pytest.raises(UserError, match="is not a bundle"):
        Bundle(path)
    write_bundle(path, {"d": b"6"})
    assert server.objects() == ["bundle/bundle.json", "bundle/d"]
    assert list(json.loads(server.read("bundle/bundle.json"))["files"]) == ["d"]
