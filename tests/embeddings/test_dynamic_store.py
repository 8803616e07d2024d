import random

import numpy as np
import psutil
import pytest
import torch

from jagline.batches.keys.hashing import mix, unmix
from jagline.configs.common.errors import UserError
from jagline.configs.tables import OptimizerSpec, TableSpec
from jagline.embeddings.dynamic.id_map import IdMap
from jagline.embeddings.dynamic.recency import Recency
from jagline.embeddings.dynamic.store import DynamicStore

from support.dynamic_model import DictionaryStore, assert_same_rows, rows_of


def make(capacity, seed=0, dim=6, optimizer="adagrad", **options):
    spec = TableSpec("t", capacity, dim, OptimizerSpec(optimizer, initial_accumulator=0.25), dynamic=True, **options)
    return DynamicStore(spec, capacity, seed, torch.device("cpu"))


def u64(values):
    return np.array(values, np.uint64)


@pytest.mark.parametrize("seed", range(12))
def test_the_store_equals_a_dictionary(seed):
    rng = random.Random(seed)
    optimizer = ["sgd", "adagrad", "rowwise_adagrad", "adam"][seed % 4]
    options = {"optimizer": optimizer, "admit_probability": [1.0, 0.6, 1.0][seed % 3], "init_range": (-0.1, 0.3)}
    pool = [0, 1, 2**63, 2**64 - 1, *(rng.getrandbits(64) for _ in range(400))]

    def pair():
        store = make(rng.choice([1, 9, 60, 150, 300]), seed, **options)
        store.track_removals()
        return store, DictionaryStore(store.spec, store.capacity, seed)

    def load(chunks, stateless):
        for chunk in rng.sample(chunks, len(chunks)):
            chunk = {name: chunk[name] for name in ("ids", "recency", "weight")} if stateless else chunk
            store.load(chunk)
            model.load(rows_of([chunk]))

    (store, model) = pair()
    step = 0
    saved = []
    for _ in range(150):
        action = rng.random()
        step += rng.choice([0, 1, 1, 1])
        if action < 0.82:
            keys = rng.sample(pool[: rng.choice([80, 404])], rng.choice([0, 1, 3, 8, 20, 70]))
            training = rng.random() < 0.85
            slots = store.slots(u64(keys), step, training)
            rows = model.lookup(keys, step, training)
            assert slots.dtype == np.int64
            assert (slots >= 0).tolist() == [row is not None for row in rows]
            for name, tensor in store.tensors.items() if training else ():
                change = rng.random()
                tensor[slots[slots >= 0]] += change
                for row in filter(None, rows):
                    row.values[name] += change
        elif action < 0.87:  # resume, at another capacity
            saved = list(store.chunks(rng.choice([7, 100])))
            store, model = pair()
            load(saved, stateless=rng.random() < 0.3)
        elif action < 0.91:  # older rows over newer ones
            load(saved, stateless=False)
        elif action < 0.95:
            drained = rows_of(chunk for _, chunk in zip(range(2), store.drain(5), strict=False))
            assert_same_rows(drained, {key: model.remove(key) for key in model.by_age()[:10]})
        elif action < 0.96:
            store.clear()
            for key in list(model.rows):
                model.remove(key)
        else:
            assert store.take_removed().tolist() == model.take_removed()
            recent = [key for key in model.by_age() if model.rows[key].recency >= step - 3]
            assert list(rows_of(store.chunks(4, since_step=step - 3))) == recent
        assert (len(store), store.counters) == (len(model.rows), model.counters)
        assert [key for chunk in store.chunks() for key in chunk["ids"].numpy().view(np.uint64)] == model.by_age()
        if rng.random() < 0.1:
            assert_same_rows(rows_of(store.chunks(33)), model.rows)
    assert_same_rows(rows_of(store.drain(33)), model.rows)
    assert len(store) == 0


@pytest.mark.parametrize("crowded", [False, True])
def test_the_id_map_equals_a_dictionary(crowded):
    rng = np.random.default_rng(0)
    # Crowded keys all start at the last bucket, so they wrap around and form one long chain.
    pool = unmix(~np.arange(300, dtype=np.uint64)) if crowded else np.arange(5000, dtype=np.uint64)
    id_map = IdMap(2**40)
    model = {}
    for _ in range(30):
        keys = rng.choice(pool, len(pool) // 4, replace=False)
        held = np.array([key in model for key in keys.tolist()])
        values = rng.choice(2**40, (~held).sum(), replace=False)
        id_map.remove(keys[held])
        id_map.insert(keys[~held], values)
        for key in keys[held].tolist():
            del model[key]
        model.update(zip(keys[~held].tolist(), values.tolist(), strict=True))
        assert id_map.find(pool).tolist() == [model.get(key, -1) for key in pool.tolist()]
    id_map.remove(u64(list(model)))
    assert len(id_map) == 0 and not id_map._passed.any()


@pytest.mark.parametrize(("small_bytes", "most"), [(256 << 20, 4 << 20), (0, 150_000)])
def test_memory_grows_with_use(small_bytes, most, monkeypatch):
    monkeypatch.setattr("jagline.embeddings.dynamic.store._SMALL_BYTES", small_bytes)
    store = make(10**9)
    assert len(store.tensors["weight"]) <= 256
    ids = np.arange(100_000, dtype=np.uint64)
    first = store.slots(ids[:5000], 1, True)
    before = psutil.Process().memory_info().rss
    slots = np.concatenate([first, *(store.slots(part, 1, True) for part in np.split(ids[5000:], 19))])
    assert psutil.Process().memory_info().rss - before < 64 << 20  # rows that are only reserved take none
    assert len(np.unique(slots)) == 100_000 <= len(store.tensors["weight"]) <= most
    assert np.array_equal(store.slots(ids, 2, False), slots)


def test_admission_and_first_weights_are_uniform_on_one_ranks_ids():
    ids = np.arange(80_000, dtype=np.uint64)
    ids = ids[mix(ids) % np.uint64(4) == 1]
    store = make(10**6, admit_probability=0.3, init_range=(-1.0, 3.0))
    assert (store.slots(ids, 1, True) >= 0).mean() == pytest.approx(0.3, abs=0.015)
    assert (store.slots(ids, 2, True) >= 0).mean() == pytest.approx(1 - 0.7**2, abs=0.015)
    weights = next(store.chunks())["weight"].numpy()
    assert not weights[:, 6:].any() and weights.min() >= -1 and weights.max() <= 3
    assert np.allclose(weights[:, :6].mean(0), 1, atol=0.05)
    assert np.allclose(np.cov(weights[:, :6].T), np.eye(6) * 16 / 12, atol=0.06)


def test_the_search_for_the_oldest_is_rare(monkeypatch):
    searches = []
    search = Recency._search
    monkeypatch.setattr(Recency, "_search", lambda *args: searches.append(1) or search(*args))
    store = make(40_000)
    for step in range(600):
        store.slots(np.arange(100 * step, 100 * step + 200, dtype=np.uint64), step, True)
    assert store.counters["evicted"] == 20_100 and len(searches) <= 5


def test_a_rank_with_no_capacity_holds_nothing():
    store = make(0)
    other = make(4)
    other.slots(u64([1, 2]), 1, True)
    store.load(next(other.chunks()))
    assert store.slots(u64([1, 2]), 1, True).tolist() == [-1, -1] and len(store) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(2, 4)}, r"'weight' has the shape \[2, 4\], not \[2, 8\]"),
        ({"ids": torch.tensor([5, 5])}, "occurs twice"),
        ({"ids": torch.tensor([5.0, 6.0])}, "must be int64"),
    ],
)
def test_rows_that_do_not_fit_are_refused(change, message):
    store = make(4)
    with pytest.raises(UserError, match=message):
        store.load({"ids": torch.tensor([5, 6]), "recency": torch.tensor([1, 1]), "weight": torch.zeros(2, 8)} | change)
    assert len(store) == 0


def test_first_weights_are_the_same_from_numba_and_numpy(monkeypatch):
    ids = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)
    found = []
    for kernels in ("numpy", "numba"):
        monkeypatch.setenv("JAGLINE_KERNELS", kernels)
        slots = (store := make(1000)).slots(ids, 1, True)
        found.append(store.tensors["weight"][slots])
    assert torch.equal(*found) and found[0].std() > 0
