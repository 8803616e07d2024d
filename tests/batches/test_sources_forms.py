"""The same rows read the same however they were saved."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from jagline.batches.sources.opening import open_source
from jagline.batches.sources.text import decoding

from support.forms import FORMS, read_all, sample_table

DATA = Path(__file__).parents[3] / "shared" / "data"
CLEAN = sample_table()
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the shared data folder is absent")


def values(column):
    return [value.decode() if isinstance(value, bytes) else value for value in column.to_pylist()]


@pytest.mark.parametrize("form", FORMS)
def test_form_reads_as_the_clean_table(form, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 9001)
    source = open_source(FORMS[form](CLEAN, tmp_path))
    table = read_all(source, chunk_rows=64)
    assert (source.rows, source.skipped, table.num_columns) == (len(CLEAN), {}, CLEAN.num_columns)
    for name in CLEAN.column_names:
        assert values(table[source.require(name)]) == CLEAN[name].to_pylist(), name
    assert form == "european" or not [record for record in caplog.records if record.levelname == "WARNING"]

    part = source.row_groups[-1]
    chunks = list(source.read(part, [source.require("label"), source.require("item")], 7))
    assert max(map(len, chunks)) <= 7
    assert [value for chunk in chunks for value in chunk[1].to_pylist()] == CLEAN["item"].to_pylist()[-part.rows :]
    assert part.first_row + part.rows == source.files[part.file].rows
    assert sum(map(len, source.read(part, [], 7))) == part.rows
    assert 0.4 < source.row_bytes(source.schema.names) / (CLEAN.nbytes / len(CLEAN)) < 2.5


@needs_data
@pytest.mark.parametrize(
    ("published", "clean"), [("adult.data.gz", "train.parquet"), ("adult.test.gz", "test.parquet")]
)
def test_adult_as_published(published, clean):
    table = read_all(open_source(DATA / "adult" / published))
    expected = pq.read_table(DATA / "adult" / clean)
    assert table.column_names == [f"column_{number}" for number in range(1, 16)]
    assert table.columns[:14] == expected.columns[:14]
    assert [label.startswith(">50K") for label in table[14].to_pylist()] == expected["label"].to_pylist()


@needs_data
@pytest.mark.parametrize("path", sorted((DATA / "parquet-testing").glob("*.parquet")), ids=lambda path: path.stem)
def test_files_of_other_writers_are_read_or_explained(path):
    source = open_source(path)
    table = read_all(source)
    stored = pq.read_table(path, coerce_int96_timestamp_unit="us")
    explained = {"nested_maps.snappy": ["a.values"], "old_list_structure": ["a"]}.get(path.stem, [])
    assert list(source.skipped) == explained
    assert all("lists within lists" in reason for reason in source.skipped.values())
    assert source.rows == len(stored)
    assert {name.split(".")[0] for name in [*table.column_names, *explained]} == set(stored.column_names)
    for name in set(table.column_names) & set(stored.column_names):
        expected = stored[name].cast(table[name].type).combine_chunks()
        assert table[name].combine_chunks().to_string(window=2000) == expected.to_string(window=2000)


def test_opening_parquet_imports_neither_torch_nor_pandas(tmp_path):
    script = (
        "import sys; from jagline.batches.sources.opening import open_source\n"
        "source = open_source(sys.argv[1]); list(source.read(source.row_groups[0], source.schema.names, 100))\n"
        "print(sorted({'torch', 'pandas'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, FORMS["parquet"](CLEAN, tmp_path)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout == "[]\n"
