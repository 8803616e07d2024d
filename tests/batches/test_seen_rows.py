"""The record of the rows that a model has trained on."""

import numpy as np
import pyarrow as pa
import pytest

from jagline.batches.planning import seen
from jagline.batches.planning.seen import UNKNOWN_ROWS, SeenRows
from jagline.batches.planning.splits import Selection, selected_chunks
from jagline.batches.sources.opening import open_source


def rows(numbers, unit="s"):
    numbers = np.asarray(numbers)
    times = pa.array(1_700_000_000 + numbers, pa.timestamp("s")).cast(pa.timestamp(unit))
    return Selection.everything(open_source(pa.table({"n": numbers, "text": numbers.astype(str), "at": times})))


def unseen(record, selection):
    found, certain = SeenRows.from_bytes(record.to_bytes()).unseen(selection)
    return {n for _, chunk in selected_chunks(found, ["n"]) for n in chunk["n"].to_pylist()}, certain


def test_rows_are_known_again_in_any_order_and_over_warm_starts():
    record = SeenRows.of(rows(range(0, 1000, 2)), ["at", "n"], "at")
    record = record.joined(SeenRows.of(rows(range(0, 1000, 3)), ["text"], "at"))
    asked = np.random.default_rng(0).permutation(1200)
    assert unseen(record, rows(asked, "ms")) == ({n for n in range(1200) if n >= 1000 or (n % 2 and n % 3)}, True)


@pytest.mark.parametrize("time", [None, "at"])
def test_a_record_of_many_rows_stays_small_and_passes_no_seen_row(time, monkeypatch):
    monkeypatch.setattr(seen, "_MOST_KEYS", 1000)
    record = SeenRows.of(rows(range(0, 20_000, 2)), ["n"], time)
    assert len(record.to_bytes()) < 9000
    found, certain = unseen(record, rows(range(21_000)))
    assert certain and len(found) > 900 and all(n % 2 or n >= 20_000 for n in found)
    assert found >= set(range(20_000, 21_000)) or not time
    assert len(unseen(record, rows(range(1, 20_000, 2)))[0]) == 10_000


def test_an_incomplete_record_vouches_for_later_rows_only():
    assert unseen(UNKNOWN_ROWS, rows(range(500))) == (set(range(500)), False)
    record = SeenRows(time="at", newest=1_700_000_299, complete=False)
    assert unseen(record, rows(range(500))) == (set(range(300, 500)), True)
    assert unseen(record, rows(range(300))) == (set(range(300)), False)
