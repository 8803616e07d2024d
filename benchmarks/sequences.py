"""Whole training steps on PCVR data, tables included: jagged and pipelined, against a padded HyFormer."""

import json
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import median

import jobs
import torch
from common import Result, interleaved, ratios
from feeding import Loader
from padded import PaddedHyFormer, padded_batches
from pcvr_loading import pcvr_loader

BATCH = 64
_KEYS = [f"train.batch_size={BATCH}", "model.dropout=0"]
_HYFORMER = ["model.name=hyformer", "embedding.dim=64"]


def _seconds_per_step(run: Callable[[], object], steps: int) -> Callable[[], float]:
    """Returns a side for `interleaved`, which calls `run` and divides its time by its steps."""

    def timed() -> float:
        began = time.perf_counter()
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    timed()  # The first steps also allocate and trace, so they do not count.
    return timed


def ours(loader: Loader, steps: int) -> Callable[[], float]:
    """Returns a timer of jagline's training step, on batches that are ready."""
    from jagline.trainer.engine import Engine
    from jagline.trainer.runtime.distributed import join

    engine = Engine(loader.encoder, join(loader.config.train))
    batches = list(islice(loader.batches(0, str(engine.world.device)), steps))

    def train() -> None:
        source = iter(batches)
        while engine.train_step(source, step=1) is not None:
            engine.guard.results()

    return _seconds_per_step(train, steps)


def padded(data: Path, loader: Loader, steps: int) -> Callable[[], float]:
    """Returns a timer of the padded HyFormer's training step, on batches that are ready."""
    from jagline.trainer.network.embedder import shapes_of
    from jagline.trainer.tasks.registry import Tasks

    device = "cuda" if torch.cuda.is_available() else "cpu"
    schema = json.loads((data / "schema.json").read_text())
    model = PaddedHyFormer(
        schema, shapes_of(loader.encoder.layout, Tasks(loader.encoder.config)), loader.config.model
    ).to(device)
    tables = [*model.fields.parameters(), *model.events.parameters()]
    dense = [parameter for parameter in model.parameters() if not any(parameter is table for table in tables)]
    optimizers = [torch.optim.Adagrad(tables, 0.05), torch.optim.AdamW(dense, fused=True)]
    batches = [
        {key: value.to(device) for key, value in batch.items()} for batch in islice(padded_batches(data, BATCH), steps)
    ]

    def run() -> None:
        for batch in batches:
            torch.nn.functional.binary_cross_entropy_with_logits(model(batch)[:, 0], batch["label"]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    with torch.sparse.check_sparse_tensor_invariants(False):
        return _seconds_per_step(run, steps)


def measure(folder: Path) -> list[Result]:
    sides = {}
    for scale, steps in ((1.0, 2), (0.05, 8)):
        data = jobs.pcvr_folder(folder, 1000, scale, "--max-vocab=100000")
        loader = pcvr_loader(data, *_KEYS, *_HYFORMER)
        sides |= {f"hyformer {scale}": ours(loader, steps), f"padded {scale}": padded(data, loader, 1)}
        if scale == 1:
            sides["default 1.0"] = ours(pcvr_loader(data, *_KEYS), 8)
    seconds = interleaved(sides)

    def result(title: str, model: str, length_scale: float, target: float) -> Result:
        baseline = seconds[f"padded {length_scale}"]
        jagged = seconds[f"{model} {length_scale}"]
        detail = f"{BATCH / median(jagged):,.1f} and {BATCH / median(baseline):,.1f} rows/s"
        return Result(
            f"{title} step, speed against the padded HyFormer",
            ratios(baseline, jagged),
            at_least=target,
            detail=detail,
        )

    return [
        result("Full lengths, HyFormer's", "hyformer", 1.0, target=1.5),
        result("Length scale 0.05, HyFormer's", "hyformer", 0.05, target=8),
        result("Full lengths, the default model's", "default", 1.0, target=10),
    ]
