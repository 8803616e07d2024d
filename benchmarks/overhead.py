"""The host's time for a step, at a batch so small that nothing else counts, against a bare TorchRec pipeline."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import jobs
import torch
from common import Result, ratios, scaled

BATCH = 8
STEPS = 200
TURNS = 5
# On a CPU the step is one thread's work, and its own time is the steadier figure.
clock = time.perf_counter if torch.cuda.is_available() else time.thread_time


def bare_pipeline(batches: list[Any], config: Any, device: Any) -> Callable[[], float]:
    """What a TorchRec user would write: the same head, tables and optimizers, and no checks or bookkeeping."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    from jagline.trainer.models import Inputs, Shapes
    from jagline.trainer.models.deepfm import DeepFM

    names = batches[0].pooled_0.keys()

    class Scorer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.head = DeepFM(Shapes(tuple(names), 16, jobs.NUMBERS, (), ("label",)), config.model)

        def forward(self, pooled: Any, dense: Any, labels: Any) -> Any:
            logits = self.head(Inputs(pooled.values().view(-1, len(names), 16), dense, []))
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels), logits.detach()

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tables = [EmbeddingBagConfig(config.embedding.size, 16, name, feature_names=[name]) for name in names]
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


def measure(folder: Path) -> list[Result]:
    import tempfile

    from jagline.trainer import Callback, train
    from jagline.trainer.training.feeds import FileFeed

    steps = max(scaled(STEPS), 20)
    path = jobs.criteo_file(folder, steps * BATCH)
    batches: list[Any] = []
    seconds: dict[str, list[float]] = {"ours": [], "bare": []}
    open_feed = FileFeed.open

    class Ready:
        """The epoch's batches, made before its clock starts, as the bare pipeline's are."""

        def __init__(self, feed: FileFeed, *arguments: Any) -> None:
            with open_feed(feed, *arguments) as made:
                batches[:] = made

        def __enter__(self) -> Iterator[Any]:
            turns.began = clock()
            return iter(batches)

        def __exit__(self, *_: object) -> None: ...

    class Turns(Callback):
        """The whole of jagline's loop for an epoch, and then the bare pipeline on the same batches."""

        began = 0.0
        bare = None

        def after_step(self, state: Any) -> None:
            if state.progress.epoch_step == steps:
                state.engine.guard.check()
                seconds["ours"].append((clock() - self.began) / steps)
                self.bare = self.bare or bare_pipeline(batches, state.config, state.engine.world.device)
                seconds["bare"].append(self.bare())

    turns = Turns()
    FileFeed.open = lambda feed, *arguments: Ready(feed, *arguments)  # type: ignore[method-assign]
    keys = {"train.batch_size": BATCH, "train.epochs": TURNS * 3 + 1, "train.threads": 1}
    keys |= {"embedding.cpu_update": "fbgemm", "embedding.size": 1000, "embedding.encoding": "hash"}
    with tempfile.TemporaryDirectory() as out:
        train(jobs.CRITEO, keys, data=path, out=out, callbacks=[turns])
    ours, bare = ([median(side[1 + n :: 3]) for n in range(3)] for side in seconds.values())  # the first warms up
    detail = f"{1e3 * median(ours):.2f} and {1e3 * median(bare):.2f} ms"
    return [
        Result(
            "A step at batch 8, time against a bare TorchRec pipeline", ratios(ours, bare), at_most=0.8, detail=detail
        )
    ]
