"""Each counted source against a naive computation of the same thing, and within its memory."""

import tracemalloc
from itertools import product
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.events.catalogue import Catalogue
from jagline.trainer.models.registry import HEADS, SOURCES
from jagline.trainer.retrieval import top_k
from jagline.trainer.retrieval.candidates import ease, item_to_item
from jagline.trainer.retrieval.candidates.base import TrainingEvents
from jagline.trainer.retrieval.lists import Allowed, EventLists, ItemLists

ITEMS = 25
RANDOM = np.random.default_rng(0)
USERS = [RANDOM.choice(ITEMS, RANDOM.integers(1, 12), replace=False).tolist() for _ in range(80)]


def event_lists(users):
    lengths = np.array(list(map(len, users)))
    ages = np.concatenate([np.arange(length)[::-1] for length in lengths]).astype(np.float32)
    return EventLists(
        offsets_of(lengths), np.concatenate(users), ages, np.ones_like(ages), np.ones((len(ages), 1), bool)
    )


def fitted(name, users=USERS, items=ITEMS, memory=1 << 30, lateness=None, **options):
    catalogue = Catalogue(pa.table({"item": np.arange(items)}), np.ones(items, np.int64))
    kind = HEADS.get(name)
    options = kind.checked_options(options)
    return kind(kind.fit(TrainingEvents(catalogue, memory, event_lists(users), lateness), options), catalogue, options)


def naive_transitions():
    counts = np.zeros((ITEMS, ITEMS))
    for history in USERS:
        for (here, item), (there, other) in product(enumerate(history), repeat=2):
            if 0 < abs(there - here) <= 7:
                counts[item, other] += (1 if there > here else 0.5) / abs(there - here)
    return counts / (np.bincount(np.concatenate(USERS))[:, None] + 5)


def off_diagonal(matrix):
    return np.maximum(matrix, 0) * (1 - np.eye(len(matrix)))


def test_transitions_and_their_two_hops_match_a_loop():
    expected = naive_transitions()
    np.testing.assert_allclose(fitted("transitions").matrix.toarray(), expected, rtol=1e-5)
    np.testing.assert_allclose(fitted("two_hops").matrix.toarray(), off_diagonal(expected @ expected), rtol=1e-5)


@pytest.mark.parametrize("exact", [True, False], ids=["solved", "factored"])
def test_ease_matches_one_ridge_regression_for_each_item(exact, monkeypatch):
    """With fewer items than its rank, the factored form loses nothing."""
    monkeypatch.setattr(ease, "_MOST_SOLVED_ITEMS", ITEMS * exact)
    had = np.array([np.isin(np.arange(ITEMS), history) * len(history) ** -0.25 for history in USERS])
    norms = np.sqrt((had**2).sum(0) + np.median((had**2).sum(0)))
    expected = np.zeros((ITEMS, ITEMS))
    for item in range(ITEMS):
        others = np.delete(np.arange(ITEMS), item)
        inputs = had[:, others]
        penalties = np.diag(0.5 * norms[others] ** 2)
        expected[others, item] = np.linalg.solve(inputs.T @ inputs + penalties, inputs.T @ had[:, item])
    np.testing.assert_allclose(fitted("ease", penalty=0.5).matrix.toarray(), off_diagonal(expected), atol=1e-4)


def test_an_item_keeps_its_best_neighbours_whatever_the_memory_and_fewer_if_it_is_rare(monkeypatch):
    whole = naive_transitions()
    monkeypatch.setattr(item_to_item, "_WHOLE_ITEMS", 5)
    found = fitted("transitions", memory=5000, neighbours=8).matrix.toarray()
    for item, kept in enumerate([8] * 5 + [2] * 20):
        np.testing.assert_allclose(np.sort(found[item][found[item] > 0]), np.sort(whole[item])[-kept:], rtol=1e-5)


def test_own_items_go_by_frequency_recency_and_how_often_others_return_to_them():
    source = fitted("own_items", [[0, 1, 0]] * 30 + [[2, 3]] * 30)
    scores = source.scores(event_lists([[2, 2, 3, 4], [2, 3], [0, 1]])).toarray()
    assert scores[0, 2] > scores[0, 3] and scores[1, 3] > scores[1, 2] and scores[2, 0] > scores[2, 1]
    assert (scores > 0).sum(1).tolist() == [3, 2, 2]


@pytest.mark.parametrize("clock", [True, False])
def test_recent_popularity_prefers_what_sells_now_to_what_has_sold_most(clock):
    users = [[3, 3, 3, 3, 3, 7, 7]] * 20
    lateness = np.tile([0.9, 0.8, 0.7, 0.6, 0.5, 0.01, 0], 20) if clock else None
    source = fitted("recent_popularity", users, lateness=lateness)
    assert source.most_popular(1, 2, Allowed()).items.tolist() == [[7, 3]]
    excluded = ItemLists.of_one_each(np.array([7, 3]))
    assert source.most_popular(2, 2, Allowed(np.array([1, 3, 7]), excluded)).items.tolist() == [[3, 1], [7, 1]]


def test_both_ways_to_score_agree(monkeypatch):
    """A few entries among many items are sorted, where many go through SciPy's products."""
    source = fitted("item_knn", neighbours=4)
    histories = event_lists([[1, 2, 1], [3], [4, 5, 6, 7]])
    candidates = RANDOM.integers(ITEMS, size=(3, 9))
    expected = histories.weighted(source.event_weights(histories), ITEMS).toarray() @ source.matrix.toarray()
    monkeypatch.setattr(top_k, "_DENSE_OVER_STORED", 0)
    features = []
    for ratio in (0, 1000):
        monkeypatch.setattr(top_k, "_ITEMS_PER_SORTED_ENTRY", ratio)
        scores = scipy.sparse.csr_array(source.scores(histories))
        np.testing.assert_allclose(
            top_k.values_at(scores, candidates), np.take_along_axis(expected, candidates, 1), 1e-5
        )
        features.append(source.features(SimpleNamespace(histories=histories), candidates))
        best = top_k.top_of_sparse(scores, 1, Allowed(None, histories)).items[:, 0]
        assert best.tolist() == np.where(histories.matrix(ITEMS).toarray(), 0, expected).argmax(1).tolist()
    np.testing.assert_allclose(*features, atol=1e-5)


@pytest.mark.parametrize("name", SOURCES)
def test_a_crawler_and_an_item_that_everyone_has_cost_no_more_than_the_budget(name):
    """Unbounded, the crawler alone would make 400 million pairs."""
    items = 20_000
    budget = 8 << 20
    users = [np.arange(items), *([0, 1 + user % 50] for user in range(10_000))]
    fitted(name)  # so that the imports of a first fit are not measured
    tracemalloc.start()
    try:
        source = fitted(name, users, items, budget, **({"neighbours": 5} if name in ("item_knn", "ease") else {}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Beside the budget, fitting holds its events, and its result twice while the blocks are joined.
    assert peak < budget + 100 * 40_000 + 2 * sum(array.nbytes for array in source.arrays.values())
