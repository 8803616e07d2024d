"""The server's state, in SQLite and in a real Valkey."""

import datetime
import itertools
import json
import os
import shutil
import sqlite3
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.configs import UserError
from jagline.trainer import dump, export, recommend, train
from jagline.trainer.bundles.follower import entries
from jagline.trainer.serving.http.access import Access
from jagline.trainer.serving.http.limits import Refusal
from jagline.trainer.serving.state.opening import open_store

from support import FIXTURES, TESTS, free_port, jagline_command
from support.forking import Forked
from support.retrieval import ITEMS, ROLES, config, event_log
from support.serving import client_for, serving, wait_until
from support.shop import breaks, item_rows
from support.valkey import Valkey

START = 1_700_000_000
TABLE = {row["what"]: row for row in item_rows()}


def timed_log():
    """With timestamps, baskets, events that were logged twice, and a feature of the users."""
    log = event_log(40)
    times = pa.array((START + log["when"].to_numpy() // 150) * 10**6, pa.timestamp("us"))
    log = log.set_column(2, "when", times)
    return pa.concat_tables([log, log.slice(0, 30)])


LOG = timed_log()


def event(user, item, second):
    return {"who": user, "what": item, "when": START + second}


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def rows_of(table):
    return sorted(tuple(map(str, row.values())) for row in table.to_pylist())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    pq.write_table(LOG, folder / "log.parquet")
    items = pa.Table.from_pylist(item_rows())
    towers = config(model={"name": "two_tower"}, train={"max_steps": 3}, data={"valid_ratio": 0})
    train(towers, events=LOG, items=items, out=folder / "run")
    export(folder / "run", folder / "towers")
    for name, log in (("first", LOG), ("second", LOG.slice(100))):
        keys = ["model.name=item_knn", "data.valid_ratio=0", "events.user_features=[]", f"publish.to={folder / name}"]
        train(None, keys, events=log, items=items, out=folder / f"{name}-run", **ROLES)
    return folder


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    valkey = Valkey(tmp_path_factory.mktemp("valkey"))
    yield valkey
    valkey.kill()


@pytest.fixture(params=["sqlite", "valkey"])
def state(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "state.db")
    valkey = request.getfixturevalue("valkey")
    valkey.client.flushall()
    return valkey.url


@pytest.mark.slow
def test_a_user_s_list_is_the_batch_command_s_however_the_events_came(folder, state, tmp_path):
    rules = {"where": {"in_stock": True}, "max_per": {"category": 2}}
    expected = recommend(folder / "towers", LOG, 5, **rules).to_pylist()
    loaded = LOG.filter(np.arange(len(LOG)) % 4 == 1).group_by(LOG.column_names).aggregate([])
    posted = [row | {"when": row["when"].isoformat()} for row in LOG.to_pylist()]
    with serving(folder / "towers", state=state, events=loaded) as (client, _):
        counts = post(client, "/events", rows=posted)
        assert counts == {"added": len(LOG) - len(loaded), "repeated": len(loaded), "guests": 0}
        assert post(client, "/events", rows=posted[::-1])["added"] == 0
    with serving(folder / "towers", state=state, events=folder / "log.parquet") as (client, _):
        for row in expected:
            answer = post(client, "/recommend", user_id=row["who"], top_k=5, **rules)
            assert answer["items"] == row["items"] and answer["scores"] == pytest.approx(row["scores"], abs=1e-4)
        assert post(client, "/recommend", user_id="nobody", **rules) == post(client, "/recommend", history=[], **rules)
        assert dump(folder / "towers", tmp_path / "all.parquet", state=state) == {"events": len(LOG)}
    written = pq.read_table(tmp_path / "all.parquet")
    assert rows_of(written) == rows_of(LOG) and written["when"].type == LOG["when"].type
    # This model reads no user feature, so the same log gives other records.
    with serving(folder / "first", state=state, events=folder / "log.parquet"):
        assert dump(folder / "first", tmp_path / "all.parquet", state=state) == {"events": len(LOG)}


def test_a_time_is_one_time_in_any_spelling_and_only_the_newest_stay(folder, state, tmp_path):
    spellings = [START, START * 1000, float(START), str(START), "2023-11-14T22:13:20", "2023-11-14T23:13:20+01:00"]
    with serving(folder / "first", state=state, history=3) as (client, _):
        for number, (user, time) in enumerate(zip(itertools.cycle([7, "7", 7.0]), spellings)):
            assert post(client, "/events", rows=[{"who": user, "what": "i1", "when": time}])["added"] == (number == 0)
        for item, second in (("i5", 50), ("i9", 90), ("i2", 20.5), ("i0", -10)):
            post(client, "/events", rows=[event(7, item, second), event(None, item, second)])
        assert post(client, "/recommend", user_id="7") == post(client, "/recommend", history=["i2", "i5", "i9"])
    dump(folder / "first", tmp_path / "log.parquet", state=state)
    written = pq.read_table(tmp_path / "log.parquet")
    assert written["who"].to_pylist() == [7] * 3 and written["what"].to_pylist() == ["i2", "i5", "i9"]


def test_types_and_weights_are_kept_in_a_log_without_times(state, tmp_path):
    random = np.random.default_rng(0)
    kinds = {"did": random.choice(["view", "buy"], len(LOG)), "stars": random.choice([0.1, 3, 5, np.nan], len(LOG))}
    log = pa.table(
        {"who": LOG["who"], "what": LOG["what"]} | {k: pa.array(v, from_pandas=True) for k, v in kinds.items()}
    )
    roles = {"user": "who", "item": "what", "type": "did", "target": "buy", "weight": "stars"}
    train({"events": roles}, ["model.name=item_knn", "data.valid_ratio=0"], events=log, out=tmp_path / "run")
    with serving(tmp_path / "run", state=state, events=log[:150]) as (client, _):
        assert post(client, "/events", rows=log.to_pylist())["repeated"] == 150
        for row in recommend(tmp_path / "run", log).to_pylist():
            assert post(client, "/recommend", user_id=row["who"])["items"] == row["items"]
        events = log.filter(np.equal(log["who"], row["who"])).to_pydict()
        given = {"history": events["what"], "types": events["did"], "weights": events["stars"]}
        assert post(client, "/recommend", **given)["items"] == row["items"]
        assert client.post("/events", json={"rows": [{"who": 1, "what": "i1"}]}).json()["column"] == "did"
    dump(tmp_path / "run", tmp_path / "log.parquet", state=state)
    assert rows_of(pq.read_table(tmp_path / "log.parquet")) == rows_of(log)


def test_a_released_model_s_baskets_keep_their_order(tmp_path):
    model = FIXTURES / "retrieval_format_1" / "bundle"
    log = event_log(8)
    log = log.set_column(2, "when", pa.array(log["when"].to_numpy() // 400))
    with serving(model, state=tmp_path / "s.db", events=log) as (client, _):
        for row in recommend(model, log).to_pylist():
            assert post(client, "/recommend", user_id=row["who"])["scores"] == pytest.approx(row["scores"], abs=1e-4)


def test_a_bad_request_stores_nothing(folder, tmp_path):
    good = event("u", "i1", 0)
    with serving(folder / "first", state=tmp_path / "s.db", rows=20) as (client, _):
        for path, body, status, message in [
            ("/events", {"rows": [good, good | {"when": None}]}, 422, "'when', row 1: the event has no time"),
            ("/events", {"rows": [good, good | {"when": "soon"}]}, 422, "row 1: 'soon' is not a time"),
            ("/events", {"rows": [good, good | {"when": 5}]}, 422, "row 1: 5 is not a time"),
            ("/events", {"rows": [good, good | {"what": None}]}, 422, "'what', row 1"),
            ("/events", {"rows": [good, good | {"who": [1]}]}, 422, "'who', row 1"),
            ("/events", {"rows": [good, good | {"who": "x" * 2000}]}, 422, "limit is 1,024"),
            ("/events", {"rows": [good, {"what": "i1", "when": START}]}, 422, "names no user"),
            ("/events", {"rows": [{"user": "u", "what": "i1", "when": START}]}, 422, "'who': no row has it"),
            ("/events", {"rows": [good, 3]}, 422, "Row 1"),
            ("/events", {"rows": [good] * 21}, 413, "--max-rows"),
            ("/items", {"rows": [{"what": "n", "price": 1}, {"what": "i1", "price": "x"}]}, 422, "'price', row 1"),
            ("/recommend", {}, 422, '"user_id" or "history"'),
            ("/recommend", {"user_id": "u", "history": []}, 422, '"user_id" or "history"'),
            ("/recommend", {"user_id": True}, 422, '"user_id" must be'),
            ("/recommend", {"user_id": "u", "where": {"colour": "red"}}, 422, "'colour'"),
            ("/recommend", {"user_id": "u", "where": {"stars": [1] * 21}}, 413, "--max-rows"),
            ("/similar", {"item": "n"}, 404, "no item 'n'"),
        ]:
            response = client.post(path, json=body)
            assert (response.status_code, message in response.json()["error"]) == (status, True), response.text
        assert post(client, "/events", rows=[good])["added"] == 1
        paths = client.get("/openapi.json").json()["paths"]
        assert {"/events", "/items", "/similar", "/users/{user_id}"} < set(paths) and "/rank" not in paths


def test_an_erased_user_is_gone_and_no_log_brings_that_user_back(folder, state, tmp_path):
    name = "ann/é@example.org"
    more = pa.Table.from_pylist([LOG.to_pylist()[0] | {"who": name}], LOG.schema)
    with serving(folder / "first", state=state, events=more) as (client, _):
        assert post(client, "/recommend", user_id=name) != post(client, "/recommend", history=[])
        assert client.delete(f"/users/{name}").json() == {"erased": 1}
        assert post(client, "/recommend", user_id=name) == post(client, "/recommend", history=[])
        assert "example" not in client.get("/metrics").text
        assert not any(name.encode() in path.read_bytes() for path in tmp_path.iterdir())
    with serving(folder / "first", state=state, events=pa.concat_tables([LOG, more])) as (client, _):
        assert dump(folder / "first", tmp_path / "log.csv", state=state) == {"events": len(LOG)}
        assert post(client, "/events", rows=[event(name, "i1", 0)])["added"] == 1


def test_changes_to_items_reach_other_servers_and_the_next_training(folder, state, tmp_path):
    changes = [{"what": "i1", "price": 500, "since": "2030-01-01"}, {"what": "new", "category": "a", "sale": True}]
    with serving(folder / "first", state=state) as (one, _), serving(folder / "second", state=state) as (other, _):
        post(one, "/items", rows=changes)
        assert post(other, "/recommend", history=[], where={"price": {"min": 400}})["items"] == ["i1"]
        post(other, "/items", rows=[{"what": "i1", "price": 600}, {"what": "i2", "price": 450}, {"what": "bare"}])
        assert post(one, "/recommend", history=[], where={"price": {"min": 400, "max": 500}})["items"] == ["i2"]
        similar = post(one, "/similar", item="i3", top_k=4, where={"in_stock": True})["items"]
        assert len(similar) == 4 and not breaks(similar, TABLE, {"where": {"in_stock": True}, "exclude": ["i3"]})
    dump(folder / "first", items=tmp_path / "items.parquet", state=state)
    written = {row["what"]: row for row in pq.read_table(tmp_path / "items.parquet").to_pylist()}
    assert written["i1"] == TABLE["i1"] | {"price": 600, "since": datetime.datetime(2030, 1, 1), "sale": None}
    assert written["new"]["sale"] and len(written) == ITEMS + 2


def test_binary_ids_travel_in_hexadecimal(tmp_path):
    ids = [uuid.UUID(int=(number + 1) * 0xF1E2D3C4B5A6978812345678 % 2**128) for number in range(12)]
    rows = [{"who": ids[n % 4].bytes, "what": ids[n * n % 11].bytes, "when": n} for n in range(30)]
    log = pa.Table.from_pylist(rows)
    train(None, ["model.name=item_knn", "data.valid_ratio=0"], events=log, out=tmp_path / "run", **ROLES)
    export(tmp_path / "run", tmp_path / "bundle")
    with serving(tmp_path / "bundle", events=log) as (client, _):
        assert post(client, "/events", rows=[{"who": str(ids[0]), "what": ids[0].hex, "when": 0}])["added"] == 0
        for row in recommend(tmp_path / "bundle", log).to_pylist():
            answer = post(client, "/recommend", user_id=str(uuid.UUID(bytes=row["who"])))
            assert answer["items"] == [item.hex() for item in row["items"]]
    assert (tmp_path / "bundle.state.db").stat().st_mode & 0o077 == 0
    dump(tmp_path / "bundle", tmp_path / "log.parquet")
    assert rows_of(pq.read_table(tmp_path / "log.parquet")) == rows_of(log)


def test_writes_need_the_token_or_come_from_this_machine_and_no_web_page(folder, tmp_path):
    writes = [("POST", "/events"), ("POST", "/items"), ("DELETE", "/users/u1")]

    def statuses(client, **headers):
        return {client.request(*write, json={"rows": []}, headers=headers).status_code for write in writes}

    with serving(folder / "first", state=tmp_path / "s.db") as (client, server):
        assert statuses(client) == statuses(client, origin=server.url) == {200}
        assert statuses(client, origin="https://shop.example") == statuses(client, origin="null") == {403}
        assert statuses(client, origin="http://127.0.0.1:1") == statuses(client, host="shop.example") == {403}
        rebound = {"origin": "http://shop.example", "host": "shop.example"}
        assert client.post("/recommend", json={"user_id": 1}, headers=rebound).status_code == 403
        assert client.post("/recommend", json={"history": []}, headers=rebound).status_code == 200
    with serving(folder / "first", token="secret", state=tmp_path / "s.db") as (client, _):
        assert statuses(client) == {401}
        assert statuses(client, authorization="Bearer secret", **rebound) == {200}
    with pytest.raises(Refusal, match="Other machines"):
        Access(has_token=False, on_loopback=False).check_write({"host": "localhost"})


def test_a_state_that_is_not_ours_or_is_newer_stays_as_it_is(folder, valkey, tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    open_store(tmp_path / "newer.db", "").close()
    with closing(sqlite3.connect(tmp_path / "newer.db")) as database:
        database.execute("PRAGMA user_version = 99")
    (tmp_path / "text.db").write_text("what,price\n" * 100)
    for name, message in [("other", "another program's"), ("newer", "newer jagline"), ("text", "not a database")]:
        before = (tmp_path / f"{name}.db").read_bytes()
        with pytest.raises(UserError, match=message):
            open_store(tmp_path / f"{name}.db", "")
        assert (tmp_path / f"{name}.db").read_bytes() == before
    valkey.client.hset("jagline:settings", "format", 99)
    with pytest.raises(UserError, match="newer jagline"):
        open_store(valkey.url, "")
    with pytest.raises(UserError, match="Cannot use the state") as refusal:
        open_store(valkey.url.replace("s3cret", "wr0ng"), "")
    assert "wr0ng" not in str(refusal.value)
    with pytest.raises(UserError, match="no state in"):
        dump(folder / "first", tmp_path / "log.parquet")


def test_the_stored_format_opens(state, request, tmp_path):
    stored = FIXTURES / "state_format_1"
    model = FIXTURES / "source_format_1"
    if state.endswith(".db"):
        shutil.copy(stored / "state.db", state)
    else:
        client = request.getfixturevalue("valkey").client
        keys = json.loads((stored / "valkey.json").read_text())
        for key, members in keys["zset"].items():
            client.zadd(key, members)
        for key, fields in keys["hash"].items():
            client.hset(key, mapping=fields)
        for key, members in keys["set"].items():
            client.sadd(key, *members)
    with serving(model / "bundle", state=state, events=pq.read_table(model / "log.parquet")) as (client, _):
        for user, (items, _) in json.loads((model / "lists.json").read_text()).items():
            assert (post(client, "/recommend", user_id=user)["items"] == items) == (user != "u0")
        assert post(client, "/events", rows=[{"who": "late", "what": "i3", "when": 5}] * 3)["added"] == 1
        assert post(client, "/recommend", history=[], where={"sale": True})["items"] == ["i4"]


def test_the_server_outlasts_its_valkey(folder, valkey):
    valkey.client.flushall()
    with serving(folder / "first", state=valkey.url) as (client, _):
        post(client, "/events", rows=[event("u", "i1", 0)])
        valkey.kill()
        for path, body in (("/events", {"rows": [event("u", "i2", 1)]}), ("/recommend", {"user_id": "u"})):
            response = client.post(path, json=body)
            assert response.status_code == 503 and "s3cret" not in response.text
        expected = post(client, "/recommend", history=["i1", "i2"])
        valkey.start()
        post(client, "/events", rows=[event("u", "i2", 1)])
        assert post(client, "/recommend", user_id="u") == expected


class Shopper:
    """Posts events, takes its own items in and out of stock, and checks each list against all that was acknowledged."""

    def __init__(self, number, urls):
        self.number = number
        self.clients = [client_for(url) for url in urls]
        self.random = np.random.default_rng(number)
        self.stock = {item: TABLE[item]["in_stock"] for item in list(TABLE)[number::2]}
        self.events = []
        self.rounds = 0

    def ask(self, path, **body):
        answers = []

        def answered():
            try:
                answers.append(self.clients[self.random.integers(len(self.clients))].post(path, json=body))
            except httpx.TransportError:
                return False
            assert answers[-1].status_code == 200, answers[-1].text
            return True

        wait_until(answered)
        return answers[-1].json()

    def shop(self, done):
        while not done.is_set():
            user = f"{self.number}-{self.rounds // 3}"
            rows = [event(user, f"i{item}", self.rounds) for item in self.random.choice(ITEMS, 2, replace=False)]
            self.ask("/events", rows=rows)
            self.events += rows
            item = str(self.random.choice(list(self.stock)))
            self.stock[item] = not self.stock[item]
            self.ask("/items", rows=[{"what": item, "in_stock": self.stock[item]}])
            rules = {"where": {"price": {"max": 80}}, "max_per": {"category": 2}}
            asked = rules | {"where": rules["where"] | {"in_stock": True}}
            found = self.ask("/recommend", user_id=user, keep_seen=False, **asked)["items"]
            seen = [row["what"] for row in self.events if row["who"] == user]
            assert found and not breaks(found, TABLE, rules | {"exclude": seen})
            assert all(self.stock.get(item, True) for item in found)
            self.rounds += 1


@pytest.mark.slow
def test_no_event_is_lost_and_no_rule_broken_while_models_swap_and_servers_die(folder, state, tmp_path):
    live = shutil.copytree(folder / "first", tmp_path / "live")
    ports = [free_port() for _ in range(1 if state.endswith(".db") else 2)]
    urls = [f"http://127.0.0.1:{port}" for port in ports]

    def start(port):
        options = ["--port", port, "--state", state, "--events", folder / "log.parquet", "--poll-seconds", 0.01]
        command = list(map(str, jagline_command("serve", live, "--device", "cpu", *options)))
        return Forked(command, {**os.environ, "PYTHONPATH": str(TESTS)})

    def go_on(rounds=8):
        wanted = [shopper.rounds + rounds for shopper in shoppers]
        wait_until(lambda: any(job.done() for job in jobs) or all(np.less(wanted, [s.rounds for s in shoppers])))

    def swap(name, number):
        base = shutil.copytree(entries(folder / name)[-1].path, tmp_path / "coming")
        wanted = json.loads((base / "bundle.json").read_text())["id"]
        base.rename(live / f"{number:08d}-base")
        with client_for(urls[0]) as client:
            wait_until(lambda: client.get("/health").json()["model"] == wanted)

    servers = list(map(start, ports))
    done = threading.Event()
    shoppers = [Shopper(number, urls) for number in range(2)]
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(shopper.shop, done) for shopper in shoppers]
        try:
            for number, name in ((10, "second"), (11, "first")):
                Shopper(0, urls[:1]).ask("/recommend", history=[])
                go_on()
                swap(name, number)
                go_on()
                servers[0].kill()
                servers[0].wait(60)
                servers[0] = start(ports[0])
            go_on()
            done.set()
            for job in jobs:
                job.result()
        finally:
            done.set()
            for server in servers:
                server.kill()
    dump(live, tmp_path / "all.parquet", state=state)
    posted = pa.Table.from_pylist([row for shopper in shoppers for row in shopper.events])
    posted = posted.set_column(2, "when", posted["when"].cast(pa.timestamp("s")))
    assert rows_of(pq.read_table(tmp_path / "all.parquet")) == sorted(rows_of(posted) + rows_of(LOG.drop("region")))
