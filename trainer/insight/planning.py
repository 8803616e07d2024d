"""`jagline plan`: the plan that training would get on a cluster that is not at hand."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.layout import Layout
from jagline.configs.loading import Overrides
from jagline.configs.resolved import ResolvedConfig
from jagline.configs.section import parse_bytes
from jagline.trainer import text
from jagline.trainer.insight.planned_tables import planned_tables
from jagline.trainer.runtime.environment import import_torchrec

if TYPE_CHECKING:
    from jagline.embeddings.planner.plan import Placement

_GPU_MEMORY = "80GB"
_HOST_MEMORY = "512GB"
_GPUS_PER_HOST = 8


def plan(
    config: str | Mapping[str, Any] | None,
    overrides: Overrides = (),
    *,
    world_size: int = 1,
    device: str = "cuda",
    memory: str | None = None,
    host_memory: str | None = None,
    ranks_per_host: int | None = None,
    data: Sequence[str] | None = None,
    label: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Returns what `jagline plan --json` prints. `memory` is one GPU's, or with CPUs one host's."""
    if device not in ("cuda", "cpu"):
        raise UserError(f"--device cannot be {device!r}. Use cuda or cpu.")
    local_size = ranks_per_host or max(count for count in range(1, _GPUS_PER_HOST + 1) if world_size % count == 0)
    if world_size % local_size:
        raise UserError(f"--world-size {world_size} is not a multiple of --ranks-per-host {local_size}.")
    given_memory = _bytes("--memory", memory or _GPU_MEMORY)
    gpu_bytes = given_memory if device == "cuda" else 0
    if device == "cpu" and memory and not host_memory:
        host_bytes = given_memory
    else:
        host_bytes = _bytes("--host-memory", host_memory or _HOST_MEMORY)
    resolved, layout, notes = planned_tables(config, overrides, data, label)

    import_torchrec()
    from jagline.embeddings.planner.cluster import Cluster
    from jagline.embeddings.planner.plan import plan_tables
    from jagline.embeddings.tables import Tables

    batch_size = math.ceil(ResolvedConfig.of(resolved).train.batch_size / world_size)
    tables = Tables(layout.collections(), world_size, device, resolved.embedding.cpu_update)
    planned = plan_tables(tables, Cluster(world_size, local_size, device, gpu_bytes, host_bytes, batch_size))
    on_gpu, on_host = planned.memory()
    free_bytes = gpu_bytes - max(on_gpu.values()) if gpu_bytes else host_bytes // local_size - max(on_host.values())
    return {
        "world_size": world_size,
        "ranks_per_host": local_size,
        "device": device,
        "device_memory": gpu_bytes,
        "host_memory": host_bytes,
        "batch_size_per_rank": batch_size,
        "tables": sorted(map(_placement_entry, planned.placements), key=lambda table: -table["bytes"]),
        "ranks": [
            {"rank": rank, "host": rank // local_size, "device_bytes": on_gpu[rank], "host_bytes": on_host[rank]}
            for rank in range(world_size)
        ],
        "notes": notes + _growth_notes(layout, world_size, free_bytes),
    }


def _bytes(option: str, value: str) -> int:
    with suppress(ValueError):
        if (count := int(parse_bytes(value))) >= 10**6:
            return count
    raise UserError(f"{option} cannot be {value!r}. Write a size with its unit, such as 80GB or 512GiB.")


def _placement_entry(placement: "Placement") -> dict[str, Any]:
    table = placement.table
    return {
        "name": table.name,
        "rows": table.rows,
        "dim": table.dim,
        "optimizer": table.optimizer.name,
        "bytes": table.rows * table.row_bytes,
        "sharding": placement.sharding,
        "kernel": placement.kernel,
        "ranks": [rank for rank, _ in placement.shards],
    }


def _growth_notes(layout: Layout, world_size: int, free_bytes: int) -> list[str]:
    """Returns a note on what dynamic tables will add to a rank that has `free_bytes` left, if there are any."""
    growth = sum(table.rows * table.row_bytes for table in layout.tables.values() if table.dynamic) // world_size
    if not growth:
        return []
    note = f"Dynamic tables start empty. Full, their rows add {text.size(growth)} to each rank."
    if growth > free_bytes:
        note += " That does not fit: lower their embedding.size, or add ranks."
    return [note]


def describe(result: Mapping[str, Any]) -> str:
    """Returns what `plan` gave as text."""
    gpu = result["device_memory"]
    host = result["host_memory"]
    local = result["ranks_per_host"]
    devices = f"GPU(s) of {text.size(gpu)}" if gpu else "CPU rank(s)"
    heading = (
        f"{len(result['tables'])} tables, {text.size(sum(table['bytes'] for table in result['tables']))} with their "
        f"optimizer state, on {result['world_size']} {devices}; {local} per host of {text.size(host)}."
    )
    tables = [
        [
            table["name"],
            f"{table['rows']:,}",
            str(table["dim"]),
            ("up to " if table["kernel"] == "dynamic" else "") + text.size(table["bytes"]),
            table["sharding"],
            table["kernel"],
            "all" if len(set(table["ranks"])) == result["world_size"] > 1 else ",".join(map(str, table["ranks"])),
        ]
        for table in result["tables"]
    ]
    ranks = [
        [
            str(rank["rank"]),
            str(rank["host"]),
            str(sum(rank["rank"] in table["ranks"] for table in result["tables"])),
            f"{text.size(rank['device_bytes'])} ({rank['device_bytes'] / gpu:.0%})" if gpu else "-",
            text.size(rank["host_bytes"]),
        ]
        for rank in result["ranks"]
    ]
    notes = list(result["notes"])
    if cached := sum("uvm" in table["kernel"] for table in result["tables"]):
        notes.append(
            f"{cached} table(s) live in host memory behind a GPU cache, which is slower. More GPUs avoid that."
        )
    parts = [
        heading,
        text.table(["table", "rows", "dim", "memory", "sharding", "kernel", "ranks"], tables, {1, 2, 3}),
        text.table(["rank", "host", "tables", "GPU memory", "host memory"], ranks, range(5)),
        text.bullets(notes),
    ]
    return "\n\n".join(filter(None, parts))
