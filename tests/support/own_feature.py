"""A feature type from outside the package: a text's length, as a dense input and as an embedded bucket."""

import numpy as np
import pyarrow.compute as pc

from jagline.batches import Encoded, Feature, FieldSpec, Fit, InputColumn


def lengths(texts):
    return pc.binary_length(texts.cast("string")).fill_null(0).to_numpy()


class TextLength(Feature):
    value_kind = "id"
    dense_width = 1

    def inputs(self):
        return [InputColumn(self.column, "id", text=True)]

    def fields(self, embedding):
        return [FieldSpec.with_own_table(self.column, "length", self.config.options["longest"] + 1)]

    def fit(self, kind, profile):
        return Fit(self.config, {"mean": np.array([lengths(profile.sample()).mean()])})

    def encode(self, rows):
        found = lengths(rows[self.column])
        capped = np.minimum(found, self.config.options["longest"])
        return Encoded([capped], [found / rows.fitted(self.column, "mean")])

    def describe(self, embedding):
        return "text, by its length"
