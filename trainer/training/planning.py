"""The data plan that a model's tasks need."""

import logging

from jagline.batches.planning.plan import DataPlan
from jagline.batches.planning.requests import RequestPlan
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.configs.resolved import ResolvedConfig
from jagline.trainer.storage.working import lasting_name
from jagline.trainer.tasks.registry import Tasks

log = logging.getLogger("jagline")


def training_plan(rows: Selection, config: ResolvedConfig) -> DataPlan:
    plan = _plan_for_tasks(rows, config)
    plan.files = list(map(lasting_name, plan.files))  # the receipts of all machines and all attempts must agree
    return plan


def _plan_for_tasks(rows: Selection, config: ResolvedConfig) -> DataPlan:
    data = config.data
    train = config.train
    if not any(task.listwise for task in Tasks(config)):
        if train.loss == "softmax" and all(task.score_kind in ("amount", "classes") for task in Tasks(config)):
            name = next(iter(config.tasks))
            raise UserError(
                f"train.loss is for binary tasks. For a graded label, set tasks.{name}.loss=softmax instead."
            )
        return DataPlan(rows, data.window_rows, data.shuffle, train.seed)
    if data.request is None:
        raise UserError(
            "A listwise loss compares the rows of a request. Name the column that marks one with data.request."
        )
    plan = RequestPlan(rows, data.window_rows, data.shuffle, train.seed, data.request, train.batch_size)
    if plan.longest_request > train.batch_size and log.isEnabledFor(logging.INFO):
        log.warning(
            "A request has up to %s rows and a batch %s, so some steps have none. Raise train.batch_size.",
            f"{plan.longest_request:,}",
            f"{train.batch_size:,}",
        )
    return plan
