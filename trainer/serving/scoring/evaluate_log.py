"""`jagline evaluate` for a retrieval bundle: each user's last event is held out, and the rest is the history."""

import tempfile
from pathlib import Path
from typing import Any

from jagline.batches.events.examples import HoldOut, examples
from jagline.batches.events.histories import histories
from jagline.batches.events.log import EventLog, database
from jagline.batches.sources.contract import converted
from jagline.configs.common.errors import UserError
from jagline.trainer.runs.inputs import Data
from jagline.trainer.runtime.machine import usable_cores
from jagline.trainer.serving.scoring.recommender import Recommender
from jagline.trainer.tasks.metrics.registry import metric_specs
from jagline.trainer.workloads.next_item.inputs import open_log


def evaluate_log(recommender: Recommender, data: Data) -> dict[str, Any]:
    """It searches as the server does, so through the index if the bundle has one."""
    config, features, tasks = recommender.encoder.config, recommender.encoder.user_columns, recommender.dense.tasks
    log, (specs,) = EventLog(open_log(data, config), config.events, features), metric_specs(config, tasks)
    metrics, k = {spec.key: spec.build(tasks[0]) for spec in specs}, max(spec.k or 1 for spec in specs)
    columns, users = ["part", *(f"x{index}" for index in range(len(features)))], 0
    with tempfile.TemporaryDirectory(prefix="jagline-") as scratch:
        log.copy_to(copy := Path(scratch, "log.parquet"))
        with database([copy], Path(scratch, "spill"), config.events.memory, usable_cores()) as connection:
            for some in histories(connection, columns):
                rows = examples(some, HoldOut(share=1.0), config.events.max_length, features)["valid"]
                given = {name: rows[name].combine_chunks() for name in rows.column_names}
                given |= {name: converted(given[name], name, recommender.contract.rule(name)) for name in features}
                lists = recommender.held_out_lists(given, k)
                users += len(lists.labels)
                for metric in metrics.values():
                    metric.update(lists)
    if not users:
        raise UserError(f"No user of {log.source.name} has a history, and a last event that the model could rank.")
    return {"rows": users} | {key: metric.compute() for key, metric in metrics.items()}
