"""What a CPU can show of the choices made for GPUs."""

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Kernel
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from jagline.batches.encode.collate import Jagged
from jagline.batches.loading.training_batch import BatchMaker, split_into_bags
from jagline.configs import UserError
from jagline.configs.layout import Collection, FieldSpec
from jagline.configs.run import TrainConfig
from jagline.configs.tables import OptimizerSpec, TableSpec
from jagline.embeddings import internals, recency
from jagline.embeddings.clock import Clock
from jagline.embeddings.kernels import StaticKernel
from jagline.embeddings.optimizers import update_rows
from jagline.embeddings.planner.cluster import Cluster
from jagline.embeddings.planner.plan import plan_tables, sharders
from jagline.embeddings.tables import Tables
from jagline.trainer import train
from jagline.trainer.runtime.distributed import join
from jagline.trainer.selfcheck.catalog import checks_for

from support import click_rows

CPU = torch.device("cpu")
GB = 10**9


def collection(kind, *tables):
    fields = tuple(FieldSpec(table.name, table.name, table.name) for table in tables if kind == "pooled")
    return Collection(f"{kind}_0", kind, tables, fields)


def gpu_plan(collections, gpu_bytes, ranks=1):
    return plan_tables(
        Tables(collections, ranks, "cuda", "vectorized"), Cluster(ranks, ranks, "cuda", gpu_bytes, 99 * GB, 64)
    )


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["pooled", "unique", "dynamic"])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_fbgemm_takes_the_options_chosen_for_cuda(name, kind, dtype, monkeypatch):
    given = {}
    build = Kernel.__init__
    monkeypatch.setattr(Kernel, "__init__", lambda self, **options: given.update(options) or build(self, **options))
    optimizer = OptimizerSpec(name, lr=0.25, eps=0.125, beta1=0.5, beta2=0.75)
    group = collection(kind, TableSpec("a", 9, 4, optimizer, dynamic=kind == "dynamic", dtype=dtype))
    tables = Tables([group], 1, "cuda", "vectorized")
    plan = ShardingPlan(
        {f"0.lookups.{group.name}": plan_tables(tables, Cluster(1, 1, "cpu", 0, GB, 1)).modules[group.name]}
    )
    env = ShardingEnv.from_process_group(join(TrainConfig(device="cpu")).control)
    try:
        with internals.without_initialization():
            DistributedModelParallel(nn.Sequential(tables), env, CPU, plan, sharders(), init_data_parallel=False)
    except AssertionError as error:
        assert name == "adam" and "not supported in CPU mode" in str(error)
    assert given["weights_precision"].value == dtype
    if kind != "dynamic":
        assert given["optimizer"].value.removeprefix("exact_").replace("row_wise", "rowwise") == name
        assert given["learning_rate"] == 0.25 and given.get("eps") == (None if name == "sgd" else 0.125)
        assert (given.get("beta1"), given.get("beta2")) == ((0.5, 0.75) if name == "adam" else (None, None))


def test_fused_adam_counts_training_steps_and_not_evaluations():
    # Row-wise Adagrad keeps the same count, and runs on a CPU.
    module = Kernel([(4, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)], optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    clock = Clock()
    lookup = (torch.tensor([0]), torch.tensor([0, 1]))
    StaticKernel(module, clock, [TableSpec("a", 4, 4, OptimizerSpec("adam"))], [internals.LocalTable("a", 0, 0)])
    for clock.step, evaluations in ((7, 0), (8, 2), (9, 1), (11, 0), (1, 0), (2, 0)):
        module(*lookup)
        assert int(module.iter_cpu) == clock.step
        with torch.no_grad():
            for _ in range(evaluations):
                module(*lookup)


def test_distinct_ids_are_cut_into_even_bags_whatever_their_count():
    counts = np.array([[0], [3], [4096], [100_001]], np.int32)
    bags = split_into_bags(Jagged(list("abcd"), np.arange(counts.sum()), counts), 4096)
    assert bags.lengths.shape == (4, 4096) and bags.lengths.dtype == np.int32
    assert (bags.lengths.sum(1) == counts[:, 0]).all() and bags.lengths.max(1).tolist() == [0, 1, 1, 25]


def test_the_planner_leaves_room_for_dynamic_tables():
    static = collection("pooled", TableSpec("static", 5_000_000, 128))  # 5.1 GB, of 8 for tables

    def kernel(dynamic_rows):
        dynamic = collection("dynamic", TableSpec("dynamic", dynamic_rows, 128, dynamic=True))
        return gpu_plan([static, dynamic], 10 * GB).placements[0].kernel

    assert [kernel(rows) for rows in (1000, 2_000_000, 10**9)] == ["fused", "fused_uvm_caching", "fused_uvm_caching"]
    with pytest.raises(UserError, match="for dynamic tables"):
        gpu_plan([static, collection("dynamic", TableSpec("dynamic", 10**9, 128, dynamic=True))], 2 * GB)


def test_the_planner_counts_what_a_cached_table_takes_of_the_host_at_its_start():
    table = TableSpec("narrow", 10**9, 8, OptimizerSpec("sgd"))  # 32 GB, and 24 GB more while FBGEMM sets it up

    def plan(host_bytes):
        tables = Tables([collection("pooled", table)], 1, "cuda", "vectorized")
        return plan_tables(tables, Cluster(1, 1, "cuda", 40 * GB, host_bytes, 64))

    assert plan(60 * GB).placements[0].kernel == "fused_uvm_caching"
    with pytest.raises(UserError, match=r"hosts of 61\.6 GB"):
        plan(50 * GB)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize("kind", ["pooled", "unique"])
def test_the_planner_counts_fp16_weights_and_fp32_state(kind, name):
    table = TableSpec("a", 10**6, 64, OptimizerSpec(name), dtype="fp16")
    state = {"sgd": 0, "rowwise_adagrad": 4, "adagrad": 256, "adam": 512}[name]
    (placement,) = gpu_plan([collection(kind, table)], 10 * GB).placements
    assert placement.gpu_bytes[0] == pytest.approx(10**6 * (128 + state + 4), rel=0.005)


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_the_doctors_uvm_check_gets_a_cached_table(ranks):
    (check,) = (check for check in checks_for("cuda", ranks) if check.kernel)
    rows, megabytes = (int(key.partition("=")[2].removesuffix("MB")) for key in check.keys)
    plan = gpu_plan(
        [collection("pooled", TableSpec("user", rows, 8), TableSpec("tags", 37, 8))], megabytes * 10**6, ranks
    )
    assert check.kernel in plan.describe()[0]


def test_updates_too_small_for_fp16_still_add_up():
    torch.manual_seed(0)
    tensors = {"weight": torch.ones(64, 16, dtype=torch.float16)}
    rows = torch.arange(63)
    for step in range(200):  # each a fifth of the gap between neighbouring values
        update_rows(OptimizerSpec("sgd"), 1e-4, step + 1, tensors, rows, torch.ones(63, 16))
    assert tensors["weight"][:63].float().mean() == pytest.approx(0.98, abs=5e-4) and (tensors["weight"][63] == 1).all()


def test_recency_that_is_noted_late_equals_recency_noted_at_once():
    rng = np.random.default_rng(0)
    starts = [0, 0, 200]
    log = recency.RecencyLog(900, starts, CPU)
    expected = np.zeros(900, np.int32)
    for step in range(1, 150):
        lengths = rng.integers(0, 3, (3, rng.integers(1, 4)))
        ids = [rng.integers(0, 200, count) for count in lengths.sum(1)]
        log.note(torch.from_numpy(np.concatenate(ids)), torch.tensor([0, *lengths.cumsum()]), step)
        for start, some in zip(starts, ids, strict=True):
            expected[start + some] = step
        if step in (1, 7, 149):
            assert log.steps().tolist() == expected.tolist()


def test_every_unpooled_collection_reaches_its_lookup_as_many_bags(tmp_path, monkeypatch):
    strides = set()
    make = BatchMaker.make

    def spy(maker, step):
        batch = make(maker, step)
        strides.update((name, getattr(batch, name).stride()) for name in ("unique_1", "data_parallel_2", "dynamic_3"))
        return batch

    monkeypatch.setattr(BatchMaker, "make", spy)
    keys = ["embedding.tables.user_id.encoding=dynamic", "embedding.tables.city.sharding=data_parallel"]
    train(None, [*keys, "train.epochs=1", "train.batch_size=70"], data=click_rows(200), label="clicked", out=tmp_path)
    assert strides == {("unique_1", 8), ("data_parallel_2", 8), ("dynamic_3", 8)}
