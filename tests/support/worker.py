"""Runs a list of calls of the Python API on every rank of one launch."""

import json
import os
import sys
from pathlib import Path

import jagline.trainer

from support import finish, free_port, start, torchrun


def run_calls(ranks, folder, calls, env=None, through_torchrun=False):
    """Each call is [function, arguments, keyword arguments]. Returns what each returned on rank 0."""
    path = Path(folder) / f"calls-{ranks}.json"
    path.write_text(json.dumps(calls, default=str))
    arguments = ["-m", "support.worker", "calls", path]
    if through_torchrun:
        torchrun(ranks, *arguments, env=env)
    else:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **(env or {})}
        world |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        places = [dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]
        processes = [start([sys.executable, "-P", *arguments], world | place) for place in places]
        try:
            for process in processes:
                finish(process)
        finally:
            for process in processes:
                process.kill()
    return json.loads(path.with_suffix(".results").read_text())


if __name__ == "__main__":
    from jagline.trainer.runtime.failures import fail, leave

    path = Path(sys.argv[2])
    try:
        results = [getattr(jagline.trainer, name)(*args, **keys) for name, args, keys in json.loads(path.read_text())]
    except Exception as error:
        fail(error)
    if os.environ["RANK"] == "0":
        path.with_suffix(".results").write_text(json.dumps(results))
    leave(0)
