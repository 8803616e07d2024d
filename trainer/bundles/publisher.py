"""Publishes a model while it trains: a base bundle, and then deltas with the rows that changed."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from jagline.batches.features.encoder import Encoder
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.tables import TableSpec
from jagline.embeddings.checkpoint.shard import RECENCY, Shard
from jagline.trainer.bundles.bundle import (
    DELTA,
    FORMAT,
    MANIFEST,
    MODEL,
    PUBLICATION,
    BundleWriter,
)
from jagline.trainer.bundles.follower import ENTRY, entries
from jagline.trainer.bundles.gathering import LocalRows, count_rows, gather_blocks
from jagline.trainer.bundles.writing import side_tables_of, write_dense, write_inputs, write_table
from jagline.trainer.runs.files import remove, write_json
from jagline.trainer.runs.folder import SEEN_ROWS
from jagline.trainer.runs.sealed_folder import appearing, discard_unfinished, sealed
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.storage.locations import location

if TYPE_CHECKING:
    from jagline.trainer.engine import Engine

log = logging.getLogger("jagline")

_KEPT_BASES = 2


class PublicationError(UserError):
    """A failure to publish, which is raised on all ranks."""


class Notes(NamedTuple):
    """What a publication records about its model, for the publishing gate of a later job."""

    skills: Mapping[str, list[float]]
    leaks: list[str]  # the columns that seemed to give a label away
    seen_rows: bytes | None  # the record of its training rows


class Publisher:
    """Publishes a model that lies wholly in its encoder, as a counted source does. All ranks must call every method.

    A job's first publication is always a base, so that a resumed job never builds on steps that its checkpoint lacks.
    """

    def __init__(self, encoder: Encoder, world: World, source: Source | None) -> None:
        self._encoder = encoder
        self._world = world
        self._source = source
        self._config = encoder.config.publish
        self._folder = location(str(self._config.to))
        self._deltas_since_base = 0
        self._number = 0  # the number of the last entry published
        # Only rank 0 sets these two: the ID of the last entry, and why publishing failed.
        self._id = ""
        self._failure: str | None = None
        self._world.broadcast(self._prepare_folder)

    def _prepare_folder(self) -> None:
        self._mark_folder()
        discard_unfinished(self._folder, ENTRY, MANIFEST)

    def _mark_folder(self) -> None:
        if not (self._folder / MANIFEST).exists():
            write_json(self._folder / MANIFEST, sealed({"format": FORMAT, "kind": PUBLICATION}))

    def _next_entry(self, base: bool) -> tuple[int, bool]:
        """Returns the next entry's number, and whether it must be a base."""
        self._mark_folder()
        newest = max((entry.number for entry in entries(self._folder)), default=0)
        if self._number and newest > self._number:
            raise UserError(f"Another job publishes to {self._folder} too. Stop it, or choose another publish.to.")
        can_be_delta = 0 < self._number == newest and self._deltas_since_base < self._config.deltas_per_base
        base = base or not can_be_delta
        return max(newest, self._number) + 1, base

    def publish(self, progress: Progress, step: int, base: bool, notes: Notes) -> None:
        """Publishes a delta if it can, and otherwise a base.

        Set `base` to force one, as is needed after the Engine has gone back to an earlier checkpoint.
        """
        writer = None
        entry = 0, base
        if self._world.is_rank_zero:
            with self._deferring_failure():
                entry = self._next_entry(base)
        number, base = self._world.broadcast(lambda: entry)
        self._raise_failure()
        path = self._folder / f"{number:08d}-{'base' if base else 'delta'}"
        manifest: dict[str, Any] = {"step": step, "dtype": self._config.dtype, "skills": notes.skills}
        if notes.leaks:
            manifest["leaks"] = notes.leaks
        manifest |= {"kind": MODEL} if base else {"kind": DELTA, "parent": self._id}
        with self._deferring_failure(), ExitStack() as stack:
            if self._world.is_rank_zero:
                with self._deferring_failure():
                    folder = stack.enter_context(appearing(path))
                    writer = BundleWriter(folder, **manifest, shares=(progress.best or {}).get("shares"))
            self._write_weights(writer, progress, base)
            if self._failure:
                raise PublicationError(self._failure)  # leaving the block by an error discards the draft
            if writer:
                if base:
                    schema = self._source.schema if self._source else None
                    write_inputs(writer, self._encoder, side_tables_of(self._encoder.config, self._source), schema)
                    if notes.seen_rows:
                        writer.write(SEEN_ROWS, notes.seen_rows)
                writer.seal()
                self._id = writer.manifest["id"]
        self._raise_failure()
        self._number = number
        self._deltas_since_base = 0 if base else self._deltas_since_base + 1
        if base and self._world.is_rank_zero:
            log.info("Published the model of step %s as %s.", f"{step:,}", path)
            with suppress(OSError, StoreError):  # pruning is tried again with the next base
                self._prune()
        self._world.barrier()

    @contextmanager
    def _deferring_failure(self) -> Iterator[None]:
        """Keeps an error for `_raise_failure` instead of raising it.

        Rank 0 must first join the collectives that the other ranks are waiting in, and can tell them only afterwards.
        """
        try:
            yield
        except (UserError, OSError, StoreError) as error:
            cause = f"Cannot publish to {self._folder}: {error.strerror}." if isinstance(error, OSError) else str(error)
            self._failure = self._failure or cause

    def _raise_failure(self) -> None:
        if failure := self._world.broadcast(lambda: self._failure):
            raise PublicationError(failure)

    def _write_weights(self, writer: BundleWriter | None, progress: Progress, base: bool) -> None:
        """Writes the weights, of which this class has none. `writer` is None except on rank 0."""

    def _prune(self) -> None:
        """Deletes old entries. The base before the newest stays, since a server may still be loading it."""
        published = entries(self._folder)
        oldest = [entry.number for entry in published if entry.is_base][-_KEPT_BASES:][0]
        for entry in published:
            if entry.number < oldest:
                remove(entry.path, first=MANIFEST)


class EnginePublisher(Publisher):
    """Publishes the Engine's weights too. Rank 0 collects one block of one table at a time, and writes."""

    def __init__(self, engine: "Engine", progress: Progress, source: Source | None) -> None:
        super().__init__(engine.encoder, engine.world, source)
        self._engine = engine
        # The step and the epoch of the last publication.
        self._step = 0
        self._epoch = progress.epoch
        for store in engine.tables.stores.values():
            store.track_removals()

    def publish(self, progress: Progress, step: int, base: bool, notes: Notes) -> None:
        self._engine.guard.check()  # a step whose loss was not finite must end the job before it is published
        super().publish(progress, step, base, notes)
        self._step = step
        self._epoch = progress.epoch

    def _write_weights(self, writer: BundleWriter | None, progress: Progress, base: bool) -> None:
        shards = self._engine.tables.owned_shards()
        for spec in self._engine.tables.specs.values():
            whole_table = base or spec.l2_whole_table or (spec.reinitialize and progress.epoch != self._epoch)
            since = 0 if whole_table else progress.earlier_steps + self._step + 1
            self._write_table(None if self._failure else writer, spec, shards, since)
        if writer and not self._failure:
            write_dense(writer, self._engine.dense_state())

    def _write_table(self, writer: BundleWriter | None, spec: TableSpec, shards: list[Shard], since: int) -> None:
        """Writes the rows used at step `since` or later, or with 0 the whole table.

        `writer` is None except on rank 0.
        """
        removed = None
        if spec.dynamic:
            store = self._engine.tables.stores[spec.name]
            ids, slots = store.used_since(since)
            order = np.argsort(ids.view(np.int64))
            parts = [LocalRows(store.tensors["weight"], 0, ids.view(np.int64)[order], slots[order])]
            removed_here = torch.from_numpy(store.take_removed().view(np.int64))
            if since and (gathered := self._world.gather(removed_here)):
                removed = np.sort(torch.cat(gathered).numpy())
        else:
            parts = [_static_rows(shard, since) for shard in shards if shard.table == spec.name]
        rows = count_rows(self._world, parts)
        blocks = gather_blocks(self._world, parts, spec.width)
        if writer:
            with self._deferring_failure():
                write_table(writer, spec.name, (rows, spec.dim), blocks, spec.dynamic or since > 0, removed)
        for _ in blocks:  # every rank must finish the gather, even one that writes nothing
            pass


def _static_rows(shard: Shard, since: int) -> LocalRows:
    if not since:
        return LocalRows(shard.tensors["weight"], shard.first_column, shard.rows, range(len(shard.rows)))
    used = (shard.tensors[RECENCY] >= since).nonzero()[:, 0].cpu().numpy()
    return LocalRows(shard.tensors["weight"], shard.first_column, used + shard.first_row, used)
