"""Opens the stored records of the rows that a model has trained on. Each function returns None if none was stored."""

from jagline.batches.planning.seen import SeenRows
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.runs.folder import PARENT_ROWS, SEEN_ROWS, Checkpoint


def record_of_run(checkpoint: Checkpoint) -> SeenRows | None:
    """Returns the record of the run that has this checkpoint."""
    path = checkpoint.path.parent.parent / SEEN_ROWS
    return SeenRows.from_bytes(path.read_bytes()) if path.is_file() else None


def record_of_bundle(base: Bundle) -> SeenRows | None:
    return SeenRows.from_bytes(base.read(SEEN_ROWS)) if SEEN_ROWS in base.manifest["files"] else None


def kept_parent_record(resumed: Checkpoint) -> SeenRows | None:
    """Returns the parent's record. A run keeps a copy of it, as the parent may be gone when the run resumes."""
    is_kept = PARENT_ROWS in resumed.manifest["files"]
    return SeenRows.from_bytes((resumed.path / PARENT_ROWS).read_bytes()) if is_kept else None
