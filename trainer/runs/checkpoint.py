"""Writes checkpoints in the background. One appears whole, with its receipts, or not at all."""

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
_ROOM_FACTOR = 1.2  # a checkpoint holds the head and the encoders beside the tables


def checkpoint_name(progress: Progress) -> str:
    """The name that the next checkpoint gets."""
    return f"{progress.checkpoints + 1:06d}-step-{progress.step}"


class CheckpointWriter:
    """Each rank writes its own rows and then a report; rank 0 commits once it has all the reports."""

    def __init__(
        self, run: RunFolder, world: World, keep: int, constants: Mapping[str, bytes], receipts: Mapping[str, str]
    ) -> None:
        """`constants` are the files that every checkpoint repeats, and `receipts` the committed files' checksums."""
        self._run = run
        self._world = world
        self._keep = keep
        self._constants = constants
        self._receipts = dict(receipts)
        self._thread: threading.Thread | None = None
        self._error: str | None = None
        self._has_committed = False
        self._lease = lease_on(run.path)
        self._give_up_at = math.inf  # on the other ranks' reports
        self._staged: dict[tuple[str, int, int], Shard] = {}

    @property
    def failed(self) -> bool:
        return self._error is not None

    def check_lease(self) -> None:
        """Ends a job whose lease another has taken, without waiting for its next write. It asks no store."""
        if self._lease and self._lease.is_lost:
            raise lost(self._run.path)

    def check_room(self, pieces: Iterable[Shard]) -> None:
        """Refuses a new run whose first checkpoint could not be saved, before it trains for it. All ranks call it."""
        size = self._total_bytes(pieces)
        if (free := self._world.broadcast(self._free_bytes)) < size:
            raise UserError(
                f"Cannot save a checkpoint in {self._run.path}: {os.strerror(errno.ENOSPC)}. Each takes "
                f"{size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free. Free some space, or choose another --out."
            )

    def save(
        self,
        pieces: Iterable[Shard],
        dense: Mapping[str, Tensor],
        progress: Progress,
        receipts: Sequence[DataReceipt],
        wait: bool,
    ) -> None:
        """Returns once the state is copied to the host. All ranks call it.

        With `wait`, or with no room for that copy, it writes the live rows piece by piece and returns once committed.
        """
        self.wait()
        folder = self._run.checkpoint_folder / checkpoint_name(progress)
        progress.checkpoints += 1
        self._give_up_at = math.inf
        pieces = list(pieces)
        size = sum(piece.nbytes for piece in pieces if _corner(piece) not in self._staged)
        wait = any(self._world.all_gather(wait or 1.5 * size * self._world.local_size > free_memory()))
        self._make_room(self._total_bytes(pieces))
        if not wait:
            pieces = list(map(self._snapshot, pieces))
        state = (
            pieces,
            host_copies(dense if self._world.is_rank_zero else {}),
            [receipt.to_dict() for receipt in receipts],
        )
        self._thread = threading.Thread(
            target=self._write,
            args=(draft_of(folder), asdict(progress), *state),
            name="jagline-checkpoint",
            daemon=True,
        )
        self._thread.start()
        if wait:
            self.wait()
        self._world.barrier()

    def save_without_weights(self, progress: Progress) -> None:
        """For a model that lies wholly in the `constants`. All ranks call it."""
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
        """Until the save under way is committed. All ranks call it, and all raise if any failed."""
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
                with suppress(StoreError), without_retries():  # the next job clears up too
                    self._run.roll_back_to(next(iter(self._run.checkpoints()), None))
            self._world.all_gather(None)
            raise UserError(
                f"Cannot save a checkpoint in {self._run.checkpoint_folder}: {error}. The earlier checkpoints "
                f"are whole. "
                "Once that is mended, run the same command again to resume."
            )

    def _snapshot(self, piece: Shard) -> Shard:
        """A copy that training cannot change.

        Its memory is used again, since fresh pages would be most of the pause.
        """
        if piece.selection is not None:  # other rows every time
            return piece.host_copy()
        if (key := _corner(piece)) in self._staged:
            self._staged[key].copy_from(piece)
        else:
            self._staged[key] = piece.host_copy()
        return self._staged[key]

    def finish_commit(self) -> None:
        """Gives a save under way a moment to land, when the job is about to end on an error."""
        if self._thread is not None:
            self._thread.join(5 if self._world.size > 1 else None)

    def _write(
        self,
        folder: Location,
        progress: dict[str, Any],
        pieces: list[Shard],
        dense: dict[str, Tensor],
        receipts: list[Any],
    ) -> None:
        try:
            ours = folder / f"rank-{self._world.rank}"
            ours.mkdir(parents=True)
            sealing = SealedFolder(folder)
            sealing.add_subfolder(ours.name, write_state(ours, pieces, dense))
            pieces.clear()
            report = {"files": sealing.checksums, "receipts": receipts}
            if self._world.is_rank_zero:
                self._commit(sealing, progress, [report, *self._reports(folder)])
            else:
                write_json(ours.with_suffix(".json"), report)
        except StoreError as error:
            self._error = str(error).rstrip(".")
        except Exception as error:
            cause = error.__cause__ or error
            self._error = getattr(cause, "strerror", None) or f"{type(cause).__name__}: {cause}"

    def _reports(self, folder: Location) -> list[Any]:
        """Those of the other ranks, once they have all come."""
        paths = [folder / f"rank-{rank}.json" for rank in range(1, self._world.size)]
        began = time.monotonic()
        while paths and not set(paths) <= set(folder.iterdir()):
            if time.monotonic() > self._give_up_at:
                raise OSError(
                    None, "rank 0 does not see the other ranks' files, so the folder is not shared by all machines"
                )
            time.sleep(min(max((time.monotonic() - began) / 4, 0.01), 1))  # a store charges for each look
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            return list(pool.map(_taken_report, paths))

    def _commit(self, folder: SealedFolder[Location], progress: dict[str, Any], reports: list[Any]) -> None:
        for name, content in {**self._constants, "progress.json": json.dumps(progress).encode()}.items():
            folder.write(name, content)
        receipts = dict(self._receipts)
        if lines := "".join(
            json.dumps(receipt) + "\n" for report in reports for receipt in report["receipts"]
        ).encode():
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

    def _total_bytes(self, pieces: Iterable[Shard]) -> int:
        return int(sum(self._world.all_gather(sum(piece.nbytes for piece in pieces))))

    def _free_bytes(self) -> float:
        if not isinstance(self._run.path, Path):
            return math.inf
        usage = shutil.disk_usage(self._run.path)
        return usage.free if usage.total else math.inf  # some mounts of object stores report no size

    def _make_room(self, size: int) -> None:
        """On a disk that is nearly full, the oldest checkpoint goes before the new one is written, and not after."""
        if self._world.is_rank_zero and self._free_bytes() < _ROOM_FACTOR * size:
            self._prune(max(self._keep - 1, 1))
        self._world.barrier()

    def _prune(self, keep: int) -> None:
        checkpoints = self._run.checkpoints()
        # Each kept checkpoint keeps its own best, in case the run has to fall back to it.
        recent = [checkpoint for checkpoint in checkpoints if checkpoint.damage(tensors=False) is None][:keep]
        kept = {
            name
            for checkpoint in recent
            for name in (checkpoint.path.name, (checkpoint.progress.best or {}).get("checkpoint"))
        }
        for checkpoint in checkpoints:
            if checkpoint.path.name not in kept:
                checkpoint.remove_unless_held(checkpoints[0])


def _taken_report(path: Location) -> Any:
    report = json.loads(path.read_bytes())
    path.unlink()
    return report


def _corner(piece: Shard) -> tuple[str, int, int]:
    return piece.table, piece.first_row, piece.first_column
