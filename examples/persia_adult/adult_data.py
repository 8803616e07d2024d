"""UCI Adult as PersiaBatch objects. The data and its credit ship in jagline.trainer.demo_data."""

from importlib.resources import files

import numpy as np
import pyarrow.parquet as pq
import xxhash

from jagline.trainer.persia.embedding.data import IDTypeFeatureWithSingleID, Label, NonIDTypeFeature, PersiaBatch

SLOTS = [
    "workclass",
    "education",
    "marital_status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "native_country",
    "capital_gain",
    "capital_loss",
]
NUMBERS = ["age", "education_num", "capital_gain", "capital_loss", "hours_per_week"]


def _table(split):
    return pq.read_table(str(files("jagline.trainer.demo_data") / f"{split}.parquet"))


def _numbers(table):
    return np.log1p(np.stack([table[name].to_numpy() for name in NUMBERS], 1))


def batches(split, batch_size):
    """Yields the split's rows. No vocabulary is needed, since a value's 64-bit hash is its ID."""
    table = _table(split)
    training_numbers = _numbers(_table("train"))
    numbers = ((_numbers(table) - training_numbers.mean(0)) / training_numbers.std(0)).astype(np.float32)
    labels = table["label"].to_numpy().astype(np.float32)
    ids = {
        name: np.array([xxhash.xxh64_intdigest(str(value).encode()) for value in table[name].to_pylist()], np.uint64)
        for name in SLOTS
    }
    for start in range(0, len(table), batch_size):
        rows = slice(start, start + batch_size)
        yield PersiaBatch(
            [IDTypeFeatureWithSingleID(name, ids[name][rows]) for name in SLOTS],
            non_id_type_features=[NonIDTypeFeature(numbers[rows])],
            labels=[Label(labels[rows])],
            requires_grad=split == "train",
        )
