"""Every private TorchRec or FBGEMM name that the tables need. `tests/embeddings/test_internals.py` guards each one.

A sharded collection offers no public way to the FBGEMM modules that hold its rows. We need them to update rows on a
CPU, to serve dynamic tables, and to save rows in a form that does not depend on the plan.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbedding, BaseBatchedEmbeddingBag
from torchrec.distributed.sharding.tw_sharding import TwSparseFeaturesDist
from torchrec.distributed.types import NoWait


@dataclass(frozen=True)
class LocalTable:
    """This rank's shard of a table, by its `table_key` and its offset within the table."""

    key: str
    first_row: int
    first_column: int


def batched_kernels(sharded: nn.Module) -> list[tuple[Any, list[LocalTable]]]:
    """Returns this rank's FBGEMM modules in a sharded collection, each with its table shards in the module's order."""
    lookups: Any = sharded._lookups
    return [
        (
            module.emb_module,
            [LocalTable(table.name, *table.local_metadata.shard_offsets) for table in module.config.embedding_tables],
        )
        for lookup in lookups
        for module in lookup._emb_modules
    ]


def set_fused_optimizer(collection: nn.Module, kind: type, options: dict[str, Any]) -> None:
    """Sets the attributes that `apply_optimizer_in_backward` would, which the planner and the sharders read.

    That function is avoided because it imports all of torch's distributed optimizers, which TorchScript then compiles.
    """
    for weights in collection.parameters():
        vars(weights).update(_optimizer_classes=[kind], _optimizer_kwargs=[dict(options)])


def keep_ids_local(sharded: nn.Module) -> None:
    """On a single rank, hands a collection's IDs straight to its lookups. Call it after the first `input_dist`.

    The pipeline would still exchange their sizes by all-to-all, and wait for the device several times to read them.
    """
    input_dists: Any = sharded._input_dists
    for index, input_dist in enumerate(input_dists):
        if isinstance(input_dist, TwSparseFeaturesDist):
            input_dists[index] = _NoExchange()


class _NoExchange(nn.Module):
    def forward(self, ids: KeyedJaggedTensor) -> Any:
        return NoWait(NoWait(ids))


@contextmanager
def without_initialization() -> Iterator[None]:
    """Stops TorchRec from filling new shards with random numbers, which it does whatever `init_fn` says.

    `initialize` overwrites every value anyway.
    """
    with ExitStack() as stack:
        for kernel in (BaseBatchedEmbedding, BaseBatchedEmbeddingBag):
            stack.callback(setattr, kernel, "init_parameters", kernel.init_parameters)
            kernel.init_parameters = lambda _: None
        yield


def skip_streams(pipeline: Any) -> None:
    """Turns off the pipeline's stream switches on a CPU, where each one would look for a GPU in vain."""
    pipeline._stream_context = nullcontext


def host_rows(kernel: Any) -> Tensor:
    """Returns a CPU kernel's rows as one matrix, table after table. Its tables must all have the same width."""
    shapes = [weights.shape for weights in kernel.split_embedding_weights()]
    matrix: Tensor = kernel.weights_host.data.view(sum(shape[0] for shape in shapes), shapes[0][1])
    return matrix


def set_adam_step(kernel: Any, step: int) -> None:
    """Makes `step` the count that the next forward gives to Adam's bias correction.

    FBGEMM counts every forward, evaluation too, and its `set_optimizer_step` misses the host copy that it reads.
    """
    with torch.no_grad():
        kernel.iter.fill_(step - 1)
        kernel.iter_cpu.fill_(step - 1)
