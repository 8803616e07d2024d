"""The entry point of a process that `PersiaServiceCtx` starts. It reads its function from its standard input."""

import logging
import os
import pickle
import sys
import threading
from contextlib import suppress


def main(role: str) -> None:
    with os.fdopen(os.dup(0), "rb") as pipe:
        payload = pipe.read(int.from_bytes(pipe.read(8), "little"))
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if role == "trainer":
        pickle.loads(payload)()
        return
    from jagline.batches.stream.producer import StreamProducer
    from jagline.trainer.persia import base_ctx

    # The trainer takes seconds to import torchrec. The parent process notices if it fails, so this needs no warning.
    logging.getLogger("jagline").addFilter(lambda record: not str(record.msg).startswith("Waiting for a trainer"))
    with suppress(base_ctx.TrainerStopped), StreamProducer(connect_timeout=float("inf")) as producer:
        base_ctx.process_producer = producer
        try:
            pickle.loads(payload)()
        except SystemExit as ending:
            if ending.code:
                raise


def _exit_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # This returns only when the parent has died.
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
