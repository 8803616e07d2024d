"""A model's tables once they are sharded over the ranks: their updates, and their rows in a plan-independent form."""

import logging
import warnings
from collections.abc import Callable, Iterator
from collections.abc import Collection as Names
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from jagline.batches.keys.hashing import mix
from jagline.embeddings import internals
from jagline.embeddings.checkpoint.shard import IDS, RECENCY, Shard, initialize, overlap, table_seed
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.embeddings.clock import Clock
from jagline.embeddings.data_parallel import DataParallelTables
from jagline.embeddings.dynamic.store import DynamicStore
from jagline.embeddings.kernels import DynamicKernel, StaticKernel, VectorizedKernel
from jagline.embeddings.planner.plan import Plan, sharders
from jagline.embeddings.tables import Tables, table_key

_PIECE_BYTES = 64 << 20

# TorchRec uses parts of torch that are deprecated, which users can do nothing about.
for _message in (
    "`broadcast_buffers` is deprecated",
    "`torch.distributed.(reduce_scatter|all_gather_into)_tensor` is deprecated",
    "`_get_pg_default_device` will be deprecated",
    "Multiple backends are registered with this ProcessGroup",
):
    warnings.filterwarnings("ignore", message=_message)


class ShardedTables:
    """Shards the `tables` inside `root`, in place. `model` is then the module to call.

    All ranks must call every method. `barrier` must wait on the host for the other ranks; it is called after work whose
    length differs between them.
    """

    def __init__(
        self,
        root: nn.Module,
        tables: Tables,
        plan: Plan,
        device: torch.device,
        seed: int,
        all_to_all: str = "fp32",
        group: Any = None,
        barrier: Callable[[], None] = lambda: None,
    ) -> None:
        self._barrier = barrier
        group = group or dist.group.WORLD
        self.specs = {table.name: table for collection in tables.collections for table in collection.tables}
        self.plan = plan
        self.clock = Clock()
        self.stores: dict[str, DynamicStore] = {}
        self._seed = seed
        self._rank = dist.get_rank(group)
        self._ranks = dist.get_world_size(group)
        self._static: list[StaticKernel] = []
        self._data_parallel = [module for module in tables.lookups.values() if isinstance(module, DataParallelTables)]
        for module in self._data_parallel:
            module.allocate(self.clock, device)
        path = next(name for name, module in root.named_modules() if module is tables.lookups)
        with _root_logger_kept(), internals.without_initialization():
            self.model = DistributedModelParallel(
                root,
                env=ShardingEnv.from_process_group(group),
                device=device,
                plan=ShardingPlan({f"{path}.{name}": module_plan for name, module_plan in plan.modules.items()}),
                sharders=sharders(all_to_all, device),
                init_data_parallel=self._ranks > 1,
                data_parallel_wrapper=DefaultDataParallelWrapper(static_graph=False),
            )
        self._take_over_kernels(tables, device)
        self.reset(self.specs)

    def _take_over_kernels(self, tables: Tables, device: torch.device) -> None:
        for collection in tables.sharded:
            by_key = {table_key(collection, index): table for index, table in enumerate(collection.tables)}
            for module, local_tables in internals.batched_kernels(tables.lookups[collection.name]):
                specs = [by_key[local.key] for local in local_tables]
                if collection.kind == "dynamic":
                    for spec in specs:
                        self.stores[spec.name] = DynamicStore(
                            spec, -(-spec.rows // self._ranks), table_seed(self._seed, spec), device
                        )
                    DynamicKernel(
                        module, self.clock, specs, [self.stores[spec.name] for spec in specs], self._rank, self._ranks
                    )
                elif tables.fused[collection.name]:
                    self._static.append(StaticKernel(module, self.clock, specs, local_tables))
                else:
                    self._static.append(
                        VectorizedKernel(module, self.clock, specs, local_tables, collection.kind == "pooled")
                    )

    def update_data_parallel(self) -> None:
        """Updates the data-parallel tables. Call it after backward, which has updated all the others."""
        for module in self._data_parallel:
            with self.clock.updating():
                module.update()

    def reset(self, names: Names[str]) -> None:
        """Gives these tables fresh weights and optimizer state."""
        for shard in self._held_shards():
            if shard.table in names:
                initialize(shard, self.specs[shard.table], self._seed)
        for name in self.stores.keys() & names:
            self.stores[name].clear()
        self._written()

    def owned_shards(self) -> list[Shard]:
        """Returns live views of the static rows that this rank is responsible for.

        Each value is on exactly one rank.
        """
        for module in self._data_parallel:
            module.share_recency()
        return self._held_shards(with_replicas=self._rank == 0)

    def pieces(self) -> Iterator[Shard]:
        """Yields this rank's share of all tables in pieces of bounded size.

        They refer to the live rows, and copy none.
        """
        for shard in self.owned_shards():
            yield from shard.split(_PIECE_BYTES // self.specs[shard.table].row_bytes)
        for name, store in self.stores.items():
            _, slots = store.used_since(0)
            rows = _PIECE_BYTES // self.specs[name].row_bytes
            for start in range(0, len(slots), rows):
                yield Shard(name, 0, 0, store.live_tensors(), torch.from_numpy(slots[start : start + rows]))

    def load(self, stored: StoredTables) -> None:
        """Loads this rank's rows from pieces written under any plan and world size.

        Static rows that they lack are kept.
        """
        for store in self.stores.values():
            store.clear()
        local_shards: dict[str, list[Shard]] = {}
        for shard in self._held_shards():
            local_shards.setdefault(shard.table, []).append(shard)
        for piece in stored.pieces:
            if piece.table in self.stores:
                tensors = stored.read(piece).tensors
                owners = mix(tensors[IDS].numpy().view(np.uint64)) % np.uint64(self._ranks)
                is_local = torch.from_numpy(owners == self._rank)
                self.stores[piece.table].load({name: tensor[is_local] for name, tensor in tensors.items()})
                continue
            targets = [
                shard
                for shard in local_shards.get(piece.table, [])
                if overlap(shard.rows, piece.rows) and overlap(shard.columns, piece.columns)
            ]
            if targets:
                source = stored.read(piece)
                for shard in targets:
                    shard.copy_from(source)
        self._written()

    def health(self) -> dict[str, dict[str, int]]:
        """Returns this rank's counts for each table, such as its touched rows. They add up over the ranks."""
        figures: dict[str, dict[str, int]] = {}
        for shard in self.owned_shards():
            if shard.first_column == 0:
                figures[shard.table] = {"touched": int(shard.tensors[RECENCY].count_nonzero())}
        for name, store in self.stores.items():
            figures[name] = {"touched": len(store), **store.counters}
        return figures

    def _held_shards(self, with_replicas: bool = True) -> list[Shard]:
        holders: list[StaticKernel | DataParallelTables] = [
            *self._static,
            *(self._data_parallel if with_replicas else []),
        ]
        return [shard for holder in holders for shard in holder.shards() if shard.rows]

    def _written(self) -> None:
        for kernel in self._static:
            kernel.written()
        self._barrier()


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Keeps FBGEMM's logging from giving the root logger a handler, which would print a script's own lines twice."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
