"""What every candidate source must do, by whichever road it is asked. A line in the registry adds a source."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.examples import HISTORY
from jagline.configs import UserError
from jagline.trainer import Recommender, evaluate, export, recommend, train, tune
from jagline.trainer.insight.comparison import compare
from jagline.trainer.insight.page import write_report
from jagline.trainer.models.registry import RETRIEVERS, SOURCES
from jagline.trainer.retrieval.lists import Allowed, Queries
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder

from support import FIXTURES, click_rows
from support.retrieval import ROLES, basket_log, baskets, config, list_metrics
from support.serving import serving

pytestmark = pytest.mark.slow

OWN = "support.own_source:Followers"
JOBS = {name: config(model={"name": name}, train={"epochs": 3}) for name in RETRIEVERS}
JOBS |= {name: {"events": ROLES | {"exclude_seen": True}, "model": {"name": name}} for name in (*SOURCES, OWN)}
JOBS["own_items"]["events"] = ROLES  # it has nothing but repeats to offer
IMPERSONAL = ("popularity", "recent_popularity")
LOG = basket_log()
BASKETS = baskets(LOG)
# The documented order: by time, and within one time by item ID.
EARLIER = {user: [item for basket in visits[:-1] for item in sorted(basket)] for user, visits in BASKETS.items()}
LAST = {user: set(visits[-1]) for user, visits in BASKETS.items()}
LAST_TIMES = {row["who"]: row["when"] for row in LOG.sort_by("when").to_pylist()}
EARLIER_LOG = pa.Table.from_pylist([row for row in LOG.to_pylist() if row["when"] < LAST_TIMES[row["who"]]])


def by_user(table):
    return {row["who"]: (row["items"], row["scores"]) for row in table.to_pylist()}


def beats_popularity(metrics):
    return metrics["valid"]["ndcg@10"] > 3 * metrics["baselines"]["valid"]["popularity"]["ndcg@10"]


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    """The source's name, its folder and its metrics."""
    folder = tmp_path_factory.mktemp("source")
    metrics = train(JOBS[request.param], {"publish.to": str(folder / "live")}, events=LOG, out=folder / "run")
    export(folder / "run", folder / "bundle")
    return request.param, folder, metrics


def test_it_beats_popularity_on_a_planted_pattern(job):
    name, _, metrics = job
    assert name in IMPERSONAL or beats_popularity(metrics)
    assert set(metrics["baselines"]["valid"]) == {"popularity", "item_knn"} - {name}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("hstu", ["train.optimizer.lr=0", "embedding.optimizer.lr=0", "train.epochs=1"]),
        (OWN, ["model.options.min_count=1000"]),
    ],
)
def test_a_source_that_learned_nothing_does_not(name, keys, tmp_path):
    assert not beats_popularity(train(JOBS[name], keys, events=LOG, out=tmp_path))


def test_validation_the_run_the_bundle_the_publication_and_the_server_agree(job):
    name, folder, metrics = job
    lists = by_user(recommend(folder / "run", EARLIER_LOG))
    wanted = {user: items if name == "own_items" else items - set(EARLIER[user]) for user, items in LAST.items()}
    wanted = {user: items for user, items in wanted.items() if items}
    catalogue = len(Recommender.load(folder / "run").catalogue)
    assert metrics["valid"] == pytest.approx(list_metrics({u: lists[u][0] for u in wanted}, wanted, catalogue))
    for stored in ("bundle", "live"):
        assert by_user(recommend(folder / stored, EARLIER_LOG, allow_custom_head=True)) == lists
    for stored in ("run", "bundle"):
        assert evaluate(folder / stored, LOG, allow_custom_head=True) == pytest.approx(metrics["valid"])
    with serving(folder / "live", allow_custom_head=True) as (client, _):
        for user in list(EARLIER)[:40]:
            answer = client.post("/recommend", json={"history": EARLIER[user]}).json()
            assert answer["items"] == lists[user][0]
            assert answer["scores"] == pytest.approx(lists[user][1], abs=1e-4)


def test_lists_under_the_rules_are_the_whole_order_filtered(job):
    model = Recommender.load(job[1] / "run")
    random = np.random.default_rng(0)
    items = model.catalogue.items.to_pylist()
    for history in [[], *list(EARLIER.values())[:20]]:
        order, scores = model.recommend(history, 10**9, keep_seen=True)
        assert sorted(order) == sorted(items) and scores == sorted(scores, reverse=True)
        allowed = random.choice(items, random.integers(1, 30), replace=False).tolist()
        expected = [item for item in order if item in allowed and item not in history]
        assert model.recommend(history, 7, allowed=allowed, keep_seen=False)[0] == expected[:7]


def test_scores_and_similar_items_fit_the_top_k(job):
    model = Recommender.load(job[1] / "run")
    keys = [canonical_keys(pa.array(history))[0].view(np.int64) for history in list(EARLIER.values())[:9]]
    queries = Queries(model.encoder.encode({HISTORY: pa.array(keys)}))
    source = model.pipeline.source
    found = source.top_k(queries, 8, Allowed())
    np.testing.assert_allclose(source.score(queries, found.items), found.scores, atol=1e-4)
    similar = model.pipeline.similar(np.arange(20), 3)
    assert job[0] == "own_items" or similar.lengths.all()
    assert not (similar.items == np.arange(20)[:, None]).any()


def test_a_source_of_the_user_s_is_imported_only_when_allowed_and_checks_its_options(tmp_path):
    with pytest.raises(UserError, match=r"model\.options\.count: .* min_count"):
        train(JOBS[OWN], ["model.options.count=2"], events=LOG, out=tmp_path / "run")
    train(JOBS[OWN], events=LOG, out=tmp_path / "run")
    export(tmp_path / "run", tmp_path / "bundle")
    with pytest.raises(UserError, match="--allow-custom-head"):
        Recommender.load(tmp_path / "bundle")


def test_a_counted_run_is_compared_reported_tuned_and_held_back_as_any_other(tmp_path):
    live = {"publish.to": str(tmp_path / "live")}
    knn = train(JOBS["item_knn"], live, events=LOG, out=tmp_path / "knn")
    assert train(JOBS["item_knn"], live, events=LOG, out=tmp_path / "knn") == knn
    popular = train(JOBS["popularity"], live, events=basket_log(seed=1), out=tmp_path / "later")
    assert "NDCG@10" in popular["publish"]["final_held_back"]
    popular = train(JOBS["popularity"], events=LOG, out=tmp_path / "popular")
    for data in (None, LOG):
        (change,) = compare([tmp_path / "popular", tmp_path / "knn"], data)["differences"]
        assert change["difference"] == pytest.approx(knn["valid"]["ndcg@10"] - popular["valid"]["ndcg@10"])
        assert change["low"] > 0
    assert f"{knn['valid']['ndcg@10']:.4f}" in write_report(tmp_path / "knn").read_text()
    space = {"model.options.neighbours": [1]}
    default, narrow = tune(JOBS["item_knn"], events=LOG, space=space, trials=2, out=tmp_path / "tuned")["trials"]
    assert default["value"] == knn["valid"]["ndcg@10"] > narrow["value"]
    for refused, message in [
        (lambda: audit(RunFolder(tmp_path / "knn")), "no receipts"),
        (lambda: recommend(tmp_path / "knn", item_vectors=tmp_path / "vectors.parquet"), "has no vectors"),
        (lambda: train(None, {"train.warm_start": str(tmp_path / "knn")}, events=LOG, out=tmp_path / "w"), "anew"),
        (
            lambda: train({"model": {"name": "item_knn"}}, data=click_rows(99), label="clicked", out=tmp_path / "r"),
            "--events",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            refused()


@pytest.mark.parametrize("model", ["run", "bundle"])
@pytest.mark.parametrize(("stored", "top_k"), [("source_format_1", 10), ("pipeline_format_2", 44)])
def test_each_stored_format_gives_the_lists_that_it_gave(stored, top_k, model):
    stored = FIXTURES / stored
    found = by_user(recommend(stored / model, pq.read_table(stored / "log.parquet"), top_k))
    for user, (items, scores) in json.loads((stored / "lists.json").read_text()).items():
        assert found[user] == (items, pytest.approx(scores, abs=1e-4))
