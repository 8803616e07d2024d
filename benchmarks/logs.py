"""jagline with no config on public logs, beside the best simple baseline and `implicit`: test recall and CPU time.

LOGS_DATA names a folder with a subfolder per log, from examples/prepare_public.py. LOGS_SETS picks some, with commas
between them. Everything runs once, on one thread. The baselines and the peer are told whether users repeat items, and
the best of each on the test events is shown, which favours them.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jobs
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Result
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from threadpoolctl import threadpool_limits


class Protocol(NamedTuple):
    """How one log is trained and measured."""

    k: int  # the length of a list
    at_least: float  # the target for jagline's recall
    repeats: bool = False  # whether a list may have items that the user has had
    flags: tuple[str, ...] = ("--time", "time")


LOGS = {
    "beauty": Protocol(10, 0.115),
    "movielens_1m": Protocol(10, 0.285),
    "diginetica": Protocol(20, 0.555, repeats=True),
    "tafeng": Protocol(10, 0.16, repeats=True),
    "gowalla": Protocol(20, 0.18, flags=()),
    "taobao": Protocol(10, 0.36, flags=("--type", "event", "--target", "buy")),
}
# A baseline is asked for this many items beyond the list's length, since some may have to be left out.
_SPARE_ITEMS = 200


class Log:
    """A public log as sparse matrices of users by items.

    `history` is what the lists are made from: the training log, unless the test's users are new.
    """

    def __init__(self, folder: Path, protocol: Protocol) -> None:
        self.protocol = protocol
        self.history_path = folder / ("history.parquet" if (folder / "history.parquet").exists() else "train.parquet")
        self.train = pd.read_parquet(folder / "train.parquet")
        self.history = pd.read_parquet(self.history_path)
        self.test_items = pd.read_parquet(folder / "test.parquet").groupby("user_id")["item_id"].agg(set)
        self.item_count = int(max(self.train["item_id"].max(), self.history["item_id"].max())) + 1
        self.users = pd.Index(self.history["user_id"].unique())
        self.seen = self.matrix(self.history)
        self.excluded = self.matrix(self.history[:0] if protocol.repeats else self.targets(self.history))

    @staticmethod
    def targets(events: pd.DataFrame) -> pd.DataFrame:
        return events[events["event"] == "buy"] if "event" in events else events

    def matrix(self, events: pd.DataFrame, users: pd.Index | None = None) -> sp.csr_matrix:
        users = self.users if users is None else users
        cells = users.get_indexer(events["user_id"]), events["item_id"]
        return sp.csr_matrix((np.ones(len(events), np.float32), cells), (len(users), self.item_count))

    def counts(self, events: pd.DataFrame) -> np.ndarray:
        return np.bincount(events["item_id"], minlength=self.item_count)

    def recall(self, lists: Any) -> float:
        """Returns the mean test recall of `lists`, which maps each user's ID to their items."""
        return float(np.mean([len(items & set(lists[user])) / len(items) for user, items in self.test_items.items()]))

    def recall_of(self, ordered: Iterator[np.ndarray]) -> float:
        """Returns the recall of a baseline's lists, which come in the order of `users`.

        Each list loses its excluded items, is filled up with popular ones, and is cut to its length.
        """
        popular = np.argsort(-self.counts(self.targets(self.train)))[: self.protocol.k + _SPARE_ITEMS].tolist()
        lists = {}
        for number, (user, items) in enumerate(zip(self.users, ordered, strict=True)):
            left_out = set(self.excluded.indices[self.excluded.indptr[number] : self.excluded.indptr[number + 1]])
            offered = dict.fromkeys([*items.tolist(), *popular])
            lists[user] = [item for item in offered if item not in left_out][: self.protocol.k]
        return self.recall(lists)


def best_first(scores: sp.csr_matrix) -> Iterator[np.ndarray]:
    """Yields the items of each row, ordered by their scores."""
    for begin, end in zip(scores.indptr, scores.indptr[1:], strict=False):
        yield scores.indices[begin:end][np.argsort(-scores.data[begin:end], kind="stable")[: 10 * _SPARE_ITEMS]]


def most_popular(log: Log) -> Iterator[np.ndarray]:
    """Yields empty lists, which `recall_of` fills with the popular items."""
    return best_first(sp.csr_matrix(log.seen.shape))


def own_items(log: Log) -> Iterator[np.ndarray]:
    """Ranks a user's own items by how often they had each. Ties go by purchases per event, or else by popularity."""
    counts = log.counts(log.train)
    tie_breakers = log.counts(log.targets(log.train)) / (counts + 1 if "event" in log.train else counts.max() + 1)
    return best_first((log.seen + log.seen.sign().multiply(tie_breakers)).tocsr())


def what_came_next(log: Log) -> Iterator[np.ndarray]:
    """Ranks items by how often they came right after the user's last items, in all histories."""
    baskets = pd.MultiIndex.from_frame(log.train[["user_id", "time"]]).unique()
    by_basket = log.train.assign(user_id=pd.MultiIndex.from_frame(log.train[["user_id", "time"]]))
    before = log.matrix(by_basket, baskets.to_flat_index())
    following = baskets.get_indexer(
        pd.MultiIndex.from_arrays([baskets.get_level_values(0), baskets.get_level_values(1) + 1])
    )
    transitions = before[following >= 0].T @ before[following[following >= 0]]
    last = log.history[log.history["time"] == log.history.groupby("user_id")["time"].transform("max")]
    return best_first((log.matrix(last) @ transitions).tocsr())


def peer(model: Callable[[], Any]) -> Callable[[Log], Iterator[np.ndarray]]:
    """Turns a model of the library `implicit` into a baseline."""

    def lists(log: Log) -> Iterator[np.ndarray]:
        fitted = model()
        fitted.fit(log.matrix(log.train, pd.Index(log.train["user_id"].unique())), show_progress=False)
        excludes_all = log.excluded.nnz == log.seen.nnz
        users_are_new = log.history_path.stem == "history" and isinstance(fitted, AlternatingLeastSquares)
        length = log.protocol.k
        if 0 < log.excluded.nnz < log.seen.nnz:  # implicit can leave out all of a user's items, or none of them
            length += _SPARE_ITEMS
        histories = log.seen if isinstance(fitted, AlternatingLeastSquares) else log.seen.astype(np.float64)
        items, _ = fitted.recommend(
            np.arange(len(log.users)), histories, length, excludes_all, recalculate_user=users_are_new
        )
        return (row[row >= 0] for row in items)

    return lists


BASELINES = {"most popular": most_popular, "own items": own_items}
PEERS = {
    "ALS": peer(lambda: AlternatingLeastSquares(64, regularization=10, alpha=10, num_threads=1, random_state=0)),
    "BM25 kNN": peer(lambda: BM25Recommender(100, num_threads=1)),
    "cosine kNN": peer(lambda: CosineRecommender(100, num_threads=1)),
}


def best_of(recommenders: dict[str, Callable[[Log], Iterator[np.ndarray]]], log: Log) -> str:
    """Describes the recommender with the best test recall: its name, its recall and its CPU seconds."""
    results = []
    for name, lists in recommenders.items():
        began = time.process_time()
        results.append((log.recall_of(lists(log)), name, time.process_time() - began))
    recall, name, seconds = max(results)
    return f"{name} {recall:.4f} in {seconds:.0f}"


def ours(data: Path, log: Log, folder: Path) -> tuple[float, str]:
    """Runs the README's two commands, and returns their test recall and a description of their cost."""
    run = folder / f"logs-{data.name}"
    top = run.with_suffix(".parquet")
    columns = ["--user", "user_id", "--item", "item_id", *log.protocol.flags]
    commands = [
        ["train", "train.device=cpu", "--events", data / "train.parquet", *columns, "--out", run],
        ["recommend", run, "--device", "cpu", "--events", log.history_path, "--top-k", log.protocol.k, "--out", top],
    ]
    training, recommending = (jobs.jagline(*command) for command in commands)
    peak = max(training.peak_bytes, recommending.peak_bytes) / 1e9
    recall = log.recall(pd.read_parquet(top).set_index("user_id")["items"].to_dict())
    seconds = f"{training.cpu_seconds:.0f} + {recommending.cpu_seconds:.0f}"
    return recall, f"{recall:.4f} in {seconds} CPU-seconds and {peak:.1f} GB"


def measure(folder: Path) -> Iterator[Result]:
    if "LOGS_DATA" not in os.environ:
        print("logs: skipped, as LOGS_DATA does not name the public logs' folder.", file=sys.stderr)
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in os.environ.get("LOGS_SETS", ",".join(LOGS)).split(","):
        data = Path(os.environ["LOGS_DATA"], name)
        log = Log(data, LOGS[name])
        recall, cost = ours(data, log, folder)
        baselines = BASELINES | ({"what came next": what_came_next} if "time" in log.train else {})
        with threadpool_limits(1):
            detail = f"{cost}; {best_of(baselines, log)}; implicit's {best_of(PEERS, log)}"
        yield Result(f"{name}, recall at {log.protocol.k}", [recall], "", log.protocol.at_least, detail=detail)
