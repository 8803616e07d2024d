"""Text that is read straight from Parquet's dictionary pages, against Arrow's decoder."""

import contextlib
from collections import Counter

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.encode.keys import canonical_keys
from jagline.batches.schema.profile import ColumnProfile
from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.batches.sources.dictionary_pages import DictionaryPages
from jagline.batches.sources.opening import open_source
from jagline.configs.data import FeatureConfig

ROWS = 5000


@pytest.fixture(autouse=True)
def paged_reads(monkeypatch):
    """The number of rows of each read that did not go through Arrow."""
    monkeypatch.setenv("JAGLINE_KERNELS", "numba")
    reads = []
    read = DictionaryPages.read
    monkeypatch.setattr(DictionaryPages, "read", lambda self, rows: reads.append(rows) or read(self, rows))
    return reads


def words():
    rng = np.random.default_rng(0)
    entries = pa.array(["", "7", "é", *("x" * (n % 21) + str(n) for n in range(600))])
    drawn = rng.integers(0, len(entries), ROWS)
    table = pa.table(
        {
            "full": entries.take(drawn),
            "gaps": entries.take(pa.array(drawn, mask=(rng.random(ROWS) < 0.3) | (np.arange(ROWS) < 1500))),
            "runs": entries.take(np.sort(drawn % 5)).cast(pa.large_string()),
            "one": pa.repeat(b"\xff", ROWS),
            "required": entries.take(drawn[::-1]),
        }
    )
    return table.cast(table.schema.set(4, pa.field("required", pa.string(), nullable=False)))


def read_all(path, names, chunk_rows=700):
    source = open_source(path)
    chunks = [
        chunk for group in source.row_groups for chunk in source.read_fast(group, names, chunk_rows, names, False)
    ]
    return {name: [value for chunk in chunks for value in chunk[name].to_pylist()] for name in names}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip"])
def test_pages_hold_what_was_written(tmp_path, paged_reads, version, compression):
    table = words()
    options = {"data_page_size": 512, "write_batch_size": 300, "write_page_checksum": True, "row_group_size": 2500}
    pq.write_table(table, tmp_path / "a.parquet", data_page_version=version, compression=compression, **options)
    assert read_all(tmp_path / "a.parquet", table.column_names) == table.to_pydict()
    assert sum(paged_reads) == 5 * ROWS


def test_another_writers_pages(tmp_path, paged_reads):
    table = words().append_column("number", pa.array(range(ROWS)))
    duckdb.from_arrow(table).write_parquet(str(tmp_path / "a.parquet"))
    assert read_all(tmp_path / "a.parquet", table.column_names) == table.to_pydict()
    assert paged_reads


@pytest.mark.parametrize(
    "options",
    [{"use_dictionary": False}, {"compression": "lz4"}, {"dictionary_pagesize_limit": 256, "write_batch_size": 100}],
)
def test_other_layouts_go_to_arrow(tmp_path, paged_reads, options):
    table = words().select(["full"])
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert read_all(tmp_path / "a.parquet", ["full"]) == table.to_pydict()
    assert not paged_reads


@pytest.mark.parametrize("checksums", [False, True])
def test_damage_is_reported_and_never_read_past(tmp_path, checksums):
    table = words().select(["gaps"])[1400:2400]
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, compression="none", write_page_checksum=checksums, write_statistics=False)
    intact = path.read_bytes()
    size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    rng = np.random.default_rng(0)
    read = 0
    for at in [*range(4, 40), *rng.integers(4, size + 4, 300)]:
        damaged = bytearray(intact)
        damaged[at] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        source = open_source(path)
        with contextlib.suppress(UnreadableRowGroupError):
            (chunk,) = source.read_fast(source.row_groups[0], ["gaps"], 1000, ["gaps"], False)
            chunk["gaps"].dictionary_decode().cast(pa.binary()).validate(full=True)
            assert not checksums or chunk["gaps"].to_pylist() == table["gaps"].to_pylist()
            read += 1
    assert read < 336


@pytest.mark.parametrize("kernels", ["numpy", "numba"])
def test_a_profile_counts_entries_as_it_counts_rows(monkeypatch, kernels):
    monkeypatch.setenv("JAGLINE_KERNELS", kernels)
    monkeypatch.setattr("jagline.batches.schema.counter._BUFFERED_KEYS", 500)
    values = words()["gaps"].combine_chunks()
    first = values[:3000].dictionary_encode()
    second = values[3000:4500].dictionary_encode()
    profile = ColumnProfile(pa.string(), FeatureConfig(), 10**6)
    for part in (first[:2000], first[2000:], values[4500:], second):
        profile.add(part, np.arange(len(part)), np.zeros(len(part)))
    keys, present = canonical_keys(values)
    assert dict(zip(*profile.counter.counts(), strict=True)) == Counter(keys[present])
    assert (profile.values, profile.missing, profile.counter.total) == (present.sum(), (~present).sum(), present.sum())
