"""A store that fails for a while, with any wording, is not a damaged file. The stores here are local fakes."""

import io

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.batches.sources.files import DataFile
from jagline.batches.sources.parquet import ParquetSource
from jagline.configs import UserError


class FlakyStore:
    """Holds one file, and fails the reads that `failing` picks by their number."""

    def __init__(self, content, message):
        self.content = content
        self.message = message
        self.reads = 0
        self.failing = lambda number: False

    def get_file_info(self, path):
        return pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.File, size=len(self.content), mtime_ns=1)

    def open_input_file(self, path):
        store = self

        class Stream(io.BytesIO):
            def read(self, size=-1):
                store.reads += 1
                if store.failing(store.reads):
                    raise OSError(store.message)
                return super().read(size)

        return pa.PythonFile(Stream(self.content), "r")


def opened(message=""):
    sink = io.BytesIO()
    pq.write_table(pa.table({"a": range(1000)}), sink, write_page_checksum=True)
    store = FlakyStore(sink.getvalue(), message)
    source = ParquetSource("store://rows", [DataFile("store://rows", "rows", store)])
    store.reads = 0
    return store, lambda: sum(map(len, source.read(source.row_groups[0], ["a"], 100)))


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize(
    "message",
    [
        "google::cloud::Status(UNAVAILABLE: Retry policy exhausted)",
        "DownloadTo failed. Azure Error: [ServerBusy] 503",
        "HDFS read failed. Detail: [errno 255] Unknown error 255",
    ],
)
def test_an_outage_is_not_damage(message, lasting):
    store, read = opened(message)
    store.failing = lambda number: lasting or number == 1
    with pytest.raises(UserError, match="Cannot reach store://rows") as caught:
        read()
    assert not isinstance(caught.value, UnreadableRowGroupError) and message[:12] in str(caught.value)
    store.failing = lambda number: False
    assert read() == 1000


def test_damage_in_a_store_that_works_is_still_damage():
    store, read = opened()
    store.content = store.content[:500] + bytes(8) + store.content[508:]
    with pytest.raises(UnreadableRowGroupError, match="Row group 0"):
        read()
