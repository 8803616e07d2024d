"""Gives a job sole use of the run that it writes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jagline.batches.events.interactions import Ranks
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import StorePath
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.shared_scratch import shared_scratch
from jagline.trainer.runtime.slurm import RANK_CORES
from jagline.trainer.storage.lease import following, lease_on
from jagline.trainer.storage.working import working_in


@contextmanager
def occupied(run: RunFolder, ranks: Ranks) -> Iterator[None]:
    """Locks the run on rank 0. All ranks must enter it.

    If the run is in an object store, the other ranks write under rank 0's lease, and each machine gets a local working
    folder.
    """
    if RANK_CORES in os.environ and len(run_paths := set(ranks.all_gather(str(run.path)))) > 1:
        raise UserError(
            f"The tasks of one srun are the ranks of one job, but they name {len(run_paths)} different runs. "
            "To train them apart, set WORLD_SIZE=1."
        )
    with ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(run.locked())
        if isinstance(run.path, StorePath):
            lease_owner = ranks.broadcast(lambda: lease.job if (lease := lease_on(run.path)) else None)
            if lease_owner and ranks.rank > 0:
                stack.enter_context(following(run.path, lease_owner))
            working_folder = stack.enter_context(shared_scratch(ranks, None))
            stack.enter_context(working_in(run.path, working_folder))
        yield
