"""Writes checkpoints on a background thread. A checkpoint appears whole, with its receipts, or not at all."""

import errno
import json
import math
import os
import shutil
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from jagline.batches.planning.receipts import DataReceipt
from jagline.configs.common.disk import sync
from jagline.configs.common.errors import StoreError, UserError
from jagline.configs.common.store_path import Location
from jagline.embeddings.checkpoint.shard import Shard
from jagline.embeddings.checkpoint.state import host_copies, write_state
from jagline.trainer.runs.files import checksum, write_file, write_json
from jagline.trainer.runs.folder import FORMAT, MANIFEST, RunFolder
from jagline.trainer.runs.sealed_folder import SealedFolder, draft_of, sealed
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.machine import free_memory
from jagline.trainer.storage.lease import lease_on, lost
from jagline.trainer.storage.retries import without_retries

# How long a network file system may take to show one machine what another has written.
_VISIBILITY_SECONDS = 120
_READING_THREADS = 8
# A checkpoint needs this many times its tables' size on disk, since it also holds the head and the encoders.
_ROOM_FACTOR = 1.2
# A background save copies the tables, which it does only if this many times their size is free in host memory.
_HOST_MEMORY_FACTOR = 1.5
_GRACE_SECONDS = 5  # how long a failing job of several ranks waits for a save in progress


def checkpoint_name(progress: Progress) -> str:
    """Returns the folder name of the next checkpoint."""
    return f"{progress.checkpoints + 1:06d}-step-{progress.step}"


class CheckpointWriter:
    """Saves a run's checkpoints.

    Each rank writes its shards, and then a report with their checksums and its receipts. Rank 0 commits the checkpoint
    once it has every report.
    """

    def __init__(
        self, run: RunFolder, world: World, keep: int, constants: Mapping[str, bytes], receipts: Mapping[str, str]
    ) -> None:
        """Takes the files that every checkpoint repeats, and the checksums of the receipt files committed so far."""
        self._run = run
        self._world = world
        self._keep = keep
        self._constants = constants
        self._receipts = dict(receipts)
        self._thread: threading.Thread | None = None
        self._error: str | None = None
        self._has_committed = False
        self._lease = lease_on(run.path)
        self._give_up_at = math.inf  # when rank 0 stops waiting for the other ranks' reports
        self._host_buffers: dict[tuple[str, int, int], Shard] = {}

    @property
    def failed(self) -> bool:
        return self._error is not None

    def check_lease(self) -> None:
        """Raises if another job has taken over the run's lease.

        It makes no request to the object store, so it is cheap enough to call between writes.
        """
        if self._lease and self._lease.is_lost:
            raise lost(self._run.path)

    def check_room(self, shards: Iterable[Shard]) -> None:
        """Refuses a new run whose first checkpoint would not fit on the disk.

        All ranks must call it, before training starts.
        """
        size = self._total_bytes(shards)
        if (free := self._world.broadcast(self._free_bytes)) < size:
            raise UserError(
                f"Cannot save a checkpoint in {self._run.path}: {os.strerror(errno.ENOSPC)}. Each takes "
                f"{size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free. Free some space, or choose another --out."
            )

    def save(
        self,
        shards: Iterable[Shard],
        dense: Mapping[str, Tensor],
        progress: Progress,
        receipts: Sequence[DataReceipt],
        wait: bool,
    ) -> None:
        """Starts a save, and returns once the state is copied to the host. All ranks must call it.

        With `wait`, or if the host has no memory for that copy, it writes the live shards one by one instead, and
        returns once the checkpoint is committed.
        """
        self.wait()
        folder = self._run.checkpoint_folder / checkpoint_name(progress)
        progress.checkpoints += 1
        self._give_up_at = math.inf
        shards = list(shards)
        size = sum(shard.nbytes for shard in shards if _shard_key(shard) not in self._host_buffers)
        lacks_memory = _HOST_MEMORY_FACTOR * size * self._world.local_size > free_memory()
        wait = any(self._world.all_gather(wait or lacks_memory))
        self._make_room(self._total_bytes(shards))
        if not wait:
            shards = list(map(self._snapshot, shards))
        dense_copies = host_copies(dense if self._world.is_rank_zero else {})
        stored_receipts = [receipt.to_dict() for receipt in receipts]
        self._thread = threading.Thread(
            target=self._write,
            args=(draft_of(folder), asdict(progress), shards, dense_copies, stored_receipts),
            name="jagline-checkpoint",
            daemon=True,
        )
        self._thread.start()
        if wait:
            self.wait()
        self._world.barrier()

    def save_without_weights(self, progress: Progress) -> None:
        """Saves a model that lies wholly in the `constants`, as a counted source does. All ranks must call it."""
        folder = self._run.checkpoint_folder / checkpoint_name(progress)
        progress.checkpoints += 1
        if self._world.is_rank_zero:
            try:
                draft_of(folder).mkdir(parents=True)
                self._commit(SealedFolder(draft_of(folder)), asdict(progress), [])
            except OSError as error:
                raise UserError(f"Cannot save the model in {self._run.checkpoint_folder}: {error.strerror}.") from None
        self._world.barrier()

    def wait(self) -> None:
        """Blocks until the save in progress is committed.

        All ranks must call it, and all raise if any of them failed.
        """
        if self._thread is None:
            return
        # A rank that could not even write its report would leave rank 0 waiting for it.
        if not self._world.is_rank_zero:
            self._thread.join()
        errors = self._world.all_gather(self._error)
        self._give_up_at = time.monotonic() + (0 if any(errors) else _VISIBILITY_SECONDS)
        self._thread.join()
        self._thread = None
        if error := next(filter(None, errors), None) or self._world.broadcast(lambda: self._error):
            if self._world.is_rank_zero:
                with suppress(StoreError), without_retries():  # if this fails, the next job rolls back
                    self._run.roll_back_to(next(iter(self._run.checkpoints()), None))
            self._world.all_gather(None)
            raise UserError(
                f"Cannot save a checkpoint in {self._run.checkpoint_folder}: {error}. The earlier checkpoints "
                f"are whole. "
                "Once that is mended, run the same command again to resume."
            )

    def _snapshot(self, shard: Shard) -> Shard:
        """Returns a host copy of the shard, which further training cannot change.

        The buffers are reused from save to save, since faulting in fresh pages would be most of the pause.
        """
        if shard.selection is not None:  # the selected rows differ from save to save, so no buffer fits
            return shard.host_copy()
        if (key := _shard_key(shard)) in self._host_buffers:
            self._host_buffers[key].copy_from(shard)
        else:
            self._host_buffers[key] = shard.host_copy()
        return self._host_buffers[key]

    def finish_commit(self) -> None:
        """Gives a save in progress time to commit, when the job is about to end on an error."""
        if self._thread is not None:
            self._thread.join(_GRACE_SECONDS if self._world.size > 1 else None)

    def _write(
        self,
        folder: Location,
        progress: dict[str, Any],
        shards: list[Shard],
        dense: dict[str, Tensor],
        receipts: list[Any],
    ) -> None:
        """Writes this rank's part, on the background thread. An error is kept for `wait` to raise."""
        try:
            rank_folder = folder / f"rank-{self._world.rank}"
            rank_folder.mkdir(parents=True)
            sealed_folder = SealedFolder(folder)
            sealed_folder.add_subfolder(rank_folder.name, write_state(rank_folder, shards, dense))
            shards.clear()  # frees the copies that are not reused
            report = {"files": sealed_folder.checksums, "receipts": receipts}
            if self._world.is_rank_zero:
                self._commit(sealed_folder, progress, [report, *self._collect_reports(folder)])
            else:
                write_json(rank_folder.with_suffix(".json"), report)
        except StoreError as error:
            self._error = str(error).rstrip(".")
        except Exception as error:
            cause = error.__cause__ or error
            self._error = getattr(cause, "strerror", None) or f"{type(cause).__name__}: {cause}"

    def _collect_reports(self, folder: Location) -> list[Any]:
        """Waits until every other rank has written its report, and returns the reports."""
        paths = [folder / f"rank-{rank}.json" for rank in range(1, self._world.size)]
        began = time.monotonic()
        while paths and not set(paths) <= set(folder.iterdir()):
            if time.monotonic() > self._give_up_at:
                raise OSError(
                    None, "rank 0 does not see the other ranks' files, so the folder is not shared by all machines"
                )
            # An object store charges for each listing, so the pauses grow with the time waited.
            time.sleep(min(max((time.monotonic() - began) / 4, 0.01), 1))
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            return list(pool.map(_take_report, paths))

    def _commit(self, folder: SealedFolder[Location], progress: dict[str, Any], reports: list[Any]) -> None:
        """Adds the small files, the receipts and the manifest, commits the folder, and prunes old checkpoints."""
        for name, content in {**self._constants, "progress.json": json.dumps(progress).encode()}.items():
            folder.write(name, content)
        receipts = dict(self._receipts)
        lines = "".join(json.dumps(receipt) + "\n" for report in reports for receipt in report["receipts"]).encode()
        if lines:
            segment = f"{progress['checkpoints']:06d}.jsonl"
            write_file(self._run.receipt_folder / segment, lines)
            sync(self._run.receipt_folder)
            receipts[segment] = checksum(lines)
        files = folder.checksums | {name: digest for report in reports for name, digest in report["files"].items()}
        manifest = {"format": FORMAT, "world_size": len(reports), "files": files, "receipts": receipts}
        if not self._has_committed:
            self._run.forget_results()
        folder.seal(folder.path / MANIFEST, sealed(manifest))
        folder.commit(folder.path.with_suffix(""))
        self._receipts = receipts
        self._has_committed = True
        self._prune(self._keep)

    def _total_bytes(self, shards: Iterable[Shard]) -> int:
        return int(sum(self._world.all_gather(sum(shard.nbytes for shard in shards))))

    def _free_bytes(self) -> float:
        if not isinstance(self._run.path, Path):
            return math.inf
        usage = shutil.disk_usage(self._run.path)
        return usage.free if usage.total else math.inf  # some mounts of object stores report no size

    def _make_room(self, size: int) -> None:
        """If the disk is nearly full, deletes the oldest checkpoint before the save rather than after it."""
        if self._world.is_rank_zero and self._free_bytes() < _ROOM_FACTOR * size:
            self._prune(max(self._keep - 1, 1))
        self._world.barrier()

    def _prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` undamaged checkpoints."""
        checkpoints = self._run.checkpoints()
        # The checkpoint that each of these names as its best stays too, in case the run has to fall back to it.
        recent = [checkpoint for checkpoint in checkpoints if checkpoint.damage(tensors=False) is None][:keep]
        kept = {
            name
            for checkpoint in recent
            for name in (checkpoint.path.name, (checkpoint.progress.best or {}).get("checkpoint"))
        }
        for checkpoint in checkpoints:
            if checkpoint.path.name not in kept:
                checkpoint.remove_unless_held(checkpoints[0])


def _take_report(path: Location) -> Any:
    """Reads a rank's report and deletes it, as it is no part of the checkpoint."""
    report = json.loads(path.read_bytes())
    path.unlink()
    return report


def _shard_key(shard: Shard) -> tuple[str, int, int]:
    return shard.table, shard.first_row, shard.first_column
