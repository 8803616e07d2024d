"""A task from outside the package: the 90th percentile of an amount."""

import numpy as np

from jagline.trainer import Task


class Percentile(Task):
    metrics = ("loss", "mae")

    def encode(self, array):
        return array.cast("float64").to_numpy(zero_copy_only=False).astype(np.float32)

    def loss(self, outputs, labels):
        errors = labels - outputs[:, 0]
        return errors * (self.config.options["share"] - (errors < 0).float())
