"""The default model of a log: several sources under a ranker, on every kind of log."""

import json
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from jagline.configs import UserError, load_config
from jagline.configs.model import ModelConfig
from jagline.trainer import Recommender, evaluate, export, recommend, train
from jagline.trainer.insight.page import write_report
from jagline.trainer.insight.pipeline import as_text
from jagline.trainer.models.hstu import HSTU
from jagline.trainer.models.inputs import Events
from jagline.trainer.models.retriever import RetrievalShapes
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.training.final_pass import FinalPass
from jagline.trainer.workloads.next_item import pipeline_trainer, ranker_training

from support.retrieval import ROLES, config, histories, list_metrics, mixed_config, mixed_log
from support.serving import serving

pytestmark = pytest.mark.slow

LOG, NEXT = mixed_log()
HISTORIES = histories(LOG)
ITEMS = pa.table({"what": [f"i{n}" for n in range(300)], "kind": [f"<b>kind {n % 5}" for n in range(300)]})
START = 1_700_000_000
DAY = 86_400
UNTIMED = {"events.time": None}


def lists_of(model, log, **options):
    return {row["who"]: row["items"] for row in recommend(model, log, **options).to_pylist()}


def log_of(rows, *more):
    return pa.table(list(map(list, zip(*rows, strict=True))), [*ROLES.values(), *more])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    keys = {"publish.to": str(folder / "live"), "publish.every_steps": 1}
    metrics = train(mixed_config(), keys, events=LOG, test=NEXT, items=ITEMS, out=folder / "run")
    export(folder / "run", folder / "bundle")
    return folder, metrics


def test_it_beats_each_of_its_sources(job):
    figures = job[1]["pipeline"]
    pipeline, *alone = (row["ndcg@10"] for row in figures["valid"]["recommenders"].values())
    assert pipeline == pytest.approx(job[1]["valid"]["ndcg@10"]) and pipeline > 1.1 * max(alone)
    assert {"own_items", "transitions"} <= set(figures["served"])


def test_a_source_that_adds_nothing_is_dropped_and_one_that_is_as_good_alone_is_served_alone(tmp_path):
    idle = "support.own_source:Followers"
    keys = {"events.sources": ["own_items", "transitions", idle], "model.options": {idle: {"min_count": 1000}}}
    figures = train(mixed_config(), keys, events=LOG[:3300], out=tmp_path / "mixed")["pipeline"]
    assert figures["ranker"] and idle in set(figures["sources"]) - set(figures["served"])
    assert idle not in Recommender.load(tmp_path / "mixed").pipeline.source.sources
    walks = log_of([(user, (user + step) % 50, step) for user in range(300) for step in range(5)])
    metrics = train(mixed_config(), {"events.sources": ["transitions"]}, events=walks, out=tmp_path / "walks")
    assert (metrics["pipeline"]["served"], metrics["pipeline"]["ranker"]) == (["transitions"], False)
    assert metrics["valid"]["ndcg@10"] == 1 and Recommender.load(tmp_path / "walks").recommend([3, 4], 1)[0] == [5]


def test_its_figures_are_those_of_the_lists_that_it_writes(job):
    folder, metrics = job
    lists = lists_of(folder / "run", LOG)
    wanted = {user: set(items) for user, items in histories(NEXT).items()}
    assert metrics["test"] == pytest.approx(list_metrics(lists, wanted, 300))
    figures = metrics["pipeline"]["test"]
    for row, is_repeat in (("in the history", True), ("new to the user", False)):
        hits = [item in lists[user] for user, (item,) in wanted.items() if (item in HISTORIES[user]) == is_repeat]
        found = figures["by_item"][row]
        assert (found["users"], found["recall@10"]) == (len(hits), pytest.approx(np.mean(hits)))
        assert found["recall@10 margin"] == pytest.approx(1.96 * np.std(hits, ddof=1) / len(hits) ** 0.5)
    hundred = lists_of(folder / "run", LOG, top_k=100)
    found = np.mean([item in hundred[user] for user, (item,) in wanted.items()])
    assert figures["candidates"]["best 100"]["recall"] == pytest.approx(found)
    assert figures["by_history"]["6 to 20"]["users"] == 500


def test_the_run_the_bundle_the_publication_and_the_server_agree(job):
    folder, metrics = job
    lists = lists_of(folder / "run", LOG)
    assert lists_of(folder / "bundle", LOG) == lists == lists_of(folder / "live", LOG)
    assert metrics["publish"]["published"] == 1 and audit(RunFolder(folder / "run"))["ok"]
    with serving(folder / "live") as (client, _):
        for user in list(HISTORIES)[:20]:
            assert client.post("/recommend", json={"history": HISTORIES[user]}).json()["items"] == lists[user]


def test_an_item_has_one_score_under_any_rule(job):
    model = Recommender.load(job[0] / "bundle")
    random = np.random.default_rng(0)
    for history in list(HISTORIES.values())[:8]:
        scores = dict(zip(*model.recommend(history, 10**9), strict=True))
        allowed = random.choice(list(scores), 30, replace=False).tolist()
        for rules in ({}, {"keep_seen": False}, {"allowed": allowed}):
            items, found = model.recommend(history, 7, **rules)
            assert found == pytest.approx([scores[item] for item in items], abs=1e-4)
        assert len(scores) == 300 and items == sorted(allowed, key=lambda item: -scores[item])[:7]


def test_it_has_vectors_and_nearest_items(job, tmp_path):
    files = {name: tmp_path / f"{name}.parquet" for name in ("user_vectors", "item_vectors", "nearest_items")}
    recommend(job[0] / "bundle", LOG, **files)
    users, items, nearest = (pq.read_table(path) for path in files.values())
    assert np.shape(users["vector"].to_pylist()) == (500, 8) and np.shape(items["vector"].to_pylist()) == (300, 8)
    assert all(len(row["items"]) == 10 and row["what"] not in row["items"] for row in nearest.to_pylist())


def test_the_terminal_and_the_report_show_its_parts(job):
    folder, metrics = job
    page = write_report(folder / "run").read_text()
    figure = f"{metrics['pipeline']['valid']['recommenders']['transitions']['ndcg@10']:.4f}"
    assert figure in page.split("<td>transitions</td>")[1][:700] and figure in as_text(metrics["pipeline"], "valid")
    example = json.loads((folder / "run" / "scores" / "examples.json").read_text())[0]
    assert example["list"][0].replace("<b>", "&lt;b&gt;") in page and "<b>kind" not in page


def test_it_is_not_measured_on_events_that_it_has_trained_on(job, caplog):
    some = NEXT[:120]
    for model in ("run", "bundle"):
        assert evaluate(job[0] / model, pa.concat_tables([LOG, some]))["rows"] == 120
    assert "flatter" not in caplog.text
    evaluate(job[0] / "bundle", LOG)
    assert "these figures flatter it" in caplog.text


def test_it_resumes_after_a_kill_at_any_stage(job, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    for owner, stage in [(ranker_training, "write_bundle"), (FinalPass, "run")]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, stage, killed)
            train(mixed_config(), events=LOG, items=ITEMS, out=tmp_path)
    monkeypatch.setattr(pipeline_trainer, "chosen_blend", killed)  # what is done is not done again
    assert train(mixed_config(), events=LOG, items=ITEMS, out=tmp_path)["valid"] == job[1]["valid"]
    assert recommend(tmp_path, LOG).equals(recommend(job[0] / "run", LOG))


def test_a_warm_start_on_a_small_log_keeps_what_its_parent_knew_and_a_broken_one_is_held_back(job, tmp_path):
    folder, metrics = job
    today = mixed_log(60, seed=1)[0]
    train(
        None,
        {"train.warm_start": str(folder / "run"), "train.epochs": 1},
        events=today,
        items=ITEMS,
        out=tmp_path / "w",
    )
    warm = evaluate(tmp_path / "w", pa.concat_tables([LOG, NEXT]))
    assert warm["ndcg@10"] > 0.9 * metrics["test"]["ndcg@10"]
    today = mixed_log(seed=2)[0]
    shuffled = today.set_column(1, "what", today["what"].take(np.random.default_rng(0).permutation(len(today))))
    keys = {"publish.to": str(folder / "live"), "events.exclude_seen": False}
    assert train(mixed_config(), keys, events=shuffled, out=tmp_path / "broken")["publish"]["final_held_back"]


@pytest.mark.parametrize("times", ["clock", "order", "none"])
def test_noise_with_duplicates_and_tied_times_stays_at_chance(times, tmp_path):
    random = np.random.default_rng(0)
    user = np.repeat(np.arange(400), 8)
    visit = random.integers(0, 4, len(user))
    time = START + user * 600 + visit * DAY if times == "clock" else visit
    log = pa.table([user, random.integers(0, 100, len(user)), time], list(ROLES.values()))
    log = pa.concat_tables([log, log[::2]])
    keys = {"events.exclude_seen": False} | (UNTIMED if times == "none" else {})
    figures = train(mixed_config(), keys, events=log, out=tmp_path)["pipeline"]["valid"]["recommenders"]["pipeline"]
    assert figures["recall@10"] < 10 / 100 + 2 * figures["recall@10 margin"] < 0.2


def test_a_best_seller_of_the_last_hours_is_recommended_and_does_not_flatter_the_figures(tmp_path):
    random = np.random.default_rng(0)
    user = random.integers(0, 400, 5000)
    item = user % 20 * 10 + random.integers(0, 10, 5000)
    item[-300::2] = 999
    log = pa.table([user, item, START + 200 * np.arange(5000)], list(ROLES.values()))
    metrics = train(mixed_config(), events=log, out=tmp_path)
    assert Recommender.load(tmp_path).recommend([], 1)[0] == [999]
    assert np.mean([999 in items for items in lists_of(tmp_path, log).values()]) > 0.3
    assert metrics["valid"]["recall@10"] < 0.9  # 15% of the held-out events are of the item that it could not know


@pytest.mark.parametrize("timed", [True, False])
def test_views_and_carts_are_history_and_purchases_are_predicted(timed, tmp_path):
    """Of the twenty items that a user views, the three that go into the cart are bought."""
    random = np.random.default_rng(0)
    rows = []
    for user in range(400):
        items = random.choice(500, 20, replace=False).tolist()
        kinds = [("View", items), ("cart", items[:3]), ("buy", items[:3])]
        events = [(item, kind) for kind, chosen in kinds for item in chosen]
        rows += [(user, item, time, kind) for time, (item, kind) in enumerate(events)]
    log = log_of(rows, "how")
    metrics = train(mixed_config(), {} if timed else UNTIMED, events=log, type="how", target="BUY", out=tmp_path)
    assert metrics["valid"]["rows"] == 400 and metrics["valid"]["ndcg@10"] > 0.95
    _, items, _, kinds = map(list, zip(*rows[:25], strict=True))  # one user, before the last purchase
    model = Recommender.load(tmp_path)
    found = model.recommend(items, 30, types=kinds)[0]
    assert found == lists_of(tmp_path, log[:25], top_k=30)[0]
    assert found[0] == items[2] and not set(found) & set(items[:2])
    for wrong, message in [({"types": ["buy"]}, "one value for each"), ({"weights": [1] * 25}, "without --weight")]:
        with pytest.raises(UserError, match=message):
            model.recommend(items, **wrong)


def test_weights_say_which_of_a_history_s_items_count(tmp_path):
    """Each user has tried two genres, and likes one. A weight of 0 or less is no target."""
    random = np.random.default_rng(0)
    rows = []
    for user in range(300):
        liked, disliked = random.choice(10, 2, replace=False).tolist()
        for genre, rating in ((liked, 5), (disliked, 1)):
            rows += [(user, 20 * genre + int(item), 0, rating) for item in random.choice(20, 5, replace=False)]
        rows.append((user, 1000 + user, 0, -1))
    log = log_of(rows, "stars")
    metrics = train({"model": {"name": "item_knn"}}, events=log, user="who", item="what", weight="stars", out=tmp_path)
    model = Recommender.load(tmp_path)
    for weights, genre in (([5, 5, 1, None], 0), ([1, 1, 5, 5], 1)):
        assert sum(item // 20 == genre for item in model.recommend([0, 1, 20, 21], weights=weights)[0]) >= 8
    assert metrics["valid"]["rows"] == 300


@pytest.mark.parametrize(
    ("event", "words", "repeats"),
    [
        (lambda u, n: ((u + n) % 50, n), ["each user counts anew", "Repeats: 0.0%"], False),
        (lambda u, n: (u + n % 2, u + n // 2), ["all users share", "Baskets: 2.0", "Repeats: 100.0%"], True),
        (lambda u, n: ((u + n) % 50, START + u + n // 3 * DAY + 60 * n), ["clock", "hour: 3.0", " 0% of"], False),
        (lambda u, n: (u + n % 3, 7), ["Order: none", "one item of each user at random"], False),
    ],
    ids=["reviews", "baskets", "sessions", "sets"],
)
def test_the_kind_of_log_is_told_and_sets_the_rule_for_repeats(event, words, repeats, tmp_path, caplog):
    log = log_of([(user, *event(user, n)) for user in range(40) for n in range(6)])
    with caplog.at_level("INFO", "jagline"):
        train({"model": {"name": "item_knn"}}, events=log, out=tmp_path, **ROLES)
    assert [word for word in words if word not in caplog.text] == []
    assert load_config(tmp_path / "config.yaml").events.exclude_seen is not repeats
    had = set(log.filter(pc.field("who") == 5)["what"].to_pylist())
    assert bool(had & set(lists_of(tmp_path, log, top_k=100)[5])) is repeats


def test_hstu_s_bias_goes_by_the_doublings_of_the_time_between_two_events():
    head = HSTU(RetrievalShapes(8, 5, 0, 0, timed=True), ModelConfig(blocks=1, attention_heads=1))
    seconds = torch.tensor([100.0, 3, 0, torch.nan, torch.nan])
    lengths, rows, positions = map(torch.tensor, ([3, 2], [0, 0, 0, 1, 1], [0, 1, 2, 0, 1]))
    events = Events(torch.randn(5, 1, 8), seconds[:, None], 0 * rows, lengths, rows, positions, lengths.numpy())
    queries = head.read(events, None) @ torch.randn(8)
    for event, buckets in {1: [1, 7], 2: [1, 3, 7], 4: [0]}.items():  # 0 s is bucket 1, 3 s is 3, and 97 or 100 s is 7
        (gradient,) = torch.autograd.grad(queries[event], head.blocks[0].time_bias, retain_graph=True)
        assert gradient.nonzero()[:, 0].tolist() == buckets


def test_hstu_reads_the_time_between_events(tmp_path):
    """After a short pause the next item is the last plus one, and after a long one plus seven."""
    random = np.random.default_rng(0)
    rows = []
    for user in range(500):
        item = int(random.integers(20))
        time = START
        for is_long in random.random(5) < 0.5:
            time += DAY if is_long else 5
            rows.append((user, item, time))
            item = (item + (7 if is_long else 1)) % 20
    keys = {"data.split": "last", "events.exclude_seen": False, "train.epochs": 12, "train.batch_size": 64}
    job = config(model={"name": "hstu", "dropout": 0}, embedding={"dim": 32})
    assert train(job, keys, events=log_of(rows), out=tmp_path)["valid"]["mrr@10"] > 0.9  # 0.75 without the times
    model = Recommender.load(tmp_path)
    assert model.recommend([3, 4], 1, times=[START, START + 5])[0] == [5]
    dates = [datetime.fromtimestamp(time, UTC).isoformat() for time in (START + DAY, START)]
    assert model.recommend([4, 3], 1, times=dates)[0] == [11]
    assert set(model.recommend([3, 4], 2)[0]) == {5, 11}
