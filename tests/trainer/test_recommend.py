"""From a log to lists: the commands, bundles, deltas and the server."""

import json
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

from jagline.batches.events.collate import sample_negatives
from jagline.configs import UserError
from jagline.trainer import Callback, Predictor, Recommender, evaluate, export, predict, recommend, train, tune
from jagline.trainer.bundles.follower import entries
from jagline.trainer.insight.comparison import compare, describe
from jagline.trainer.insight.page import write_report
from jagline.trainer.insight.planning import plan
from jagline.trainer.retrieval import item_index
from jagline.trainer.retrieval.lists import Allowed, ItemLists

from support import FIXTURES, jagline
from support.retrieval import ITEMS, ROLES, config, event_log, histories, stored_weights
from support.serving import serving

pytestmark = pytest.mark.slow

LOG = event_log()
HISTORIES = histories(LOG)


def by_user(table):
    return {row["who"]: (row["items"], row["scores"]) for row in table.to_pylist()}


def assert_same(found, expected):
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], abs=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommend")
    pq.write_table(LOG, folder / "log.parquet")
    publish = {"to": str(folder / "published"), "every_steps": 7, "hold_back": False}
    train(config(publish=publish, train={"eval_every_epochs": 2}), events=folder / "log.parquet", out=folder / "run")
    export(folder / "run", folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def lists(folder):
    return by_user(recommend(folder / "run", LOG))


def test_the_run_the_bundle_and_the_server_give_the_same_lists(folder, lists):
    bundled = by_user(recommend(folder / "bundle", LOG))
    assert lists.keys() == HISTORIES.keys() == bundled.keys()
    with serving(folder / "bundle") as (client, _):
        for user, history in HISTORIES.items():
            answer = client.post("/recommend", json={"history": history}).json()
            assert_same(bundled[user], lists[user])
            assert_same((answer["items"], answer["scores"]), lists[user])
            assert len(answer["items"]) == 10 and not set(answer["items"]) & set(history)


def test_a_bundle_is_evaluated_as_its_run_is(folder):
    found = evaluate(folder / "bundle", LOG)
    assert found == pytest.approx(evaluate(folder / "run", LOG)) and found["hit_rate@10"] > 0.5
    with pytest.raises(UserError, match="has a history"):
        evaluate(folder / "bundle", LOG[:1])


@pytest.mark.parametrize(("keys", "threads"), [([], 1), (["train.threads=2"], 2)])
def test_small_steps_take_one_thread_and_give_the_others_back(keys, threads, tmp_path, monkeypatch, request):
    class Spy(Callback):
        def after_step(self, state):
            assert torch.get_num_threads() == threads

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr("jagline.trainer.runtime.distributed.usable_cores", lambda: 2)
    torch.set_num_threads(2)
    assert train(config(train={"max_steps": 1}), keys, events=LOG, out=tmp_path, callbacks=[Spy()])["train"]["steps"]
    assert torch.get_num_threads() == 2


def test_a_log_is_planned_from_its_run(folder):
    assert [(own["name"], own["rows"]) for own in plan(str(folder / "run"))["tables"]] == [("what", ITEMS + 1)]
    with pytest.raises(UserError, match="plan from that run"):
        plan({"events": ROLES}, data=[str(folder / "log.parquet")])


def test_a_log_is_tuned(tmp_path):
    result = tune(None, ["train.epochs=1", "model.name=sasrec"], events=LOG, **ROLES, trials=2, out=tmp_path)
    assert "model.temperature" in result["space"] and "model.hidden" not in result["space"]
    assert result["metrics"]["valid"]["ndcg@10"] == max(trial["value"] for trial in result["trials"])
    assert len({trial["value"] for trial in result["trials"]}) == 2


def test_deltas_update_the_item_index(folder, lists):
    base, *deltas = sorted((folder / "published").glob("0*"))
    recommender = Recommender.load(base)
    history = HISTORIES["u1"]
    assert recommender.recommend(history)[0] != lists["u1"][0]
    for delta in deltas:
        recommender.apply(delta)
    assert_same(recommender.recommend(history), lists["u1"])


def test_lists_follow_from_the_written_vectors(folder, tmp_path):
    paths = {name: tmp_path / f"{name}.parquet" for name in ("out", "user-vectors", "item-vectors", "nearest-items")}
    flags = [part for name, path in paths.items() for part in (f"--{name}", path)]
    jagline("recommend", folder / "bundle", "--events", folder / "log.parquet", "--top-k", "3", "--keep-seen", *flags)
    top, users, items, nearest = (pq.read_table(path).to_pydict() for path in paths.values())
    names = np.array(items["what"])
    vectors = np.array(items["vector"])
    assert (users["who"], len(names)) == (top["who"], ITEMS)
    assert top["items"] == names[np.argsort(-np.array(users["vector"]) @ vectors.T, 1)[:, :3]].tolist()
    assert nearest["items"] == names[np.argsort(-vectors @ vectors.T, 1)[:, 1:4]].tolist()


def test_an_allowed_list_keeps_the_order_of_all_items(folder):
    allowed = ["i3", "i4", "i5", "i6", "not an item"]
    everything = by_user(recommend(folder / "bundle", LOG, top_k=1000))
    for user, (items, _) in by_user(recommend(folder / "bundle", LOG, allowed=allowed)).items():
        assert items == [item for item in everything[user][0] if item in allowed]
        assert len(everything[user][0]) == ITEMS - len(set(HISTORIES[user]))
    with pytest.raises(UserError, match="None of the allowed items"):
        recommend(folder / "bundle", LOG, allowed=["3"])


def test_new_users_get_lists_by_their_history_or_else_popular_items(folder, lists):
    rows = [{"who": "twin", "what": item, "when": n} for n, item in enumerate(["unknown", *HISTORIES["u1"]])]
    rows += [{"who": "stranger", "what": "unknown", "when": 1}, {"who": "idle", "what": None, "when": None}]
    found = by_user(recommend(folder / "bundle", rows))
    recommender = Recommender.load(folder / "bundle")
    assert_same(found["twin"], lists["u1"])
    assert found["stranger"] == found["idle"] == recommender.recommend([])
    assert found["idle"][0] == recommender.catalogue.items[:10].to_pylist()


def test_a_log_trains_the_same_model_however_it_is_stored(tmp_path):
    tied = LOG.set_column(2, "when", pc.divide(LOG["when"], 300))
    days = tied.set_column(2, "when", [[f"2025-03-0{day + 1}" for day in tied["when"].to_pylist()]])
    pyarrow.csv.write_csv(days.take(np.arange(len(days))[::-1]), tmp_path / "log.csv")
    for name, log in (("numbers", tied), ("dates", tmp_path / "log.csv")):
        train(config(train={"epochs": 1}, data={"split": "last"}), events=log, out=tmp_path / name)
    torch.testing.assert_close(stored_weights(tmp_path / "dates"), stored_weights(tmp_path / "numbers"), atol=0, rtol=0)


def test_an_item_with_no_event_is_recommended_by_its_attributes(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        {"who": u, "what": 100 * (u % 4) + int(random.integers(20)), "when": n} for u in range(200) for n in range(6)
    ]
    ids = [100 * kind + number for kind in range(4) for number in range(21)]
    items = {"what": ids, "kind": [f"k{item // 100}" for item in ids], "look": [[item // 100 % 2, 0.5] for item in ids]}
    train(config(train={"epochs": 6}), events=rows, items=pa.table(items), out=tmp_path / "run")
    found = by_user(recommend(tmp_path / "run", rows, top_k=1, allowed=[20, 120, 220, 320]))
    assert all(items == [100 * (user % 4) + 20] for user, (items, _) in found.items())
    with pytest.raises(UserError, match=r"files of events\.items have changed"):
        train(config(train={"epochs": 7}), events=rows, items=pa.table(items)[1:], out=tmp_path / "run")


def test_a_warm_start_takes_in_new_items(folder, tmp_path):
    more = LOG.to_pylist() + [{"who": f"u{n}", "what": "fresh", "when": -1, "region": ""} for n in range(20)]
    keys = ["train.epochs=1", "train.optimizer.lr=0", "embedding.optimizer.lr=0", f"train.warm_start={folder / 'run'}"]
    train(None, keys, events=more, out=tmp_path / "run")
    scores = [by_user(recommend(run, LOG, top_k=99))["u1"] for run in (folder / "run", tmp_path / "run")]
    before, after = (dict(zip(*own, strict=True)) for own in scores)
    assert after == pytest.approx(before | {"fresh": after["fresh"]}, abs=1e-5)


def test_a_broken_log_replaces_neither_the_served_model_nor_the_parent(tmp_path):
    def day(name, log, *keys):
        job = config(publish={"to": str(tmp_path / "live")}, train={"epochs": 3})
        return train(job, keys, events=log, out=tmp_path / name)

    first = day("first", event_log(400))
    served = entries(tmp_path / "live")
    today = event_log(400, seed=1)
    shuffled = today.set_column(1, "what", today["what"].take(np.random.default_rng(0).permutation(len(today))))
    untrained = day("untrained", today, "train.optimizer.lr=0", "embedding.optimizer.lr=0")
    assert f"NDCG@10 on next_item is {untrained['valid']['ndcg@10']:.4f}" in untrained["publish"]["final_held_back"]
    assert "under half the skill" in day("shuffled", shuffled)["publish"]["final_held_back"]
    assert day("child", shuffled, f"train.warm_start={tmp_path / 'first'}")["parent"]["kept"]
    assert first["publish"]["published"] and entries(tmp_path / "live") == served
    assert day("next", today, f"train.warm_start={tmp_path / 'first'}")["publish"]["final_held_back"] is None
    assert entries(tmp_path / "live") != served


def test_a_run_s_config_trains_it_again(folder, tmp_path):
    train(folder / "run" / "config.yaml", ["publish.to=null"], out=tmp_path / "run")
    torch.testing.assert_close(stored_weights(tmp_path / "run"), stored_weights(folder / "run"), atol=0, rtol=0)
    assert "+0.0000 (+0.0000 to +0.0000)" in " ".join(describe(compare([folder / "run", tmp_path / "run"])).split())


def test_the_report_shows_the_baselines(folder):
    page = write_report(folder / "run").read_text()
    metrics = json.loads((folder / "run" / "metrics.json").read_text())
    for name, title in (("popularity", "popularity"), ("item_knn", "item-kNN")):
        assert f"{metrics['baselines']['valid'][name]['ndcg@10']:.4f}" in page.split(f"<td>{title}</td>")[1][:400]


def test_corrected_negatives_stand_for_every_item_once(folder):
    encoder = Recommender.load(folder / "bundle").encoder
    targets = np.repeat(np.arange(ITEMS), encoder.catalogue.events)
    total = np.zeros(ITEMS)
    for step in range(2000):
        items, bias = sample_negatives(encoder, targets, (0, 0, step))
        total[items] += np.exp(bias)
    np.testing.assert_allclose(total / 2000, 1, atol=0.13)


def test_faiss_finds_what_an_exact_search_finds(monkeypatch):
    monkeypatch.setattr(item_index, "EXACT_ITEMS", 100)
    vectors, queries = torch.randn(6000, 15, generator=torch.Generator().manual_seed(0)).split([5950, 50])
    index = item_index.ItemIndex(vectors)
    exact = (queries @ vectors.T).topk(11).indices.numpy()
    stored = item_index.ItemIndex(vectors, index.to_arrays())
    found = stored.top(queries, 10, Allowed(None, ItemLists.of_one_each(exact[:, 0]))).items
    assert not stored.is_exact and (found == exact[:, 1:]).mean() > 0.95
    stored.update(torch.cat([9 * queries, vectors[50:]]))
    assert (stored.top(queries, 10, Allowed()).items == np.arange(50)[:, None]).any(1).all()


def test_export_reports_the_recall_of_its_index(tmp_path, monkeypatch):
    monkeypatch.setattr(item_index, "EXACT_ITEMS", 100)
    log = pa.table({"who": np.arange(6000) // 20, "what": np.arange(6000) % 3000, "when": np.arange(6000)})
    train(config(train={"max_steps": 2}), events=log, out=tmp_path / "run")
    result = export(tmp_path / "run", tmp_path / "bundle")
    assert result["index"] == "faiss" and result["index_recall"] > 0.95 and result["bytes"]["index"]
    exact, indexed = (by_user(recommend(tmp_path / model, log)) for model in ("run", "bundle"))
    assert np.mean([len(set(exact[user][0]) & set(indexed[user][0])) for user in exact]) > 9.5


def test_the_server_s_limits_token_and_metrics_cover_recommend(folder):
    with serving(folder / "bundle", token="secret", rows=20) as (client, _):
        assert client.post("/recommend", json={"history": []}).status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        for body, status, message in [
            ({"history": ["i1"] * 21}, 413, "--max-rows"),
            ({"history": [], "top_k": 21}, 413, "--max-rows"),
            ({"history": "i1"}, 422, '"history" must be a list'),
            ({"history": [["i1"]]}, 422, '"history" must be a list'),
            ({"history": [], "top_k": 0}, 422, '"top_k"'),
            ({"history": [], "topk": 1}, 422, "top_k"),
            ({"history": [], "user": {"age": 3}}, 422, "no user feature 'age'"),
        ]:
            response = client.post("/recommend", json=body)
            assert response.status_code == status and message in response.json()["error"]
        answer = client.post("/recommend", json={"history": ["i1", "new"], "allowed": ["i1", "i2"], "keep_seen": True})
        assert sorted(answer.json()["items"]) == ["i1", "i2"]
        assert "POST /recommend" in client.post("/predict", json={"rows": []}).json()["error"]
        metrics = client.get("/metrics").text
        assert 'requests_total{path="/recommend",status="200"} 1.0' in metrics
        assert "unseen_id_share 0.5" in metrics
        assert "/recommend" in client.get("/openapi.json").json()["paths"]


def test_a_model_of_the_other_kind_is_refused(folder):
    for model in ("run", "bundle"):
        with pytest.raises(UserError, match="jagline recommend"):
            predict(folder / model, LOG)
    with pytest.raises(UserError, match="jagline recommend"):
        Predictor.load(folder / "bundle").predict(LOG)
    for model in ("run", "bundle"):
        with pytest.raises(UserError, match="retrieves no items"):
            recommend(FIXTURES / "contract_format_1" / model, LOG)


@pytest.mark.parametrize(
    ("log", "keys", "message"),
    [
        (LOG.rename_columns(["whom", "what", "when", "region"]), [], "no column 'who'.*'whom'"),
        (LOG.set_column(0, "who", [pa.nulls(len(LOG), pa.string())]), [], "No row .* has a user"),
        (LOG.set_column(1, "what", [["i1"] * 5 + [None] * (len(LOG) - 5)]), [], "'what'.*has no item"),
        (LOG.set_column(2, "when", [["soon"] * len(LOG)]), [], "'when'.*soon"),
        (LOG.set_column(0, "who", [np.arange(len(LOG))]), [], "one event per user"),
        (LOG[:0], [], "no events"),
        (LOG, ["events.time=null", "data.split=time"], "--time"),
        (LOG, ["events.type=region"], "needs the type to predict.* 'r[012]'.*--target"),
        (LOG, ["events.type=region", "events.target=buy"], "no event of the type 'buy'"),
        (LOG, ["events.target=buy"], "--type"),
        (LOG, ["events.weight=region"], "'region'.*not a number"),
        (LOG, ["events.weight=when"], "'when' is named twice"),
        (LOG, ["events.sources=hstu"], "no counted source"),
        (LOG, ["model.options.ease.rank=3"], "penalty"),
        (LOG, ["data.label=region"], "jagline prepare"),
        (LOG, ["model.name=dlrm"], "choose one of sasrec"),
    ],
)
def test_a_bad_log_is_refused_by_its_cause(tmp_path, log, keys, message):
    with pytest.raises(UserError, match=message):
        train({"events": ROLES}, keys, events=log, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("model", ["run", "bundle"])
def test_format_1_gives_the_lists_that_it_gave(model):
    stored = FIXTURES / "retrieval_format_1"
    found = by_user(recommend(stored / model, stored / "log.parquet"))
    for user, expected in json.loads((stored / "lists.json").read_text()).items():
        assert_same(found[user], expected)
