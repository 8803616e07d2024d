"""Items without events: in the item table, and posted to a loaded model. Also the reasons for a list."""

import numpy as np
import pyarrow as pa
import pytest

from jagline.trainer import Recommender, export, recommend, train
from jagline.trainer.retrieval.content import space
from jagline.trainer.retrieval.content.source import ContentSource, Context
from jagline.trainer.retrieval.lists import Allowed, EventLists

from support.retrieval import ROLES, config, histories
from support.sentences import write_encoder
from support.serving import serving

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
TOPICS, KNOWN, LISTED = 20, 300, 360  # item n is of topic n % TOPICS, and those from KNOWN on have no early event
WORDS = ["".join(RANDOM.choice(list("bcdfgklmnaeiou"), 7)) for _ in range(2 * TOPICS + 40)]


def item(number):
    title = " ".join(
        [
            RANDOM.choice(WORDS[2 * TOPICS :]),
            *WORDS[number % TOPICS : 2 * TOPICS : TOPICS],
            ["kettle", "tent"][number % 2],
        ]
    )
    return {"what": f"i{number}", "title": title, "colour": f"c{RANDOM.integers(4)}", "price": RANDOM.random()}


def topic_of(name):
    return int(name[1:]) % TOPICS


ITEMS = [item(number) for number in range(LISTED)]
POSTED = [item(number) for number in range(LISTED, LISTED + 2 * TOPICS)]
LOG = pa.Table.from_pylist(
    [
        {"who": f"u{user}", "what": f"i{place * TOPICS + user % TOPICS}", "when": time}
        for user in range(700)
        for time, place in enumerate(RANDOM.choice(KNOWN // TOPICS, 6, replace=False))
    ]
)
TEST = pa.Table.from_pylist([{"who": f"u{user}", "what": f"i{KNOWN + user % 60}", "when": 9} for user in range(120)])
HISTORIES = dict(list(histories(LOG).items())[:40])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new_items")
    items = pa.Table.from_pylist(ITEMS)
    settings = config(train={"epochs": 1, "batch_size": 128}, events={"sources": ["item_knn"]})
    settings["features"] = {"title": {"encoder": write_encoder(folder / "encoder")}}
    metrics = train(settings, events=LOG, items=items, test=TEST, out=folder / "run")
    among_new = metrics["pipeline"]["test"]["new_items"]["new items, among the new"]
    assert among_new["users"] == len(TEST) and among_new["recall@10"] > 0.95  # chance is a sixth
    export(folder / "run", folder / "pipeline")
    train({"events": ROLES, "model": {"name": "item_knn"}}, events=LOG, items=items, out=folder / "counted-run")
    export(folder / "counted-run", folder / "counted")
    return folder


def test_items_that_never_sold_come_by_their_content_and_crowd_out_none_that_did(folder):
    new = [row["what"] for row in ITEMS[KNOWN:]]
    for row in recommend(folder / "pipeline", LOG[:600], 3, allowed=new, reasons=True).to_pylist():
        assert set(map(topic_of, row["items"])) == {topic_of(row["who"])}
        assert {(why["source"], topic_of(why["item"])) for why in row["reasons"]} == {("content", topic_of(row["who"]))}
    assert not set(recommend(folder / "pipeline", LOG[:600], 5)["items"].combine_chunks().values.to_pylist()) & set(new)


@pytest.mark.parametrize("name", ["pipeline", "counted"])
def test_a_posted_item_is_placed_at_once_as_the_command_places_it(folder, name, tmp_path):
    posted = [row["what"] for row in POSTED]
    log = pa.concat_tables([LOG[:120], pa.Table.from_pylist([{"who": "u1", "what": "i361", "when": 3}])])
    expected = recommend(folder / name, log, 25, items=POSTED, reasons=True).to_pylist()
    with serving(folder / name, state=tmp_path / "s.db", events=log) as (client, _):

        def ask(path="/recommend", **body):
            return client.post(path, json=body).json()

        ask("/items", rows=POSTED[:7])
        assert ask(user_id="u3", allowed=posted, top_k=1)["items"] == ["i363"]
        ask("/items", rows=POSTED[7:])
        for row in expected:
            answer = ask(user_id=row["who"], top_k=25, reasons=True)
            assert answer["items"] == row["items"] and answer["reasons"] == row["reasons"]
            assert answer["scores"] == pytest.approx(row["scores"], abs=1e-3) == sorted(answer["scores"], reverse=True)
            assert topic_of(row["who"]) in {topic_of(item) for item in row["items"] if item in posted}
        assert "i361" not in ask(user_id="u1", allowed=posted, top_k=40)["items"]
        assert set(map(topic_of, ask("/similar", item="i362", top_k=5)["items"])) == {2}
        assert set(map(topic_of, ask(history=["i362"], top_k=5)["items"])) == {2}
        assert "i362" in ask("/similar", item="i2", top_k=25)["items"]
        assert not set(ask(history=[])["items"]) & set(posted)
        ask("/items", rows=[{"what": "i365", "title": POSTED[3]["title"]}, {"what": "i363", "title": None}])
        assert set(ask(user_id="u3", allowed=posted, top_k=2)["items"]) == {"i365", "i383"}


def test_a_model_without_an_item_table_lists_a_posted_item_last(tmp_path):
    train({"events": ROLES, "model": {"name": "item_knn"}}, events=LOG[:60], out=tmp_path / "run")
    model = Recommender.load(tmp_path / "run")
    model.update_items([{"what": "new", "sale": True}])
    assert model.recommend(["i0"], 999)[0][-1] == "new" == model.recommend([], where={"sale": True})[0][0]
    assert model.recommend(["new"], 3, reasons=True)[0] == model.recommend([], 3)[0]


def test_likeness_is_that_of_a_naive_loop_whether_or_not_an_item_s_vector_is_held(folder, monkeypatch):
    model = Recommender.load(folder / "counted")
    encoder = model.encoder
    monkeypatch.setattr(space, "_HELD_ITEMS", 100)
    content = space.ContentSpace(encoder, len(encoder.catalogue), model.pipeline.source)
    assert content.weights[0] == 1 and content.weights[1:].max() < 0.2  # colour and price are drawn at random
    source = ContentSource(content, np.arange(50, LISTED))
    ages = np.array([2, 1, 0, 0], np.float32)
    events = EventLists(np.array([0, 3, 4]), np.array([3, 250, 77, 9]), ages, np.ones(4), np.ones((4, 1), bool))
    candidates = source.best(Context.of(events), 6, Allowed(None, events)).items
    found = source.likeness(Context.of(events), candidates)
    for number, view in enumerate(content.views):
        vectors = view(encoder.catalogue.table[view.column].combine_chunks())
        vectors = vectors if isinstance(vectors, np.ndarray) else vectors[:, np.unique(vectors.indices)].toarray()
        squares = np.maximum(vectors @ vectors.T, 0) ** 2
        assert np.diag(squares) == pytest.approx(1, abs=1e-5)
        weights = 1 / (1 + ages[:3])
        assert found[0, :, number, 0] ** 2 == pytest.approx(
            weights @ squares[[3, 250, 77]][:, candidates[0]] / weights.sum(), abs=1e-5
        )
        np.fill_diagonal(squares, 0)
        assert found[1, :, number, 3] ** 2 == pytest.approx(squares[:100, candidates[1]].mean(0), abs=1e-5)
    assert len(content.views) == 3 and not events.holds(np.arange(2)[:, None], candidates).any()


def test_a_reason_names_the_past_item_without_which_the_score_falls_most(folder):
    model = Recommender.load(folder / "counted")
    history = ["i0", "i1", "i2"]
    items, _, reasons = model.recommend(history, 60, reasons=True)
    for found, why in zip(items, reasons, strict=True):
        related = topic_of(found) < 3 and int(found[1:]) < KNOWN
        assert why == (
            {"source": "item_knn", "item": f"i{topic_of(found)}"} if related else {"source": "popularity", "item": None}
        )
    items, _, reasons = Recommender.load(folder / "pipeline").recommend(history, 10, reasons=True)
    named = [
        (topic_of(found), why["item"]) for found, why in zip(items, reasons, strict=True) if why["source"] == "item_knn"
    ]
    assert named and all(past == f"i{topic}" for topic, past in named)
