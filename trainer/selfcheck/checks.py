"""Runs a check, on every rank of a launch."""

import logging
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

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
_DYNAMIC = "embedding.encoding=dynamic"
_DATA_PARALLEL = "embedding.sharding=data_parallel"


class Verdict(NamedTuple):
    passed: bool
    finding: str


class Checker:
    def __init__(self, folder: Path, device: str) -> None:
        import_torchrec()
        self.world = join(TrainConfig.model_validate({"device": device, "timeout_seconds": _TIMEOUT_SECONDS}))
        self._folder = folder
        self._keys = (f"train.device={device}", f"train.timeout_seconds={_TIMEOUT_SECONDS}")
        self._untrained_runs: dict[tuple[int, bool], Path] = {}
        self._runs = 0
        # The jobs' own lines would bury the results. They are kept, since they tell which kernels the plan chose.
        self._log = BufferingHandler(1 << 20)
        logging.getLogger("jagline").handlers = [self._log]

    def run(self, check: Check) -> Verdict:
        """Runs the check's job. All ranks must call it, and only rank 0's verdict counts."""
        job = Job(check.optimizer, check.ids, check.events)
        keys = check.keys
        start = self._untrained_run(job, check)
        out = self._new_run()
        self._log.flush()
        if check.then == "resume":
            self._train(job, out, *keys, f"train.max_steps={STEPS // 2}")
        elif check.then == "publish":
            keys += (f"publish.to={out}.bundle", "publish.every_steps=2", "publish.dtype=fp32")
        resumed_from = self._train(job, out, *keys)
        scores = None
        if check.then in ("publish", "export"):
            scores = api.predict(out, self._rows(job), overrides=self._keys)
        if not self.world.is_rank_zero:
            return Verdict(True, "")
        if check.then == "resume" and resumed_from != STEPS // 2:
            return Verdict(False, f"resumed from step {resumed_from}, not {STEPS // 2}")
        if check.kernel and not any(check.kernel in record.getMessage() for record in self._log.buffer):
            return Verdict(False, f"the plan did not use {check.kernel}")
        if scores is not None:
            return self._compare_bundle(check, job, out, scores["score"].to_numpy())
        return self._compare_weights(check, job, start, out)

    def _untrained_run(self, job: Job, check: Check) -> Path:
        """Returns a run with learning rates of 0, whose checkpoint thus holds the weights that the job starts from."""
        is_dynamic = _DYNAMIC in check.keys
        key = (check.ids, is_dynamic)
        if key not in self._untrained_runs:
            self._untrained_runs[key] = self._new_run()
            self._train(job, self._untrained_runs[key], *_FROZEN, *(check.keys if is_dynamic else ()))
        return self._untrained_runs[key]

    def _compare_bundle(self, check: Check, job: Job, run: Path, scores: np.ndarray) -> Verdict:
        if check.then == "export":
            export(run, f"{run}.bundle", overrides=self._keys)
        served = api.predict(f"{run}.bundle", job.rows(), allow_custom_head=True)
        assert served is not None
        gap = float(np.abs(served["score"].to_numpy() - scores).max())
        return Verdict(gap <= check.tolerance, f"the bundle's scores differ from the run's by {gap:.1g}")

    def _compare_weights(self, check: Check, job: Job, start: Path, run: Path) -> Verdict:
        is_fused = self.world.device.type == "cuda" and not {_DYNAMIC, _DATA_PARALLEL} & set(check.keys)
        expected = job.trained(_weights(start, job), is_fused)
        actual = _weights(run, job)
        gap = float(torch.stack([(actual[name] - weights).abs().max() for name, weights in expected.items()]).max())
        return Verdict(gap <= check.tolerance, f"weights differ from plain PyTorch's by {gap:.1g}")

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
    """Returns a run's head and tables from its latest checkpoint, with each table's rows in the order of its IDs."""
    stored = StoredTables(RunFolder(run).latest().rank_folders)
    tensors = {name.removeprefix("model/head."): tensor for name, tensor in stored.others().items()}
    for name in TABLES:
        weights, ids = stored.weights(name)
        whole = weights if ids is None else weights.new_zeros(job.ids, weights.shape[1]).index_copy(0, ids, weights)
        tensors[name] = whole[: job.ids]
    return tensors
