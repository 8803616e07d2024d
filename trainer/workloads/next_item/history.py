"""Up to when a run, its parent and the served model have trained."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jagline.batches.events.examples import FIRST_TARGET, FIRST_TIME, LAST
from jagline.batches.planning.row_keys import combined, value_keys
from jagline.batches.planning.seen import UNKNOWN_ROWS, SeenRows
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.memory import MemorySource
from jagline.trainer.bundles.bundle import Bundle
from jagline.trainer.workloads.base import Job
from jagline.trainer.workloads.next_item.inputs import EventInputs
from jagline.trainer.workloads.records import kept_parent_record, record_of_bundle, record_of_run


def record_events(inputs: EventInputs, last_fold: int) -> SeenRows:
    """The record of a model that has trained on the folds up to this one.

    It has the key of each user's last event if that has trained. In a later log, a user's last is that one or is new.
    """
    keys = SeenRows()
    if inputs.summary.get(LAST):
        last = pq.read_table(inputs.folder / LAST, partitioning=None)
        if len(trained := last.filter(last["fold"].to_numpy() <= last_fold)):
            keys = SeenRows.of(Selection.everything(MemorySource(trained)), [FIRST_TARGET], None)
    if seconds := inputs.summary["seconds"]:  # it may have trained on any event up to a second, and on none after it
        return replace(keys, time=FIRST_TIME, newest=seconds[last_fold], complete=False)
    return replace(keys, complete=inputs.summary["data"]["split"] != "time")


def has_trained_on(record: SeenRows, rows: pa.Table) -> np.ndarray:
    """For each held-out user, whether the model is known to have trained on the first target."""
    keys = combined([value_keys(rows[FIRST_TARGET].combine_chunks())])
    return np.logical_or.reduce([np.zeros(len(rows), bool), *(found.holds(keys) for found in record.sets)])


def events_of_served(base: Bundle) -> SeenRows:
    return record_of_bundle(base) or UNKNOWN_ROWS


def events_of_parent(job: Job) -> SeenRows | None:
    if job.resumed:
        return kept_parent_record(job.resumed)
    return (record_of_run(job.warm) or UNKNOWN_ROWS) if job.warm else None
