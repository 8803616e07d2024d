"""Runs a list of calls of the Python API on every rank of one launch, because importing torchrec is slow."""

import json
import os
import sys
from pathlib import Path

import jagline.trainer

from support import torchrun


def run_calls(ranks, folder, calls, **options):
    """Each call is [function, arguments, keyword arguments]. Returns what each returned on rank 0."""
    path = Path(folder) / f"calls-{ranks}.json"
    path.write_text(json.dumps(calls, default=str))
    torchrun(ranks, __file__, path, **options)
    return json.loads(path.with_suffix(".results").read_text())


if __name__ == "__main__":
    path = Path(sys.argv[1])
    results = [getattr(jagline.trainer, name)(*args, **kwargs) for name, args, kwargs in json.loads(path.read_text())]
    if os.environ["RANK"] == "0":
        path.with_suffix(".results").write_text(json.dumps(results))
