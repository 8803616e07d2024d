import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import factorial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from scipy.special import logit

from jagline.batches.encode.keys import canonical_keys
from jagline.configs.common.errors import UserError
from jagline.trainer import Predictor, explain, export, predict, train
from jagline.trainer.explanation.arranging import arranged
from jagline.trainer.explanation.background import ROWS, background_of
from jagline.trainer.explanation.bundle_explainer import BundleExplainer
from jagline.trainer.explanation.shapley import Orders

from support import FIXTURES, click_rows, finish, start
from support.serving import serving, train_small, wait_until

QUICK = ["train.search=false", "train.tensorboard=false", "model.hidden=[16]", "embedding.dim=4"]
STORED = FIXTURES / "background_format_1"


def matrix(table, prefix=""):
    return np.column_stack([table[name].to_numpy() for name in table.column_names if name.startswith(prefix)])


def total(table, suffix=""):
    return table[f"base{suffix}"].to_numpy() + matrix(table, f"contribution{suffix}_").sum(1)


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def brute_force(value_of, players):
    """Shapley's own formula, over every coalition."""
    values = {coalition: value_of(coalition) for coalition in product([False, True], repeat=players)}
    shares = [0.0] * players
    for (coalition, value), player in product(values.items(), range(players)):
        if not coalition[player]:
            size = sum(coalition)
            weight = factorial(size) * factorial(players - size - 1) / factorial(players)
            shares[player] += weight * (values[(*coalition[:player], True, *coalition[player + 1 :])] - value)
    return shares


def shapley_by_predict(predictor, row, background):
    def value_of(coalition):
        taken = {name: row[name] for name, present in zip(background.column_names, coalition, strict=True) if present}
        return logit(predictor.predict(background.to_pandas().assign(**taken))).mean()

    return brute_force(value_of, background.num_columns)


def additive_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    rows = {
        "a": rng.normal(size=count),
        "b": rng.uniform(-1, 1, count),
        "shop": rng.choice(3, count, p=[0.5, 0.25, 0.25]),
    }
    rows["noise"] = rng.normal(size=count)
    true_logit = 1.5 * rows["a"] - 2 * rows["b"] + np.array([-1.0, 0.0, 1.5])[rows["shop"]] - 0.5
    return pa.table(rows | {"y": rng.random(count) < 1 / (1 + np.exp(-true_logit))})


@pytest.fixture(scope="module")
def additive(tmp_path_factory):
    """A calibrated model in which the noise also feeds a transform, together with a column that matters."""
    run = tmp_path_factory.mktemp("additive") / "run"
    config = {"features": {"shop": {"type": "id"}}, "transforms": {"gap": {"type": "difference", "of": ["a", "noise"]}}}
    train(config, [*QUICK, "train.calibrate=true"], out=run, data=additive_rows(8000), label="y")
    return run


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """Every kind of feature and task, with transforms and chained side tables."""
    folder = tmp_path_factory.mktemp("everything")
    pq.write_table(
        pa.table({"item_id": range(22), "brand": [f"b{item % 4}" for item in range(22)]}), folder / "i.parquet"
    )
    pq.write_table(pa.table({"brand": ["b0", "b1", "b2"], "rating": [1.0, 2.5, 4.0]}), folder / "b.parquet")
    joins = [
        {"path": str(folder / "i.parquet"), "key": "item_id"},
        {"path": str(folder / "b.parquet"), "key": "brand"},
        {"path": str(folder / "i.parquet"), "key": "history_item_id", "side_key": "item_id", "prefix": "seen_"},
    ]
    transforms = {
        "pair": {"type": "cross", "of": ["city", "user_id"]},
        "rate": {"type": "label_rate", "of": ["city", "item_id"], "task": "clicked"},
        "again": {"type": "contains", "of": ["history_item_id", "item_id"]},
    }
    tasks = {"clicked": {}, "kind": {"type": "multiclass"}, "amount": {"type": "regression", "loss": "poisson"}}
    settings = {"data.joins": joins, "transforms": transforms, "tasks": tasks, "data.ignore": ["bought"]}
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    overrides += ["features.note.type=text", "features.note.token_rows=64", "features.email.type=id"]
    overrides += ["embedding.tables.email.encoding=hash", f"publish.to={folder / 'live'}"]
    train_small(folder / "run", *overrides, data=rich_rows(256), label=list(tasks))
    export(folder / "run", folder / "bundle")
    return folder


def rich_rows(count, seed=0):
    rows = click_rows(count, seed)
    numbers = range(seed * 1000, seed * 1000 + count)
    added = {
        "note": [f"private words {number}" for number in numbers],
        "email": [f"person{number}@example.org" for number in numbers],
        "kind": ["xyz"[user % 3] for user in rows["user_id"].to_pylist()],
        "amount": rows["item_id"].to_numpy() * 3.0,
    }
    return pa.table({name: rows[name] for name in rows.column_names} | added)


def test_contributions_are_the_exact_shapley_values_against_the_background(additive):
    predictor = Predictor.load(additive)
    rows = additive_rows(3, seed=1)
    background = pa.table(background_of(predictor.encoder))
    found = predictor.explain(rows).select([f"contribution_{name}" for name in background.column_names])
    close(matrix(found), [shapley_by_predict(predictor, row, background) for row in rows.to_pylist()])


def test_they_match_shapley_values_against_real_rows_and_noise_gets_little(additive):
    predictor = Predictor.load(additive)
    rows = additive_rows(200, seed=1)
    real_rows = additive_rows(2000).drop_columns("y")
    found = explain(additive, rows)
    scores = predict(additive, rows)["score"].to_numpy()
    close(found["score"], scores, 1e-6)
    close(total(found), logit(scores))
    close(found["base"], logit(predictor.predict(real_rows)).mean(), 0.1)
    shares = matrix(found.select([f"contribution_{name}" for name in real_rows.column_names]))
    close(shares[:3], [shapley_by_predict(predictor, row, real_rows) for row in rows[:3].to_pylist()], 0.1)
    assert np.corrcoef(shares[:, 0], rows["a"])[0, 1] > 0.97 and np.corrcoef(shares[:, 1], rows["b"])[0, 1] < -0.97
    sizes = np.abs(shares).mean(0)
    assert sizes[3] < 0.1 * sizes[:3].min()


@pytest.mark.parametrize("players", [1, 2, 5, 6, 9])
def test_orders_are_exact_for_effects_of_single_columns_and_of_pairs(players):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(players, players))
    background = rng.normal(size=(ROWS, players))
    row = rng.normal(size=(1, players))

    def model(rows):
        return (np.tanh(rows) + (rows @ weights) * rows).sum(1, keepdims=True)

    orders = Orders(players)
    mixed = np.where(orders.takes_row, row, background[orders.background_rows])
    found = orders.shapley_values(model(background), model(row), model(mixed)[None])
    close(found[0, :, 0], brute_force(lambda taken: model(np.where(taken, row, background)).mean(), players), 1e-9)


def test_columns_that_go_together_in_training_do_so_in_the_background():
    rng = np.random.default_rng(0)
    age = rng.uniform(0, 80, 4000)
    sample = {"age": pa.array(age), "retired": pa.array((age > 60).astype(np.int64))}
    shuffled = {"age": rng.permutation(np.linspace(1, 79, ROWS)), "retired": rng.permutation(np.arange(ROWS) // 24)}
    found = arranged({name: pa.array(values) for name, values in shuffled.items()}, sample, {"retired"})
    assert found["retired"].to_pylist() == [years > 60 for years in found["age"].to_pylist()]
    assert sorted(found["age"].to_pylist()) == sorted(shuffled["age"])


@pytest.mark.slow
def test_every_kind_of_feature_and_task_adds_up_wherever_the_model_is(everything, tmp_path):
    rows = rich_rows(4, seed=1)
    found = explain(everything / "run", rows)
    scores = predict(everything / "run", rows)
    assert found.column_names[: scores.num_columns] == scores.column_names
    for suffix in ("_clicked", "_kind_x", "_kind_y", "_kind_z"):
        close(total(found, suffix), logit(scores[f"score{suffix}"].to_numpy()))
    close(total(found, "_amount"), scores["score_amount"], 1e-3)
    inputs = set(rows.column_names) - {"clicked", "bought", "kind", "amount"}
    shares = {name.removeprefix("contribution_clicked_"): found[name].to_numpy() for name in found.column_names}
    assert {name for name in found.column_names if name.startswith("contribution_clicked_")} == {
        f"contribution_clicked_{name}" for name in inputs
    }
    assert all(np.abs(shares[name]).max() > 0 for name in inputs - {"user_id"})
    close(shares["history_item_id"], shares["history_time"], 0)

    expected = matrix(found, ("base", "contribution"))
    for model in ("bundle", "live"):
        close(matrix(explain(everything / model, rows), ("base", "contribution")), expected)
    predictor = Predictor.load(everything / "bundle")
    close(matrix(predictor.explain(rows.to_pandas()[::-1]), ("base", "contribution"))[::-1], expected)
    with serving(everything / "bundle") as (client, _):
        answer = pa.Table.from_pylist(client.post("/explain", json={"rows": rows[2:3].to_pylist()}).json()["rows"])
        described = client.get("/openapi.json").json()["paths"]["/explain"]
    assert answer.column_names == found.column_names and all(name in str(described) for name in found.column_names)
    close(matrix(answer, ("base", "contribution")), expected[2:3])

    export(everything / "run", tmp_path / "int8", "int8")
    small = explain(tmp_path / "int8", rows[:1])
    close(total(small, "_clicked"), logit(predict(tmp_path / "int8", rows[:1])["score_clicked"].to_numpy()))
    nothing = predictor.explain([dict.fromkeys(inputs)])
    close(total(nothing, "_clicked"), logit(predictor.predict([dict.fromkeys(inputs)])[:, 0]))
    assert predictor.explain(rows[:0]).column_names == found.column_names


def test_a_row_that_is_mixed_with_the_background_still_means_the_same(everything):
    """Keys, floats and seconds stand in for its values. A fault in that would hide in the last column of each order."""
    predictor = Predictor.load(everything / "bundle")
    rows = predictor.with_side_columns(predictor.read(rich_rows(20, seed=1)))
    converted = {name: values[ROWS:] for name, values in BundleExplainer(predictor)._after_background(rows).items()}
    outputs = [predictor.block_outputs(predictor.encoder.encode(columns)) for columns in (rows, converted)]
    close(*outputs, 1e-6)


def test_a_bundle_holds_no_training_row(everything):
    assert not any(
        b"person" in (content := file.read_bytes()) or b"private" in content
        for file in (everything / "bundle").iterdir()
    )

    background = background_of(Predictor.load(everything / "bundle").encoder)
    rows = rich_rows(256)
    assert "note" not in background
    assert not set(background["email"].to_pylist()) & set(canonical_keys(rows["email"].combine_chunks())[0].tolist())
    assert not set(background["price"].drop_null().to_pylist()) & set(rows["price"].to_pylist())
    histories = [events for events in background["history_item_id"].to_pylist() if len(events) > 3]
    assert histories and not any(events in rows["history_item_id"].to_pylist() for events in histories)


def test_files_are_written_as_predict_writes_them(additive, tmp_path):
    rows = additive_rows(7, seed=2).append_column("name", pa.array(["=1+1", *"bcdefg"]))
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=3)
    expected = explain(additive, rows, keep="name")
    assert expected.column_names[:3] == ["name", "score", "base"] and expected["name"] == rows["name"]
    for _ in range(2):  # the second replaces the first
        explain(additive, tmp_path / "rows.parquet", tmp_path / "out.csv", ["name"])
    written = pyarrow.csv.read_csv(tmp_path / "out.csv")
    close(matrix(written, "contribution"), matrix(expected, "contribution"))
    assert written["name"][0].as_py() != "=1+1"
    explain(additive, rows[:0], tmp_path / "none.parquet")
    assert pq.read_table(tmp_path / "none.parquet").shape == (0, 6)
    assert len(explain(additive, tmp_path / "rows.parquet", overrides=["data.where=name = 'c'"])) == 1
    with pytest.raises(UserError, match=r"rows\.parquet"):
        explain(additive, tmp_path / "rows.parquet", tmp_path / "rows.parquet")
    with pytest.raises(UserError, match="Cannot keep the column 'base'"):
        explain(additive, rows.append_column("base", rows["a"]), keep=["base"])
    pq.write_table(rows.drop_columns("a").append_column("a", [[0.0] * 4 + [np.inf] * 3]), tmp_path / "bad.parquet", 3)
    with pytest.raises(UserError, match=r"bad.parquet, column 'a', row 5"):
        explain(additive, tmp_path / "bad.parquet", tmp_path / "bad.csv")
    assert not (tmp_path / "bad.csv").exists()


@pytest.mark.slow
def test_the_command_needs_no_torchrec_and_a_stored_background_keeps_its_meaning(tmp_path):
    stored = json.loads((STORED / "explanations.json").read_text())
    pq.write_table(pa.Table.from_pylist(stored["rows"]), tmp_path / "rows.parquet")
    program = (
        "import sys; sys.modules.update(torchrec=None, fbgemm_gpu=None, matplotlib=None, scipy=None); "
        "from jagline.trainer.cli.app import main; main()"
    )
    arguments = ["explain", STORED / "bundle", "--data", tmp_path / "rows.parquet", "--out", tmp_path / "out.parquet"]
    finish(start([sys.executable, "-P", "-c", program, *arguments]))
    close(matrix(pq.read_table(tmp_path / "out.parquet")), matrix(pa.Table.from_pylist(stored["explanations"])))


@pytest.mark.parametrize(
    ("name", "models"),
    [
        ("bundle_format_1", ["."]),
        ("run_format_1", ["run"]),
        ("contract_format_1", ["run", "bundle"]),
        ("contract_format_2", ["run", "bundle"]),
        ("transform_format_1", ["run", "bundle"]),
        ("final_pass_format_1", ["run", "live"]),
    ],
)
def test_models_of_earlier_releases_are_explained(name, models, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    rows = next(folder.glob("rows.*"), None) or json.loads((folder / "expected.json").read_text())["rows"]
    if isinstance(rows, list):
        rows = rows[:2]
    elif rows.suffix == ".csv":
        rows.write_bytes(b"".join(rows.read_bytes().splitlines(keepends=True)[:3]))
    else:
        rows = pq.read_table(rows)[:2]
    found = [explain(folder / model, rows) for model in models]
    predictor = Predictor.load(folder / models[0])
    scores = predict(folder / models[-1], rows)[predictor.score_names[0]].to_numpy()
    is_amount = predictor.tasks[0].score_kind == "amount"
    close(total(found[0], predictor.score_names[0].removeprefix("score")), scores if is_amount else logit(scores))
    close(matrix(found[0], "contribution"), matrix(found[-1], "contribution"))


def test_a_recommender_points_to_its_reasons(tmp_path):
    bundle = shutil.copytree(FIXTURES / "source_format_1" / "bundle", tmp_path / "bundle")
    with pytest.raises(UserError, match="recommend --reasons"):
        explain(bundle, [{"user": 1}])
    with serving(bundle) as (client, _):
        answer = client.post("/explain", json={"rows": []})
    assert answer.status_code == 422 and "recommend --reasons" in answer.text


def test_the_server_limits_explanations_and_predicts_meanwhile(additive, monkeypatch):
    body = {"rows": additive_rows(2).to_pylist()}
    with serving(additive, explained_rows=2, explanation_seconds=0) as (client, _):
        assert "--max-explain-rows" in client.post("/explain", json={"rows": body["rows"] * 2}).json()["error"]
        assert "takes over 0 seconds" in client.post("/explain", json=body).json()["error"]
        answer = client.post("/explain", json={"rows": [body["rows"][0], body["rows"][1] | {"a": "many"}]})
        assert (answer.status_code, answer.json()["row"], answer.json()["column"]) == (422, 1, "a")

    go_on = threading.Event()
    mixed_rows = BundleExplainer._mixed_rows
    monkeypatch.setattr(BundleExplainer, "_mixed_rows", lambda *given: go_on.wait(60) and mixed_rows(*given))
    with serving(additive, pending_explanations=2) as (client, server), ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(client.post, "/explain", json=body) for _ in range(2)]
        wait_until(lambda: server.service._explanations._pending == 2)
        statuses = [client.post(path, json=body).status_code for path in ("/explain", "/predict")]
        go_on.set()
        assert statuses + [answer.result().status_code for answer in waiting] == [503, 200, 200, 200]


def test_a_model_that_changes_meanwhile_explains_the_row_again(additive):
    predictor = Predictor.load(additive)
    columns = predictor.read(additive_rows(1))
    calls = []

    def change_after_the_first_call():
        calls.append(1)
        if len(calls) == 2:
            predictor.weights.dense.calibration.set([2.0], [1.0])
            predictor.id = "another"

    found = BundleExplainer(predictor).table_of(predictor, columns, before_call=change_after_the_first_call)
    close(matrix(found), matrix(predictor.explain(additive_rows(1))))
