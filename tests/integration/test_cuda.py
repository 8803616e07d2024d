"""The CUDA path: NCCL, pinned memory, the planner and FBGEMM's fused kernels. Skipped without a GPU."""

import os
import shutil
import sys

import pyarrow.parquet as pq
import pytest

from support import click_rows, finish, jagline_command, parity, start
from support.worker import run_calls

GPUS = {"CUDA_VISIBLE_DEVICES": os.environ["JAGLINE_TEST_GPUS"]}


def python_on_gpus(code):
    return finish(start([sys.executable, "-P", "-c", code], GPUS)).stdout


COUNT = int(python_on_gpus("import torch; print(torch.cuda.device_count())")) if shutil.which("nvidia-smi") else 0
RANKS = [1, 2] if COUNT > 1 else [1]
ON_GPUS = {"env": GPUS, "through_torchrun": True}
pytestmark = pytest.mark.skipif(not COUNT, reason="needs a GPU")


@pytest.mark.timeout(1800)
def test_every_check_of_the_doctor_passes():
    done = finish(start(jagline_command("doctor", "--gpu"), GPUS), timeout=1700)
    assert "cuda x1  UVM caching" in done.stdout and "FAILED" not in done.stdout


@pytest.mark.parametrize("ranks", RANKS)
def test_fused_optimizers_match_plain_pytorch(ranks, tmp_path):
    table = parity.rows(49)
    pq.write_table(table, tmp_path / "rows.parquet")
    cases = [
        (o, s)
        for o in parity.OPTIMIZERS
        for s in ["auto", *parity.SHARDINGS]
        if (o, s) != ("rowwise_adagrad", "column_wise")
    ]
    configs = {"start": parity.config("sgd", frozen=True, device="cuda")}
    configs |= {f"{o}-{s}": parity.config(o, s, device="cuda") for o, s in cases}
    run_calls(
        ranks,
        tmp_path,
        [["train", [c], {"data": tmp_path / "rows.parquet", "out": tmp_path / name}] for name, c in configs.items()],
        **ON_GPUS,
    )
    first = parity.stored_weights(tmp_path / "start")
    for optimizer, sharding in cases:
        fused_adam = optimizer == "adam" and sharding != "data_parallel"
        expected = parity.reference(table, first, optimizer, fused_adam=fused_adam)
        parity.assert_matches(tmp_path / f"{optimizer}-{sharding}", expected, first)


@pytest.mark.parametrize("ranks", RANKS)
def test_a_resumed_gpu_run_scores_alike_on_a_cpu(ranks, tmp_path):
    data = tmp_path / "rows.parquet"
    pq.write_table(click_rows(4000), data)
    keys = [
        "train.device=cuda",
        "embedding.tables.user_id.encoding=dynamic",
        "embedding.optimizer.name=adam",
        "model.batch_norm=true",
    ]
    job = {"data": data, "test": data, "label": ["clicked", "bought"], "out": tmp_path / "run"}
    _, trained = run_calls(
        ranks, tmp_path, [["train", [None, [*keys, f"train.epochs={epochs}"]], job] for epochs in (1, 3)], **ON_GPUS
    )
    (on_cpu,) = run_calls(1, tmp_path, [["evaluate", [tmp_path / "run", data, ["train.device=cpu"]], {}]])
    assert trained["train"]["resumed_from_step"] > 0 and trained["test"]["auc"] > 0.8
    assert on_cpu["logloss"] == pytest.approx(trained["test"]["logloss"], abs=1e-4)


def test_batches_pin_move_and_record_streams():
    python_on_gpus("""
import torch
from torchrec import KeyedJaggedTensor

from jagline.batches import DataclassBatch

kind = DataclassBatch.from_fields("Batch", {"ids": KeyedJaggedTensor, "dense": torch.Tensor})
batch = kind(KeyedJaggedTensor(["a"], torch.tensor([3]), lengths=torch.tensor([1, 0])), torch.ones(2)).pin_memory()
assert batch.dense.is_pinned() and batch.ids.values().is_pinned()
moved = batch.to("cuda", non_blocking=True)
moved.record_stream(torch.cuda.Stream())
assert moved.dense.is_cuda and moved.ids.values().tolist() == [3]
""")
