"""A working folder for the ranks of a command."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jagline.batches.events.interactions import Ranks
from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.trainer.runs.files import scratch


@contextmanager
def shared_scratch(ranks: Ranks, out: Location | None) -> Iterator[Path]:
    """It lies beside an output `out` on a disk, which every machine of the job can reach.

    Otherwise each machine has one in its temporary folder, and `ranks.share` brings it the files of the others.
    What a killed command leaves there is removed by the next one.
    """
    temporary = Path(tempfile.gettempdir())
    with ExitStack() as stack:
        try:
            if isinstance(out, Path):
                folder = Path(ranks.broadcast(lambda: str(stack.enter_context(scratch(out.resolve(), folder=True)))))
            else:
                names = ranks.all_gather(stack.enter_context(scratch(temporary / "work", folder=True)).name)
                folder = next(temporary / name for name in names if (temporary / name).is_dir())
        except OSError as error:
            raise UserError(f"Cannot write {out if isinstance(out, Path) else temporary}: {error.strerror}.") from None
        yield folder
        ranks.barrier()
