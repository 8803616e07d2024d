"""CPU time to validation AUC 0.98 on Frappe. FRAPPE_DATA names the folder that examples/prepare_frappe.py wrote."""

import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from common import Result, compared, interleaved
from sklearn.metrics import roc_auc_score
from torch import nn

from jagline.trainer import train
from jagline.trainer.runtime.environment import import_torchrec

GOAL = 0.98


def bars_deepfm(data: Path) -> float:
    """Returns the CPU seconds that DeepFM with the BARS settings takes to reach the goal.

    Those are dimension 10, three layers of 400 with batch norm and dropout 0.2, dense Adam, and an L2 penalty of 0.05.
    """
    began = time.process_time()
    torch.manual_seed(0)
    # Each row is its label, followed by its IDs.
    rows, valid = (
        torch.from_numpy(np.stack(pq.read_table(data / f"{name}.parquet").columns, 1)) for name in ("train", "valid")
    )
    table_rows = int(max(rows.max(), valid.max())) + 1
    fields = rows.shape[1] - 1
    vectors, weights = (
        nn.Embedding.from_pretrained(torch.randn(table_rows, dim) * 1e-4, freeze=False) for dim in (10, 1)
    )
    layers = [
        (nn.Linear(width, 400), nn.BatchNorm1d(400), nn.ReLU(), nn.Dropout(0.2)) for width in (10 * fields, 400, 400)
    ]
    deep = nn.Sequential(*(layer for group in layers for layer in group), nn.Linear(400, 1))
    groups = [{"params": [vectors.weight, weights.weight], "weight_decay": 0.05}, {"params": list(deep.parameters())}]
    optimizer = torch.optim.Adam(groups, 1e-3, fused=True)

    def logits(ids: torch.Tensor) -> torch.Tensor:
        embedded = vectors(ids)
        pairs = 0.5 * (embedded.sum(1).square() - embedded.square().sum(1)).sum(1)
        return torch.as_tensor(weights(ids).sum((1, 2)) + pairs + deep(embedded.flatten(1))[:, 0])

    best_auc = 0.0
    for _ in range(100):
        deep.train()
        for batch in rows[torch.randperm(len(rows))].split(4096):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits(batch[:, 1:]), batch[:, 0].float()).backward()
            optimizer.step()
        deep.eval()
        with torch.no_grad():
            auc = roc_auc_score(valid[:, 0] > 0, torch.cat([logits(batch[:, 1:]) for batch in valid.split(4096)]))
        if auc >= GOAL:
            return time.process_time() - began
        if auc <= best_auc:
            for group in optimizer.param_groups:
                group["lr"] /= 10
        best_auc = max(best_auc, auc)
    return float("inf")


def ours(data: Path, folder: Path) -> float:
    """Returns the CPU seconds of the whole job, with its inference, validation and checkpoints."""
    began = time.process_time()
    keys = ["train.device=cpu", "train.threads=1"]
    metrics = train(
        "frappe_quick",
        keys,
        data=data / "train.parquet",
        valid=data / "valid.parquet",
        out=tempfile.mkdtemp(dir=folder),
    )
    return time.process_time() - began if metrics["valid"]["auc"] >= GOAL else float("inf")


def measure(folder: Path) -> list[Result]:
    if "FRAPPE_DATA" not in os.environ:
        print("Skipping Frappe: set FRAPPE_DATA to the folder that examples/prepare_frappe.py wrote.", file=sys.stderr)
        return []
    logging.getLogger("jagline").setLevel(logging.WARNING)
    import_torchrec()
    torch.set_num_threads(1)
    data = Path(os.environ["FRAPPE_DATA"])
    seconds = interleaved({"ours": lambda: ours(data, folder), "bars": lambda: bars_deepfm(data)})
    title = f"Frappe, CPU time to validation AUC {GOAL}, against the BARS DeepFM"
    return [compared(title, seconds["ours"], seconds["bars"], "CPU-seconds, without imports", 1, at_most=1 / 3)]
