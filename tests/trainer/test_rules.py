"""`where`, `exclude` and `max_per` against a naive filter over all items, while the items change."""

import datetime
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

from jagline.configs import UserError
from jagline.trainer import Recommender, export, recommend, train
from jagline.trainer.retrieval import attributes, item_index
from jagline.trainer.retrieval.lists import Allowed

from support import jagline
from support.retrieval import ITEMS, ROLES, config, event_log, histories
from support.shop import breaks, item_rows, random_cell, random_rules

LOG = event_log()
HISTORIES = histories(LOG)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    pq.write_table(LOG, folder / "log.parquet")
    items = pa.Table.from_pylist(item_rows())
    items = items.set_column(items.column_names.index("price"), "price", items["price"].cast(pa.float32()))
    counted = {"events": ROLES, "model": {"name": "item_knn"}}
    for name, settings in (("counted", counted), ("neural", config(train={"max_steps": 8}))):
        train(settings, events=LOG, items=items, out=folder / f"{name}-run")
        export(folder / f"{name}-run", folder / name)
    return folder


def naive(ranked, items, rules, k):
    chosen = []
    for item in ranked:
        if len(chosen) < k and not breaks([*chosen, item], items, rules):
            chosen.append(item)
    return chosen


@pytest.mark.parametrize("name", ["counted", "neural"])
def test_rules_give_what_a_naive_filter_keeps_of_the_whole_ranking(folder, name, monkeypatch):
    monkeypatch.setattr(attributes, "_MOST_PENDING", 5)
    model = Recommender.load(folder / name)
    items = {row["what"]: row for row in item_rows()}
    random = np.random.default_rng(0)
    lengths = Counter()
    for history in [[], *list(HISTORIES.values())[:119]]:
        changes = [{"what": f"i{random.integers(ITEMS)}", **random_cell(random)} for _ in range(random.integers(3))]
        model.update_items(changes)
        for change in changes:
            items[change["what"]] |= change
        rules = random_rules(random)
        k = int(random.integers(1, 7))
        found, scores = model.recommend(history, k, **rules)
        assert found == naive(model.recommend(history, ITEMS)[0], items, rules, k), rules
        assert scores == sorted(scores, reverse=True)
        lengths[len(found) == k] += 1
        if history:
            expected = naive(model.similar(history[0], ITEMS)[0], items, rules, k)
            assert model.similar(history[0], k, **rules)[0] == expected and history[0] not in expected
    assert lengths[True] > 50 and lengths[False] > 5


def test_an_index_keeps_to_a_broad_rule_and_to_the_rows_that_it_may_search(monkeypatch):
    monkeypatch.setattr(item_index, "EXACT_ITEMS", 0)
    monkeypatch.setattr(item_index, "_EXACT_ALLOWED", 0)
    random = np.random.default_rng(0)
    vectors = torch.from_numpy(random.normal(size=(6000, 8)).astype(np.float32))
    index = item_index.ItemIndex(vectors)
    index.searched = 5000
    for rows in (np.flatnonzero(random.random(5000) < 0.5), None):
        found = index.top(vectors[:20], 10, Allowed(rows, None, exact=False)).items
        rows = np.arange(5000) if rows is None else rows
        assert (found == rows[(vectors[:20] @ vectors[rows].T).topk(10).indices]).mean() > 0.95
        assert np.isin(found, rows).all()


def test_the_command_follows_the_same_rules_and_takes_today_s_stock(folder, tmp_path):
    stock = [{"what": f"i{item}", "in_stock": item % 3 > 0} for item in range(ITEMS)]
    pyarrow.csv.write_csv(pa.Table.from_pylist(stock), tmp_path / "stock.csv")
    (tmp_path / "gone.txt").write_text("i1\ni2\n")
    where = {"in_stock": True, "price": {"max": 70.1}}
    options = ["--where", json.dumps(where), "--max-per", "category=1", "--exclude", tmp_path / "gone.txt"]
    options += ["--items", tmp_path / "stock.csv", "--top-k", 3, "--nearest-items", tmp_path / "near.parquet"]
    jagline("recommend", folder / "counted", "--events", folder / "log.parquet", *options, "--out", tmp_path / "top")
    model = Recommender.load(folder / "counted")
    model.update_items(stock)
    rules = {"where": where, "max_per": {"category": 1}, "exclude": ["i1", "i2"]}
    lists = pq.read_table(tmp_path / "top").to_pylist()
    assert len(lists) == len(HISTORIES)
    for row in lists:
        assert row["items"] == model.recommend(HISTORIES[row["who"]], 3, **rules)[0] != []
    for row in pq.read_table(tmp_path / "near.parquet").to_pylist():
        assert row["items"] == model.similar(row["what"], 3, **rules)[0]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"where": {"prize": 1}}, "'prize', which is no column of the items. Did you mean 'price'"),
        ({"max_per": {"brand": 1}}, "`max_per` names 'brand'"),
        ({"max_per": {"category": 0}}, "from 1 up"),
        ({"where": {"price": {"below": 3}}}, "unknown key 'below'"),
        ({"where": {"price": {"max": "cheap"}}}, "'price': 'cheap' is not a number"),
        ({"where": {"price": [[1]]}}, "not a single number"),
        ({"where": {"category": {"min": 3}}}, "holds text"),
        ({"where": {"category": True}}, "not true or false"),
        ({"where": {"in_stock": 2}}, "neither true nor false"),
        ({"where": ["price"]}, "map columns"),
    ],
)
def test_a_wrong_rule_is_refused_by_name(folder, rules, message):
    with pytest.raises(UserError, match=message):
        recommend(folder / "counted", LOG, **rules)


def test_an_update_is_whole_or_refused_and_may_add_a_column(folder):
    model = Recommender.load(folder / "counted")

    def meeting(**where):
        return sorted(model.recommend([], ITEMS, where=where)[0])

    for rows, message in [
        ([{"what": "i1", "stars": 500}, {"what": "i2", "price": "dear"}], "'price', row 1"),
        ([{"what": "i1", "stars": 500, "category": True}], "'category', row 0: the column holds text"),
        ([{"what": "i1", "stars": 500}, {"stars": 1}], "row 1: the row names no item"),
        ([{"what": "i1", "stars": 500, "instock": True}], "Did you mean 'in_stock'"),
    ]:
        with pytest.raises(UserError, match=message):
            model.update_items(rows)
    assert meeting(stars=500) == []
    model.update_items([{"WHAT": "i1", "Stars": "4.5", "sale": None}, {"what": "i2", "since": "2031-05-01T00:00:00Z"}])
    assert meeting(stars={"min": 4.2, "max": 4.7}) == ["i1"] and meeting(sale=True) == []
    assert meeting(since={"min": datetime.date(2031, 1, 1)}) == ["i2"] == meeting(since={"min": 1_930_000_000})
    model.update_items([{"what": "i3", "sale": True}])
    assert meeting(sale=True) == ["i3"] and len(meeting(sale={"not": True})) == ITEMS - 1
