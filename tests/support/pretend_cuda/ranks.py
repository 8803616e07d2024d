"""The process that `launch` starts. It sets the device up once, and forks each rank as a machine with one GPU."""

import ctypes
import gc
import json
import multiprocessing
import os
import pkgutil
import sys
from pathlib import Path

from support import free_port
from support.pretend_cuda import result_path


def _run_rank(job, folder, ranks, rank, port):
    from jagline.trainer.runtime.failures import fail, leave

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks), RANK=str(rank))
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    try:
        result_path(folder, ranks, rank).write_text(json.dumps(job(folder, ranks)))
    except Exception as error:
        fail(error)
    leave(0)


def main(library_path, job_name, folder, *world_sizes):
    # torch looks for CUDA's hooks only once, so they must be registered before it is imported.
    library = ctypes.CDLL(library_path)
    from support.pretend_cuda import device

    device.install(library)
    job = pkgutil.resolve_name(job_name)
    gc.freeze()  # or each rank's full collections would walk all of torch
    for ranks in map(int, world_sizes):
        port = free_port()
        processes = [
            multiprocessing.get_context("fork").Process(target=_run_rank, args=(job, Path(folder), ranks, rank, port))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit(f"The ranks ended with {[process.exitcode for process in processes]}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
