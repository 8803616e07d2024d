"""Up to when a run, its parent and the served model have trained."""

from jagline.batches.events.examples import FIRST_TIME
from jagline.batches.planning.seen import UNKNOWN_ROWS, SeenRows
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.runs.folder import PARENT_ROWS, SEEN_ROWS
from jagline.trainer.workloads.base import Job
from jagline.trainer.workloads.next_item.inputs import EventInputs


def record_events(inputs: EventInputs, with_held_out: bool) -> SeenRows:
    """With clock times, the model may have trained on any event up to a second, and on none after it."""
    if seconds := inputs.summary["seconds"]:
        return SeenRows(time=FIRST_TIME, newest=seconds[with_held_out], complete=False)
    # Each user's last event in a later log is either new, or was held out here too.
    held_out_last = inputs.summary["split"] and inputs.summary["data"]["split"] != "time" and not with_held_out
    return SeenRows() if held_out_last else UNKNOWN_ROWS


def events_of_served(base: Bundle) -> SeenRows:
    return SeenRows.from_bytes(base.read(SEEN_ROWS)) if SEEN_ROWS in base.manifest["files"] else UNKNOWN_ROWS


def events_of_parent(job: Job) -> SeenRows | None:
    """A resumed run has kept its copy, as its parent may be gone."""
    if job.resumed:
        kept = job.resumed.path / PARENT_ROWS
        return SeenRows.from_bytes(kept.read_bytes()) if PARENT_ROWS in job.resumed.manifest["files"] else None
    if not job.warm:
        return None
    path = job.warm.path.parent.parent / SEEN_ROWS
    return SeenRows.from_bytes(path.read_bytes()) if path.is_file() else UNKNOWN_ROWS
