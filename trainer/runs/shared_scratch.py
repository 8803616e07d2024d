"""A temporary working folder that the ranks of a command share."""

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
    """Yields a working folder, and removes it afterwards. All ranks must enter it.

    If the output `out` is on a disk, the folder lies next to it, where every machine of the job can reach it. Otherwise
    each machine has one in its temporary folder, and `ranks.share` copies in the other machines' files. What a killed
    command leaves behind is removed by the next one.
    """
    temporary = Path(tempfile.gettempdir())
    with ExitStack() as stack:
        try:
            if isinstance(out, Path):
                folder = Path(ranks.broadcast(lambda: str(stack.enter_context(scratch(out.resolve(), folder=True)))))
            else:
                # Every rank makes a folder, and the ranks of one machine all take the first that exists there.

                names = ranks.all_gather(stack.enter_context(scratch(temporary / "work", folder=True)).name)
                folder = next(temporary / name for name in names if (temporary / name).is_dir())
        except OSError as error:
            raise UserError(f"Cannot write {out if isinstance(out, Path) else temporary}: {error.strerror}.") from None
        yield folder
        ranks.barrier()
