"""Small logs, what a naive loop makes of them, and SASRec in plain PyTorch."""

import json
import os
from collections import defaultdict

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F

from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import Callback
from jagline.trainer.runs.folder import RunFolder

ROLES = {"user": "who", "item": "what", "time": "when"}
ITEMS = 40
MAX_LENGTH = 4
TEMPERATURE = 0.5


def event_log(users=120, seed=0):
    """Unsorted, with repeats. The next item is mostly the last one plus one."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        item = random.integers(ITEMS)
        for time in np.sort(random.choice(1000, random.integers(1, 13), replace=False)):
            item = (item + 1) % ITEMS if random.random() < 0.8 else random.integers(ITEMS)
            rows.append({"who": f"u{user}", "what": f"i{item}", "when": int(time), "region": f"r{user % 3}"})
    return pa.Table.from_pylist(rows).take(random.permutation(len(rows)))


def basket_log(users=250, seed=0):
    """Each user shops in one of 12 aisles of 12 items: a few visits, with one to three items at one time."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        for time in random.choice(1000, random.integers(3, 6), replace=False):
            for item in random.choice(12, random.integers(1, 4), replace=False):
                rows.append({"who": f"u{user}", "what": f"i{user % 12 * 12 + item}", "when": int(time)})
    return pa.Table.from_pylist(rows).take(random.permutation(len(rows)))


def mixed_log(users=500, seed=0, items=300):
    """A log and each user's next event. That is as often the successor of the last item as one of two favourites."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        item, *favourites = random.integers(items, size=3).tolist()
        for time in range(12):
            item = (item + 1) % items if random.random() < 0.5 else favourites[random.integers(2)]
            rows.append({"who": f"u{user}", "what": f"i{item}", "when": time})
    log = pa.Table.from_pylist(rows)
    is_last = log["when"].to_numpy() == 11
    return log.filter(~is_last), log.filter(is_last)


def mixed_config(**train):
    """A pipeline whose head is small and brief."""
    keys = {"epochs": 1, "batch_size": 128, "tensorboard": False} | train
    return {"events": ROLES | {"negatives": 16, "in_batch_negatives": 0}, "embedding": {"dim": 8}, "train": keys}


def baskets(log):
    """By user, the items of each time, oldest first."""
    found = defaultdict(lambda: defaultdict(list))
    for row in log.sort_by("when").to_pylist():
        found[row["who"]][row["when"]].append(row["what"])
    return {user: list(visits.values()) for user, visits in found.items()}


def histories(log):
    found = defaultdict(list)
    for row in sorted(log.to_pylist(), key=lambda row: row["when"]):
        found[row["who"]].append(row["what"])
    return dict(found)


def windows(history, max_length=MAX_LENGTH):
    while len(history) > 1:
        yield history[-max_length - 1 :]
        history = history[:-max_length]


def config(**sections):
    base = {
        "events": {**ROLES, "max_length": MAX_LENGTH, "negatives": 12, "in_batch_negatives": 6, "exclude_seen": True},
        "embedding": {"dim": 8},
        "model": {"name": "sasrec", "dropout": 0.1},
        "train": {"epochs": 2, "batch_size": 16, "tensorboard": False, "optimizer": {"lr": 0.02}},
    }
    return {key: base.get(key, {}) | sections.get(key, {}) for key in base | sections}


def list_metrics(lists, wanted, catalogue, k=10):
    """`lists` and `wanted` are by user."""
    places = {user: [n for n, item in enumerate(lists[user][:k]) if item in own] for user, own in wanted.items()}
    gain = {user: sum(1 / np.log2(n + 2) for n in own) for user, own in places.items()}
    ideal = {user: sum(1 / np.log2(n + 2) for n in range(min(len(own), k))) for user, own in wanted.items()}
    return {
        "rows": len(wanted),
        f"ndcg@{k}": np.mean([gain[user] / ideal[user] for user in wanted]),
        f"recall@{k}": np.mean([len(places[user]) / len(wanted[user]) for user in wanted]),
        f"hit_rate@{k}": np.mean([bool(own) for own in places.values()]),
        f"mrr@{k}": np.mean([1 / (own[0] + 1) if own else 0 for own in places.values()]),
        f"coverage@{k}": len({item for user in wanted for item in lists[user][:k]}) / catalogue,
    }


class StepRecorder(Callback):
    """Writes each rank's windows and negatives, and the losses, beside the run."""

    on_all_ranks = True

    def before_training(self, state):
        self._steps = []
        self._engine = state.engine
        self._train_step = state.engine.train_step
        self._names = state.engine.encoder.catalogue.items.to_pylist()
        state.engine.train_step = self._recording

    def _recording(self, *arguments):
        if (batch := self._train_step(*arguments)) is not None:
            seen = batch.events.seen
            rows = batch.position.rows
            own = [
                seen.arrays["ids"][start:stop]
                for start, stop in zip(seen.offsets, seen.offsets[1 : rows + 1], strict=False)
            ]
            # The batch numbers its items anew. Its inverse indices count from 1, as 0 is a missing ID.
            table_rows = batch.unique_0.values()[batch.one_hot_inverse[batch.events.users :, 0].long() - 1]
            self._steps.append(
                {
                    "windows": [[self._names[item] for item in window] for window in own],
                    "negatives": table_rows[batch.negatives].tolist(),
                    "bias": batch.negative_bias.tolist(),
                }
            )
        return batch

    def after_step(self, state):
        self._steps[-1]["loss"] = state.loss

    def after_last_step(self, state):
        (state.folder / f".steps-{os.environ.get('RANK', '0')}.json").write_text(json.dumps(self._steps))


def stored_weights(run):
    stored = StoredTables(RunFolder(run).latest().rank_folders)
    head = {name.removeprefix("model/head."): t for name, t in stored.others().items() if name.startswith("model/")}
    return {"table": stored.weights("what")[0]} | head


def sasrec_queries(weights, rows):
    """One history, with two attention heads."""

    def layer(function, name, values):
        shape = [values.shape[-1:]] * (function is F.layer_norm)
        return function(values, *shape, weights[f"{name}.weight"], weights[f"{name}.bias"])

    tokens = layer(F.layer_norm, "input.norm", weights["table"][rows]) + weights["input.position.weight"][: len(rows)]
    projected = layer(F.linear, "blocks.0.project.1", layer(F.layer_norm, "blocks.0.project.0", tokens))
    queries, keys, values = projected.view(len(rows), 3, 2, -1).permute(1, 2, 0, 3)
    later = torch.full((len(rows), len(rows)), -torch.inf).triu(1)
    attention = (queries @ keys.mT / queries.shape[-1] ** 0.5 + later).softmax(-1)
    tokens = tokens + layer(F.linear, "blocks.0.merge", (attention @ values).transpose(0, 1).flatten(1))
    inner = layer(F.linear, "blocks.0.feed_forward.1", layer(F.layer_norm, "blocks.0.feed_forward.0", tokens))
    tokens = tokens + layer(F.linear, "blocks.0.feed_forward.3", inner.relu())
    return F.normalize(layer(F.layer_norm, "norm", tokens), dim=1) / TEMPERATURE


def reference(start, steps, row_of, targets_per_window, rate):
    """The losses and the last weights of SGD. `steps` has, for each step, what each rank recorded."""
    weights = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    optimizer = torch.optim.SGD(weights.values(), rate)
    losses = []
    for ranks in steps:
        items = F.normalize(weights["table"], dim=1)
        loss = 0
        for rank in ranks:
            for window in rank["windows"]:
                rows = [row_of[item] for item in window]
                for query, target in zip(sasrec_queries(weights, rows[:-1]), rows[1:], strict=True):
                    others = [(row, b) for row, b in zip(rank["negatives"], rank["bias"], strict=True) if row != target]
                    scores = items[[target, *(row for row, _ in others)]] @ query
                    loss = loss - (scores + torch.tensor([0, *(b for _, b in others)])).log_softmax(0)[0]
        loss = loss / sum(len(rank["windows"]) for rank in ranks) / targets_per_window
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: tensor.detach() for name, tensor in weights.items()}
