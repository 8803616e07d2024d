"""A run's folder, on a disk or in an object store. This module imports no torch, and executes nothing that it reads.

RUN/run.json, config.yaml, plan.json, metrics.json
RUN/checkpoints/000003-step-120/   manifest.json, progress.json, job.json, config.yaml, encoders.safetensors, rank-N/
RUN/receipts/000003.jsonl          committed by the checkpoint whose manifest lists it
RUN/scores/valid.parquet, test.parquet
RUN/seen_rows.safetensors          hashes of the rows that the model has trained on
RUN/ranker/, blend/                in a pipeline: the ranker's training run, and how the sources are combined
RUN/final/                         the final pass over the held-out rows, laid out as a run
"""

import fcntl
import json
import logging
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.planning.plan import STREAM_PLAN, Leasing
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location, StorePath, relative_name
from jagline.configs.common.versions import check_format
from jagline.configs.extensions import own_classes
from jagline.configs.run import RunConfig
from jagline.trainer.runs.config_file import read_config
from jagline.trainer.runs.files import locked, move, remove, write_json
from jagline.trainer.runs.sealed_folder import discard_unfinished, first_damage, is_committed, sealed
from jagline.trainer.runs.state import Progress
from jagline.trainer.runs.upgrade import upgraded_config, upgraded_job
from jagline.trainer.storage.locations import LocationLike, location
from jagline.trainer.storage.readers import has_readers, note_reader

log = logging.getLogger("jagline")

FORMAT = 1
MANIFEST = "manifest.json"
# Hashes of training rows. `SEEN_ROWS` covers the run and its ancestors. `PARENT_ROWS` lies in a checkpoint, and covers
# the parent of a warm start.
SEEN_ROWS = "seen_rows.safetensors"
PARENT_ROWS = "parent_rows.safetensors"
EXAMPLES = "scores/examples.json"  # a few held-out users of a pipeline, with their lists
_CHECKPOINT = re.compile(r"(\d+)-step-\d+")


class Checkpoint:
    """One checkpoint's folder. Its files are read when they are first asked for."""

    def __init__(self, path: Location) -> None:
        self.path = path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(json.loads((self.path / MANIFEST).read_text()))

    @cached_property
    def progress(self) -> Progress:
        return Progress(**json.loads((self.path / "progress.json").read_text()))

    @cached_property
    def job(self) -> dict[str, Any]:
        """The config as the user gave it, under `requested`, and the input files, under `inputs`."""
        return upgraded_job(json.loads((self.path / "job.json").read_text()))

    @cached_property
    def config(self) -> RunConfig:
        return upgraded_config(read_config(self.path / "config.yaml"))

    @cached_property
    def statistics(self) -> Statistics:
        return Statistics.from_bytes((self.path / "encoders.safetensors").read_bytes())

    @property
    def rank_folders(self) -> list[Location]:
        """The folders that hold weights. A counted source has none."""
        return [self.path / f"rank-{rank}" for rank in range(self.manifest["world_size"])]

    def hold(self) -> bool:
        """Keeps a running trainer from pruning the checkpoint for as long as this object lives.

        Returns False if it is already gone.
        """
        if isinstance(self.path, StorePath):
            note_reader(self.path, self)
            return is_committed(self.path, MANIFEST)
        with suppress(OSError):  # a missing manifest is reported as damage, and some file systems have no locks
            descriptor = os.open(self.path / MANIFEST, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return self.path.exists()

    def remove_unless_held(self, newest: "Checkpoint") -> None:
        """Deletes the checkpoint, unless some reader has called `hold` on it."""
        if isinstance(self.path, StorePath):
            if not has_readers(self.path, newest.path / MANIFEST):
                remove(self.path, first=MANIFEST)
            return
        with ExitStack() as stack:
            try:
                fcntl.flock(stack.enter_context((self.path / MANIFEST).open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                pass  # it has no manifest, or the file system has no locks, so nobody can hold it
            renamed = self.path.rename(self.path.with_suffix(".partial"))
        shutil.rmtree(renamed)

    def damage(self, tensors: bool = True) -> str | None:
        """Returns what is wrong with the checkpoint, or None.

        Without `tensors`, it skips the ranks' folders and checks only the small files.
        """
        try:
            if sealed(self.manifest) != self.manifest:
                return f"{MANIFEST} does not match its checksum"
        except (OSError, ValueError, TypeError):
            return f"{MANIFEST} is missing or unreadable"
        check_format(self.manifest["format"], FORMAT, self.path)
        files = self.manifest["files"]
        return first_damage(self.path, {name: files[name] for name in files if tensors or "/" not in name})


class RunFolder:
    """Finds and manages the checkpoints and other files of one run, which need not exist yet."""

    def __init__(self, path: LocationLike) -> None:
        self.path = location(path)
        self.checkpoint_folder = self.path / "checkpoints"
        self.receipt_folder = self.path / "receipts"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def mark(self) -> None:
        """Writes `run.json`, by which the folder is known as a run."""
        write_json(self.path / "run.json", {"format": FORMAT})

    def metrics(self) -> dict[str, Any] | None:
        """Returns the content of `metrics.json`, or None until the run has finished."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path / "metrics.json").read_text()))
        return None

    def plan(self) -> Leasing | None:
        """Returns the stored data plan, or None for a run on a stream."""
        try:
            stored = json.loads((self.path / "plan.json").read_text())
            return None if stored == STREAM_PLAN else Leasing.from_dict(stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read the data plan {self.path / 'plan.json'}: {error}.") from None

    def checkpoints(self) -> list[Checkpoint]:
        """Returns the committed checkpoints, newest first."""
        paths = [path for path in self.checkpoint_folder.glob("*") if _CHECKPOINT.fullmatch(path.name)]
        paths.sort(key=lambda path: -int(path.name.split("-")[0]))
        return [Checkpoint(path) for path in paths if is_committed(path, MANIFEST)]

    def name_of(self, checkpoint: Checkpoint) -> str:
        """Returns the checkpoint's path within the run, for another rank to pass to `checkpoint_named`.

        A whole URI cannot be sent, since it loses its options when it is turned into text.
        """
        return str(relative_name(checkpoint.path, self.path))

    def checkpoint_named(self, name: str) -> Checkpoint:
        return Checkpoint(self.path / name)

    def latest(self, tensors: bool = True) -> Checkpoint:
        """Returns the newest undamaged checkpoint, and holds it against pruning."""
        if not self.exists:
            raise UserError(
                f"{self.path} is not a jagline run: "
                f"{'it has no run.json' if self.path.exists() else 'it does not exist'}."
            )
        if not (checkpoints := self.checkpoints()):
            raise UserError(f"The run {self.path} has no checkpoint yet. Train it first.")
        problems: list[str] = []
        for checkpoint in checkpoints:
            if not checkpoint.hold():  # a running trainer has pruned it, so there is a newer one
                return self.latest(tensors)
            if (damage := checkpoint.damage(tensors)) is None:
                for problem in problems:
                    log.warning("The checkpoint %s. Falling back to %s.", problem, checkpoint.path.name)
                return checkpoint
            if not checkpoint.hold():  # in an object store, it can be pruned even while it is held
                return self.latest(tensors)
            problems.append(f"{checkpoint.path} is damaged: {damage}")
        raise UserError(
            f"The run has no whole checkpoint. {problems[0]}. Restore it from a copy, or train into a new folder."
        )

    @property
    def final_pass(self) -> "RunFolder":
        return RunFolder(self.path / "final")

    def following(self, chosen: Checkpoint) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint of this final pass, if the pass began from `chosen`."""
        with suppress(UserError):
            if (latest := self.latest()).progress.parent.get("checkpoint") == chosen.path.name:
                return latest
        return None

    def best(self) -> Checkpoint:
        """Returns the run's model, held against pruning.

        That is the end of the final pass if the pass is complete, and otherwise the `chosen` checkpoint.
        """
        chosen = self.chosen()
        final = self.final_pass.following(chosen)
        if final and final.progress.epoch >= final.progress.parent["epochs"]:
            return final
        if self.final_pass.exists and "final_pass" in (self.metrics() or {}):
            log.warning("The final pass in %s is damaged. Falling back to the model before it.", self.final_pass.path)
        return chosen

    def chosen(self) -> Checkpoint:
        """Returns the checkpoint that did best on validation, or else the latest, held against pruning."""
        latest = self.latest(tensors=False)
        if record := latest.progress.best:
            best = Checkpoint(self.checkpoint_folder / Path(record["checkpoint"]).name)
            best.hold()
            if (damage := best.damage()) is None:
                return best
            # What looks like damage may be a running trainer that has found a better checkpoint and pruned this one.
            if not best.hold() and self.latest(tensors=False).path != latest.path:
                return self.chosen()
            log.warning(
                "The best checkpoint, %s, is damaged: %s. Falling back to the latest whole one.", best.path, damage
            )
        return self.latest()

    def check_head_is_outside(self, config: RunConfig) -> None:
        """Refuses a config whose custom classes would be imported from a file inside the run.

        A run may come from someone else, and opening it must not execute code that came with it.
        """
        if not isinstance(self.path, Path):
            return
        for (key, name), root in product(own_classes(config).items(), [Path.cwd(), *map(Path, sys.path)]):
            parts = name.partition(":")[0].split(".")
            for depth, part in enumerate(parts):
                folder = root.joinpath(*parts[:depth]).resolve()
                for file in (*folder.glob(f"{part}.*"), *folder.glob(f"{part}/__init__.*")):
                    if file.suffix in (".py", ".pyc", ".so") and file.resolve().is_relative_to(self.path.resolve()):
                        raise UserError(
                            f"{key} would run {file}, a file inside the run. If you trust it, move it "
                            f"out of {self.path}."
                        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of the run. A folder that it created is removed again if no run was written to it."""
        created = not self.path.exists()
        if (
            not created
            and not self.exists
            and (self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.iterdir()))
        ):
            raise UserError(f"{self.path} exists and is not a jagline run, so it stays as it is. Choose another --out.")
        with locked(self.path, "--out"):
            try:
                yield
            finally:
                if created and isinstance(self.path, Path) and not self.exists:
                    shutil.rmtree(self.path, ignore_errors=True)

    def forget_results(self) -> None:
        """Deletes the metrics and scores, which go out of date as soon as the run trains further."""
        for name in ("metrics.json", "scores/valid.parquet", "scores/test.parquet"):
            (self.path / name).unlink(missing_ok=True)

    def roll_back_to(self, checkpoint: Checkpoint | None) -> None:
        """Removes what a killed job wrote after this checkpoint.

        Later checkpoints, which must be damaged ones, are renamed rather than deleted.
        """
        discard_unfinished(self.checkpoint_folder, _CHECKPOINT, MANIFEST)
        for later in self.checkpoints():
            if checkpoint is None or later.path.name == checkpoint.path.name:
                break
            aside = later.path.with_name(f"{later.path.name}.damaged")
            remove(aside)

            move(later.path, aside, last=MANIFEST)
        committed = checkpoint.manifest["receipts"] if checkpoint else {}
        for segment in self.receipt_folder.glob("*.jsonl"):
            if segment.name not in committed:
                segment.unlink()
