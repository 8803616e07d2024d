"""The lookup modules of a layout, before they are sharded."""

from collections.abc import Sequence
from typing import Any

import torch
import torchrec.optim
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.types import Awaitable

from jagline.configs.layout import Collection
from jagline.configs.tables import OptimizerSpec
from jagline.embeddings import internals
from jagline.embeddings.data_parallel import DataParallelTables

_FUSED_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adam": torchrec.optim.Adam,  # This takes FBGEMM's keywords, which torch's Adam would refuse.
}


def table_key(collection: Collection, index: int) -> str:
    """Returns the table's name in TorchRec. It becomes a module name, so a column's name would not do."""
    return f"{collection.name}_table_{index}"


def is_fused(collection: Collection, device_type: str, cpu_update: str) -> bool:
    """Returns whether FBGEMM's backward updates these tables. FBGEMM has no Adam for CPUs."""
    on_cpu = cpu_update == "fbgemm" and collection.tables[0].optimizer.name != "adam"
    return collection.kind in ("pooled", "unique") and (device_type == "cuda" or on_cpu)


class Tables(nn.Module):
    """Looks up one KeyedJaggedTensor of the batch in each collection.

    It passes them on unchanged, which the pipeline requires in order to run their `input_dist` ahead.
    """

    def __init__(self, collections: Sequence[Collection], world_size: int, device_type: str, cpu_update: str) -> None:
        super().__init__()
        self.collections = list(collections)
        self.fused = {collection.name: is_fused(collection, device_type, cpu_update) for collection in collections}
        self.lookups = nn.ModuleDict(
            {
                collection.name: _lookup(collection, world_size, self.fused[collection.name])
                for collection in collections
            }
        )

    @property
    def sharded(self) -> list[Collection]:
        return [collection for collection in self.collections if collection.kind != "data_parallel"]

    def forward(self, batch: Any) -> list[Any]:
        return [lookup(getattr(batch, name)) for name, lookup in self.lookups.items()]


def collect(collections: Sequence[Collection], outputs: Sequence[Any]) -> tuple[list[Tensor], list[str]]:
    """Waits for the outputs of `Tables.forward`, and returns them with the names of the pooled fields.

    A pooled collection gives [rows, fields, dim], and any other [distinct IDs, dim]. The names are needed because the
    order of pooled fields follows the sharding plan.
    """
    tensors = []
    pooled_fields = []
    for collection, pending in zip(collections, outputs, strict=True):
        output = pending.wait() if isinstance(pending, Awaitable) else pending
        first = collection.tables[0]
        if collection.kind == "pooled":
            pooled_fields += output.keys()
            values = output.values()
            output = values.view(values.shape[0], values.shape[1] // first.width, first.width)
        elif collection.kind != "data_parallel":
            parts = [output[table.name].values() for table in collection.tables]
            output = torch.cat(parts) if len(parts) > 1 else parts[0]
        tensors.append(output if first.dim == first.width else output[..., : first.dim])
    return tensors, pooled_fields


def _lookup(collection: Collection, world_size: int, fused: bool) -> nn.Module:
    if collection.kind == "data_parallel":
        return DataParallelTables(collection.tables)
    pooled = collection.kind == "pooled"
    fields_by_table: dict[str, list[str]] = {}
    for field in collection.fields:
        fields_by_table.setdefault(field.table, []).append(field.name)
    configs = [
        (EmbeddingBagConfig if pooled else EmbeddingConfig)(
            name=table_key(collection, index),
            # Rows are rounded up so that no rank has an empty row-wise shard. A dynamic table's rows live elsewhere, so
            # it gets one row per rank. TorchRec then sends key k to rank k % world_size, as k // world_size.
            num_embeddings=world_size * (1 if table.dynamic else -(-table.rows // world_size)),
            embedding_dim=table.width,
            feature_names=fields_by_table.get(table.name, [table.name]),
            data_type=DataType.FP16 if table.dtype == "fp16" else DataType.FP32,
            init_fn=_leave_as_is,
        )
        for index, table in enumerate(collection.tables)
    ]
    meta = torch.device("meta")
    module: nn.Module = (
        EmbeddingBagCollection(configs, collection.weighted, meta) if pooled else EmbeddingCollection(configs, meta)
    )
    optimizer = collection.tables[0].optimizer if fused else OptimizerSpec("sgd", lr=0.0)
    internals.set_fused_optimizer(module, _FUSED_OPTIMIZERS[optimizer.name], _fused_options(optimizer))
    return module


def _leave_as_is(weights: Tensor) -> Tensor:
    return weights


def _fused_options(optimizer: OptimizerSpec) -> dict[str, Any]:
    """Returns the optimizer's keywords as FBGEMM names them. TorchRec passes them on, and renames only `lr`."""
    options: dict[str, Any] = {"lr": optimizer.lr}
    if optimizer.name != "sgd":
        options["eps"] = optimizer.eps
    if optimizer.name == "adam":
        options |= {"beta1": optimizer.beta1, "beta2": optimizer.beta2}
    return options
