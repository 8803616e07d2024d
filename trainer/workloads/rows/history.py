"""Finds out which rows a run, its parent and the served model have trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.seen import UNKNOWN_ROWS, SeenRows
from jagline.batches.planning.splits import Selection
from jagline.batches.schema.splitting import identity_columns, structure_of
from jagline.batches.sources.listing import list_files
from jagline.configs.common.errors import UserError
from jagline.configs.extensions import own_classes
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import ENCODERS, MANIFEST, Bundle
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.runs.inputs import IN_MEMORY, files_of, open_rows
from jagline.trainer.runtime.distributed import World
from jagline.trainer.workloads.base import CommonGround
from jagline.trainer.workloads.records import record_of_bundle, record_of_run


def record_rows(encoder: Encoder, rows: Selection, world: World) -> SeenRows:
    """Returns the record of these rows, which is whole on rank 0. Each rank reads a share of the row groups."""
    columns, time = world.broadcast(lambda: _identity(encoder, rows))
    record = SeenRows.of(replace(rows, row_groups=rows.row_groups[world.rank :: world.size]), columns, time)
    for content in world.gather_bytes(record.to_bytes())[1:]:
        record = record.joined(SeenRows.from_bytes(content))
    return record


def rows_of_parent(parent: Checkpoint) -> SeenRows:
    if record := record_of_run(parent):
        return record
    files = parent.job["inputs"]["train"]
    return _reconstructed(parent.config, parent.statistics, [name for name, *_ in files], files)


def rows_of_served(base: Bundle) -> SeenRows:
    if record := record_of_bundle(base):
        return record
    if own_classes(base.config):  # finding its columns would import them
        return UNKNOWN_ROWS
    return _reconstructed(base.config, Statistics.from_bytes(base.read(ENCODERS)), _files_older_than(base))


def common_ground(encoder: Encoder, served: Bundle, validation: Selection) -> CommonGround:
    examples, unseen = rows_of_served(served).enough_unseen(validation)
    served_data = served.config.data
    new_data = encoder.config.data
    flattered = False
    # A random split puts the future, sessions and copies on both sides, and so flatters the served model's skill.
    if served_data.split == "random" and not served_data.valid:
        labels = [task.label for task in encoder.config.tasks.values()]
        structure = structure_of(validation.source, new_data, encoder.columns(), labels)
        flattered = new_data.split != "random" and bool(new_data.split == "time" or structure.shared_columns())
    return CommonGround(examples, unseen, not flattered)


def _identity(encoder: Encoder, rows: Selection) -> tuple[list[str], str | None]:
    labels = [task.label for task in encoder.config.tasks.values()]
    return identity_columns(rows.source, encoder.config.data, encoder.columns(), labels)


def _files_older_than(base: Bundle) -> list[str]:
    """Returns the training files that were there when the model was published, or none if that cannot be known."""
    published = (base.path / MANIFEST).stat().st_mtime
    found = []
    for location in base.config.data.train:
        if "://" in location or location == IN_MEMORY:
            return []
        try:
            files = list_files(location)
            older = [file.path for file in files if Path(file.path).stat().st_mtime <= published]
        except (UserError, OSError):
            return []
        if not older:
            return []
        found += older
    return found


def _reconstructed(
    config: RunConfig, statistics: Statistics, paths: Sequence[str], fingerprints: list[list[object]] | None = None
) -> SeenRows:
    """Returns a record for a model that was stored without one: from its files, or else from its newest time."""
    encoder = Encoder(config, statistics)
    if paths and all(Path(path).is_file() for path in paths):
        with suppress(UserError):
            source = open_rows(list(paths), config, trained_on=True)
            found = files_of({"train": source})["train"]
            if fingerprints is None or [file[1:] for file in found] == [file[1:] for file in fingerprints]:
                rows = Selection.everything(source)
                record = SeenRows.of(rows, *_identity(encoder, rows))
                # Its own parent trained on other files.
                return replace(record, complete=not config.train.warm_start)
    spans = statistics.arrays.get("span", {})
    # A warm start keeps the span of its first ancestor, which says nothing of the rows since.
    if spans and not config.train.warm_start:
        time = config.data.time if config.data.time in spans else max(spans, key=lambda column: spans[column][1])
        return SeenRows(time=time, newest=int(spans[time][1]), complete=False)
    return UNKNOWN_ROWS
