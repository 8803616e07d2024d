"""Criteo-shaped DeepFM from Parquet, against plain PyTorch on tensors in memory and against the head alone."""

import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import jobs
from common import Result, interleaved, ratios, scaled

from jagline.trainer.runtime.machine import tune_allocators, usable_cores

STEPS = 128
_BASELINE_STEPS = 48
_WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Baseline:
    """Plain PyTorch with the same head, and which of the settings that `jagline` makes for itself it borrows."""

    with_tables: bool
    allocators: bool
    onednn: bool  # makes a difference only on an AMD processor with AVX-512


BASELINES = {
    "sparse": Baseline(with_tables=True, allocators=False, onednn=False),
    "tuned": Baseline(with_tables=True, allocators=True, onednn=False),
    "tuned_onednn": Baseline(with_tables=True, allocators=True, onednn=True),
    "head": Baseline(with_tables=False, allocators=True, onednn=False),
    "head_onednn": Baseline(with_tables=False, allocators=True, onednn=True),
}


def plain_pytorch(path: str, baseline: Baseline) -> float:
    """Rows per second on batches that are ready on the device."""
    import numpy as np
    import pyarrow.parquet as pq
    import torch

    from jagline.configs import load_config
    from jagline.trainer.models import Inputs, Shapes
    from jagline.trainer.models.deepfm import DeepFM
    from jagline.trainer.network.onednn import speed_up_linear_layers

    torch.set_num_threads(usable_cores())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = pq.read_table(path).slice(0, (_BASELINE_STEPS + _WARM_UP_STEPS) * jobs.BATCH)

    def batches(prefix: str) -> tuple[torch.Tensor, ...]:
        columns = [table[name].to_numpy() for name in table.column_names if name.startswith(prefix)]
        return torch.from_numpy(np.stack(columns, 1)).to(device).split(jobs.BATCH)

    shapes = Shapes(tuple(map(str, range(jobs.TABLES))), 16, jobs.NUMBERS, (), ("label",))
    head = DeepFM(shapes, load_config(jobs.CRITEO).model).to(device)
    if baseline.onednn and device == "cpu":
        speed_up_linear_layers(head, jobs.BATCH)
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(head.parameters(), fused=True)]
    fields = (torch.randn(jobs.BATCH, jobs.TABLES, 16, device=device) / 100).requires_grad_()
    if baseline.with_tables:
        tables = torch.nn.ModuleList(torch.nn.Embedding(jobs.TABLE_ROWS, 16, sparse=True) for _ in shapes.fields).to(
            device
        )
        for weights in tables.parameters():
            torch.nn.init.uniform_(weights, -0.01, 0.01)
        optimizers.append(torch.optim.Adagrad(tables.parameters(), 0.02))
    rows = 0
    began = time.perf_counter()
    for step, (ids, numbers, labels) in enumerate(zip(batches("C"), batches("I"), batches("label"), strict=True)):
        if baseline.with_tables:
            fields = torch.stack([lookup(column) for lookup, column in zip(tables, ids.T, strict=True)], 1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            head(Inputs(fields[: len(ids)], numbers, [])), labels.float()
        )
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if fields.is_leaf:
            fields.grad = None
        loss.item()
        rows += len(ids)
        if step + 1 == _WARM_UP_STEPS:
            rows = 0
            began = time.perf_counter()
    return rows / (time.perf_counter() - began)


def measure(folder: Path) -> list[Result]:
    import torch

    path = jobs.criteo_file(folder, max(scaled(STEPS), 2 * _WARM_UP_STEPS) * jobs.BATCH)
    starts = []

    def ours(cores: int | None, *keys: str) -> float:
        run = jobs.train(jobs.CRITEO, *keys, "--data", path, cores=cores)
        if not keys:
            starts.append(jobs.seconds_to_first_step(run))
        return float(run["rows_per_second"])

    def plain(cores: int | None, side: str) -> float:
        return float(jobs.finish(jobs.start([__file__, path, side], cores))[0].split()[-1])

    gpus = torch.cuda.device_count()
    settings = {"GPU": None} if gpus else {"1 core": 1, f"{usable_cores()} cores": usable_cores()}
    sides = {}
    for name, cores in settings.items():
        sides |= {
            f"ours {name}": partial(ours, cores),
            **{f"{side} {name}": partial(plain, cores, side) for side in BASELINES},
        }
    if (gpus or usable_cores()) > 1:
        sides["two ranks"] = partial(ours, None if gpus else 2, "--nproc=2")
    speeds = interleaved(sides)

    def result(name: str, top: str, bottom: str, **target: float) -> Result:
        detail = " and ".join(f"{median(speeds[side]):,.0f}" for side in (top, bottom))
        return Result(name, ratios(speeds[top], speeds[bottom]), detail=f"{detail} rows/s", **target)  # type: ignore[arg-type]

    results = []
    for name in settings:
        our_side = f"ours {name}"
        against_sparse = "Criteo-shaped, speed against sparse `nn.Embedding`"
        against_head = "Criteo-shaped, time against the head alone"
        most = 1.2 if settings[name] == 1 else 1.35
        results += [
            result(f"{against_sparse} as PyTorch comes, {name}", our_side, f"sparse {name}"),
            result(f"{against_sparse} with equal allocator settings, {name}", our_side, f"tuned {name}", at_least=1.5),
            result(f"{against_sparse} with jagline's linear layers too, {name}", our_side, f"tuned_onednn {name}"),
            result(f"{against_head} as PyTorch runs it, {name}", f"head {name}", our_side),
            result(f"{against_head} as jagline runs it, {name}", f"head_onednn {name}", our_side, at_most=most),
        ]
    if "two ranks" in speeds:
        results.append(
            result(
                "Criteo-shaped, speed of 2 ranks against 1", "two ranks", f"ours {next(iter(settings))}", at_least=1.6
            )
        )
    imports = interleaved({"torchrec": jobs.seconds_to_import_torchrec})["torchrec"]
    return [
        *results,
        Result(
            "Criteo-shaped, launch to the first step",
            starts,
            " s",
            detail=f"importing torchrec alone takes {median(imports):.1f} s",
        ),
    ]


if __name__ == "__main__":
    chosen = BASELINES[sys.argv[2]]
    if chosen.allocators:
        tune_allocators()
    else:
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    print(plain_pytorch(sys.argv[1], chosen))
