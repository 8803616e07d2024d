"""What each check runs, on every rank of a launch."""

import logging
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from jagline.configs.run import TrainConfig
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer import api
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runtime.distributed import join
from jagline.trainer.runtime.environment import import_torchrec
from jagline.trainer.selfcheck.catalog import Check
from jagline.trainer.selfcheck.reference import STEPS, TABLES, Job
from jagline.trainer.serving import export

_TIMEOUT_SECONDS = 300
_FROZEN = ("embedding.optimizer.lr=0", "train.optimizer.lr=0")


class Checker:
    def __init__(self, folder: Path, device: str) -> None:
        import_torchrec()
        self.world = join(TrainConfig.model_validate({"device": device, "timeout_seconds": _TIMEOUT_SECONDS}))
        self._folder = folder
        self._keys = (f"train.device={device}", f"train.timeout_seconds={_TIMEOUT_SECONDS}")
        self._starts: dict[tuple[int, bool], Path] = {}
        self._runs = 0
        # The jobs' own lines would bury the results. They are kept, since they tell which kernels the plan chose.
        self._log = BufferingHandler(1 << 20)
        logging.getLogger("jagline").handlers = [self._log]

    def run(self, check: Check) -> tuple[bool, str]:
        """Whether the check passed, and what it found. Only rank 0's answer counts."""
        job = Job(check.optimizer, check.ids, check.events)
        keys = check.keys
        dynamic = "embedding.encoding=dynamic" in check.keys
        if (check.ids, dynamic) not in self._starts:
            frozen = self._starts[check.ids, dynamic] = self._new_run()
            self._train(job, frozen, *_FROZEN, *(keys if dynamic else ()))
        out = self._new_run()
        self._log.flush()
        if check.then == "resume":
            self._train(job, out, *keys, f"train.max_steps={STEPS // 2}")
        elif check.then == "publish":
            keys += (f"publish.to={out}.bundle", "publish.every_steps=2", "publish.dtype=fp32")
        resumed_from = self._train(job, out, *keys)
        scores = (
            api.predict(out, self._rows(job), overrides=self._keys) if check.then in ("publish", "export") else None
        )
        if not self.world.is_rank_zero:
            return True, ""
        if check.then == "resume" and resumed_from != STEPS // 2:
            return False, f"resumed from step {resumed_from}, not {STEPS // 2}"
        if check.kernel and not any(check.kernel in record.getMessage() for record in self._log.buffer):
            return False, f"the plan did not use {check.kernel}"
        if scores is not None:
            if check.then == "export":
                export(out, f"{out}.bundle", overrides=self._keys)
            served = api.predict(f"{out}.bundle", job.rows(), allow_custom_head=True)
            assert served is not None
            gap = float(np.abs(served["score"].to_numpy() - scores["score"].to_numpy()).max())
            return gap <= check.tolerance, f"the bundle's scores differ from the run's by {gap:.1g}"
        fused = self.world.device.type == "cuda" and not dynamic and "embedding.sharding=data_parallel" not in keys
        expected = job.trained(_weights(self._starts[check.ids, dynamic], job), fused)
        found = _weights(out, job)
        gap = float(torch.stack([(found[name] - weights).abs().max() for name, weights in expected.items()]).max())
        return gap <= check.tolerance, f"weights differ from plain PyTorch's by {gap:.1g}"

    def _new_run(self) -> Path:
        self._runs += 1
        return self._folder / f"run-{self._runs}"

    def _rows(self, job: Job) -> Path:
        path = self._folder / f"rows-{job.ids}-{job.events}.parquet"
        self.world.broadcast(lambda: path.exists() or pq.write_table(job.rows(), path))
        return path

    def _train(self, job: Job, out: Path, *keys: str) -> int:
        metrics = api.train(job.config(), [*self._keys, *keys], data=self._rows(job), out=out)
        return int(metrics["train"]["resumed_from_step"] or 0)


def _weights(run: Path, job: Job) -> dict[str, Tensor]:
    stored = StoredTables(RunFolder(run).latest().rank_folders)
    found = {name.removeprefix("model/head."): tensor for name, tensor in stored.others().items()}
    for name in TABLES:
        weights, ids = stored.weights(name)
        whole = weights if ids is None else weights.new_zeros(job.ids, weights.shape[1]).index_copy(0, ids, weights)
        found[name] = whole[: job.ids]
    return found
