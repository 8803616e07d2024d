"""A working folder for all ranks of a command."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jagline.batches.events.interactions import Ranks
from jagline.configs.common.errors import UserError
from jagline.trainer.runs.files import scratch


@contextmanager
def shared_scratch(ranks: Ranks, out: Path | None) -> Iterator[Path]:
    """It lies beside the output `out`, which every machine of the job can reach, or else in the temporary folder.

    What a killed command leaves there is removed by the next one.
    """
    beside = out.resolve() if out else Path(tempfile.gettempdir(), "work")
    with ExitStack() as stack:
        try:
            folder = Path(ranks.broadcast(lambda: str(stack.enter_context(scratch(beside, folder=True)))))
        except OSError as error:
            raise UserError(f"Cannot write {out or beside.parent}: {error.strerror}.") from None
        yield folder
        ranks.barrier()
