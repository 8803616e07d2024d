"""Decides which rank holds which part of each table: by TorchRec's planner on GPUs, and by simple balancing on CPUs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import EmbeddingModuleShardingPlan

from jagline.configs.common.errors import UserError
from jagline.configs.layout import Collection
from jagline.configs.tables import TableSpec
from jagline.embeddings.planner.cluster import Cluster
from jagline.embeddings.planner.gpu import (
    RESERVED_SHARE,
    UVM,
    UVM_START_BYTES_PER_ROW,
    GpuPlan,
    column_shards,
    plan_for_gpus,
)
from jagline.embeddings.tables import Tables, table_key

# On CPUs, a table smaller than this is not worth the extra traffic of splitting its rows.
_ROW_WISE_BYTES = 256 << 20
_CACHED_SHARE = 0.2  # FBGEMM caches this share of a host-resident table on the GPU.
# Dynamic tables get room for their full size, but at most this share of a GPU, since their default size is far more
# than they need.
_DYNAMIC_SHARE = 0.5


@dataclass(frozen=True)
class Placement:
    table: TableSpec
    sharding: str
    kernel: str
    # Each shard is a rank and its bytes, with optimizer state. A dynamic table's shards start empty.
    shards: tuple[tuple[int, int], ...]
    gpu_bytes: tuple[int, ...] = ()  # for each shard, with its cache and buffers; empty on a CPU

    @property
    def on_host(self) -> bool:
        return not self.gpu_bytes or self.kernel == UVM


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

    def memory(self) -> tuple[Counter[int], Counter[int]]:
        """Returns the bytes that each rank holds on its GPU, and those on its host."""
        gpu: Counter[int] = Counter()
        host: Counter[int] = Counter()
        for placement in self.placements:
            for shard, (rank, size) in enumerate(placement.shards):
                gpu[rank] += placement.gpu_bytes[shard] if placement.gpu_bytes else 0
                host[rank] += size if placement.on_host else 0
        return gpu, host

    def describe(self) -> list[str]:
        """Returns a line of text for each kind of placement."""
        groups: dict[tuple[str, str, tuple[int, ...]], list[TableSpec]] = {}
        for placement in self.placements:
            ranks = tuple(sorted({rank for rank, _ in placement.shards}))
            groups.setdefault((placement.sharding, placement.kernel, ranks), []).append(placement.table)
        return [
            f"{sharding} ({kernel}) on rank {', '.join(map(str, ranks))}: "
            + f"{sum(table.rows for table in tables):,} rows in "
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
    """Returns the plan, which is the same on every rank. It allocates nothing, and needs no device or process group."""
    static = [collection for collection in tables.sharded if collection.kind != "dynamic"]
    modules, gpu_bytes = _gpu_plan(tables, static, cluster) if cluster.device_type == "cuda" else GpuPlan({}, {})
    owners = _balanced_owners(
        [table for collection in static for table in collection.tables], static, cluster.world_size
    )
    for collection in tables.sharded:
        if collection.name not in modules:
            modules[collection.name] = sharding_plan.construct_module_sharding_plan(
                tables.lookups[collection.name],
                {
                    table_key(collection, index): _fixed_sharding(table, owners, cluster.world_size)
                    for index, table in enumerate(collection.tables)
                },
                local_size=cluster.local_size,
                world_size=cluster.world_size,
                device_type=cluster.device_type,
            )
    plan = Plan(
        modules,
        [
            placement
            for collection in tables.collections
            for placement in _placements(collection, modules, gpu_bytes, cluster)
        ],
    )
    if cluster.device_type == "cpu":
        _check_host_memory(plan, cluster)
    return plan


def _balanced_owners(tables: list[TableSpec], collections: list[Collection], world_size: int) -> dict[str, int]:
    """Returns a rank for each table that stays whole, balancing lookups and memory.

    Neighbouring tables stay together, so that the output needs no reordering.
    """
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
    owners = {}
    load_before = 0.0
    total_load = sum(loads)
    for table, load in zip(whole, loads, strict=True):
        # Lay the loads end to end, and give each table to the rank whose share holds its midpoint.
        midpoint = (load_before + load / 2) / total_load
        owners[table.name] = min(int(midpoint * world_size), world_size - 1) if len(whole) > 1 else 0
        load_before += load
    return owners


def _fixed_sharding(table: TableSpec, owners: dict[str, int], world_size: int) -> Any:
    # Without compute_kernel, TorchRec would pick the dense kernel on a CPU.
    if table.name in owners:
        return sharding_plan.table_wise(owners[table.name], compute_kernel="fused")
    # Row-wise sharding would bucketize every ID and permute every row back, for nothing.
    if table.dynamic and world_size == 1:
        return sharding_plan.table_wise(0, compute_kernel="fused")
    if table.sharding == "column_wise":
        return sharding_plan.column_wise(list(range(column_shards(table, world_size))), compute_kernel="fused")
    return sharding_plan.row_wise(compute_kernel="fused")


def _gpu_plan(tables: Tables, static: list[Collection], cluster: Cluster) -> GpuPlan:
    specs = [table for collection in tables.collections for table in collection.tables if not table.dynamic]
    copied = [table for table in specs if table.sharding == "data_parallel"]
    usable = int(cluster.device_bytes * (1 - RESERVED_SHARE))
    room = usable - sum(map(_replica_bytes, copied))
    if copied and room <= 0:
        raise UserError(
            f"{_need(copied)} Being data_parallel, they are copied to every GPU with their gradients, and a GPU has "
            f"{_gigabytes(usable)} for tables. Set embedding.sharding=auto (and no l2_scope=table) for the large ones."
        )
    if not static:
        return GpuPlan({}, {})
    dynamic = [table for collection in tables.collections for table in collection.tables if table.dynamic]
    reserve = dynamic_reserve(dynamic, cluster.world_size, room)
    room -= reserve
    if planned := plan_for_gpus(tables, static, cluster, room):
        return planned
    raise _too_large(specs, cluster, room, reserve)


def _too_large(specs: list[TableSpec], cluster: Cluster, room: int, reserve: int) -> UserError:
    """Returns the error for tables that do not fit in `room` bytes per GPU, with an estimate of what would do."""
    total = sum(table.rows * table.row_bytes for table in specs)
    # A tenth is added for the lookups' buffers, and for shards that do not pack evenly.
    gpus = max(-(-int(1.1 * total) // room), cluster.world_size + 1)
    grow = f"use about {gpus:,} such GPUs"
    on_hosts = total + UVM_START_BYTES_PER_ROW * sum(table.rows for table in specs)
    per_host = 1.1 * on_hosts * cluster.local_size / cluster.world_size
    if 1.1 * total * _CACHED_SHARE < room * cluster.world_size and per_host > cluster.host_bytes:
        grow += f" (or hosts of {_gigabytes(per_host)}, which is slower)"
    kept = f", and {_gigabytes(reserve)} for dynamic tables, which a lower embedding.size shrinks" if reserve else ""
    return UserError(
        f"{_need(specs)} They do not fit in {cluster.world_size} x {_gigabytes(cluster.device_bytes)} of GPU memory "
        f"({RESERVED_SHARE:.0%} of it kept for the model{kept}), even when cached from "
        f"{_gigabytes(cluster.host_bytes)} of memory per host. {_remedy(specs, grow)}"
    )


def dynamic_reserve(tables: list[TableSpec], world_size: int, room: int) -> int:
    """Returns the bytes of each GPU that static tables must leave free for these dynamic ones."""
    sizes = [-(-table.rows // world_size) * table.row_bytes for table in tables]
    # The largest counts twice, since a store that grows briefly holds both its old rows and its new ones.
    return int(min(sum(sizes) + max(sizes, default=0), _DYNAMIC_SHARE * room))


def _replica_bytes(table: TableSpec) -> int:
    """Returns the size of one rank's copy of a data-parallel table, with its dense gradient."""
    return table.rows * (table.row_bytes + 4 * table.width)


def _placements(
    collection: Collection,
    modules: dict[str, EmbeddingModuleShardingPlan],
    gpu_bytes: dict[str, tuple[int, ...]],
    cluster: Cluster,
) -> list[Placement]:
    placements = []
    ranks = range(cluster.world_size)
    for index, table in enumerate(collection.tables):
        key = table_key(collection, index)
        if collection.kind == "data_parallel":
            sharding = "data_parallel"
            kernel = "dense"
            shards = [(rank, _replica_bytes(table)) for rank in ranks]
        elif collection.kind == "dynamic":
            sharding = "row_wise"
            kernel = "dynamic"
            shards = [(rank, 0) for rank in ranks]
        else:
            chosen = modules[collection.name][key]
            values = [rows * columns for rows, columns in (shard.shard_sizes for shard in chosen.sharding_spec.shards)]
            sizes = [count * table.row_bytes // table.width for count in values]
            sharding = chosen.sharding_type
            kernel = chosen.compute_kernel
            shards = list(zip(chosen.ranks, sizes, strict=True))
        on_gpu = gpu_bytes.get(key, tuple(size for _, size in shards)) if cluster.device_type == "cuda" else ()
        placements.append(Placement(table, sharding, kernel, tuple(shards), on_gpu))
    return placements


def _check_host_memory(plan: Plan, cluster: Cluster) -> None:
    hosts: Counter[int] = Counter()
    for rank, size in plan.bytes_per_rank().items():
        hosts[rank // cluster.local_size] += size
    fullest = max(hosts.values(), default=0)
    if fullest > cluster.host_bytes:
        specs = [placement.table for placement in plan.placements if not placement.table.dynamic]
        raise UserError(
            f"{_need(specs)} One machine would hold {_gigabytes(fullest)} but has {_gigabytes(cluster.host_bytes)} of "
            f"memory free. {_remedy(specs, 'add machines')}"
        )


def _need(tables: list[TableSpec]) -> str:
    largest = max(tables, key=lambda table: table.rows * table.row_bytes)
    total = _gigabytes(sum(table.rows * table.row_bytes for table in tables))
    return (
        f"The tables need {total} with their optimizer state; the largest, {largest.name!r}, has {largest.rows:,} rows "
        f"and needs {_gigabytes(largest.rows * largest.row_bytes)}."
    )


def _remedy(tables: list[TableSpec], grow: str) -> str:
    largest = max(tables, key=lambda table: table.rows * table.row_bytes)
    changes = ["lower embedding.size or embedding.dim", "hash the largest tables (embedding.encoding=hash)"]
    if largest.optimizer.name in ("adagrad", "adam"):
        changes.insert(0, "use embedding.optimizer.name=rowwise_adagrad")
    if largest.sharding not in ("auto", "row_wise"):
        changes.insert(0, f"set embedding.sharding=auto in place of {largest.sharding}")
    text = ", ".join([*changes, f"or {grow}."])
    return text[0].upper() + text[1:]


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
