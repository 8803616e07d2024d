"""A small run with every kind of feature, and a server on a thread."""

import threading
import time
from contextlib import contextmanager

import httpx
import numpy as np

from jagline.trainer import predict, train

from support import click_rows

CONFIG = {
    "data": {"time": "timestamp", "valid_ratio": 0},
    "features": {"item_id": {"type": "id"}, "user_id": {"type": "id"}, "history_item_id": {"table": "item_id"}},
    "sequences": {"history": {"columns": ["history_item_id"], "times": "history_time", "max_length": 5}},
    "embedding": {
        "dim": 6,
        "init_range": [-0.3, 0.3],
        "tables": {"user_id": {"encoding": "dynamic", "size": 64}, "city": {"dim": 3}},
    },
    "model": {"name": "mlp", "hidden": [8], "tower": [4], "width": 8, "blocks": 1},
    "train": {"epochs": 1, "batch_size": 64, "tensorboard": False, "optimizer": {"lr": 0.02}},
}
LABELS = ["clicked", "bought"]


def train_small(out, *overrides, data=None, label=LABELS):
    return train(CONFIG, overrides, out=out, data=click_rows(256) if data is None else data, label=label)


def run_scores(run, rows):
    """[rows, tasks], through TorchRec."""
    return np.column_stack([column.to_numpy() for column in predict(run, rows).columns])


def answer_scores(response):
    assert response.status_code == 200, response.text
    answer = response.json()
    return np.array(list(answer.get("tasks", {"only": answer["scores"]}).values())).T


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def client_for(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=60)


@contextmanager
def serving(path, token=None, allow_custom_head=False, state=None, events=None, **limits):
    from jagline.trainer.serving.http.limits import Limits
    from jagline.trainer.serving.http.server import Server, listen
    from jagline.trainer.serving.state.histories import Histories
    from jagline.trainer.serving.state.loading import load_log
    from jagline.trainer.serving.state.opening import open_store
    from jagline.trainer.workloads.stored import follow

    follower = follow(path, allow_custom_head)
    store = open_store(state, path)
    if events is not None:
        load_log(events, Histories(store, Limits(**limits).history), follower.model)
    server = Server(follower, listen("127.0.0.1", 0, False), Limits(**limits), token, 0.01, store)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        with client_for(server.url) as client:
            yield client, server
    finally:
        server.stop()
        thread.join(60)
