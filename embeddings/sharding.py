"""Which rank holds which part of each table: TorchRec's planner for GPUs, and a plain balance for CPUs."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import EmbeddingModuleShardingPlan

from jagline.configs.errors import UserError
from jagline.configs.layout import Collection
from jagline.configs.tables import TableSpec
from jagline.embeddings.tables import Tables, table_key

# For the head, activations, communication buffers and each row's recency.
_RESERVED_SHARE = 0.2
# On CPUs, a table smaller than this is not worth the extra traffic of splitting its rows.
_ROW_WISE_BYTES = 256 << 20
_REMEDY = (
    "Lower embedding.size or embedding.dim, hash the largest tables (embedding.encoding=hash), "
    "use embedding.optimizer.name=rowwise_adagrad, or add machines."
)


@dataclass(frozen=True)
class Cluster:
    world_size: int
    local_size: int  # ranks per machine
    device_type: str
    device_bytes: int  # per GPU
    host_bytes: int  # per machine
    batch_size: int  # per rank


@dataclass(frozen=True)
class Placement:
    table: TableSpec
    sharding: str
    kernel: str
    shards: tuple[tuple[int, int], ...]  # (rank, bytes with optimizer state); a dynamic table's start empty


@dataclass(frozen=True)
class Plan:
    modules: dict[str, EmbeddingModuleShardingPlan]  # by collection
    placements: list[Placement]

    def bytes_per_rank(self) -> Counter[int]:
        totals: Counter[int] = Counter()
        for placement in self.placements:
            for rank, size in placement.shards:
                totals[rank] += size
        return totals

    def describe(self) -> list[str]:
        """One line per kind of placement."""
        groups: dict[tuple[str, str, tuple[int, ...]], list[TableSpec]] = {}
        for placement in self.placements:
            ranks = tuple(sorted({rank for rank, _ in placement.shards}))
            groups.setdefault((placement.sharding, placement.kernel, ranks), []).append(placement.table)
        return [
            f"{sharding} ({kernel}) on rank {', '.join(map(str, ranks))}: {sum(table.rows for table in tables):,} rows in "
            + ", ".join(table.name for table in tables[:6])
            + (f" and {len(tables) - 6} more tables" if len(tables) > 6 else "")
            for (sharding, kernel, ranks), tables in groups.items()
        ]


def sharders(all_to_all: str = "fp32", device: Any = None) -> list[Any]:
    codecs = None
    if all_to_all == "fp16":
        codecs = get_qcomm_codecs_registry(
            QCommsConfig(CommType.FP16, CommType.FP16, backward_loss_scale=1024.0), device=device
        )
    return [
        EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs),
        EmbeddingCollectionSharder(qcomm_codecs_registry=codecs),
    ]


def plan_tables(tables: Tables, cluster: Cluster) -> Plan:
    """The same plan on every rank. It allocates nothing, and needs neither the devices nor a process group."""
    static = [collection for collection in tables.sharded if collection.kind != "dynamic"]
    modules = _planned(tables, static, cluster) if cluster.device_type == "cuda" and static else {}
    owners = _balanced_owners(
        [table for collection in static for table in collection.tables], static, cluster.world_size
    )
    for collection in tables.sharded:
        if collection.name not in modules:
            modules[collection.name] = sharding_plan.construct_module_sharding_plan(
                tables.lookups[collection.name],
                {
                    table_key(collection, place): _explicit(table, owners, cluster.world_size)
                    for place, table in enumerate(collection.tables)
                },
                local_size=cluster.local_size,
                world_size=cluster.world_size,
                device_type=cluster.device_type,
            )
    plan = Plan(
        modules,
        [placement for collection in tables.collections for placement in _placements(collection, modules, cluster)],
    )
    if cluster.device_type == "cpu":
        _check_host_memory(plan, cluster)
    return plan


def _balanced_owners(tables: list[TableSpec], collections: list[Collection], world_size: int) -> dict[str, int]:
    """A rank for each table that stays whole. Neighbours stay together, so the output needs no reordering."""
    total = sum(table.rows * table.row_bytes for table in tables)
    largest_whole = max(_ROW_WISE_BYTES, total / world_size)
    whole = [
        table
        for table in tables
        if table.sharding == "table_wise"
        or (table.sharding == "auto" and table.rows * table.row_bytes <= largest_whole)
    ]
    uses = Counter(field.table for collection in collections for field in collection.fields)
    memory = max(total, _ROW_WISE_BYTES)
    loads = [max(uses[table.name], 1) / len(whole) + table.rows * table.row_bytes / memory for table in whole]
    owners, before, everything = {}, 0.0, sum(loads)
    for table, load in zip(whole, loads, strict=True):
        owners[table.name] = (
            min(int((before + load / 2) / everything * world_size), world_size - 1) if len(whole) > 1 else 0
        )
        before += load
    return owners


def _explicit(table: TableSpec, owners: dict[str, int], world_size: int) -> Any:
    # Without compute_kernel, TorchRec would pick the dense kernel on a CPU.
    if table.name in owners:
        return sharding_plan.table_wise(owners[table.name], compute_kernel="fused")
    if table.sharding == "column_wise":
        count = max(count for count in range(1, world_size + 1) if table.width % (4 * count) == 0)
        return sharding_plan.column_wise(list(range(count)), compute_kernel="fused")
    return sharding_plan.row_wise(compute_kernel="fused")


def _planned(tables: Tables, collections: list[Collection], cluster: Cluster) -> dict[str, EmbeddingModuleShardingPlan]:
    constraints = {}
    for collection in collections:
        for place, table in enumerate(collection.tables):
            kinds = ["table_wise", "row_wise"] + ["column_wise"] * (table.optimizer.name != "rowwise_adagrad")
            constraints[table_key(collection, place)] = ParameterConstraints(
                sharding_types=kinds if table.sharding == "auto" else [table.sharding],
                compute_kernels=["fused", "fused_uvm_caching"],
                pooling_factors=[1.0] * max(sum(field.table == table.name for field in collection.fields), 1),
                is_weighted=collection.weighted,
            )
    replicated = [
        table for collection in tables.collections if collection.kind == "replicated" for table in collection.tables
    ]
    free = cluster.device_bytes - sum(table.rows * (table.row_bytes + 4 * table.width) for table in replicated)
    logging.getLogger("torchrec.distributed.planner.types").setLevel(logging.ERROR)
    planner = EmbeddingShardingPlanner(
        Topology(
            cluster.world_size,
            "cuda",
            hbm_cap=max(free, 1),
            ddr_cap=cluster.host_bytes // cluster.local_size,
            local_world_size=cluster.local_size,
        ),
        batch_size=cluster.batch_size,
        storage_reservation=FixedPercentageStorageReservation(_RESERVED_SHARE),
        constraints=constraints,
        stats=[],
    )
    try:
        plan = planner.plan(nn.ModuleDict({c.name: tables.lookups[c.name] for c in collections}), sharders())
    except PlannerError:
        specs = [table for collection in tables.collections for table in collection.tables if not table.dynamic]
        room = f"{cluster.world_size} x {_gigabytes(cluster.device_bytes)} of GPU memory and {_gigabytes(cluster.host_bytes)} per host"
        raise UserError(f"{_need(specs)} They do not fit in {room}, even with UVM caching. {_REMEDY}") from None
    return dict(plan.plan)


def _placements(
    collection: Collection, modules: dict[str, EmbeddingModuleShardingPlan], cluster: Cluster
) -> list[Placement]:
    placements, ranks = [], range(cluster.world_size)
    for place, table in enumerate(collection.tables):
        if collection.kind == "replicated":
            size = table.rows * (table.row_bytes + 4 * table.width)  # with its dense gradient
            placements.append(Placement(table, "data_parallel", "dense", tuple((rank, size) for rank in ranks)))
        elif collection.kind == "dynamic":
            placements.append(Placement(table, "row_wise", "dynamic", tuple((rank, 0) for rank in ranks)))
        else:
            chosen = modules[collection.name][table_key(collection, place)]
            values = [rows * columns for rows, columns in (shard.shard_sizes for shard in chosen.sharding_spec.shards)]
            sizes = [count * table.row_bytes // table.width for count in values]
            placements.append(
                Placement(
                    table, chosen.sharding_type, chosen.compute_kernel, tuple(zip(chosen.ranks, sizes, strict=True))
                )
            )
    return placements


def _check_host_memory(plan: Plan, cluster: Cluster) -> None:
    hosts: Counter[int] = Counter()
    for rank, size in plan.bytes_per_rank().items():
        hosts[rank // cluster.local_size] += size
    if (most := max(hosts.values(), default=0)) > cluster.host_bytes:
        specs = [placement.table for placement in plan.placements if not placement.table.dynamic]
        raise UserError(
            f"{_need(specs)} One machine would hold {_gigabytes(most)} but has {_gigabytes(cluster.host_bytes)} of memory free. {_REMEDY}"
        )


def _need(tables: list[TableSpec]) -> str:
    largest = max(tables, key=lambda table: table.rows * table.row_bytes)
    total = _gigabytes(sum(table.rows * table.row_bytes for table in tables))
    return (
        f"The tables need {total} with their optimizer state; the largest, {largest.name!r}, has {largest.rows:,} rows "
        f"and needs {_gigabytes(largest.rows * largest.row_bytes)}."
    )


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
