"""TorchRec's planner, set up to be quick and to give every rank the same answer."""

import logging
from typing import Any, NamedTuple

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
RESERVED_SHARE = 0.2  # This share of a GPU is kept for the head, activations and communication buffers.
# While FBGEMM sets a cached table up, it holds Python lists on the host with an entry for each row.
UVM_START_BYTES_PER_ROW = 24
_NARROWEST_COLUMN_SHARD = 128  # This is TorchRec's limit, below which FBGEMM's kernels lose speed.
_GRID_PROPOSALS = 256
_PROPOSALS_WITHOUT_GAIN = 32


class GpuPlan(NamedTuple):
    modules: dict[str, EmbeddingModuleShardingPlan]  # by collection
    gpu_bytes: dict[str, tuple[int, ...]]  # by table key, the GPU memory of each shard


def column_shards(table: TableSpec, world_size: int) -> int:
    """Returns the most column shards, up to one per rank, for which each shard's width is a multiple of 4."""
    return max(count for count in range(1, world_size + 1) if table.width % (4 * count) == 0)


def plan_for_gpus(tables: Tables, collections: list[Collection], cluster: Cluster, room: int) -> GpuPlan | None:
    """Returns a plan that uses at most `room` bytes of each GPU, or None if the tables do not fit."""
    logging.getLogger("torchrec.distributed.planner.types").setLevel(logging.ERROR)
    specs = {
        table_key(collection, index): table
        for collection in collections
        for index, table in enumerate(collection.tables)
    }
    module = nn.ModuleDict({collection.name: tables.lookups[collection.name] for collection in collections})
    small = _small_tables(list(specs.values()), room, cluster.world_size)
    gpu_bytes: dict[str, tuple[int, ...]] = {}

    def note_sizes(options: list[Any]) -> list[Any]:
        gpu_bytes.update({option.name: tuple(shard.storage.hbm for shard in option.shards) for option in options})
        return options

    # UVM is left out at first, since the greedy search could move a table to the host although all fit on the GPUs.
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
            ddr_cap=max(cluster.host_bytes // cluster.local_size, 1),  # 0 would mean TorchRec's default.
            local_world_size=cluster.local_size,
        )
        planner = EmbeddingShardingPlanner(
            topology,
            batch_size=cluster.batch_size,
            enumerator=_Enumerator(topology, cluster.batch_size, constraints, specs),
            storage_reservation=FixedPercentageStorageReservation(0.0),
            # The search is bounded by counts, since a timeout would stop each rank at a different plan.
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
        return GpuPlan(dict(plan.plan), gpu_bytes)
    return None


def _small_tables(tables: list[TableSpec], room: int, world_size: int) -> set[str]:
    """Returns the tables that are small enough to stay whole on a GPU.

    Leaving them no choice keeps the search short.
    """
    small = set()
    total = 0
    for table in sorted(tables, key=lambda table: table.rows * table.row_bytes):
        size = table.rows * table.row_bytes
        total += size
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
            kinds.append("row_wise")
            if wide:
                kinds.append("column_wise")
    # All column shards of a collection need the same width, because they share an FBGEMM module.
    has_column_wise = any(other.sharding == "column_wise" for other in collection.tables)
    return ParameterConstraints(
        sharding_types=kinds,
        compute_kernels=["fused"] if small else kernels,
        min_partition=table.width // column_shards(table, cluster.world_size) if has_column_wise else None,
        pooling_factors=[1.0] * max(sum(field.table == table.name for field in collection.fields), 1),
        is_weighted=collection.weighted,
    )


class _Enumerator(EmbeddingEnumerator):
    """Corrects TorchRec's memory estimates, and lists the options in the same order on every rank."""

    def __init__(
        self, topology: Topology, batch_size: int, constraints: dict[str, Any], specs: dict[str, TableSpec]
    ) -> None:
        super().__init__(topology, batch_size, constraints)
        self._specs = specs

    def enumerate(self, module: nn.Module, sharders: list[Any]) -> list[Any]:
        options = super().enumerate(module, sharders)
        for option in options:
            table = self._specs[option.name]
            cached = option.compute_kernel == UVM
            # TorchRec does not know of each row's recency, an int32.
            extra_row_bytes = 4
            if cached and table.optimizer.name == "rowwise_adagrad":
                # It puts a cached table's row-wise accumulators on the host, but FBGEMM keeps them on the GPU.
                extra_row_bytes += 4
            # It sizes the optimizer's state by the weights' type, but FBGEMM keeps that in float32.
            uncounted_state_bytes = (table.row_bytes - table.weight_bytes) // 2 if table.dtype == "fp16" else 0
            for shard in option.shards:
                rows, columns = shard.size
                shard.storage.hbm += extra_row_bytes * rows
                state = uncounted_state_bytes * rows * columns // table.width
                if cached:
                    shard.storage.ddr += state + UVM_START_BYTES_PER_ROW * rows
                else:
                    shard.storage.hbm += state
        # TorchRec lists a table's options in the order of a set of strings, which differs between processes. Ties
        # would then give the ranks different plans.
        order = {key: index for index, key in enumerate(self._specs)}
        return sorted(options, key=lambda option: (order[option.name], option.sharding_type, option.compute_kernel))
