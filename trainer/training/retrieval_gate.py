"""Holds a retrieval model against the one that is being served, by NDCG on a sample of the validation users."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.planning.splits import Selection
from jagline.batches.sources.memory import MemorySource
from jagline.configs.common.errors import UserError
from jagline.trainer.engine import Engine
from jagline.trainer.evaluation.delong import Difference
from jagline.trainer.evaluation.retrieval import held_out_lists
from jagline.trainer.evaluation.sampling import sample_rows
from jagline.trainer.evaluation.scoring import scoring_reader
from jagline.trainer.evaluation.skill import Skills, list_skill, lost_task
from jagline.trainer.serving.scoring.recommender import Recommender
from jagline.trainer.tasks.metrics.lists import ListNdcg
from jagline.trainer.training.quality_gate import served_model

log = logging.getLogger("jagline")

_SAMPLED_USERS, _READ_USERS, _K = 10_000, 1_000_000, 10
_MARGIN = 0.1  # clearly worse is worse by this share, and beyond chance


class RetrievalGate:
    """All ranks call `objection`, between stretches of training. The rest of the state is rank 0's."""

    def __init__(self, engine: Engine, validation: Selection, folder: Path) -> None:
        self._engine, self._world, self._task = engine, engine.world, engine.dense.tasks[0]
        self._ndcg = ListNdcg(self._task, _K)
        self.skills: Skills = {}  # of the model that was judged last
        self._served_skills: Skills = {}  # on the validation users of its own day
        self._served: np.ndarray | None = None  # each user's NDCG
        users = sample_rows(validation, validation.source.schema.names, _SAMPLED_USERS, _READ_USERS)
        sample = Selection.everything(MemorySource(users))
        self._reader = scoring_reader(sample, engine.encoder, self._world, True, 1 << 28)
        if self._world.is_rank_zero and isinstance(served := served_model(folder, engine.config), Recommender):
            self._served_skills, self._served = served.skills, self._served_gains(served, users)
        self._world.barrier()

    def objection(self) -> str | None:
        """Why the engine's model must not be published. If there is no reason, it counts as served from now on."""
        gains = [np.zeros(0), *map(self._ndcg.per_row, held_out_lists(self._engine, self._reader, {}, _K))]
        gathered = self._world.gather(torch.from_numpy(np.concatenate(gains)))
        reason: str | None = self._world.broadcast(lambda: self._judge(torch.cat(gathered).numpy()))
        return reason

    def _judge(self, gains: np.ndarray) -> str | None:
        if len(gains) < 2:
            return None
        self.skills, served = {self._task.name: list_skill(float(gains.mean()), len(gains))}, self._served
        if served is not None:
            change = Difference.of(
                float((gains - served).mean()), float((gains - served).std(ddof=1) / len(gains) ** 0.5)
            )
            if change.high < 0 and change.difference < -_MARGIN * served.mean():
                return f"its NDCG at {_K} is {gains.mean():.4f}, and the served model's {served.mean():.4f}"
        if lost_task(self._served_skills, self.skills):
            return f"it has under half the NDCG at {_K} that the served model had, so the log may be broken"
        if served is None or gains.mean() >= served.mean():  # the bar never falls
            self._served = gains
        return None

    def _served_gains(self, served: Recommender, users: pa.Table) -> np.ndarray | None:
        encoder, exclude_seen = served.encoder, self._engine.config.events.exclude_seen
        try:
            if encoder.config.events.exclude_seen != exclude_seen or {*encoder.user_columns} - {*users.column_names}:
                raise UserError("It has other events.user_features or events.exclude_seen.")
            lists = served.held_out_lists({name: users[name].combine_chunks() for name in users.column_names}, _K)
        except UserError as error:
            log.warning("The served model cannot rank for the validation users, so only its past counts. %s", error)
            return None
        return self._ndcg.per_row(lists)
