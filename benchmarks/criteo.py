"""Criteo-shaped DeepFM from Parquet, against plain PyTorch on tensors in memory and against the head alone."""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import jobs
from common import REPEATS, Result, compared, interleaved, scaled

from jagline.trainer.runtime.machine import tune_allocators, usable_cores

STEPS = 128
_BASELINE_STEPS = 48
_WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Baseline:
    """One way to train the same head in plain PyTorch, with or without the settings that jagline makes itself."""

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
    """Returns a baseline's rows per second, on batches that are ready on the device."""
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

    shapes = Shapes(tuple(map(str, range(jobs.TABLES))), jobs.DIM, jobs.NUMBERS, (), ("label",))
    head = DeepFM(shapes, load_config(jobs.CRITEO).model).to(device)
    if baseline.onednn and device == "cpu":
        speed_up_linear_layers(head, jobs.BATCH)
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(head.parameters(), fused=True)]
    # Without tables, the head gets these in place of looked-up embeddings.
    fixed_fields = (torch.randn(jobs.BATCH, jobs.TABLES, jobs.DIM, device=device) / 100).requires_grad_()
    if baseline.with_tables:
        tables = torch.nn.ModuleList(torch.nn.Embedding(jobs.TABLE_ROWS, jobs.DIM, sparse=True) for _ in shapes.fields)
        tables.to(device)
        for weights in tables.parameters():
            torch.nn.init.uniform_(weights, -0.01, 0.01)
        optimizers.append(torch.optim.Adagrad(tables.parameters(), 0.02))

    def step(ids: torch.Tensor, numbers: torch.Tensor, labels: torch.Tensor) -> None:
        if baseline.with_tables:
            fields = torch.stack([lookup(column) for lookup, column in zip(tables, ids.T, strict=True)], 1)
        else:
            fixed_fields.grad = None
            fields = fixed_fields[: len(ids)]
        logits = head(Inputs(fields, numbers, []))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float())
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Reading the loss waits for the device.

    ready = list(zip(batches("C"), batches("I"), batches("label"), strict=True))
    for batch in ready[:_WARM_UP_STEPS]:
        step(*batch)
    began = time.perf_counter()
    for batch in ready[_WARM_UP_STEPS:]:
        step(*batch)
    return (len(table) - _WARM_UP_STEPS * jobs.BATCH) / (time.perf_counter() - began)


def _compared_with_baselines(speeds: dict[str, list[float]], setting: str, cores: int | None) -> list[Result]:
    """Returns jagline's speed against each baseline. A ratio of times is the inverse of the ratio of speeds."""
    ours = speeds[f"ours {setting}"]

    def against_sparse(variant: str, side: str, at_least: float | None = None) -> Result:
        title = f"Criteo-shaped, speed against sparse `nn.Embedding` {variant}, {setting}"
        return compared(title, ours, speeds[f"{side} {setting}"], "rows/s", at_least=at_least)

    def against_head(variant: str, side: str, at_most: float | None = None) -> Result:
        title = f"Criteo-shaped, time against the head alone {variant}, {setting}"
        return compared(title, speeds[f"{side} {setting}"], ours, "rows/s", at_most=at_most)

    return [
        against_sparse("as PyTorch comes", "sparse"),
        against_sparse("with equal allocator settings", "tuned", at_least=1.5),
        against_sparse("with jagline's linear layers too", "tuned_onednn"),
        against_head("as PyTorch runs it", "head"),
        against_head("as jagline runs it", "head_onednn", at_most=1.2 if cores == 1 else 1.35),
    ]


def measure(folder: Path) -> Iterator[Result]:
    import torch

    path = jobs.criteo_file(folder, max(scaled(STEPS), 2 * _WARM_UP_STEPS) * jobs.BATCH)
    gpus = torch.cuda.device_count()
    launch_seconds = []

    def one_rank(cores: int | None) -> float:
        job = jobs.train(jobs.CRITEO, "--data", path, cores=cores)
        launch_seconds.append(job.seconds_to_first_step)
        return job.rows_per_second

    def two_ranks() -> float:
        return jobs.train(jobs.CRITEO, "--nproc=2", "--data", path, cores=None if gpus else 2).rows_per_second

    def baseline(cores: int | None, name: str) -> float:
        return float(jobs.finish(jobs.start([__file__, path, name], cores)).output.split()[-1])

    cores_by_setting = {"GPU": None} if gpus else {"1 core": 1, f"{usable_cores()} cores": usable_cores()}
    sides = {}
    for setting, cores in cores_by_setting.items():
        sides[f"ours {setting}"] = partial(one_rank, cores)
        sides |= {f"{name} {setting}": partial(baseline, cores, name) for name in BASELINES}
    if (gpus or usable_cores()) > 1:
        sides["two ranks"] = two_ranks
    speeds = interleaved(sides)

    for setting, cores in cores_by_setting.items():
        yield from _compared_with_baselines(speeds, setting, cores)
    if "two ranks" in speeds:
        alone = speeds["ours GPU" if gpus else "ours 1 core"]
        yield compared("Criteo-shaped, speed of 2 ranks against 1", speeds["two ranks"], alone, "rows/s", at_least=1.6)
    import_seconds = median(jobs.seconds_to_import_torchrec() for _ in range(REPEATS))
    detail = f"importing torchrec alone takes {import_seconds:.1f} s"
    yield Result("Criteo-shaped, launch to the first step", launch_seconds, " s", detail=detail)


if __name__ == "__main__":
    chosen = BASELINES[sys.argv[2]]
    if chosen.allocators:
        tune_allocators()
    else:
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    print(plain_pytorch(sys.argv[1], chosen))
