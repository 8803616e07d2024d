"""Publishes a model while it trains: a base bundle, and then deltas with the rows that changed."""

import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.tables import TableSpec
from jagline.embeddings.checkpoint.shard import IDS, RECENCY, Shard
from jagline.trainer.runs.files import write_json
from jagline.trainer.runs.folder import sealed
from jagline.trainer.runs.state import Progress
from jagline.trainer.serving.bundle import (
    DELTA,
    FORMAT,
    MANIFEST,
    MODEL,
    PUBLICATION,
    BundleWriter,
    appearing,
    check_writable,
)
from jagline.trainer.serving.exporting import side_tables_of
from jagline.trainer.serving.follower import entries
from jagline.trainer.serving.writing import write_dense, write_inputs, write_table

if TYPE_CHECKING:
    from jagline.trainer.engine import Engine

log = logging.getLogger("jagline")

_KEPT_BASES = 2


class Publisher:
    """All ranks call every method. Rank 0 collects one table at a time, and writes.

    A job's first publication is always a base. So a resumed job never builds on steps that its checkpoint lacks.
    """

    def __init__(self, engine: "Engine", progress: Progress, source: Source | None) -> None:
        self._engine, self._world, self._source = engine, engine.world, source
        self._config, self._folder = engine.config.publish, Path(str(engine.config.publish.to))
        self._step: int | None = None  # of the last publication
        self._epoch, self._deltas = progress.epoch, 0
        self._number, self._id = 0, ""  # of the last publication; on rank 0
        self._world.broadcast(self._prepare_folder)
        for store in engine.tables.stores.values():
            store.track_removals()

    def after_step(self, progress: Progress) -> None:
        if progress.step % self._config.every_steps == 0:
            self._publish(progress, progress.step, base=False)

    def finish(self, progress: Progress) -> None:
        if progress.step != self._step:
            self._publish(progress, progress.step, base=False)

    def republish(self, progress: Progress) -> None:
        """After the engine has gone back to the best checkpoint."""
        self._publish(progress, progress.best["step"] if progress.best else progress.step, base=True)

    def _prepare_folder(self) -> None:
        if "://" in str(self._config.to):
            raise UserError("publish.to must be a local or mounted folder, not a URI.")
        check_writable(self._folder, PUBLICATION, "publish.to")
        self._mark_folder()
        for leftover in self._folder.glob(".*-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _mark_folder(self) -> None:
        if not (self._folder / MANIFEST).exists():
            write_json(self._folder / MANIFEST, sealed({"format": FORMAT, "kind": PUBLICATION}))

    def _next_entry(self, base: bool) -> tuple[int, bool]:
        self._mark_folder()
        newest = max((entry.number for entry in entries(self._folder)), default=0)
        if self._number and newest > self._number:
            raise UserError(f"Another job publishes to {self._folder} too. Stop it, or choose another publish.to.")
        base = base or not self._number or newest != self._number or self._deltas >= self._config.deltas_per_base
        return max(newest, self._number) + 1, base

    def _publish(self, progress: Progress, step: int, base: bool) -> None:
        engine = self._engine
        number, base = self._world.broadcast(lambda: self._next_entry(base))
        path, shards = self._folder / f"{number:08d}-{'base' if base else 'delta'}", engine.tables.owned_shards()
        with ExitStack() as stack:
            writer = None
            if self._world.is_rank_zero:
                lineage = {"kind": MODEL} if base else {"kind": DELTA, "parent": self._id}
                writer = BundleWriter(
                    stack.enter_context(appearing(path)), **lineage, step=step, dtype=self._config.dtype
                )
            for name, spec in engine.tables.specs.items():
                whole = base or spec.l2_whole_table or (spec.reinitialize and progress.epoch != self._epoch)
                since = 0 if whole else progress.earlier_steps + (self._step or 0) + 1
                rows = self._dynamic_rows(spec, since) if spec.dynamic else self._static_rows(spec, shards, since)
                if writer:
                    write_table(writer, name, *rows)
            if writer:
                if base:
                    schema = self._source.schema if self._source else None
                    write_inputs(writer, engine.encoder, side_tables_of(engine.config, self._source), schema)
                write_dense(writer, engine.dense_state())
                writer.seal()
                self._id = writer.manifest["id"]
        self._number, self._step, self._epoch = number, step, progress.epoch
        self._deltas = 0 if base else self._deltas + 1
        if base and self._world.is_rank_zero:
            log.info("Published the model of step %s as %s.", f"{step:,}", path)
            self._prune()

    def _static_rows(self, spec: TableSpec, shards: list[Shard], since: int) -> tuple[np.ndarray, np.ndarray | None]:
        """On rank 0, the rows used at step `since` or later and their numbers; or with 0, the whole table."""
        shapes, numbers, values = [], [torch.zeros(0, dtype=torch.int64)], [torch.zeros(0)]
        for shard in (shard for shard in shards if shard.table == spec.name):
            weights = shard.tensors["weight"]
            if since:
                used = (shard.tensors[RECENCY] >= since).nonzero()[:, 0]
                weights = weights[used.to(weights.device)]
                numbers.append(used.cpu() + shard.first_row)
            shapes.append([shard.first_row, shard.first_column, *weights.shape])
            values.append(weights.cpu().flatten())
        shapes = [shape for part in self._world.all_gather(shapes) for shape in part]
        row_numbers, flat = self._gathered(numbers), self._gathered(values)
        if not self._world.is_rank_zero:
            return flat, None
        keys = np.unique(row_numbers)
        table = np.zeros((len(keys) if since else spec.rows, spec.width), np.float32)
        for first_row, first_column, rows, columns in shapes:
            places = np.searchsorted(keys, row_numbers[:rows]) if since else slice(first_row, first_row + rows)
            table[places, first_column : first_column + columns] = flat[: rows * columns].reshape(rows, columns)
            row_numbers, flat = row_numbers[rows:], flat[rows * columns :]
        return table[:, : spec.dim], keys if since else None

    def _dynamic_rows(self, spec: TableSpec, since: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        store = self._engine.tables.stores[spec.name]
        weights, ids = [torch.zeros(0, spec.dim)], [torch.zeros(0, dtype=torch.int64)]
        for chunk in store.chunks(since_step=since):
            weights.append(chunk["weight"][:, : spec.dim])
            ids.append(chunk[IDS])
        removed = torch.from_numpy(store.take_removed().view(np.int64))
        return self._gathered(weights), self._gathered(ids), self._gathered([removed]) if since else None

    def _gathered(self, tensors: list[Tensor]) -> np.ndarray:
        """Every rank's tensors end to end on rank 0; elsewhere no rows."""
        ours = torch.cat(tensors)
        parts = self._world.gather(ours) or [ours[:0]]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).numpy()

    def _prune(self) -> None:
        """The base before the newest stays, for a server that is just loading it."""
        found = entries(self._folder)
        oldest = [entry.number for entry in found if entry.is_base][-_KEPT_BASES:][0]
        for entry in found:
            if entry.number < oldest:
                shutil.rmtree(entry.path, ignore_errors=True)
