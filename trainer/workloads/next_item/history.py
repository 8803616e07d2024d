"""Records which events a model has trained on, so that no later job or `evaluate` measures it on those."""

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
    """Returns the record of a model that has trained on the folds up to `last_fold`.

    The record holds the key of each user's last event, if that was trained on. That is enough: in a later log, a user's
    last event is either that one or a new one.
    """
    record = SeenRows()
    if inputs.summary.get(LAST):
        last = pq.read_table(inputs.folder / LAST, partitioning=None)
        if len(trained := last.filter(last["fold"].to_numpy() <= last_fold)):
            record = SeenRows.of(Selection.everything(MemorySource(trained)), [FIRST_TARGET], None)
    # With clock times, the model may have trained on any event up to a certain second, and on none after it.
    if seconds := inputs.summary["seconds"]:
        return replace(record, time=FIRST_TIME, newest=seconds[last_fold], complete=False)
    return replace(record, complete=inputs.summary["data"]["split"] != "time")


def has_trained_on(record: SeenRows, rows: pa.Table) -> np.ndarray:
    """Returns whether the model is known to have trained on each held-out user's first target."""
    keys = combined([value_keys(rows[FIRST_TARGET].combine_chunks())])
    return np.logical_or.reduce([np.zeros(len(rows), bool), *(key_set.holds(keys) for key_set in record.sets)])


def events_of_served(base: Bundle) -> SeenRows:
    """Returns the record of the events that a published model has trained on."""
    return record_of_bundle(base) or UNKNOWN_ROWS


def events_of_parent(job: Job) -> SeenRows | None:
    """Returns the record of the events that the job's parent has trained on, or None if it has no parent."""
    if job.resumed:
        return kept_parent_record(job.resumed)
    return (record_of_run(job.warm) or UNKNOWN_ROWS) if job.warm else None
