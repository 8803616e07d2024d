"""Retrieval on 1 and 2 ranks, against plain PyTorch and naive loops."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from jagline.batches.encode.keys import canonical_keys
from jagline.trainer import recommend
from jagline.trainer.runs.folder import RunFolder

from support import jagline, retrieval
from support.retrieval import (
    config,
    event_log,
    histories,
    list_metrics,
    mixed_config,
    mixed_log,
    stored_weights,
    windows,
)
from support.worker import run_calls

LOG = event_log()
RATE = 0.05
EARLY = LOG.filter(pc.field("when") < 800)
LATE = LOG.filter(pc.field("when") >= 800)
BY_TIME = {"split": "time", "valid_ratio": 0.2}
MIXED, MIXED_TEST = mixed_log()
HISTORIES = histories(LOG)
WINDOWS = [window for history in HISTORIES.values() for window in windows(history[:-1])]


def plain(rate):
    sgd = {"name": "sgd", "lr": rate}
    return config(
        embedding={"optimizer": sgd, "init_range": [-0.5, 0.5], "sharding": "row_wise"},
        model={"dropout": 0, "temperature": retrieval.TEMPERATURE},
        # The last step has one window, which leaves a rank nothing but padding.
        train={"optimizer": sgd, "decay": "none", "batch_size": (len(WINDOWS) - 1) // 2, "eval_every_epochs": 2}
        | {"callbacks": ["support.retrieval:StepRecorder"]},
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for name, table in (("log", LOG), ("early", EARLY), ("late", LATE), ("mixed", MIXED), ("mixed_test", MIXED_TEST)):
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=200)
    return folder


@pytest.fixture(scope="module")
def launches(files, tmp_path_factory):
    """By world size: the folder, and each job's result."""
    found = {}
    for ranks in (1, 2):
        folder = tmp_path_factory.mktemp("retrieval")
        log = {"events": files / "log.parquet"}
        live = {"to": str(folder / "live")}
        jobs = {
            "start": [plain(0), log],
            "plain": [plain(RATE), log],
            "whole": [config(train={"decay": "none", "epochs": 3}), log],
            "halted": [
                config(train={"decay": "none", "epochs": 3, "max_steps": 13}),
                log | {"out": folder / "resumed"},
            ],
            "resumed": [config(train={"decay": "none", "epochs": 3}), log],
            "published": [config(publish=live), log],
            "held_back": [
                config(publish=live, train={"optimizer": {"lr": 0}}, embedding={"optimizer": {"lr": 0}}),
                log,
            ],
            "item_knn": [config(model={"name": "item_knn"}, publish={"to": str(folder / "counted")}), log],
            "hstu": [config(model={"name": "hstu"}, data=BY_TIME, train={"final_pass": False}), log],
            "final": [config(model={"name": "hstu"}, data=BY_TIME), log],
            "pipeline": [mixed_config(), {"events": files / "mixed.parquet", "test": files / "mixed_test.parquet"}],
            "two_tower": [
                config(model={"name": "two_tower"}),
                {"events": files / "early.parquet", "test": files / "late.parquet"},
            ],
        }
        calls = [["train", [job], {"out": folder / name} | keys] for name, (job, keys) in jobs.items()]
        first = found[1][0] if ranks > 1 else folder
        calls.append(["evaluate", [first / "whole", log["events"]], {}])
        written = {"out": folder / "top.parquet", "user_vectors": folder / "users.parquet"}
        calls.append(["recommend", [first / "whole", log["events"]], written])
        found[ranks] = (
            folder,
            dict(zip([*jobs, "evaluated", "recommended"], run_calls(ranks, folder, calls), strict=True)),
        )
    return found


@pytest.fixture(params=[1, 2])
def ranks(request):
    return request.param


def lists_of(run, log):
    return {row["who"]: row["items"] for row in recommend(run, log).to_pylist()}


def log_of(by_user):
    rows = [{"who": user, "what": item, "when": n} for user, own in by_user.items() for n, item in enumerate(own)]
    return pa.Table.from_pylist(rows)


def held_out_last():
    before = {user: own[:-1] for user, own in HISTORIES.items() if len(own) > 1}
    return before, {user: {HISTORIES[user][-1]} for user in before if HISTORIES[user][-1] not in before[user]}


def test_loss_and_updates_match_plain_pytorch(launches, ranks):
    folder = launches[ranks][0]
    steps = list(zip(*(json.loads(path.read_text()) for path in sorted(folder.glob("plain/.steps-*"))), strict=True))
    assert Counter(tuple(own) for step in steps for rank in step for own in rank["windows"]) == Counter(
        map(tuple, 2 * WINDOWS)
    )
    assert min(len(rank["windows"]) for step in steps for rank in step) == 2 - ranks
    names = sorted({item for own in HISTORIES.values() for item in own})
    vocabulary = RunFolder(folder / "plain").latest().statistics.vocabularies["what"]
    row_of = dict(zip(names, vocabulary.lookup(canonical_keys(pa.array(names))[0]).tolist(), strict=True))
    start = stored_weights(folder / "start")
    found = stored_weights(folder / "plain")
    targets = sum(len(window) - 1 for window in WINDOWS) / len(WINDOWS)
    losses, expected = retrieval.reference(start, steps, row_of, targets, RATE)
    assert [step[0]["loss"] for step in steps] == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert (found["table"] - start["table"]).abs().max() > 1e-3


def test_a_resumed_run_is_bit_identical(launches, ranks):
    folder, results = launches[ranks]
    assert results["resumed"]["train"]["resumed_from_step"] == 13
    torch.testing.assert_close(stored_weights(folder / "resumed"), stored_weights(folder / "whole"), atol=0, rtol=0)
    assert jagline("audit", folder / "resumed").stdout.count(f"complete, {len(WINDOWS)} rows") == 3


def test_metrics_are_those_of_the_recommended_lists(launches, ranks):
    (folder, results) = launches[ranks]
    (before, wanted) = held_out_last()
    expected = list_metrics(lists_of(folder / "whole", log_of(before)), wanted, retrieval.ITEMS)
    assert results["whole"]["valid"] == pytest.approx(expected)
    assert expected["hit_rate@10"] > 0.7


def test_metrics_are_the_same_at_any_world_size(launches):
    one = launches[1][1]
    two = launches[2][1]
    assert one["evaluated"] == pytest.approx(one["whole"]["valid"], abs=1e-12)
    assert two["evaluated"] == pytest.approx(one["evaluated"], abs=1e-12)
    for name, figures in one["whole"]["baselines"]["valid"].items():
        assert two["whole"]["baselines"]["valid"][name] == pytest.approx(figures, abs=1e-12)


def test_the_ranks_share_the_users_out_and_write_what_one_process_does(launches):
    for name, column in (("top", "scores"), ("users", "vector")):
        one, two = (pq.read_table(launches[ranks][0] / f"{name}.parquet") for ranks in (1, 2))
        assert one.drop_columns(column).equals(two.drop_columns(column)) and len(one) == len(HISTORIES)
        np.testing.assert_allclose(one[column].to_pylist(), two[column].to_pylist(), atol=1e-4)


def test_a_counted_source_is_its_own_baseline_at_any_world_size(launches, ranks):
    folder, results = launches[ranks]
    assert results["item_knn"]["valid"] == pytest.approx(results["whole"]["baselines"]["valid"]["item_knn"])
    assert lists_of(folder / "counted", LOG) == lists_of(launches[1][0] / "item_knn", LOG)


def test_a_worse_model_is_held_back(launches, ranks):
    new, served = (launches[ranks][1][name] for name in ("held_back", "published"))
    figures = (f"{run['valid']['ndcg@10']:.4f}" for run in (new, served))
    reason = "its NDCG@10 on next_item is {}, and the served model's {}".format(*figures)
    assert new["publish"]["final_held_back"] == reason


def test_baselines_match_naive_loops(launches):
    (folder, results) = launches[1]
    (before, wanted) = held_out_last()
    counts = Counter(item for user, own in HISTORIES.items() for item in before.get(user, own))
    names = recommend(folder / "whole", [{"who": "new", "what": "unknown", "when": 0}], top_k=99)["items"][0].as_py()
    assert [counts[item] for item in names] == sorted(counts.values(), reverse=True)
    trained = {user: set(before.get(user, history)) for user, history in HISTORIES.items()}
    users = {item: {user for user, items in trained.items() if item in items} for item in names}

    def similarity(item, history):
        return sum(
            len(trained[user]) ** -0.5 * (1 + age) ** -0.7 / np.sqrt((len(users[item]) + 5) * (len(users[past]) + 5))
            for age, past in enumerate(reversed(history))
            for user in users[item] & users[past]
        )

    popular = {user: [item for item in names if item not in own] for user, own in before.items()}
    near = {
        user: sorted(own, key=lambda item: -round(similarity(item, before[user]), 9)) for user, own in popular.items()
    }
    found = results["whole"]["baselines"]["valid"]
    assert found["popularity"] == pytest.approx(list_metrics(popular, wanted, len(names)))
    assert found["item_knn"] == pytest.approx(list_metrics(near, wanted, len(names)))


def test_a_split_by_time_holds_out_everything_after_a_cut(launches, ranks):
    folder, results = launches[ranks]
    times = np.sort(LOG["when"].to_numpy())
    cut = times[int(len(times) * 0.8) - 1]
    before, after = (histories(LOG.filter(rows)) for rows in (pc.field("when") <= cut, pc.field("when") > cut))
    for user in after.keys() - before.keys():  # a user who is new is asked for their last event
        before[user], after[user] = after[user][:-1], after[user][-1:]
    wanted = {user: new for user, own in after.items() if (new := set(own) - set(before.get(user, ())))}
    lists = lists_of(folder / "hstu", log_of({user: before[user] or ["unknown"] for user in wanted}))
    assert results["hstu"]["valid"] == pytest.approx(list_metrics(lists, wanted, retrieval.ITEMS))
    assert max(map(len, wanted.values())) > 1
    assert results["final"]["valid"] == results["hstu"]["valid"]
    assert lists_of(folder / "final", LOG) != lists_of(folder / "hstu", LOG)


def test_later_events_test_on_the_whole_log(launches, ranks):
    folder, results = launches[ranks]
    assert RunFolder(folder / "two_tower").latest().config.events.user_features == ["region"]
    before = histories(EARLY)
    popular = lists_of(folder / "two_tower", EARLY[:1].set_column(1, "what", [["unknown"]]))
    wanted = {user: new for user, own in histories(LATE).items() if (new := set(own) - set(before.get(user, ())))}
    lists = dict.fromkeys(wanted, *popular.values()) | lists_of(folder / "two_tower", EARLY)
    assert results["two_tower"]["test"] == pytest.approx(list_metrics(lists, wanted, retrieval.ITEMS))


def test_a_pipeline_is_trained_and_measured_by_all_ranks_together(launches, ranks):
    folder, results = launches[ranks]
    metrics = results["pipeline"]
    wanted = {user: set(items) for user, items in histories(MIXED_TEST).items()}
    catalogue = len(set(MIXED["what"].to_pylist()))
    assert metrics["test"] == pytest.approx(list_metrics(lists_of(folder / "pipeline", MIXED), wanted, catalogue))
    pipeline, *alone = (figures["ndcg@10"] for figures in metrics["pipeline"]["test"]["recommenders"].values())
    assert metrics["pipeline"]["ranker"] and pipeline == pytest.approx(metrics["test"]["ndcg@10"])
    assert pipeline > 1.1 * max(alone)
