"""A DLRM-DCNv2-shaped job from Parquet, against a bare TorchRec pipeline with the same head on ready batches.

It is meant for GPUs, with a rank on each. Asked for by name on a CPU, it runs at a toy size, just to show it works.
"""

import os
import socket
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import jobs
from common import Result, interleaved, ratios, scaled

from jagline.trainer.runtime.machine import tune_allocators

CONFIG = jobs.HERE / "dlrm.yaml"
_GPU_STEPS, _GPU_BATCH = 1000, 8192  # per rank
_CPU_STEPS = 24
_CPU_BATCH = 256
_CPU_KEYS = ("embedding.dim=4", "model.cross_rank=8", "model.hidden=[16]", "train.precision=fp32")
_READY_BATCHES = 64
_WARM_UP_STEPS = 8


def bare_torchrec(path: str, steps: int, keys: list[str]) -> None:
    """One rank under torchrun. Rank 0 prints the rows per second of all."""
    import numpy as np
    import pyarrow.parquet as pq
    import torch
    import torch.distributed as dist
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

    from jagline.configs import load_config
    from jagline.trainer.models import Inputs, Shapes
    from jagline.trainer.models.dcnv2 import DCNv2

    config = load_config(CONFIG, keys)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    dim = config.embedding.dim
    size = config.train.batch_size // ranks
    names = [f"C{n + 1}" for n in range(jobs.TABLES)]

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tables = [EmbeddingBagConfig(jobs.TABLE_ROWS, dim, f"table_{name}", feature_names=[name]) for name in names]
            self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
            self.loss = Loss(DCNv2(Shapes(tuple(names), dim, jobs.NUMBERS, (), ("label",)), config.model)).to(device)

        def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            loss = self.loss(self.tables(batch.sparse_features).values(), batch.dense_features, batch.labels)
            return loss, loss.detach()

    class Loss(torch.nn.Module):  # a child, which TorchRec's tracing does not enter
        def __init__(self, head: torch.nn.Module) -> None:
            super().__init__()
            self.head = head

        def forward(self, pooled: torch.Tensor, numbers: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            with torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16"):
                logits = self.head(Inputs(pooled.unflatten(1, (-1, dim)), numbers, []))
            return torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0].float(), labels)

    def ready(rows) -> Batch:
        ids = torch.from_numpy(np.concatenate([rows[name].to_numpy() for name in names]))
        numbers = np.stack([rows[f"I{n + 1}"].to_numpy() for n in range(jobs.NUMBERS)], 1)
        sparse = KeyedJaggedTensor(names, ids, lengths=torch.ones(len(ids), dtype=torch.int32), stride=len(rows))
        sparse.sync()  # on the host, so that no step waits for its lengths
        batch = Batch(torch.from_numpy(numbers), sparse, torch.tensor(rows["label"].to_numpy(), dtype=torch.float32))
        return batch.pin_memory() if on_gpu else batch

    ours = islice(pq.ParquetFile(path).iter_batches(size), rank, _READY_BATCHES * ranks, ranks)
    batches = [ready(rows) for rows in ours if len(rows) == size]
    model = Model()
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": config.embedding.optimizer.lr})
    sharded = DistributedModelParallel(model, device=device)
    pipeline = TrainPipelineSparseDist(sharded, torch.optim.AdamW(model.loss.parameters(), fused=True), device)
    source = cycle(batches)
    for count in (_WARM_UP_STEPS, steps):
        began = time.perf_counter()
        for _ in range(count):
            loss = pipeline.progress(source)
        assert loss.isfinite()  # which waits for the device
    if rank == 0:
        print("rows per second:", steps * size * ranks / (time.perf_counter() - began), flush=True)
    dist.barrier()
    os._exit(0)  # the pipeline still has batches in flight


def measure(folder: Path) -> list[Result]:
    import torch

    gpus = torch.cuda.device_count()
    steps, batch = (
        (max(scaled(_GPU_STEPS), 2 * _WARM_UP_STEPS), _GPU_BATCH * gpus) if gpus else (_CPU_STEPS, _CPU_BATCH)
    )
    path = jobs.criteo_file(folder, steps * batch)
    ranks = max(gpus, 1)
    keys = [f"train.batch_size={batch}", *(() if gpus else _CPU_KEYS)]

    def ours() -> float:
        return float(jobs.train(CONFIG, *keys, "--data", path, f"--nproc={ranks}")["rows_per_second"])

    def bare() -> float:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            rendezvous = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
        output, _ = jobs.finish(jobs.start([*torchrun, __file__, path, steps, *keys]))
        return float(output.partition("rows per second:")[2].split()[0])

    speeds = interleaved({"ours": ours, "bare": bare})
    where = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "toy size on a CPU"
    return [
        Result(
            f"DLRM-DCNv2-shaped from Parquet, speed against bare TorchRec on ready batches, {where}",
            ratios(speeds["ours"], speeds["bare"]),
            at_least=0.9 if gpus else None,
            detail=f"{median(speeds['ours']):,.0f} and {median(speeds['bare']):,.0f} rows/s",
        )
    ]


if __name__ == "__main__":
    tune_allocators()
    bare_torchrec(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
