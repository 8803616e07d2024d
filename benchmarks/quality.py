"""jagline with no config beside CatBoost: test AUC, log loss and CPU time, with one seed per repeat.

QUALITY_DATA names a folder with a subfolder per set, from examples/prepare_public.py. Adult needs none.
QUALITY_SETS picks some sets, with commas between them.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from common import REPEATS, Result
from sklearn.metrics import log_loss, roc_auc_score

from jagline.trainer import demo_data, train
from jagline.trainer.runtime.environment import import_torchrec

# CatBoost is told which integer columns are IDs. jagline is told nothing.
INTEGER_IDS = {
    "amazon_access": r".*",
    "bank": r"$^",
    "criteo_sample": r"$^",
    "grocery": r".*_id",
    "adult": r"$^",
}


class Outcome(NamedTuple):
    auc: float
    logloss: float
    seconds: float


def ours(data: Path, run: Path, seed: int) -> Outcome:
    """Runs the whole job, with its inference, its search and its checkpoints."""
    began = time.process_time()
    valid = data / "valid.parquet"
    keys = [f"train.seed={seed}", "train.device=cpu", "train.threads=1"]
    splits = {"data": data / "train.parquet", "valid": valid if valid.exists() else None, "test": data / "test.parquet"}
    test = train(None, keys, label="label", out=run, **splits)["test"]
    return Outcome(test["auc"], test["logloss"], time.process_time() - began)


def catboost(data: Path, run: Path, seed: int, integer_ids: str, at_defaults: bool) -> Outcome:
    """Fits CatBoost at its defaults, or else with 400 trees at rate 0.1 and stopped early on `run`'s validation rows.

    At its defaults it trains on all rows, and validates only if the set has a file for that.
    """
    began = time.process_time()
    rows = pd.read_parquet(data / "train.parquet")
    test = pd.read_parquet(data / "test.parquet")
    valid = None
    if (data / "valid.parquet").exists():
        valid = pd.read_parquet(data / "valid.parquet")
    elif not at_defaults:
        held_out = np.isin(np.arange(len(rows)), pd.read_parquet(run / "scores" / "valid.parquet")["row"])
        valid = rows[held_out]
        rows = rows[~held_out]
    names = rows.columns.drop("label")
    ids = list(names[names.str.fullmatch(integer_ids) | ~rows[names].dtypes.map(pd.api.types.is_numeric_dtype)])

    def inputs(frame: pd.DataFrame) -> pd.DataFrame:
        return frame[names].astype(dict.fromkeys(ids, "string")).fillna(dict.fromkeys(ids, ""))

    settings = {} if at_defaults else {"iterations": 400, "learning_rate": 0.1, "early_stopping_rounds": 50}
    model = CatBoostClassifier(**settings, random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False)
    model.fit(inputs(rows), rows["label"], ids, eval_set=None if valid is None else (inputs(valid), valid["label"]))
    scores = model.predict_proba(inputs(test), thread_count=1)[:, 1]
    return Outcome(roc_auc_score(test["label"], scores), log_loss(test["label"], scores), time.process_time() - began)


def comparisons(name: str, rival: str, jagline: list[Outcome], other: list[Outcome]) -> Iterator[Result]:
    """Compares the outcomes seed by seed."""
    pairs = list(zip(jagline, other, strict=True))
    jagline_mean, other_mean = (Outcome(*map(fmean, zip(*side, strict=True))) for side in (jagline, other))
    yield Result(
        f"{name}, test AUC less that of {rival}",
        [first.auc - second.auc for first, second in pairs],
        unit="",
        at_least=-0.01,
        detail=f"means {jagline_mean.auc:.4f} and {other_mean.auc:.4f}",
    )
    yield Result(
        f"{name}, test log loss against {rival}",
        [first.logloss / second.logloss for first, second in pairs],
        at_most=1.03,
        detail=f"means {jagline_mean.logloss:.4f} and {other_mean.logloss:.4f}",
    )
    yield Result(
        f"{name}, CPU time against {rival}",
        [first.seconds / second.seconds for first, second in pairs],
        at_most=1.0,
        detail=f"means {jagline_mean.seconds:.1f} and {other_mean.seconds:.1f} CPU-s",
    )


def measure(folder: Path) -> Iterator[Result]:
    logging.getLogger("jagline").setLevel(logging.ERROR)
    import_torchrec()
    for name in os.environ.get("QUALITY_SETS", ",".join(INTEGER_IDS)).split(","):
        data = Path(demo_data.__file__).parent if name == "adult" else Path(os.environ.get("QUALITY_DATA", ""), name)
        if not (data / "train.parquet").exists():
            print(f"Skipping {name}: put it under QUALITY_DATA with examples/prepare_public.py.", file=sys.stderr)
            continue
        jagline = []
        shortened = []
        default = []
        for seed in range(REPEATS):
            run = Path(tempfile.mkdtemp(dir=folder))
            jagline.append(ours(data, run, seed))
            shortened.append(catboost(data, run, seed, INTEGER_IDS[name], at_defaults=False))
            default.append(catboost(data, run, seed, INTEGER_IDS[name], at_defaults=True))
        yield from comparisons(name, "CatBoost with 400 trees", jagline, shortened)
        yield from comparisons(name, "CatBoost's defaults", jagline, default)
