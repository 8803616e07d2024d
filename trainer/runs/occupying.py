"""What a job sets up around the run that it writes."""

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
    """Rank 0 locks the run. In a store, all ranks write under its lease, and each machine gets a working folder."""
    if RANK_CORES in os.environ and len(outs := set(ranks.all_gather(str(run.path)))) > 1:
        raise UserError(
            f"The tasks of one srun are the ranks of one job, but they name {len(outs)} different runs. "
            "To train them apart, set WORLD_SIZE=1."
        )
    with ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(run.locked())
        if isinstance(run.path, StorePath):
            job = ranks.broadcast(lambda: lease.job if (lease := lease_on(run.path)) else None)
            if job and ranks.rank > 0:
                stack.enter_context(following(run.path, job))
            stack.enter_context(working_in(run.path, stack.enter_context(shared_scratch(ranks, None))))
        yield
