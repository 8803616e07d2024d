"""The listwise loss, `prepare` and reranking, in real launches of one and two ranks."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from jagline.batches.events.log import EventLog
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.events import EventsConfig
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import Predictor, prepare, recommend
from jagline.trainer.runs.audit import audit
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.serving.scoring.rerank import load_ranker, rerank

from support import FIXTURES, jagline
from support.make_ranking_fixture import KEYS, reranked_scores
from support.ranking import COLUMNS, event_log, prepared
from support.worker import run_calls

BATCH = 12
DIM = 8
LOG = event_log(2, events=900, users=60, moments=300)
ITEMS = pa.table({"what": [f"00{item}" for item in range(18)], "brand": [f"b{item % 2}" for item in range(18)]})


def request_rows(count):
    rng = np.random.default_rng(0)
    requests = np.repeat(np.arange(count), [15, *rng.integers(1, 7, count - 1)])
    rows = len(requests)
    labels = {
        name: pa.array(rng.integers(0, top, rows), mask=rng.random(rows) < 0.15)
        for name, top in [("y", 2), ("stars", 5)]
    }
    columns = {"item": rng.integers(0, 7, rows), "x": rng.normal(size=rows), "weight": rng.integers(1, 4, rows) / 2}
    return pa.table({"request": requests, **columns, **labels})


def listwise_config(label, rate=0.3, data=None, **train):
    return {
        "tasks": {label: {"loss": "softmax"}},
        "data": {
            "request": "request",
            "weight": "weight",
            "shuffle": False,
            "valid_ratio": 0,
            "infer": False,
            **(data or {}),
        },
        "features": {"item": {"type": "id"}, "x": {"type": "number", "scale": "none", "buckets": 0}},
        "embedding": {"dim": DIM, "encoding": "identity", "size": 7, "optimizer": {"name": "sgd", "lr": rate}},
        "model": {"name": "support.heads:Tiny"},
        "train": {
            "batch_size": BATCH,
            "epochs": 2,
            "optimizer": {"name": "sgd", "lr": rate},
            "tensorboard": False,
            **train,
        },
    }


def weights(run):
    stored = StoredTables(RunFolder(run).latest().rank_folders)
    prefix = "model/head.layers."
    head = {name.removeprefix(prefix): value for name, value in stored.others().items() if name.startswith(prefix)}
    return head | {"item": stored.weights("item")[0][:7]}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    for name, table in {"few": request_rows(14), "many": request_rows(70), "log": LOG, "items": ITEMS}.items():
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=40)

    def train(config, data, out):
        return ["train", [config], {"data": folder / f"{data}.parquet", "out": folder / out}]

    def shuffled(out, **limits):
        return train(listwise_config("y", data={"shuffle": True, "window_rows": 48}, **limits), "many", out)

    for ranks in (1, 2):
        calls = [train(listwise_config(label), "few", f"{label}-{ranks}") for label in ("y", "stars")]
        log = {"events": folder / "log.parquet", "items": folder / "items.parquet", **COLUMNS}
        calls.append(
            ["prepare", [None, ["prepare.parts=3", "prepare.negatives=3"]], log | {"out": folder / f"rows-{ranks}"}]
        )
        if ranks == 1:
            calls += [train(listwise_config("y", rate=0), "few", "start"), shuffled("moved", max_steps=7)]
            keys = ["train.epochs=1", "train.tensorboard=false"]
            calls.append(["train", [folder / "rows-1" / "config.yaml", keys], {"out": folder / "ranker"}])
            retrieval = {"events": log["events"], **COLUMNS, "out": folder / "retriever"}
            calls.append(["train", [None, keys], retrieval])
            calls.append(["export", [folder / "ranker", folder / "bundle"], {}])
        else:
            calls += [shuffled("whole"), *(shuffled("resumed", max_steps=steps) for steps in (3, 8, 27, None))]
            calls += [shuffled("moved", max_steps=12), shuffled("moved"), shuffled("stopped", max_steps=5)]
        run_calls(ranks, folder, calls)
    return folder


@pytest.mark.parametrize("label", ["y", "stars"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_listwise_loss_matches_plain_pytorch(launches, label, ranks):
    start = weights(launches / "start")
    table = request_rows(14)
    rows = table.to_pylist()
    unit = 1 if label == "y" else table[label].drop_null().to_numpy().mean()
    items = nn.Parameter(start.pop("item").clone())
    head = nn.Sequential(nn.Linear(DIM + 1, 8), nn.Identity(), nn.Tanh(), nn.Linear(8, 1))
    head.load_state_dict(start)
    optimizer = torch.optim.SGD([items, *head.parameters()], 0.3)
    numbers = table["request"].to_pylist()
    for first in [*range(0, len(rows), BATCH)] * 2:
        optimizer.zero_grad()
        for request in {number for number in numbers if first <= numbers.index(number) < first + BATCH}:
            if own := [row for row in rows if row["request"] == request and row[label] is not None]:
                inputs = torch.stack([torch.cat([items[row["item"]], torch.tensor([row["x"]])]) for row in own])
                gains = torch.tensor([row[label] / unit * row["weight"] for row in own]).float()
                (-gains @ head(inputs)[:, 0].log_softmax(0) / len(rows[first : first + BATCH])).backward()
        optimizer.step()
    assert (head[0].weight - start["0.weight"]).abs().max() > 0.01
    expected = head.state_dict() | {"item": items.detach()}
    torch.testing.assert_close(weights(launches / f"{label}-{ranks}"), expected, atol=1e-5, rtol=1e-4)


def test_a_listwise_run_resumes_exactly_and_its_receipts_add_up(launches):
    torch.testing.assert_close(weights(launches / "resumed"), weights(launches / "whole"), atol=0, rtol=0)
    for name in ("whole", "resumed", "moved", "stopped"):
        result = audit(RunFolder(launches / name))
        rows = [epoch["rows"] for epoch in result["epochs"]]
        assert result["ok"] and (name == "stopped" or rows == [len(request_rows(70))] * 2), result
        assert json.loads((launches / name / "metrics.json").read_text())["train"]["rows"] == sum(rows)


def test_two_ranks_prepare_the_same_files(launches):
    one, two = (json.loads((launches / f"rows-{ranks}" / "prepared.json").read_text()) for ranks in (1, 2))
    assert one["files"].pop("config.yaml") and two["files"].pop("config.yaml")  # it holds the folder's path
    assert one == two and len(one["files"]) == 10


def test_a_run_and_its_bundle_rerank_by_the_scores_of_prepared_rows(launches, tmp_path):
    users = [3, 1000, 0, 7]
    items = ITEMS["what"].to_pylist()
    lists = [items, ["new", *items[:3]], [], items[::-2]]
    table = pa.table(
        {"who": users, "items": lists, "scores": [[-place / 9 for place in range(len(own))] for own in lists]}
    )

    def reranked(name, events=LOG, weight=1):
        log = EventLog(open_source(events), EventsConfig(**COLUMNS))
        ranker = load_ranker(launches / name, torch.device("cpu"))[0]
        return pa.concat_tables(rerank([table[:1], table[1:]], ranker, log, 5, tmp_path, weight=weight))

    by_run = reranked("ranker")
    by_bundle = reranked("bundle")
    assert by_run.schema == table.schema and by_run.drop_columns("scores") == by_bundle.drop_columns("scores")
    # The same candidates as impressions just after the log, of which `prepare` makes rows.
    moment = pa.array([LOG["when"].cast(pa.timestamp("us")).cast(pa.int64()).to_numpy().max() + 1])
    later = [
        {"who": user, "what": item, "clicked": True} for user, own in zip(users, lists, strict=True) for item in own
    ]
    later = pa.Table.from_pylist(later).append_column("when", moment.take([0] * len(later)).cast(pa.timestamp("us")))
    longer = pa.concat_tables([LOG, later], promote_options="permissive")
    prepare(out=tmp_path / "rows", events=longer, label="clicked", **COLUMNS)
    rows = pa.concat_tables(pq.read_table(tmp_path / "rows" / split) for split in ("train", "test"))
    rows = rows.filter(pa.compute.equal(rows["when"], later["when"][0]))
    scored = list(zip(Predictor.load(launches / "bundle").predict(rows), rows.to_pylist(), strict=True))
    for result in by_run.to_pylist():
        best = sorted(((score, row["what"]) for score, row in scored if row["who"] == result["who"]), reverse=True)[:5]
        assert result["items"] == [item for _, item in best]
        assert result["scores"] == pytest.approx([score for score, _ in best], abs=1e-5)
    for result, own in zip(reranked("bundle", weight=None).to_pylist(), lists, strict=True):
        logits = {row["what"]: np.log(score / (1 - score)) for score, row in scored if row["who"] == result["who"]}
        mixed = {item: 0.25 * logits[item] - 0.75 * place / 9 for place, item in enumerate(own)}
        assert result["items"] == sorted(mixed, key=mixed.get, reverse=True)[:5]
        assert result["scores"] == pytest.approx([mixed[item] for item in result["items"]], abs=1e-5)
    with pytest.raises(UserError, match="did not come from `jagline prepare`"):
        reranked("whole")
    with pytest.raises(UserError, match="had timestamps for times"):
        reranked("bundle", event_log(0))


def test_the_commands_run_from_any_folder(launches, tmp_path):
    flags = [part for role, name in COLUMNS.items() for part in (f"--{role}", name)]
    flags += ["--label", "clicked", "--out", "rows [1]", "prepare.context=device", "train.epochs=1"]
    assert (
        "900 events of 60 users"
        in jagline("prepare", "--events", launches / "log.parquet", *flags, cwd=tmp_path).stdout
    )
    result = jagline("train", tmp_path / "rows [1]" / "config.yaml", "--out", tmp_path / "run", cwd=launches)
    features = RunFolder(tmp_path / "run").latest().config.features
    assert "Test: AUC" in result.stdout and {"device", "item_label_rate"} < features.keys() and "shelf" not in features
    arguments = ["--events", launches / "log.parquet", "--top-k", 3, "--candidates", 6, "--keep-seen"]
    jagline("recommend", launches / "retriever", *arguments, "--rerank", "run", "--out", "top.parquet", cwd=tmp_path)
    log = EventLog(open_source(LOG), EventsConfig(**COLUMNS))
    ranker = load_ranker(tmp_path / "run", torch.device("cpu"))[0]
    retrieved = recommend(launches / "retriever", LOG, 6, keep_seen=True)
    (expected,) = rerank([retrieved], ranker, log, 3, tmp_path)
    written = pq.read_table(tmp_path / "top.parquet")["items"].to_pylist()
    assert written == expected["items"].to_pylist() != [items[:3] for items in retrieved["items"].to_pylist()]
    with pytest.raises(UserError, match="rates of 'clicked'"):
        recommend(launches / "retriever", LOG.drop_columns("clicked"), rerank=tmp_path / "run")


def test_stored_rows_and_their_ranker_keep_their_meaning(tmp_path):
    stored = FIXTURES / "ranking_format_1"
    expected = json.loads((stored / "scores.json").read_text())
    assert reranked_scores(stored, tmp_path) == pytest.approx(expected, abs=1e-6)
    shutil.copytree(stored / "rows", rows := tmp_path / "rows")
    prepare(None, [*KEYS, "events.same_time=hash"], out=rows, events=stored / "log.parquet", **COLUMNS)
    assert prepared(rows) == prepared(stored / "rows")
