"""Turns encoded rows into the inputs of a bundle's ONNX graph."""

import numpy as np

from jagline.batches.encode.block import Block
from jagline.configs.layout import Layout
from jagline.trainer.bundles.tables import BundleTables


def graph_inputs(layout: Layout, tables: BundleTables, block: Block) -> dict[str, np.ndarray]:
    """Returns the graph's inputs by name, with each ID replaced by its row number in its table."""

    def row_numbers(ids: np.ndarray, table_names: list[str]) -> np.ndarray:
        rows = np.empty(ids.shape, np.int64)
        for column, name in enumerate(table_names):
            rows[:, column] = tables.row_numbers(name, ids[:, column])
        return rows

    inputs = {
        "dense": block.columns["dense"],
        "single_rows": row_numbers(block.columns["one_hot"], [field.table for field in layout.one_hot]),
    }
    for number, (field, bag) in enumerate(zip(layout.multi_hot, block.multi_hot, strict=True)):
        ids = bag.arrays["ids"]
        inputs[f"bag_{number}_rows"] = tables.row_numbers(field.table, ids)
        inputs[f"bag_{number}_weights"] = bag.arrays.get("weights", np.ones(len(ids), np.float32))
        inputs[f"bag_{number}_lengths"] = bag.lengths
    for number, (spec, events) in enumerate(zip(layout.sequences, block.sequences, strict=True)):
        inputs[f"sequence_{number}_rows"] = row_numbers(events.arrays["ids"], list(spec.tables))
        inputs[f"sequence_{number}_numbers"] = events.arrays["numbers"]
        inputs[f"sequence_{number}_time_buckets"] = events.arrays["time_buckets"].astype(np.int64)
        inputs[f"sequence_{number}_lengths"] = events.lengths
    return inputs
