"""A DLRM-DCNv2-shaped job from Parquet, against a bare TorchRec pipeline with the same head on ready batches.

It is meant for GPUs, with a rank on each. Asked for by name on a CPU, it runs at a toy size, just to show it works.
"""

import os
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from common import Result, compared, free_port, interleaved, scaled
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

from jagline.configs import RunConfig, load_config
from jagline.trainer.models import Inputs, Shapes
from jagline.trainer.models.dcnv2 import DCNv2
from jagline.trainer.runtime.machine import tune_allocators

CONFIG = jobs.HERE / "dlrm.yaml"
_ID_COLUMNS = [f"C{n + 1}" for n in range(jobs.TABLES)]
_GPU_STEPS = 1000
_GPU_BATCH = 8192  # rows for each rank
_CPU_STEPS = 24
_CPU_BATCH = 256
_CPU_KEYS = ("embedding.dim=4", "model.cross_rank=8", "model.hidden=[16]", "train.precision=fp32")
_READY_BATCHES = 64
_WARM_UP_STEPS = 8


class HeadWithLoss(torch.nn.Module):
    """The dense part of the model. It is a child module, so that TorchRec's tracing does not enter it."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        self.dim = config.embedding.dim
        self.in_bf16 = config.train.precision == "bf16"
        self.head = DCNv2(Shapes(tuple(_ID_COLUMNS), self.dim, jobs.NUMBERS, (), ("label",)), config.model)

    def forward(self, pooled: torch.Tensor, numbers: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=self.in_bf16):
            logits = self.head(Inputs(pooled.unflatten(1, (-1, self.dim)), numbers, []))
        return torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0].float(), labels)


class BareModel(torch.nn.Module):
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__()
        dim = config.embedding.dim
        tables = [
            EmbeddingBagConfig(jobs.TABLE_ROWS, dim, f"table_{name}", feature_names=[name]) for name in _ID_COLUMNS
        ]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.loss = HeadWithLoss(config).to(device)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        loss = self.loss(self.tables(batch.sparse_features).values(), batch.dense_features, batch.labels)
        return loss, loss.detach()


def _ready_batch(rows: pa.RecordBatch) -> Batch:
    ids = torch.from_numpy(np.concatenate([rows[name].to_numpy() for name in _ID_COLUMNS]))
    numbers = np.stack([rows[f"I{n + 1}"].to_numpy() for n in range(jobs.NUMBERS)], 1)
    sparse = KeyedJaggedTensor(_ID_COLUMNS, ids, lengths=torch.ones(len(ids), dtype=torch.int32), stride=len(rows))
    sparse.sync()  # This sums the lengths on the host now, so that no step has to wait for them.
    batch = Batch(torch.from_numpy(numbers), sparse, torch.tensor(rows["label"].to_numpy(), dtype=torch.float32))
    return batch.pin_memory() if torch.cuda.is_available() else batch


def bare_torchrec(path: str, steps: int, keys: list[str]) -> None:
    """Trains as one rank under torchrun. Rank 0 prints the rows per second of all ranks together."""
    config = load_config(CONFIG, keys)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    rank_batch_size = config.train.batch_size // ranks

    rank_rows = islice(pq.ParquetFile(path).iter_batches(rank_batch_size), rank, _READY_BATCHES * ranks, ranks)
    batches = cycle([_ready_batch(rows) for rows in rank_rows if len(rows) == rank_batch_size])
    model = BareModel(config, device)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": config.embedding.optimizer.lr})
    sharded = DistributedModelParallel(model, device=device)
    pipeline = TrainPipelineSparseDist(sharded, torch.optim.AdamW(model.loss.parameters(), fused=True), device)

    def seconds_for(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            loss = pipeline.progress(batches)
        assert loss.isfinite()  # Reading the loss also waits for the device.
        return time.perf_counter() - began

    seconds_for(_WARM_UP_STEPS)
    seconds = seconds_for(steps)
    if rank == 0:
        print("rows per second:", steps * rank_batch_size * ranks / seconds, flush=True)
    dist.barrier()
    os._exit(0)  # The pipeline still has batches in flight, so skip the interpreter's clean-up.


def measure(folder: Path) -> list[Result]:
    gpus = torch.cuda.device_count()
    if gpus:
        steps = max(scaled(_GPU_STEPS), 2 * _WARM_UP_STEPS)
        batch_size = _GPU_BATCH * gpus
        keys = [f"train.batch_size={batch_size}"]
    else:
        steps = _CPU_STEPS
        batch_size = _CPU_BATCH
        keys = [f"train.batch_size={batch_size}", *_CPU_KEYS]
    path = jobs.criteo_file(folder, steps * batch_size)
    ranks = max(gpus, 1)

    def ours() -> float:
        return jobs.train(CONFIG, *keys, "--data", path, f"--nproc={ranks}").rows_per_second

    def bare() -> float:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
        output = jobs.finish(jobs.start([*torchrun, __file__, path, steps, *keys])).output
        return float(output.partition("rows per second:")[2].split()[0])

    speeds = interleaved({"ours": ours, "bare": bare})
    hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "toy size on a CPU"
    title = f"DLRM-DCNv2-shaped from Parquet, speed against bare TorchRec on ready batches, {hardware}"
    return [compared(title, speeds["ours"], speeds["bare"], "rows/s", at_least=0.9 if gpus else None)]


if __name__ == "__main__":
    tune_allocators()
    bare_torchrec(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
