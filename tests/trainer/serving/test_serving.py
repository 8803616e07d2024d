"""The server and the reading of rows, on the stored bundle."""

import datetime
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.columns import InputColumn
from jagline.trainer.bundles.rows import RowReader
from jagline.trainer.serving import Predictor
from jagline.trainer.serving.http.server import listen

from support import TESTS, finish, jagline_command, start
from support.serving import answer_scores, client_for, serving, wait_until

BUNDLE = TESTS / "fixtures" / "bundle_format_1"
STORED = json.loads((BUNDLE / "expected.json").read_text())
ROWS = STORED["rows"]
SCORES = np.array(STORED["scores"])
ARROW = {"content-type": "application/vnd.apache.arrow.stream"}


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def stream(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@pytest.fixture(scope="module")
def client():
    with serving(BUNDLE, rows=50, body_bytes=100_000) as (client, _):
        yield client


def test_json_and_arrow_give_the_stored_scores(client):
    answer = client.post("/predict", json={"rows": ROWS})
    close(answer_scores(answer), SCORES)
    assert answer.json()["scores"] == answer.json()["tasks"]["clicked"]
    table = pa.Table.from_pylist(ROWS)
    for city in (table["city"], table["city"].dictionary_encode(), table["city"].cast(pa.string_view())):
        body = stream(table.drop(["city"]).append_column("CITY", city))
        close(answer_scores(client.post("/predict", content=body, headers=ARROW)), SCORES)
    assert client.post("/predict", json={"rows": []}).json()["scores"] == []


def test_other_spellings_of_a_value_score_the_same(client):
    def respelt(row):
        moment = datetime.datetime.fromtimestamp(row["timestamp"], datetime.timezone(datetime.timedelta(hours=2)))
        changes = {
            "user_id": str(row["user_id"]),
            "item_id": float(row["item_id"]),
            "price": "" if row["price"] is None else repr(row["price"]),
            "timestamp": moment.isoformat(),
            "history_item_id": [f"{item}.0" for item in row["history_item_id"]],
            "history_time": [seconds * 1000 for seconds in row["history_time"]],
        }
        return {key.upper(): value for key, value in (row | changes).items() if value is not None}

    mixed = [respelt(row) if number % 2 else row for number, row in enumerate(ROWS)]
    close(answer_scores(client.post("/predict", json={"rows": mixed})), SCORES)


def test_64_bit_ids_survive():
    from jagline.batches.encode.keys import canonical_keys

    ids = [3, 2**53 + 1, 2**63 + 5, 2**64 - 1, -7]
    for values in (ids, list(map(str, ids)), [*ids[:2], *map(str, ids[2:]), "name"], ids[:4], [ids[1], 3.0]):
        expected = [int(value) % 2**64 for value in values if value != "name"]
        single = RowReader([InputColumn("id", "id")]).read([{"id": value} for value in values])["id"]
        listed = RowReader([InputColumn("id", "id", listed=True)]).read([{"id": values}])["id"].flatten()
        for array in (single, listed):
            assert canonical_keys(array)[0].tolist()[: len(expected)] == expected


def test_nested_objects_are_named_as_in_parquet():
    columns = [InputColumn("user.age", "number"), InputColumn("events.item", "id", True)]
    columns.append(InputColumn("tags.keys", "id", True, True))
    rows = [{"user": {"age": 3}, "events": [{"item": 1}, {}], "tags": {"a": 1}}, {"user.age": 4, "events": []}]
    found = {name: array.to_pylist() for name, array in RowReader(columns).read(rows).items()}
    assert found == {"user.age": [3, 4], "events.item": [[1, None], []], "tags.keys": [["a"], None]}


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("price", "cheap"),
        ("price", "1,5"),
        ("price", [1.0]),
        ("price", "1e999"),
        ("user_id", {"a": 1}),
        ("user_id", 2**70),
        ("city", True),
        ("tags", "t1|t2"),
        ("tags", [["t1"]]),
        ("timestamp", "01/02/2024"),
        ("history_time", [1] * 30),
        ("profile", [0.1, "x", 0.2]),
    ],
)
def test_a_bad_value_is_named_by_row_and_column(client, column, value):
    answer = client.post("/predict", json={"rows": [*ROWS[:2], ROWS[2] | {column: value}, ROWS[3]]})
    assert (answer.status_code, answer.json()["row"], answer.json()["column"]) == (422, 2, column)


def test_an_absent_key_is_missing_but_an_absent_or_misspelt_column_is_refused(client):
    def post(*rows):
        return client.post("/predict", json={"rows": rows})

    bare = {key: value for key, value in ROWS[1].items() if key != "price"}
    close(answer_scores(post(ROWS[0], bare)), answer_scores(post(ROWS[0], bare | {"price": None})))
    assert "No row has the column 'price'" in post(bare).json()["error"]
    assert "Did you mean 'prize'" in post(bare | {"prize": 1}).json()["error"]
    assert post(ROWS[0], bare | {"prize": 1}).json()["row"] == 1


def test_malformed_and_oversized_requests(client):
    table = pa.Table.from_pylist(ROWS)
    repeats = pa.DictionaryArray.from_arrays([0] * 120, ["x" * 50_000])
    growing = table.drop(["tags"]).append_column("tags", pa.ListArray.from_arrays(range(0, 121, 10), repeats))
    cases = [
        (400, {"content": b"{"}),
        (400, {"content": stream(table)[:-200], "headers": ARROW}),
        (415, {"content": stream(table, compression="zstd"), "headers": ARROW}),
        (422, {"json": ROWS}),
        (422, {"json": {"row": ROWS}}),
        (422, {"json": {"rows": [3]}}),
        (413, {"json": {"rows": ROWS * 5}}),
        (413, {"content": stream(pa.concat_tables([table] * 5)), "headers": ARROW}),
        (413, {"content": stream(growing), "headers": ARROW}),
        (413, {"content": b" " * 100_001}),
        (413, {"content": iter([b" " * 60_000] * 2)}),
    ]
    assert [client.post("/predict", **request).status_code for _, request in cases] == [status for status, _ in cases]


def test_ranking_equals_scoring_each_candidate(client):
    candidates = [{"item_id": row["item_id"], "price": row["price"]} for row in ROWS]
    context = {key: value for key, value in ROWS[0].items() if key not in candidates[0]}
    expected = Predictor.load(BUNDLE).predict([context | candidate for candidate in candidates])[:, 1]
    request = {"context": context, "candidates": candidates, "top_k": 3, "task": "bought"}
    answer = client.post("/rank", json=request).json()
    assert answer["indices"] == np.argsort(-expected)[:3].tolist()
    close(answer["scores"], np.sort(expected)[::-1][:3])
    assert [client.post("/rank", json=request | {"top_k": top_k}).json() for top_k in (3.0, "3")] == [answer] * 2
    for change, words in (
        ({"context": ROWS[0]}, "both in the context"),
        ({"context": {}}, "No row has"),
        ({"context": context | {"history_time": [1] * 30}}, "in the context"),
        ({"top_k": 0}, "top_k"),
        ({"task": "bougt"}, "'bought'"),
    ):
        assert words in client.post("/rank", json=request | change).json()["error"]
    assert client.post("/rank", json=request | {"context": context | {"city": "x" * 90_000}}).status_code == 413


def test_openapi_shows_the_columns_and_its_example_works(client):
    row = client.get("/openapi.json").json()["components"]["schemas"]["Row"]
    assert set(row["properties"]) == set(ROWS[0]) - {"clicked", "bought"}
    assert client.post("/predict", json={"rows": row["examples"]}).status_code == 200


def test_micro_batch_survives_a_bad_request_and_overload_gives_503():
    requests = [[row] for row in ROWS[:8]]
    requests[5] = [ROWS[0], ROWS[5] | {"history_time": [1] * 30}]  # only the encoder finds this fault
    with serving(BUNDLE, pending=8) as (client, server), ThreadPoolExecutor(8) as pool:
        with server.service.follower.model._lock:  # holds the model back, so that requests queue
            futures = [pool.submit(client.post, "/predict", json={"rows": rows}) for rows in requests[:1]]
            wait_until(lambda: server.service._pending == 1 and not server.service.batcher._queue)
            futures += [pool.submit(client.post, "/predict", json={"rows": rows}) for rows in requests[1:]]
            wait_until(lambda: server.service._pending == 8)
            assert client.post("/predict", json={"rows": ROWS}).status_code == 503
            assert client.get("/health").json()["status"] == "ok"
        answers = [future.result() for future in futures]
        assert (answers[5].status_code, answers.pop(5).json()["row"]) == (422, 1)
        close(np.concatenate(list(map(answer_scores, answers))), np.delete(SCORES[:8], 5, 0))
        assert metric(client, "jagline_batch_requests_count") < 7 == metric(client, "jagline_rows_total")
        assert metric(client, "jagline_request_seconds_count") == 7
        assert metric(client, "jagline_requests_total", status="503") == 1


def test_unseen_ids_are_counted():
    with serving(BUNDLE) as (client, _):
        rows = [ROWS[0] | {"user_id": user, "city": "Atlantis"} for user in (1, 777, 777, None)]
        client.post("/predict", json={"rows": rows})
        for table, counts in {"user_id": [3, 2], "city": [4, 4]}.items():
            assert [metric(client, f"jagline_{name}_total", table=table) for name in ("ids", "unseen_ids")] == counts
        assert metric(client, "jagline_unseen_id_share") == pytest.approx(6 / metric(client, "jagline_ids_total"))


def test_no_token_no_address_beyond_loopback(monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("It must refuse before it binds."))
    with pytest.raises(UserError, match="JAGLINE_SERVE_TOKEN"):
        listen("0.0.0.0", 0, guarded=False)


def test_commands_without_torchrec_with_a_token_and_a_graceful_end(tmp_path):
    for name in ("torchrec", "fbgemm_gpu"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    env = {"PYTHONPATH": str(tmp_path), "JAGLINE_SERVE_TOKEN": "secret"}
    scoring = start(
        jagline_command("predict", BUNDLE, "--data", tmp_path / "rows.jsonl", "--out", tmp_path / "s.csv"), env
    )
    process = start(jagline_command("serve", BUNDLE, "--port", 0), env)
    try:
        url = process.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with client_for(url) as client:
            assert client.get("/health").status_code == 200
            assert client.get("/metrics").status_code == 401
            assert client.post("/predict", headers={"authorization": "Bearer secre"}).status_code == 401

            def slow_body():
                body = json.dumps({"rows": ROWS}).encode()
                yield body[:100]
                client.get("/health")  # by its answer, the server has begun this request
                process.send_signal(signal.SIGTERM)
                time.sleep(0.5)
                yield body[100:]

            answer = client.post("/predict", content=slow_body(), headers={"authorization": "Bearer secret"})
            close(answer_scores(answer), SCORES)
    except BaseException:
        process.kill()
        scoring.kill()
        raise
    finish(process)
    finish(scoring)
    close(np.loadtxt(tmp_path / "s.csv", delimiter=",", skiprows=1), SCORES)
