"""A small job, and the same job in plain PyTorch, from raw Python values and one row at a time."""

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.runs.folder import RunFolder

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel"]
DIM = 8
BATCH = 12
EPOCHS = 2
WARMUP = 3
RATES = {"sgd": 2.0, "adagrad": 0.05, "rowwise_adagrad": 0.05, "adam": 0.02}
SIZES = {"user": 11, "item": 7, "tags": 5}
# Far above rounding noise, which Adagrad's first step would otherwise magnify where a gradient is nearly zero.
EPS = 1e-4


# Per kind of task: its config, its outputs, and a row's loss from those, its label and all labels.
TASKS = {
    "squared": (
        {"type": "regression", "loss": "squared"},
        1,
        lambda out, y, ys: (out - (y - ys.mean()) / ys.std()) ** 2,
    ),
    "huber": (
        {"huber_delta": 0.5},
        1,
        lambda out, y, ys: F.smooth_l1_loss(out, torch.tensor([(y - ys.mean()) / ys.std()]).float(), beta=0.5) * 0.5,
    ),
    "log": (
        {"scale": "log"},
        1,
        lambda out, y, ys: (out - (np.log1p(y) - np.log1p(ys).mean()) / np.log1p(ys).std()) ** 2,
    ),
    "poisson": ({"loss": "poisson"}, 1, lambda out, y, ys: F.poisson_nll_loss(out, torch.tensor([y / ys.mean()]))),
    "tweedie": (
        {"tweedie_power": 1.3},
        1,
        lambda out, y, ys: out.exp() ** 0.7 / 0.7 + y / ys.mean() * out.exp() ** -0.3 / 0.3,
    ),
    "multiclass": ({"type": "multiclass"}, 4, lambda out, y, ys: F.cross_entropy(out, torch.tensor(int(y)))),
    "soft": ({"type": "binary"}, 1, lambda out, y, ys: F.binary_cross_entropy(out.sigmoid(), torch.tensor([y]))),
    "threshold": ({"threshold": 2}, 1, lambda out, y, ys: -F.logsigmoid(out if y >= 2 else -out)),
    "label": ({}, 1, lambda out, y, ys: F.binary_cross_entropy_with_logits(out, torch.tensor([float(y)]))),
}


def rows(count, tasks=("label",)):
    table = _rows(count)
    rng = np.random.default_rng(1)
    for task in [task for task in tasks if task != "label"]:
        values = rng.random(count).round(2) if task == "soft" else rng.integers(0, 4, count)
        table = table.append_column(task, pa.array(values, mask=rng.random(count) < 0.1))
    return table if "label" in tasks else table.drop_columns("label")


def _rows(count):
    rng = np.random.default_rng(0)
    tags = [rng.integers(0, 5, rng.integers(0, 4)).tolist() for _ in range(count)]
    return pa.table(
        {
            "user": pa.array(rng.integers(0, 11, count), mask=rng.random(count) < 0.2),
            "friend": rng.integers(0, 11, count),
            "item": rng.integers(0, 7, count),
            "tags": tags,
            "tag_weights": [rng.random(len(ids)).round(2).tolist() for ids in tags],
            "history": [rng.integers(0, 7, rng.integers(0, 6)).tolist() for _ in range(count)],
            "x": rng.normal(size=count).round(3),
            "importance": rng.integers(1, 4, count) / 2,
            "label": pa.array(rng.integers(0, 2, count), mask=rng.random(count) < 0.1),
        }
    )


def config(optimizer, sharding="auto", frozen=False, batch_norm=False, device="cpu", tasks=("label",), **embedding):
    return {
        "tasks": {task: TASKS[task][0] for task in tasks},
        "data": {"weight": "importance", "shuffle": False, "valid_ratio": 0},
        "features": {
            "user": {"type": "id"},
            "friend": {"table": "user"},
            "item": {"type": "id"},
            "history": {"table": "item"},
            "tags": {"weights": "tag_weights", "pooling": "mean"},
            "x": {"type": "number", "scale": "none", "buckets": 0},
        },
        "sequences": {"history": {"columns": ["history"], "newest": "last", "max_length": 4}},
        "embedding": {
            "dim": DIM,
            "encoding": "identity",
            "init_range": [-0.3, 0.3],
            "sharding": sharding,
            "optimizer": {"name": optimizer, "lr": 0 if frozen else RATES[optimizer], "eps": EPS},
            "tables": {name: {"size": size} for name, size in SIZES.items()},
            **embedding,
        },
        "model": {"name": "support.heads:Tiny", "batch_norm": batch_norm},
        "train": {
            "batch_size": BATCH,
            "epochs": EPOCHS,
            "warmup_steps": WARMUP,
            "decay": "linear",
            "clip_norm": 0.3,
            "optimizer": {"name": "sgd", "lr": 0 if frozen else 0.3},
            "tensorboard": False,
            "device": device,
        },
    }


def stored_weights(run):
    stored = StoredTables(RunFolder(run).latest().rank_folders)
    head = {
        name.removeprefix("model/head.layers."): t for name, t in stored.others().items() if name.startswith("model/")
    }
    return {name: stored.weights(name)[0] for name in SIZES} | head


class RowWiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps):
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for table in group["params"]:
            if table.grad is not None:
                gradient = table.grad.to_dense()
                total = self.state[table]["sum"] = self.state[table].get("sum", 0) + gradient.square().mean(1, True)
                table -= group["lr"] * gradient / (total.sqrt() + group["eps"])


def reference(table, start, optimizer, batch_norm=False, l2=0.0, whole_table=False, fused_adam=False, tasks=("label",)):
    """The weights after training from `start`."""
    tables = {name: nn.Embedding.from_pretrained(start[name].clone(), False, sparse=not whole_table) for name in SIZES}
    widths = [TASKS[task][1] for task in tasks]
    labels = {task: table[task].drop_null().to_numpy() for task in tasks}
    head = nn.Sequential(
        nn.Linear(5 * DIM + 1, 8),
        nn.BatchNorm1d(8) if batch_norm else nn.Identity(),
        nn.Tanh(),
        nn.Linear(8, sum(widths)),
    )
    head.load_state_dict({name: start[name] for name in head.state_dict() if name in start}, strict=False)
    weights = [module.weight for module in tables.values()]
    kinds = {
        "sgd": torch.optim.SGD,
        "adagrad": torch.optim.Adagrad,
        "rowwise_adagrad": RowWiseAdagrad,
        "adam": torch.optim.SparseAdam,
    }
    sparse = kinds[optimizer](weights, RATES[optimizer], **({} if optimizer == "sgd" else {"eps": EPS}))
    dense = torch.optim.SGD(head.parameters(), 0.3)

    def vectors(name, ids):
        return tables[name](torch.tensor([i for i in ids if i is not None], dtype=torch.long))

    def inputs(row):
        tags = torch.tensor(row["tag_weights"]) @ vectors("tags", row["tags"]) / max(len(row["tags"]), 1)
        singles = [
            vectors(table, [row[name]]).sum(0)
            for name, table in (("friend", "user"), ("item", "item"), ("user", "user"))
        ]
        events = vectors("item", row["history"][::-1][:4])
        history = (events / torch.arange(1, len(events) + 1)[:, None]).sum(0)
        fields = torch.cat([*singles, tags])
        return torch.cat([fields, torch.tensor([row["x"]]), history]), fields.square().sum() + events.square().sum()

    records = table.to_pylist()
    batches = [records[first : first + BATCH] for first in range(0, len(records), BATCH)] * EPOCHS
    for step, batch in enumerate(batches):
        rate = min((step + 1) / WARMUP, 1) * (1 - 0.9 * max(step - WARMUP, 0) / (len(batches) - WARMUP - 1))
        sparse.param_groups[0]["lr"] = RATES[optimizer] * rate
        dense.param_groups[0]["lr"] = 0.3 * rate
        features, squares = zip(*map(inputs, batch), strict=True)
        loss = (
            sum(
                TASKS[task][2](output, row[task], labels[task]).sum() * row["importance"]
                for outputs, row in zip(head(torch.stack(features)), batch, strict=True)
                for task, output in zip(tasks, outputs.split(widths), strict=True)
                if row[task] is not None
            )
            if any(row[task] is not None for row in batch for task in tasks)
            else head(torch.stack(features)).sum() * 0
        )
        loss = loss / len(batch)
        loss = loss + l2 / 2 * (sum(w.square().sum() for w in weights) if whole_table else sum(squares) / len(batch))
        sparse.zero_grad()
        dense.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 0.3)
        if whole_table:
            for weight in weights:
                weight.grad = weight.grad.to_sparse(1)
        if fused_adam:  # FBGEMM adds epsilon after the bias correction, and SparseAdam before it
            sparse.param_groups[0]["eps"] = EPS * (1 - 0.999 ** (step + 1)) ** 0.5
        sparse.step()
        dense.step()
    return {name: module.weight.detach() for name, module in tables.items()} | head.state_dict()


def assert_matches(run, expected, start, tolerance=1e-5):
    found = stored_weights(run)
    assert found.keys() == expected.keys()
    for name, weights in expected.items():
        torch.testing.assert_close(
            found[name], weights, atol=tolerance, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
    assert all((found[name] - start[name]).abs().max() > 0.01 for name in SIZES), "a table hardly moved"
