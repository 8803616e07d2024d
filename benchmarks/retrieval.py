"""An epoch of SASRec beside a padded one in plain PyTorch, and `POST /recommend` on a million items."""

import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from common import Result, interleaved, ratios, scaled
from serving import recommend_latency
from torch import Tensor, nn

from jagline.trainer import export, recommend, train

USERS = 22_000
ITEMS = 12_000
DIM = 64
MAX_LENGTH = 50
BATCH = 256
NEGATIVES = 640
DROPOUT = 0.4
TEMPERATURE = 0.07
_KEYS = ["model.name=sasrec", "events.user=user", "events.item=item", "events.time=time", "train.tensorboard=false"]
_EPOCHS = 3
_REQUESTS = 300
_EVENTS_PER_USER = 20


def reviews_log() -> pa.Table:
    """Returns a log shaped like Amazon Beauty: eight events a user on average, with long tails of users and items."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(4 + (rng.pareto(1.9, scaled(USERS)) * 4).astype(int), MAX_LENGTH + 1)
    users = np.repeat(np.arange(len(lengths)), lengths)
    return pa.table(
        {"user": users, "item": (ITEMS * rng.random(len(users)) ** 2).astype(int), "time": np.arange(len(users))}
    )


class PaddedSASRec(nn.Module):
    """A SASRec of the same size as jagline's.

    To be a fair baseline, its table is sparse, and only real events reach the loss.
    """

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS + 1, DIM, 0, sparse=True)
        self.positions = nn.Embedding(MAX_LENGTH, DIM)
        self.block = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, DROPOUT, batch_first=True, norm_first=True)
        # jagline's SASRec has no dropout in these two places either.
        self.block.self_attn.dropout = 0.0
        self.block.dropout = nn.Identity()
        self.first_norm = nn.LayerNorm(DIM)
        self.last_norm = nn.LayerNorm(DIM)
        self.causal = nn.Transformer.generate_square_subsequent_mask(MAX_LENGTH)

    def forward(self, windows: Tensor) -> Tensor:
        real = windows[:, 1:] > 0
        tokens = F.dropout(self.first_norm(self.items(windows[:, :-1])) + self.positions.weight, DROPOUT)
        queries = F.normalize(self.last_norm(self.block(tokens, self.causal, is_causal=True)[real])) / TEMPERATURE
        targets = (queries * F.normalize(self.items(windows[:, 1:][real]))).sum(1, keepdim=True)
        negatives = queries @ F.normalize(self.items(torch.randint(1, ITEMS + 1, (NEGATIVES,)))).T
        return F.cross_entropy(torch.cat([targets, negatives], 1), torch.zeros(len(queries), dtype=torch.long))


def padded_epoch(log: pa.Table) -> float:
    """Returns the CPU seconds of one epoch of the padded model."""
    users = log["user"].to_numpy()
    model = PaddedSASRec()
    windows = torch.zeros(users[-1] + 1, MAX_LENGTH + 1, dtype=torch.long)
    positions = np.arange(len(users)) - np.searchsorted(users, users)
    windows[users.copy(), positions] = torch.tensor(log["item"].to_numpy() + 1)  # Row 0 of the table is padding.
    table, *others = model.parameters()
    optimizers = [torch.optim.Adagrad([table], 0.05), torch.optim.Adam(others, 0.003)]
    torch.sparse.check_sparse_tensor_invariants.disable()
    began = time.process_time()
    for rows in torch.randperm(len(windows)).split(BATCH):
        model(windows[rows]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return time.process_time() - began


def our_epoch(log: pa.Table, folder: Path) -> float:
    """Returns the CPU seconds that one more epoch adds to a jagline job, loading included."""

    def job(epochs: int) -> float:
        keys = [f"train.batch_size={BATCH}", f"train.epochs={epochs}", f"train.eval_every_epochs={epochs}"]
        keys += ["data.valid_ratio=0", "train.threads=1", "train.device=cpu"]
        began = time.process_time()
        train(None, [*_KEYS, *keys], events=log, out=tempfile.mkdtemp(dir=folder))
        return time.process_time() - began

    return (job(1 + _EPOCHS) - job(1)) / _EPOCHS


def epoch_time(folder: Path) -> Result:
    log = reviews_log()
    torch.set_num_threads(1)
    our_epoch(log[:2000], folder)  # This untimed job pays for the imports.
    seconds = interleaved({"ours": lambda: our_epoch(log, folder), "padded": lambda: padded_epoch(log)})
    detail = f"{median(seconds['ours']):.2f} and {median(seconds['padded']):.2f} CPU-seconds for {len(log):,} events"
    speed = ratios(seconds["padded"], seconds["ours"])
    return Result("SASRec's epoch, speed against a padded one", speed, at_least=3, detail=detail)


def serving_results(folder: Path) -> Iterator[Result]:
    """Measures the server's latency and recall on a million items.

    The model is trained only briefly, so its vectors have few clusters, which is the hard case for an index.
    """
    items = scaled(1_000_000)
    run = folder / "retrieval-run"
    bundle = folder / "retrieval-bundle"
    order = np.random.default_rng(0).permutation(items)
    log = pa.table({"user": np.arange(items) // _EVENTS_PER_USER, "item": order, "time": np.arange(items)})
    train(None, [*_KEYS, "train.max_steps=50", "data.valid_ratio=0"], events=log, out=run)
    export(run, bundle)
    asked = log[: _EVENTS_PER_USER * _REQUESTS]
    exact = recommend(run, asked).sort_by("user")["items"].to_pylist()
    histories = asked["item"].to_numpy().reshape(-1, _EVENTS_PER_USER).tolist()
    latency, served = recommend_latency(f"`/recommend` on {items:,} items", bundle, histories)
    yield latency
    recall = fmean(len(set(answer) & set(best)) / len(best) for answer, best in zip(served, exact, strict=True))
    yield Result("Its recall of the exact top ten", [recall], "", at_least=0.95)


def measure(folder: Path) -> Iterator[Result]:
    logging.getLogger("jagline").setLevel(logging.WARNING)
    yield epoch_time(folder)
    yield from serving_results(folder)
