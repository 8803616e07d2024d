"""`jagline plan`: the plan that training would get on a cluster that is not at hand."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.layout import layout_of
from jagline.batches.features.registry import feature_of
from jagline.batches.features.transforms.registry import transform_of
from jagline.batches.schema import defaults
from jagline.batches.schema.columns import implied_type
from jagline.batches.schema.fit import fit
from jagline.batches.schema.tables import needs_counts, resolve_tables
from jagline.batches.sources.opening import scoped
from jagline.configs.common.errors import UserError
from jagline.configs.data import FeatureConfig
from jagline.configs.embedding import TableConfig
from jagline.configs.layout import Layout
from jagline.configs.loading import Overrides
from jagline.configs.resolved import ResolvedConfig
from jagline.configs.run import RunConfig
from jagline.configs.section import matches, matching, parse_bytes
from jagline.trainer import text
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import job_config, open_rows, streams
from jagline.trainer.runtime.environment import import_torchrec
from jagline.trainer.storage.locations import location
from jagline.trainer.workloads.choice import workload_of

_GPU_MEMORY = "80GB"
_HOST_MEMORY = "512GB"
_GPUS_PER_HOST = 8
_ASSUMED_ROWS = 10**9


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
    """`memory` is one GPU's, or with CPUs one host's. `config` may also be a run's folder."""
    if device not in ("cuda", "cpu"):
        raise UserError(f"--device cannot be {device!r}. Use cuda or cpu.")
    local_size = ranks_per_host or max(count for count in range(1, _GPUS_PER_HOST + 1) if world_size % count == 0)
    if world_size % local_size:
        raise UserError(f"--world-size {world_size} is not a multiple of --ranks-per-host {local_size}.")
    given_memory = _bytes("--memory", memory or _GPU_MEMORY)
    gpu_bytes = given_memory if device == "cuda" else 0
    host_bytes = given_memory if device == "cpu" and memory and not host_memory else None
    host_bytes = host_bytes or _bytes("--host-memory", host_memory or _HOST_MEMORY)
    resolved, layout, notes = _resolve(config, overrides, data, label)

    import_torchrec()
    from jagline.embeddings.planner.cluster import Cluster
    from jagline.embeddings.planner.plan import plan_tables
    from jagline.embeddings.tables import Tables

    batch_size = -(-ResolvedConfig.of(resolved).train.batch_size // world_size)
    tables = Tables(layout.collections(), world_size, device, resolved.embedding.cpu_update)
    found = plan_tables(tables, Cluster(world_size, local_size, device, gpu_bytes, host_bytes, batch_size))
    on_gpu, on_host = found.memory()
    if growth := sum(table.rows * table.row_bytes for table in layout.tables.values() if table.dynamic) // world_size:
        left = gpu_bytes - max(on_gpu.values()) if gpu_bytes else host_bytes // local_size - max(on_host.values())
        verdict = "That does not fit: lower their embedding.size, or add ranks." if growth > left else ""
        notes.append(
            f"Dynamic tables start empty. Full, their rows add {text.size(growth)} to each rank. {verdict}".strip()
        )
    return {
        "world_size": world_size,
        "ranks_per_host": local_size,
        "device": device,
        "device_memory": gpu_bytes,
        "host_memory": host_bytes,
        "batch_size_per_rank": batch_size,
        "tables": [
            {
                "name": placement.table.name,
                "rows": placement.table.rows,
                "dim": placement.table.dim,
                "optimizer": placement.table.optimizer.name,
                "bytes": placement.table.rows * placement.table.row_bytes,
                "sharding": placement.sharding,
                "kernel": placement.kernel,
                "ranks": [rank for rank, _ in placement.shards],
            }
            for placement in sorted(found.placements, key=lambda found: -found.table.rows * found.table.row_bytes)
        ],
        "ranks": [
            {"rank": rank, "host": rank // local_size, "device_bytes": on_gpu[rank], "host_bytes": on_host[rank]}
            for rank in range(world_size)
        ],
        "notes": notes,
    }


def _bytes(option: str, value: str) -> int:
    with suppress(ValueError):
        if (count := int(parse_bytes(value))) >= 10**6:
            return count
    raise UserError(f"{option} cannot be {value!r}. Write a size with its unit, such as 80GB or 512GiB.")


def _resolve(
    given: Any, overrides: Overrides, data: Sequence[str] | None, label: Sequence[str] | None
) -> tuple[RunConfig, Layout, list[str]]:
    vocabulary_rows: dict[str, int] = {}
    if isinstance(given, str):
        path = location(given) / "config.yaml" if RunFolder(given).exists else location(given)
        if path.name == "config.yaml" and (run := RunFolder(path.parent)).checkpoints() and not data:
            vocabulary_rows = run.latest(tensors=False).statistics.vocabulary_rows()
        given = path
    config, _ = job_config(given, overrides, label, train=list(data) if data else None)
    workload_of(config).check_can_plan(from_run=bool(vocabulary_rows))
    if streams(config):  # nothing to read, and the keys that a stream leaves open are not those of files
        if config.data.infer:
            raise UserError(
                "A stream's tables depend on its first rows. Plan from a run of it, or name such rows with --data."
            )
        config = config.replace(data=config.data.replace(train=[]))
    try:
        declared = _declared(config, vocabulary_rows)
    except _Undeclared as gap:
        declared = None
        missing = f"The config alone does not give the tables: {gap}."
    if declared and not data and not (config.data.train and (config.data.infer or declared[2])):
        return declared
    if not config.data.train:
        raise UserError(f"{missing} Complete it, or name the data with --data.")
    try:
        source = open_rows(scoped(config.data.train, config.data), config)
    except UserError as error:
        if data:
            raise
        if declared is None:
            raise UserError(f"{missing} Complete it, or name the data with --data. {error}") from None
        return *declared[:2], [f"The data was not read. {error}", *declared[2]]
    fitted = fit(source, config, needs_label=False)
    notes = [f"The tables were inferred from {source.name}.", *fitted.notes]
    return fitted.config, layout_of(fitted.config, fitted.statistics.vocabulary_rows()), notes


class _Undeclared(Exception):
    """What only the data could tell."""


def _declared(config: RunConfig, vocabulary_rows: Mapping[str, int]) -> tuple[RunConfig, Layout, list[str]]:
    """The layout without any data, and what had to be assumed for it."""

    def columns(patterns: Sequence[str]) -> list[str]:
        found = []
        for pattern in patterns:
            wild = ("*" in pattern or "?" in pattern) and pattern not in vocabulary_rows
            named = [name for name in config.data.text.columns if matches(pattern, name)] if wild else [pattern]
            if not named:
                raise _Undeclared(f"{pattern!r} is a pattern, and the columns are not listed")
            found += [
                name for name in named if name not in config.data.label and not matching(config.data.ignore, name)
            ]
        return list(dict.fromkeys(found))

    sequences = {
        name: sequence.replace(columns=[column for column in columns(sequence.columns) if column != sequence.times])
        for name, sequence in config.sequences.items()
    }
    members = [column for sequence in sequences.values() for column in sequence.columns]
    features = {}
    open_keys = {"embedding.dim": config.embedding.dim, "train.batch_size": config.train.batch_size}
    for column in dict.fromkeys([*columns(list(config.features)), *members]):
        feature = FeatureConfig()
        for pattern in matching(config.features, column):
            feature = feature.overlay(config.features[pattern])
        if (feature := implied_type(feature)).type is None:
            raise _Undeclared(f"features.{column}.type is unset")
        features[column] = feature_of(column, feature, column in members).sized(_ASSUMED_ROWS)
        if features[column] != feature:
            open_keys["the numbers' buckets"] = None
    for name, transform in config.transforms.items():  # for the tables, a transform's result is one more column
        features[name] = feature_of(name, transform_of(name, transform).reading()).sized(_ASSUMED_ROWS)
    if not features:
        raise _Undeclared("it names no features")
    config = config.replace(features=features, sequences=sequences, transforms={})
    config = defaults.with_training(config, _ASSUMED_ROWS, True)

    sized = {}
    bounded = []
    id_columns = layout_of(config, {}).id_columns
    for table in dict.fromkeys(id_columns.values()):
        options = config.embedding.table(table)
        limits = [features[column].limit for column in id_columns if id_columns[column] == table]
        if needs_counts(options, None if None in limits else limits[0]):
            known = vocabulary_rows.get(table) if options.encoding == "vocabulary" else None
            if not (rows := min(filter(None, [known, options.size]), default=None)):
                raise _Undeclared(f"embedding.tables.{table}.size is unset")
            bounded += [table] * (known is None)
            # In memory, a vocabulary of known size is just so many rows.
            own = config.embedding.tables.get(table, TableConfig())
            sized[table] = own.replace(encoding="identity", size=rows)
    config = config.replace(embedding=config.embedding.replace(tables=config.embedding.tables | sized))
    embedding, _, notes = resolve_tables(config, {}, Statistics(), 1.0, _ASSUMED_ROWS)
    if bounded:
        notes.append(f"{len(bounded)} vocabularies are planned at their size. The data may need fewer rows.")
    if assumed := [key for key, value in open_keys.items() if value is None]:
        notes.append(f"Chosen as for a billion rows of data: {', '.join(assumed)}.")
    if config.data.infer:
        notes.append("Only the features that the config names are planned. With data.infer, training may add more.")
    config = config.replace(embedding=embedding)
    return config, layout_of(config, {}, workload_of(config).encoder.pools), notes


def describe(result: Mapping[str, Any]) -> str:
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
            "up to " * (table["kernel"] == "dynamic") + text.size(table["bytes"]),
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
