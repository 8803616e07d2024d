"""Fails when upstream changes a private name or an undocumented behaviour that the tables rely on."""

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.configs import load_config
from jagline.embeddings import internals
from jagline.embeddings.expanding import expand
from jagline.trainer import Callback, train
from jagline.trainer.engine import Engine
from jagline.trainer.runtime.distributed import join

from support import click_rows


def test_a_sharded_collection_gives_up_its_kernels_and_their_rows():
    tables = {"a": {"size": 3}, "b": {"size": 5}}
    config = load_config(
        {
            "features": {name: {"type": "id"} for name in tables},
            "embedding": {"encoding": "identity", "dim": 4, "tables": tables},
            "train": {"device": "cpu"},
        }
    )
    engine = Engine(Encoder(config, Statistics()), join(config.train))
    ((kernel, places),) = internals.batched_kernels(engine.tables.model.module.tables.lookups["pooled_0"])
    assert places == [internals.LocalTable(f"pooled_0_table_{number}", 0, 0) for number in (0, 1)]
    internals.host_rows(kernel)[3] = 7
    assert kernel(indices=torch.tensor([0]), offsets=torch.tensor([0, 0, 1])).tolist() == [[0] * 4 + [7] * 4]


def test_one_rank_exchanges_nothing_once_its_pipeline_runs(tmp_path, monkeypatch):
    exchanges = []
    by_step = []
    exchange = torch.distributed.all_to_all_single

    def counted(*arguments, **options):
        exchanges.append(1)
        return exchange(*arguments, **options)

    class Counting(Callback):
        def after_step(self, state):
            by_step.append(len(exchanges))

    monkeypatch.setattr(torch.distributed, "all_to_all_single", counted)
    keys = ["train.epochs=1", "train.batch_size=30", "train.tensorboard=false"]
    train(None, keys, data=click_rows(200), label="clicked", out=tmp_path, callbacks=[Counting()])
    assert len(by_step) > 3 and by_step[0] == by_step[-1] > 0


def test_the_pipeline_still_has_the_private_parts_that_we_replace():
    model = torch.nn.Linear(1, 1)
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), torch.device("cpu"))
    assert callable(pipeline._stream_context) and callable(pipeline._backward)


def test_the_step_that_fbgemm_counts_can_be_set():
    spec = (4, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)
    kernel = SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    for step in (9, 1):
        internals.set_adam_step(kernel, step)
        kernel(torch.tensor([0]), torch.tensor([0, 1]))
        assert (int(kernel.iter), int(kernel.iter_cpu)) == (step, step)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_row_wise_sharding_routes_any_64_bit_key_by_its_remainder(ranks):
    keys = np.array([0, 1, 2, 5, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1], np.uint64)
    ids = KeyedJaggedTensor(["a"], torch.from_numpy(keys.view(np.int64)), lengths=torch.tensor([len(keys)]))
    routed, _ = bucketize_kjt_before_all2all(ids, ranks, torch.tensor([1]))
    for rank, local in enumerate(routed.values().split(routed.lengths().tolist())):
        assert local.numpy().view(np.uint64).tolist() == [key // ranks for key in keys.tolist() if key % ranks == rank]


@pytest.mark.parametrize("count", [0, 40])
def test_expanding_has_the_gradient_of_plain_indexing(count):
    rows = torch.randn(9, 3, requires_grad=True)
    places = torch.randint(7, (count, 2))
    weights = torch.randn(count, 2, 3)
    ours, plain = (
        torch.autograd.grad((spread * weights).sum(), rows)[0] for spread in (expand(rows, places), rows[places])
    )
    torch.testing.assert_close(ours, plain)
