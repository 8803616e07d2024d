import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.encode.collate import Jagged
from jagline.batches.keys.hashing import mix
from jagline.configs.common.errors import UserError
from jagline.configs.layout import Collection
from jagline.configs.tables import TableSpec
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.bundles.follower import entries
from jagline.trainer.bundles.tables import BundleTables, TableRows
from jagline.trainer.serving import Predictor, export
from jagline.trainer.workloads.stored import follow

from support import click_rows, jagline
from support.serving import CONFIG, answer_scores, run_scores, serving, train_small, wait_until

ROWS = click_rows(300, seed=1)
# A dynamic table that evicts, a table that is reset each epoch, one under whole-table L2, and a sparsely used one.
CHANGING = [
    "train.batch_size=16",
    "train.epochs=2",
    "publish.every_steps=3",
    "embedding.tables.user_id.size=24",
    "embedding.tables.item_id={encoding: hash, size: 500}",
    "embedding.tables.tags.reinitialize=true",
    "embedding.tables.timestamp:day.reinitialize=true",
    "embedding.tables.timestamp:hour={l2: 0.1, l2_scope: table}",
]


def assert_same_model(published, exported):
    ours = Predictor.load(published)
    theirs = Predictor.load(exported)
    assert ours.step == theirs.step
    for name, spec in theirs.encoder.layout.tables.items():
        if not spec.dynamic:
            np.testing.assert_array_equal(ours.weights.tables.weights(name), theirs.weights.tables.weights(name), name)
    np.testing.assert_array_equal(ours.predict(ROWS), theirs.predict(ROWS))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    train_small(folder / "run", *CHANGING, f"publish.to={folder / 'live'}", data=click_rows(200))
    export(folder / "run", folder / "fresh")
    return folder


def staged(published, tmp_path, count):
    """A publication with the first `count` entries, and the rest waiting beside it."""
    waiting = shutil.copytree(published / "live", tmp_path / "waiting")
    live = tmp_path / "live"
    live.mkdir()
    paths = [entry.path for entry in entries(waiting)]
    for path in [waiting / "bundle.json", *paths[:count]]:
        path.rename(live / path.name)
    return live, paths[count:]


def test_base_plus_deltas_equals_a_fresh_export(published):
    found = entries(published / "live")
    assert [entry.is_base for entry in found] == [True] + [False] * 8
    assert_same_model(published / "live", published / "fresh")
    delta = Bundle(found[1].path)
    tables = {name: delta.arrays(file) for name, file in delta.manifest["tables"].items()}
    assert 0 < len(tables["item_id"]["keys"]) <= 25
    assert len(tables["user_id"]["removed"]) > 0
    assert "keys" not in tables["timestamp:hour"]


def test_every_answer_during_the_swaps_is_of_one_whole_version(published, tmp_path):
    live, waiting = staged(published, tmp_path, 1)
    reference = Predictor.load(live)
    rows = ROWS[:20].to_pylist()
    done = threading.Event()
    versions = [reference.predict(rows)]
    for path in waiting:
        reference.apply(path)
        versions.append(reference.predict(rows))
    with serving(live) as (client, _), ThreadPoolExecutor(2) as pool:

        def version():
            gaps = np.abs(answer_scores(client.post("/predict", json={"rows": rows})) - versions).max((1, 2))
            assert gaps.min() < 1e-6
            return int(gaps.argmin())

        def hammer():
            seen = []
            while not done.is_set():
                seen.append(version())
            return seen

        futures = [pool.submit(hammer) for _ in range(2)]
        try:
            for number, path in enumerate(waiting, 1):
                path.rename(live / path.name)
                wait_until(lambda number=number: version() == number)
        finally:
            done.set()
        for seen in (future.result() for future in futures):
            assert seen == sorted(seen) and len(set(seen)) > 1
        assert client.get("/health").json()["step"] == reference.step


def test_missing_damaged_and_foreign_deltas_are_refused(published, tmp_path):
    live, (second, third, *_) = staged(published, tmp_path, 1)
    train_small(tmp_path / "other", "publish.every_steps=2", f"publish.to={tmp_path / 'foreign'}")
    follower = follow(live)
    before = follower.model.score(follower.model.read(ROWS))

    def refused(words):
        follower.poll()
        assert words in follower.problem
        np.testing.assert_array_equal(follower.model.score(follower.model.read(ROWS)), before)

    third.rename(live / third.name)
    refused("missing")
    shutil.copytree(tmp_path / "foreign" / second.name, live / second.name)
    refused("another run")
    shutil.copytree(second, live / second.name, dirs_exist_ok=True)
    (live / second.name / "dense.safetensors").write_bytes(b"cut")
    refused("damaged")
    refused("damaged")
    assert follower.refused == 3
    shutil.copytree(second, live / second.name, dirs_exist_ok=True)
    follower.poll()
    assert (follower.problem, follower.model.step) == (None, 9)
    shutil.rmtree(live)
    follower.poll()
    assert "Cannot read" in follower.problem
    shutil.copytree(tmp_path / "foreign", live)  # another run, numbered from 1 again
    follower.poll()
    assert (follower.problem, follower.model.step) == (None, 4)


@pytest.mark.slow
def test_a_job_that_goes_back_publishes_a_new_base_and_old_ones_go(tmp_path):
    live = tmp_path / "live"
    run = tmp_path / "run"
    options = [*CHANGING, f"publish.to={live}", "publish.dtype=int8", "publish.deltas_per_base=2"]
    train_small(run, *options, "train.max_steps=4")
    shutil.copytree(run, tmp_path / "checkpointed")
    train_small(run, *options, "train.max_steps=15")
    follower = follow(live)
    assert follower.model.step == 15
    train_small(tmp_path / "checkpointed", *options, "train.max_steps=11")  # as after a kill at step 15
    follower.poll()
    assert (follower.model.step, follower.problem) == (11, None)
    export(tmp_path / "checkpointed", tmp_path / "fresh", "int8")
    assert_same_model(live, tmp_path / "fresh")
    assert [entry.is_base for entry in entries(live)] == [True, True, False, False]
    with pytest.raises(UserError, match="stays as it is"):
        train_small(tmp_path / "clumsy", f"publish.to={run}")


def test_the_published_model_ends_as_the_best_one(tmp_path):
    rows = click_rows(100, seed=2)
    opposite = rows.drop(["clicked"]).append_column("clicked", pa.array(1 - rows["clicked"].to_numpy()))
    pq.write_table(opposite, tmp_path / "valid.parquet")
    options = [f"data.valid={tmp_path / 'valid.parquet'}", "train.epochs=3", f"publish.to={tmp_path / 'live'}"]
    trained = train_small(tmp_path / "run", *options, label="clicked")["train"]
    assert trained["best_step"] < trained["steps"]
    export(tmp_path / "run", tmp_path / "fresh")
    assert_same_model(tmp_path / "live", tmp_path / "fresh")


def test_a_dynamic_table_follows_a_dict_through_any_changes():
    rng = np.random.default_rng(0)
    pool = np.random.default_rng(1).integers(-(2**63), 2**63 - 1, 400)
    tables = BundleTables([Collection("c", "dynamic", (TableSpec("t", 400, 3, dynamic=True),))], "fp32")
    reference = {}
    batch = {"c": Jagged(["t"], mix(pool.view(np.uint64)).view(np.int64), np.array([[len(pool)]]))}
    for turn in range(60):
        keys, removed = map(np.sort, np.split(rng.permutation(pool), np.sort(rng.integers(0, 250, 2)))[:2])
        weights = rng.normal(size=(len(keys), 3)).astype(np.float32)
        whole = turn % 20 == 19
        tables.apply("t", TableRows({"weight": weights}, keys, None if whole else removed))
        reference = {key: row for key, row in reference.items() if not whole and key not in removed}
        reference |= dict(zip(keys, weights, strict=True))
        np.testing.assert_array_equal(tables.look_up(batch)[0][0], [reference.get(key, [0] * 3) for key in pool])


def test_two_ranks_with_every_sharding(tmp_path):
    pq.write_table(click_rows(200), tmp_path / "rows.parquet")
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    plan = {"item_id": "row_wise", "tags": "column_wise", "city": "data_parallel", "timestamp:day": "column_wise"}
    shardings = [f"embedding.tables.{table}.sharding={sharding}" for table, sharding in plan.items()]
    options = [*CHANGING, *shardings, f"publish.to={tmp_path / 'live'}", "--label", "clicked", "--label", "bought"]
    run = tmp_path / "run"
    data = tmp_path / "rows.parquet"
    jagline("train", tmp_path / "config.yaml", *options, "--data", data, "--out", run, "--nproc", 2)
    export(run, tmp_path / "fresh")
    assert len(entries(tmp_path / "live")) == 9
    assert_same_model(tmp_path / "live", tmp_path / "fresh")
    with serving(tmp_path / "live") as (client, _):
        scores = answer_scores(client.post("/predict", json={"rows": ROWS.to_pylist()}))
    np.testing.assert_allclose(scores, run_scores(run, ROWS), rtol=0, atol=1e-5)
