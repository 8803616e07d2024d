"""A training job whose config, encoders and data are resolved, and are the same on every rank."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.windows import MicroshardCache, WindowReader
from jagline.batches.planning.plan import STREAM_PLAN, DataPlan
from jagline.batches.planning.seen import SeenRows
from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.runs.checkpoint import CheckpointWriter
from jagline.trainer.runs.files import write_file
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import Inputs
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.findings import Findings

if TYPE_CHECKING:
    from jagline.trainer.training.streams.base import Stream
    from jagline.trainer.workloads.base import Workload


@dataclass
class Prepared:
    workload: "Workload"
    encoder: Encoder
    inputs: Inputs
    stream: "Stream | None"
    progress: Progress
    resumed: Checkpoint | None
    warm: Checkpoint | None
    constants: dict[str, bytes]  # the files that every checkpoint of this job holds; on rank 0
    parent_rows: SeenRows | None = None  # the rows that a warm start's parent has trained on
    findings: Findings = field(default_factory=Findings)
    # By split, the rows that earlier candidates of a search have encoded as this job would.
    shared_caches: dict[str, MicroshardCache] | None = None
    won_search: bool = False  # whether `resumed` was trained by this very job, as a candidate of its search
    new_to_parent: bool = True  # whether the parent is known not to have trained on the validation rows

    def held_out_readers(self, held_out: Selection | None, world: World, cache_bytes: int) -> dict[str, WindowReader]:
        """Returns readers for `valid` and `test`, if they have rows. `held_out` validates unless the user gave rows."""
        selections = {
            "valid": Selection.everything(self.inputs.valid) if self.inputs.valid else held_out,
            "test": Selection.everything(self.inputs.test) if self.inputs.test else None,
        }
        readers = {}
        for name, given in selections.items():
            if given is not None:
                selection = self._without_parent_rows(given) if name == "valid" else given
                reader = scoring_reader(selection, self.encoder, world, True, cache_bytes if name == "valid" else 0)
                self.share_cache(name, reader)
                if reader.plan.rows:
                    readers[name] = reader
                elif given is not held_out:
                    raise UserError(f"{selection.source.name} (data.{name}) has no rows.")
        return readers

    def share_cache(self, split: str, reader: WindowReader) -> None:
        """Makes the reader use the split's shared cache, if the job shares its encoded rows."""
        if self.shared_caches is not None:
            reader.cache = self.shared_caches.setdefault(split, reader.cache)

    def _without_parent_rows(self, validation: Selection) -> Selection:
        """Leaves out the rows that a warm start's parent has trained on, since they would flatter both models."""
        if self.parent_rows is None:
            return validation
        unseen, self.new_to_parent = self.parent_rows.enough_unseen(validation)
        return unseen

    def write_folder(self, run: RunFolder, plan: DataPlan | None) -> None:
        """Rank 0 marks the run, clears what a killed job left in it, and writes its config and plan."""
        run.mark()
        run.roll_back_to(self.resumed)
        write_file(run.path / "config.yaml", self.constants["config.yaml"])
        write_file(run.path / "plan.json", json.dumps(plan.to_dict() if plan else STREAM_PLAN))

    def checkpoint_writer(self, run: RunFolder, world: World) -> CheckpointWriter:
        receipts = self.resumed.manifest["receipts"] if self.resumed else {}
        return CheckpointWriter(run, world, self.encoder.config.checkpoint.keep, self.constants, receipts)
