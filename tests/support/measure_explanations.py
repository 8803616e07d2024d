"""Prints the figures of docs/explain.md: `python tests/support/measure_explanations.py FOLDER`.

FOLDER holds `bank` and `amazon_access`, from examples/prepare_public.py. Each set gains two columns of noise.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from catboost import CatBoostClassifier, Pool
from scipy.special import logit

from jagline.trainer import Predictor, feature_importance, train

EXPLAINED_ROWS = 200
REFERENCE_ROWS = 50
REFERENCE_ORDERS = 512


def with_noise(path, rng):
    rows = pd.read_parquet(path).sample(frac=1, random_state=0, ignore_index=True)
    return rows.assign(noise_number=rng.normal(size=len(rows)), noise_id=rng.choice(list("abcdefgh"), len(rows)))


def shapley_against_real_rows(predictor, rows, explained_row, rng):
    """Samples orders of the columns, each from a real row of its own, and needs nothing but `predict`."""
    columns = len(rows.columns)
    turns = np.argsort(rng.random((REFERENCE_ORDERS, columns)), axis=1)
    takes_row = (turns[:, None, :] < np.arange(columns + 1)[None, :, None]).reshape(-1, columns)
    starts = np.repeat(rng.integers(EXPLAINED_ROWS, len(rows), REFERENCE_ORDERS), columns + 1)
    sources = np.where(takes_row, explained_row, starts[:, None])
    mixed = pd.DataFrame({name: rows[name].array.take(sources[:, index]) for index, name in enumerate(rows)})
    changes = np.diff(logit(predictor.predict(mixed)).reshape(REFERENCE_ORDERS, columns + 1), axis=1)
    return np.take_along_axis(changes, turns, axis=1).mean(0)


def catboost_shap(training, rows, integer_ids):
    ids = [name for name in rows if rows[name].dtype.kind not in ("f" if integer_ids else "fi")]
    cut = len(training) // 10
    fitted = Pool(training[rows.columns][cut:], training["label"][cut:], ids)
    held_out = Pool(training[rows.columns][:cut], training["label"][:cut], ids)
    model = CatBoostClassifier(400, 0.1, thread_count=1, verbose=False, allow_writing_files=False)
    model.fit(fitted, eval_set=held_out, early_stopping_rounds=30)
    return model.get_feature_importance(Pool(rows, cat_features=ids), "ShapValues", thread_count=1)[:, :-1]


def measure(folder, run):
    rng = np.random.default_rng(0)
    training = with_noise(folder / "train.parquet", rng)
    test = with_noise(folder / "test.parquet", rng)
    train(None, ["train.threads=1", "train.device=cpu"], data=training, label="label", out=run)
    predictor = Predictor.load(run)
    rows = test[[column.name for column in predictor.columns]]
    logits = logit(predictor.predict(rows))

    began = time.process_time()
    explained = predictor.explain(rows[:EXPLAINED_ROWS]).to_pandas()
    seconds = time.process_time() - began
    shares = explained[[f"contribution_{name}" for name in rows]].to_numpy()
    reference = np.array([shapley_against_real_rows(predictor, rows, row, rng) for row in range(REFERENCE_ROWS)])
    centred = shares - shares.mean(0)
    sizes = pd.DataFrame(
        {
            "ours": np.abs(shares).mean(0),
            "CatBoost": np.abs(catboost_shap(training, rows[:EXPLAINED_ROWS], folder.name == "amazon_access")).mean(0),
        },
        index=rows.columns,
    )
    sizes["permutation"] = feature_importance(run, test).to_pandas().set_index("feature")["importance"]

    print(f"\n{folder.name}: {len(rows.columns)} columns, {EXPLAINED_ROWS / seconds:.0f} rows per CPU second")
    print("largest gap to the logit", np.abs(explained["base"] + shares.sum(1) - logits[:EXPLAINED_ROWS]).max())
    print(f"base {explained['base'][0]:.2f}, mean logit {logits.mean():.2f}")
    print(f"mean size of a reference value {np.abs(reference).mean():.3f}")
    for name, values in (("as given", shares[:REFERENCE_ROWS]), ("centred", centred[:REFERENCE_ROWS])):
        correlation = np.corrcoef(values.ravel(), reference.ravel())[0, 1]
        print(f"{name}: mean error {np.abs(values - reference).mean():.3f}, correlation {correlation:.3f}")
    print("rank correlations of the columns' sizes", sizes.corr("spearman")["ours"].round(2).to_dict())
    print(sizes.sort_values("ours", ascending=False).round(4), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for set_name in ("bank", "amazon_access"):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(sys.argv[1], set_name), Path(scratch, "run"))
