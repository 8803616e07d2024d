"""A transform from outside the package, which learns from the training rows."""

import numpy as np
import pyarrow as pa

from jagline.batches import Transform


class Largest:
    def __init__(self):
        self.largest = 0.0

    def add(self, rows, labels):
        self.largest = np.nanmax(rows.columns[0].to_numpy(zero_copy_only=False), initial=self.largest)

    def result(self):
        return {"largest": np.array([self.largest])}


class ShareOfLargest(Transform):
    arity = (1, 1)

    def learner(self, run, budget):
        return Largest()

    def apply(self, rows):
        return pa.array(rows.columns[0].cast("float64").to_numpy(zero_copy_only=False) / self.fitted["largest"][0])
