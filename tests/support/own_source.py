"""A candidate source from outside the package: what followed the user's last item in training."""

import numpy as np
import scipy.sparse

from jagline.trainer import SourceOptions, SparseSource


class Followers(SparseSource):
    class Options(SourceOptions):
        min_count: int = 1

    @classmethod
    def fit(cls, events, options):
        items = events.histories.items
        owners = events.histories.owners
        pairs = np.stack([items[:-1], items[1:]])[:, owners[:-1] == owners[1:]]
        pairs, counts = np.unique(pairs, axis=1, return_counts=True)
        return {"pairs": pairs[:, counts >= options.min_count], "counts": counts[counts >= options.min_count]}

    def scores(self, histories):
        items = len(self.catalogue)
        followers = scipy.sparse.csr_array((self.arrays["counts"], tuple(self.arrays["pairs"])), (items, items))
        return histories.last(1).matrix(items) @ followers
