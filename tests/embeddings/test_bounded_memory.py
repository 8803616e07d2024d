"""No step, checkpoint or publication holds a second copy of the tables."""

import json
import sys

import torch
from torch.profiler import profile
from torchrec import KeyedJaggedTensor

from jagline.configs.run import TrainConfig
from jagline.configs.tables import OptimizerSpec, TableSpec
from jagline.embeddings.clock import Clock
from jagline.embeddings.data_parallel import DataParallelTables
from jagline.trainer.runtime.distributed import join

from support import finish, free_port, start


def test_saving_and_publishing_134_mb_take_the_memory_of_a_few_pieces(tmp_path):
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    command = [sys.executable, "-P", "-m", "support.peaks", "calls", tmp_path]
    ranks = [start(command, world | {"RANK": str(rank)}) for rank in range(3)]
    try:
        rises = json.loads(finish(ranks[0]).stdout)
    finally:
        for rank in ranks:
            rank.kill()
    assert 120 < rises["gather"] < 150 and rises["publish"] < 50 and rises["checkpoint"] < 50, rises


def test_data_parallel_adam_updates_in_place():
    join(TrainConfig(device="cpu"))
    tables = DataParallelTables([TableSpec("a", 1000, 64, OptimizerSpec("adam"))])
    tables.allocate(Clock(), torch.device("cpu"))
    tables(KeyedJaggedTensor(["a"], torch.tensor([3, 5]), lengths=torch.tensor([1, 1]))).sum().backward()
    with profile(profile_memory=True) as profiler:
        tables.update()
    assert 0 < sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()) < tables.weight.nbytes / 4
    assert tables.weight.any(1).nonzero()[:, 0].tolist() == [3, 5]
