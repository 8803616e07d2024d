"""TorchRec's planner, set up to be quick and to give every rank the same answer."""

import logging
from typing import Any

from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.proposers import GreedyProposer, GridSearchProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import EmbeddingModuleShardingPlan

from jagline.configs.layout import Collection
from jagline.configs.tables import TableSpec
from jagline.embeddings.planner.cluster import Cluster
from jagline.embeddings.tables import Tables, table_key

UVM = "fused_uvm_caching"
RESERVED_SHARE = 0.2  # of a GPU, for the head, activations and communication buffers
# While FBGEMM sets a cached table up, it holds Python lists on the host with an entry for each row.
UVM_START_BYTES_PER_ROW = 24
_NARROWEST_COLUMN_SHARD = 128  # TorchRec's own, below which FBGEMM's kernels lose speed
_GRID_PROPOSALS = 256
_PROPOSALS_WITHOUT_GAIN = 32


def column_shards(table: TableSpec, world_size: int) -> int:
    """As many as there are ranks, where each can be a multiple of 4 wide."""
    return max(count for count in range(1, world_size + 1) if table.width % (4 * count) == 0)


def plan_for_gpus(
    tables: Tables, collections: list[Collection], cluster: Cluster, room: int
) -> tuple[dict[str, EmbeddingModuleShardingPlan], dict[str, tuple[int, ...]]] | None:
    """Each collection's plan, and each table key's GPU bytes per shard, with `room` bytes per GPU; or None."""
    logging.getLogger("torchrec.distributed.planner.types").setLevel(logging.ERROR)
    specs = {table_key(c, index): table for c in collections for index, table in enumerate(c.tables)}
    module = nn.ModuleDict({collection.name: tables.lookups[collection.name] for collection in collections})
    small = _small_tables(list(specs.values()), room, cluster.world_size)
    gpu_bytes: dict[str, tuple[int, ...]] = {}

    def note_sizes(options: list[Any]) -> list[Any]:
        gpu_bytes.update({option.name: tuple(shard.storage.hbm for shard in option.shards) for option in options})
        return options

    # Without UVM first: the greedy search could move a table to the host while all of them still fit on the GPUs.
    for kernels in (["fused"], ["fused", UVM]):
        constraints = {
            table_key(collection, index): _constraints(table, collection, cluster, kernels, table.name in small)
            for collection in collections
            for index, table in enumerate(collection.tables)
        }
        topology = Topology(
            cluster.world_size,
            "cuda",
            hbm_cap=room,
            ddr_cap=max(cluster.host_bytes // cluster.local_size, 1),  # 0 would mean TorchRec's default
            local_world_size=cluster.local_size,
        )
        planner = EmbeddingShardingPlanner(
            topology,
            batch_size=cluster.batch_size,
            enumerator=_Enumerator(topology, cluster.batch_size, constraints, specs),
            storage_reservation=FixedPercentageStorageReservation(0.0),
            # Bounded by counts and not by a timeout, which would stop each rank at another plan.
            proposer=[
                GridSearchProposer(_GRID_PROPOSALS),
                GreedyProposer(threshold=_PROPOSALS_WITHOUT_GAIN),
                GreedyProposer(use_depth=False, threshold=_PROPOSALS_WITHOUT_GAIN),
                UniformProposer(),
            ],
            constraints=constraints,
            stats=[],
            callbacks=[note_sizes],
        )
        try:
            plan = planner.plan(module, [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()])
        except PlannerError:
            continue
        return dict(plan.plan), gpu_bytes
    return None


def _small_tables(tables: list[TableSpec], room: int, world_size: int) -> set[str]:
    """Those that simply stay whole on a GPU. Leaving them no choice keeps the search short."""
    small = set()
    total = 0
    for table in sorted(tables, key=lambda table: table.rows * table.row_bytes):
        total += (size := table.rows * table.row_bytes)
        if size > room / 200 or total > room * world_size / 10:
            break
        small.add(table.name)
    return small


def _constraints(
    table: TableSpec, collection: Collection, cluster: Cluster, kernels: list[str], small: bool
) -> ParameterConstraints:
    kinds: list[str] = [table.sharding]
    if table.sharding == "auto":
        kinds = ["table_wise"]
        if not small and cluster.world_size > 1:
            wide = table.width >= 2 * _NARROWEST_COLUMN_SHARD and table.optimizer.name != "rowwise_adagrad"
            kinds += ["row_wise", *["column_wise"] * wide]
    # One width for all column shards of a collection, which share an FBGEMM module.
    asked = any(other.sharding == "column_wise" for other in collection.tables)
    return ParameterConstraints(
        sharding_types=kinds,
        compute_kernels=["fused"] if small else kernels,
        min_partition=table.width // column_shards(table, cluster.world_size) if asked else None,
        pooling_factors=[1.0] * max(sum(field.table == table.name for field in collection.fields), 1),
        is_weighted=collection.weighted,
    )


class _Enumerator(EmbeddingEnumerator):
    def __init__(
        self, topology: Topology, batch_size: int, constraints: dict[str, Any], specs: dict[str, TableSpec]
    ) -> None:
        super().__init__(topology, batch_size, constraints)
        self._specs = specs

    def enumerate(self, module: nn.Module, sharders: list[Any]) -> list[Any]:
        options = super().enumerate(module, sharders)
        for option in options:
            # TorchRec knows nothing of each row's recency. And it puts a cached table's row-wise accumulators on the
            # host, where FBGEMM keeps them on the GPU.
            table = self._specs[option.name]
            cached = option.compute_kernel == UVM
            rowwise = cached and table.optimizer.name == "rowwise_adagrad"
            # It also sizes the optimizer's state by the weights' type, where FBGEMM keeps it in float32.
            missed = (table.row_bytes - table.weight_bytes) // 2 if table.dtype == "fp16" else 0
            for shard in option.shards:
                rows, columns = shard.size
                shard.storage.hbm += 4 * rows * (1 + rowwise)
                state = missed * rows * columns // table.width
                if cached:
                    shard.storage.ddr += state + UVM_START_BYTES_PER_ROW * rows
                else:
                    shard.storage.hbm += state
        # TorchRec lists a table's options in the order of a set of strings, which differs between processes. Ties
        # would then give the ranks different plans.
        order = {key: index for index, key in enumerate(self._specs)}
        return sorted(options, key=lambda option: (order[option.name], option.sharding_type, option.compute_kernel))
