"""Each Numba kernel gives what its NumPy twin gives, and a process pays for Numba only when it has the work for it."""

import os
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from jagline.batches.encode import numeric
from jagline.batches.encode.collate import Collator, Jagged
from jagline.batches.encode.distinct import DistinctRows
from jagline.batches.encode.keys import classified_keys
from jagline.batches.encode.shuffling import BLOCK_SHIFT, RowPool
from jagline.batches.encode.vocabulary import Vocabulary
from jagline.batches.features.encoder import Encoder
from jagline.batches.keys.grouping import factorize
from jagline.batches.schema.counter import KeyCounter
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import load_config
from jagline.embeddings.dynamic.id_map import IdMap
from jagline.embeddings.expanding import expand

from support import click_rows


def plain(value):
    if isinstance(value, Jagged):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return (value.shape, np.nan_to_num(value, nan=-7.5).tolist()) if isinstance(value, np.ndarray) else value


@pytest.fixture
def agreed(monkeypatch):
    """Runs a function both ways, and gives the result that they share."""

    def run(function):
        results = []
        for choice in ("numpy", "numba"):
            monkeypatch.setenv("JAGLINE_KERNELS", choice)
            results.append(function())
        assert plain(results[0]) == plain(results[1])
        return results[1]

    return run


@pytest.mark.parametrize("capacity", [100, 20_000, 40_000, 10**6])
def test_counts_of_keys(agreed, capacity, monkeypatch):
    monkeypatch.setattr("jagline.batches.schema.counter._BUFFERED_KEYS", 5000)
    keys = (np.random.default_rng(0).random(200_000) ** 3 * 80_000).astype(np.uint64)

    def count():
        counter = KeyCounter(capacity)
        for part in np.split(keys, 100):
            counter.add(part)
        return counter.exact, counter.distinct, counter.counts()

    exact, _, tally = agreed(count)
    assert exact == (capacity == 10**6) == (plain(tally) == plain(np.unique(keys, return_counts=True)))


@pytest.mark.parametrize("width", [1, 12, 16, 67])
def test_gradients_of_expanded_rows(agreed, width):
    torch.manual_seed(0)
    rows = torch.randn(50, width, requires_grad=True)
    inverse = torch.randint(40, (300, 3), dtype=torch.int32)
    gradient = torch.randn(300, 3, width)
    summed = agreed(lambda: torch.autograd.grad(expand(rows, inverse), rows, gradient)[0].numpy())
    assert summed == pytest.approx(torch.autograd.grad(rows[inverse], rows, gradient)[0].numpy(), abs=1e-5)


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary()], ids=str)
def test_text_keys(agreed, kind):
    rng = random.Random(0)
    edges = [0, 9, 10**7, 10**8, 2**63, 2**64, 10**19, 10**20, 2 * 10**19, 3 * 10**19]
    texts = [str(sign * edge + step).encode() for edge in edges for step in (-1, 0, 1) for sign in (1, -1)]
    texts += [None, b"", b"-", b"-0", b"007", b"+7", b"12345678x", b"1234567:", b"/1", b"1\0", b"\xb1\xb2"]
    for alphabet in (b"0123456789", b"-0123456789a", bytes(range(256))):
        texts += [bytes(rng.choices(alphabet, k=rng.randrange(26))) for _ in range(2000)]
    rng.shuffle(texts)
    array = pa.array(texts, kind)
    hidden = pa.Array.from_buffers(kind, 64, [pa.py_buffer(b"\x55" * 8), *array.buffers()[1:]])  # nulls that own bytes
    for piece in (array, array[17:4000], array[5:5], array[-1:], hidden, pa.array([None, b""], kind)):
        agreed(lambda piece=piece: classified_keys(piece))


@pytest.mark.parametrize("size", [0, 1, 5, 3000])
def test_vocabulary_lookup(agreed, size):
    rng = np.random.default_rng(size)
    pool = np.r_[np.uint64(2**64 - 1), np.uint64(0), rng.integers(0, 2**64, 2 * size + 5, np.uint64)]
    wanted = rng.choice(pool, 5000)
    rows = {key: row for row, key in enumerate(pool[:size].tolist(), 1)}
    found = agreed(lambda: Vocabulary(pool[:size]).lookup(wanted))
    assert found.tolist() == [rows.get(key, 0) for key in wanted.tolist()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_buckets_and_scaling(agreed, dtype):
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=2000).round(1) ** 5, np.nan, 0.0, -0.0, 3e38, -3e38].astype(dtype)
    for count in (0, 1, 2, 3, 4, 31, 63, 64):
        edges = np.sort(rng.choice(np.unique(values[:2000]), count, replace=False)).astype(np.float64)
        agreed(lambda edges=edges: numeric.bucketed(values, edges))
    for scale in ("log", "standard"):
        agreed(lambda scale=scale: numeric.scaled(values, scale, np.array([[0.3], [1.7]])).astype(np.float32))


def test_distinct_rows_and_keys(agreed):
    rng = np.random.default_rng(0)
    sizes = [1, 62, 63, 2047, 3_000_000, None]
    finder = DistinctRows(sizes)
    for rows in (3000, 0, 1, 500):
        columns = [rng.integers(-1, size or 2**62, rows) for size in sizes]
        matrices = [(np.stack(columns, 1), np.arange(6)), (np.stack(columns[3:5], 1)[::-2], np.array([3, 4]))]
        agreed(lambda matrices=matrices: finder.find(matrices))
        keys = rng.choice(rng.integers(-(2**63), 2**63, 200), rows)
        distinct, inverse = agreed(lambda keys=keys: factorize(keys))
        assert distinct.tolist() == list(dict.fromkeys(keys.tolist())) and np.array_equal(distinct[inverse], keys)


def test_the_id_map_may_change_kernels_at_any_call(monkeypatch):
    rng = np.random.default_rng(0)
    id_map = IdMap(2**40)
    model = {}
    pool = rng.integers(0, 2**64, 3000, np.uint64)
    for turn in range(120):
        monkeypatch.setenv("JAGLINE_KERNELS", rng.choice(["numpy", "numba"]))
        keys = rng.choice(pool, rng.integers(0, 400), replace=False)
        found = id_map.find(keys)
        assert found.tolist() == [model.get(key, -1) for key in keys.tolist()]
        new = keys[found < 0]
        values = 1000 * turn + np.arange(np.count_nonzero(found < 0))
        id_map.remove(keys[found >= 0])
        id_map.insert(new, values)
        for key in keys[found >= 0].tolist():
            del model[key]
        model.update(zip(new.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("keys", [[], ["embedding.encoding=dynamic"], ["embedding.encoding=hash"]], ids=str)
def test_whole_batches(agreed, keys):
    rows = click_rows(400)
    fitted = fit(open_source(rows), load_config(None, ["data.label=clicked", "data.ignore=bought", *keys]))
    order = np.random.default_rng(0).permutation(400)[:300]

    def batch():
        encoder = Encoder(fitted.config, fitted.statistics)
        block = encoder.encode({name: rows[name].combine_chunks() for name in rows.column_names}, None, True, True)
        pool = RowPool([block.take(np.arange(250)), block.take(np.arange(0)), block.take(np.arange(250, 400))])
        taken = pool.take(np.where(order < 250, order, (2 << BLOCK_SHIFT) + order - 250))
        assert np.array_equal(taken.columns["row_ids"], order) and not len(pool.take(order[:0]))
        return Collator(encoder.layout, encoder.layout.collections()).collate(taken.padded(303))

    assert len(agreed(batch)["dense"]) == 303


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "JAGLINE_KERNELS"} | variables
    subprocess.run([sys.executable, "-P", "-c", code], env=environment, check=True, timeout=120)


KEYS = """
import sys, pyarrow as pa
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.keys import compiled
def check():
    assert canonical_keys(pa.array(["12"]))[0].tolist() == [12]
"""


@pytest.mark.slow
def test_numba_is_imported_only_after_enough_work_and_needs_no_writable_folder():
    steps = "compiled.count_work(10**6); check(); assert 'numba' not in sys.modules\n"
    steps += "compiled.count_work(10**9); check(); assert 'jagline.batches.encode.kernels' in sys.modules\n"
    # With just this locator, Numba finds no place for its cache, as in a read-only install without a home.
    run_python(KEYS + steps, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator")


def test_an_install_without_numba_stays_on_numpy():
    run_python(KEYS + "sys.modules['numba'] = None; compiled.count_work(10**9); check()")
