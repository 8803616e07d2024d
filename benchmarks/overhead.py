"""The host's time for a step, at a batch so small that nothing else counts, against a bare TorchRec pipeline."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import jobs
import torch
from common import Result, compared, scaled

from jagline.trainer import Callback

BATCH = 8
STEPS = 200
_REPEATS = 3
_EPOCHS_PER_REPEAT = 5
# On a CPU the step is one thread's work, whose CPU time is steadier than the wall clock.
clock = time.perf_counter if torch.cuda.is_available() else time.thread_time


def bare_pipeline(batches: list[Any], config: Any, device: Any) -> Callable[[], float]:
    """Returns a function that trains on the batches as a TorchRec user would, and gives the seconds a step.

    It has the same head, tables and optimizers as jagline, and no checks or bookkeeping.
    """
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    from jagline.trainer.models import Inputs, Shapes
    from jagline.trainer.models.deepfm import DeepFM

    names = batches[0].pooled_0.keys()

    class Scorer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.head = DeepFM(Shapes(tuple(names), jobs.DIM, jobs.NUMBERS, (), ("label",)), config.model)

        def forward(self, pooled: Any, dense: Any, labels: Any) -> Any:
            logits = self.head(Inputs(pooled.values().view(-1, len(names), jobs.DIM), dense, []))
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels), logits.detach()

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tables = [EmbeddingBagConfig(config.embedding.size, jobs.DIM, name, feature_names=[name]) for name in names]
            self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
            self.scorer = Scorer().to(device)

        def forward(self, batch: Any) -> Any:
            return self.scorer(self.tables(batch.pooled_0), batch.dense, batch.labels)

    model = Model()
    apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.02})
    optimizer = torch.optim.AdamW(model.scorer.parameters(), fused=True)
    pipeline = TrainPipelineSparseDist(DistributedModelParallel(model, device=device), optimizer, device)

    def timed() -> float:
        source = iter(batches)
        began = clock()
        for _ in batches:
            pipeline.progress(source)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (clock() - began) / len(batches)

    return timed


class Turns(Callback):
    """Times jagline's whole loop for an epoch, and then the bare pipeline on the same batches."""

    def __init__(self, steps: int) -> None:
        self.our_seconds: list[float] = []
        self.bare_seconds: list[float] = []
        self._steps = steps
        self._batches: list[Any] = []
        self._began = 0.0
        self._time_bare_step: Callable[[], float] | None = None

    @contextmanager
    def open_ready_batches(self, feed: AbstractContextManager[Iterable[Any]]) -> Iterator[Iterator[Any]]:
        """Makes all of an epoch's batches before its clock starts, since the bare pipeline gets them ready too."""
        with feed as batches:
            self._batches[:] = batches
        self._began = clock()
        yield iter(self._batches)

    def after_step(self, state: Any) -> None:
        if state.progress.epoch_step != self._steps:
            return
        state.engine.guard.check()
        self.our_seconds.append((clock() - self._began) / self._steps)
        if self._time_bare_step is None:
            self._time_bare_step = bare_pipeline(self._batches, state.config, state.engine.world.device)
        self.bare_seconds.append(self._time_bare_step())


def _median_milliseconds(seconds: list[float]) -> list[float]:
    """Returns one median for each repeat, from the steps' seconds in every epoch but the first, which warms up."""
    return [1e3 * median(seconds[1 + repeat :: _REPEATS]) for repeat in range(_REPEATS)]


def measure(folder: Path) -> list[Result]:
    from jagline.trainer import train
    from jagline.trainer.training.feeds import FileFeed

    steps = max(scaled(STEPS), 20)
    path = jobs.criteo_file(folder, steps * BATCH)
    turns = Turns(steps)
    open_feed = FileFeed.open
    FileFeed.open = lambda *arguments: turns.open_ready_batches(open_feed(*arguments))
    keys = {"train.batch_size": BATCH, "train.epochs": 1 + _REPEATS * _EPOCHS_PER_REPEAT, "train.threads": 1}
    keys |= {"embedding.cpu_update": "fbgemm", "embedding.size": 1000, "embedding.encoding": "hash"}
    train(jobs.CRITEO, keys, data=path, out=folder / "overhead-run", callbacks=[turns])

    ours = _median_milliseconds(turns.our_seconds)
    bare = _median_milliseconds(turns.bare_seconds)
    return [compared("A step at batch 8, time against a bare TorchRec pipeline", ours, bare, "ms", 2, at_most=0.8)]
