"""Up to when a run, its parent and the served model have trained."""

from jagline.batches.events.examples import FIRST_TIME
from jagline.batches.planning.seen import UNKNOWN_ROWS, SeenRows
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.workloads.base import Job
from jagline.trainer.workloads.next_item.inputs import EventInputs
from jagline.trainer.workloads.records import kept_parent_record, record_of_bundle, record_of_run


def record_events(inputs: EventInputs, with_held_out: bool) -> SeenRows:
    """With clock times, the model may have trained on any event up to a second, and on none after it."""
    if seconds := inputs.summary["seconds"]:
        return SeenRows(time=FIRST_TIME, newest=seconds[with_held_out], complete=False)
    # Each user's last event in a later log is either new, or was held out here too.
    held_out_last = inputs.summary["split"] and inputs.summary["data"]["split"] != "time" and not with_held_out
    return SeenRows() if held_out_last else UNKNOWN_ROWS


def events_of_served(base: Bundle) -> SeenRows:
    return record_of_bundle(base) or UNKNOWN_ROWS


def events_of_parent(job: Job) -> SeenRows | None:
    if job.resumed:
        return kept_parent_record(job.resumed)
    return (record_of_run(job.warm) or UNKNOWN_ROWS) if job.warm else None
