"""Saves and loads the tables. Each dump writes a new folder of rows, and then replaces the manifest that names it."""

import json
import logging
import re
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.versions import check_format
from jagline.embeddings.checkpoint.state import StoredTables, write_state
from jagline.trainer.persia.ranks import agreed
from jagline.trainer.runs.sealed_folder import SealedFolder, first_damage

if TYPE_CHECKING:
    from jagline.trainer.persia.tables import SlotTables

log = logging.getLogger("jagline")

FORMAT = 1
_MANIFEST = "embedding.json"
_GENERATION = re.compile(r"embedding-[0-9a-f]{32}")
_FIELDS = {"generation": str, "files": list, "tables": dict, "optimizer": str, "lookups": int, "updates": int}


def dump(tables: "SlotTables", folder: Path) -> None:
    world = tables.world
    generation = world.broadcast(lambda: f"embedding-{uuid.uuid4().hex}")
    sealing = SealedFolder(folder / generation)
    rank_folder = sealing.path / str(world.rank)

    def write() -> dict[str, str]:
        try:
            rank_folder.mkdir(parents=True)
            checksums = write_state(rank_folder, tables.sharded.pieces(), {})
            sealing.add_subfolder(rank_folder.name, checksums)
        except OSError as error:
            raise UserError(f"Cannot write {folder}: {error.strerror or error}. Choose another folder.") from None
        return checksums

    def commit(files: list[dict[str, str]]) -> None:
        if not all((rank_folder.parent / str(rank)).is_dir() for rank in range(world.size)):
            raise UserError(f"Rank 0 cannot see what the other ranks wrote in {folder}. Use a folder that all share.")
        manifest = {
            "format": FORMAT,
            "generation": generation,
            "files": files,
            "tables": {name: slot.table_shape for name, slot in tables.slots.tables.items()},
            "optimizer": tables.rules.optimizer.name,
            "lookups": tables.lookups,
            "updates": tables.updates,
        }
        previous = _current_generation(folder)
        sealing.seal(folder / _MANIFEST, manifest)
        if previous:
            shutil.rmtree(folder / previous, ignore_errors=True)

    try:
        files = agreed(world, write)
        agreed(world, lambda: commit(files) if world.is_rank_zero else None)
    except UserError:
        shutil.rmtree(rank_folder.parent, ignore_errors=True)
        raise


def load(tables: "SlotTables", folder: Path) -> None:
    """Replaces all rows, after checking that the checkpoint is whole and fits the slots."""
    world = tables.world
    manifest = agreed(world, lambda: _manifest(folder))[0]
    shapes = {name: slot.table_shape for name, slot in tables.slots.tables.items()}
    for name, shape in manifest["tables"].items():
        if shapes.get(name) != shape:
            raise UserError(
                f"{folder} has the slot or group {name!r} with {shape}, where the embedding config has "
                f"{shapes.get(name, 'none')}. Use the config that the checkpoint was trained with."
            )
    parts = [folder / manifest["generation"] / str(rank) for rank in range(len(manifest["files"]))]

    def verify() -> None:
        for part, files in list(zip(parts, manifest["files"], strict=True))[world.rank :: world.size]:
            if damage := first_damage(part, files):
                raise UserError(f"A file in {part} is missing or damaged: {damage}. Load another checkpoint.")

    agreed(world, verify)
    tables.pending = None
    agreed(world, lambda: tables.sharded.load(StoredTables(parts)))
    tables.lookups = manifest["lookups"]
    tables.updates = manifest["updates"] if manifest["optimizer"] == tables.rules.optimizer.name else 0
    absent = sorted(shapes.keys() - manifest["tables"].keys())
    if absent and world.is_rank_zero:
        log.warning("%s has no rows for %s, which start empty.", folder, ", ".join(absent))


def _current_generation(folder: Path) -> str | None:
    try:
        return str(_manifest(folder)["generation"])
    except UserError:
        return None


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / _MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        check_format(manifest["format"], FORMAT, folder)
        has_fields = all(isinstance(manifest[name], kind) for name, kind in _FIELDS.items())
        is_intact = has_fields and _GENERATION.fullmatch(manifest["generation"])
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Give a folder that dump_checkpoint or dump_embedding wrote."
        ) from None
    except (ValueError, LookupError, TypeError):
        is_intact = False
    if not is_intact:
        raise UserError(f"{path} is damaged. Load another checkpoint.")
    return manifest
