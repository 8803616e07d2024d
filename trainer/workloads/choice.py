"""The one place that asks what kind of job a config describes."""

from jagline.configs.run import RunConfig
from jagline.trainer.workloads.base import Workload
from jagline.trainer.workloads.next_item.workload import NextItem
from jagline.trainer.workloads.rows.workload import LabelledRows


def workload_of(*configs: RunConfig) -> Workload:
    """Returns the configs' workload. Give a job's own config, and that of the run which it resumes or starts from."""
    return NextItem() if any(map(NextItem.describes, configs)) else LabelledRows()
