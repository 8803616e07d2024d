"""The profile pass gives the same result however many ranks and threads share it."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.schema import fit as fitting
from jagline.batches.schema.profiling import Ranks, help_profile
from jagline.batches.sources.opening import open_source
from jagline.configs import UserError, load_config

from support import click_rows

SHARINGS = [(1, 3), (2, 1), (3, 2), (14, 1)]  # ranks and threads; the last has more ranks than columns


def shared_fit(path, size, cores, *keys):
    """Threads stand in for the ranks. Each opens its own source, and they exchange only bytes."""
    down = [Queue() for _ in range(size)]
    up = [Queue() for _ in range(size)]
    sent = []

    def ranks(rank):
        def broadcast(content):
            for queue in down if rank == 0 else ():
                queue.put(content)
            return down[rank].get(timeout=60)

        def gather(content):
            sent.append(len(content))
            up[rank].put(content)
            return [queue.get(timeout=60) for queue in up] if rank == 0 else []

        return Ranks(rank, size, cores, broadcast, gather)

    with ThreadPoolExecutor(size) as pool:
        helpers = [pool.submit(help_profile, open_source(path), ranks(rank)) for rank in range(1, size)]
        try:
            fitted = fitting.fit(open_source(path), load_config(None, ["data.label=clicked", *keys]), ranks=ranks(0))
        finally:
            ranks(0).broadcast(b"")
            for helper in helpers:
                helper.result()
    assert size == 1 or max(sent) > 1000, "another rank must have done some of the work"
    return fitted.config, fitted.statistics.to_bytes(), fitted.notes, fitted.dropped


def written(tmp_path, rows):
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=200, write_page_checksum=True)
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize("keys", [[], ["data.profile_rows=500", "data.split=user", "data.group=city"]], ids=str)
def test_any_sharing_gives_the_same_fit(tmp_path, keys):
    path = written(tmp_path, click_rows(1200))
    alone = shared_fit(path, 1, 1, *keys)
    assert len(alone[0].features) > 6
    for size, cores in SHARINGS:
        assert shared_fit(path, size, cores, *keys) == alone


def test_rows_that_are_damaged_in_one_column_are_skipped_in_all(tmp_path):
    path = written(tmp_path, click_rows(1200))
    whole = shared_fit(path, 1, 1)
    content = bytearray(path.read_bytes())
    metadata = pq.read_metadata(path)
    for row_group, column in ((1, 0), (4, 4)):
        chunk = metadata.row_group(row_group).column(column)
        content[chunk.dictionary_page_offset + chunk.total_compressed_size - 5] ^= 1
    path.write_bytes(content)
    alone = shared_fit(path, 1, 1, "data.on_error=skip")
    assert alone[1] != whole[1]
    for size, cores in SHARINGS:
        assert shared_fit(path, size, cores, "data.on_error=skip") == alone
        with pytest.raises(UserError, match="Row group 1 of"):
            shared_fit(path, size, cores)


def test_the_first_bad_value_is_reported_whoever_meets_it(tmp_path):
    rows = click_rows(1200)
    for name, bad in (("a", 900), ("b", 300), ("c", 700)):
        rows = rows.append_column(name, pa.array([float("inf") if row == bad else row / 7 for row in range(1200)]))
    for size, cores in [(1, 1), *SHARINGS]:
        with pytest.raises(UserError, match="column 'b', row 301: the value is infinite"):
            shared_fit(written(tmp_path, rows), size, cores, "data.valid_ratio=0")
