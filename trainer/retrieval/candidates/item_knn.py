"""Items that share users with those of the history (Deshpande and Karypis 2004)."""

from functools import cached_property

import numpy as np
import scipy.sparse
from pydantic import Field

from jagline.batches.encode.arrays import offsets_of
from jagline.trainer.retrieval.candidates.base import Arrays, SourceOptions, SparseSource, TrainingEvents
from jagline.trainer.retrieval.lists import ItemLists
from jagline.trainer.retrieval.top_k import largest_per_list

_BYTES_PER_PAIR = 48  # while a block of similarities is computed and pruned
_MOST_PAIRS = 1 << 23  # a larger block is no faster


class ItemKnn(SparseSource):
    """Cosine similarity over the training windows. An item's score is the sum of its similarities to the history."""

    class Options(SourceOptions):
        neighbours: int = Field(100, ge=1, le=10_000, description="The most similar items that each item keeps.")

    @classmethod
    def fit(cls, events: TrainingEvents, options: Options) -> Arrays:
        items = len(events.catalogue)
        by_window = scipy.sparse.vstack([windows.matrix(items) for windows in events.windows()], "csr")
        by_item = by_window.T.tocsr()
        norms = np.sqrt(np.maximum(np.diff(by_item.indptr), 1))
        # An item is paired with at most every other item of its windows.
        pairs = np.minimum(by_item @ np.diff(by_window.indptr).astype(np.float64), items)
        blocks = np.cumsum(pairs) // min(events.memory // _BYTES_PER_PAIR, _MOST_PAIRS)
        neighbours, similarities, lengths = [], [], []
        for block in np.split(np.arange(items), np.flatnonzero(np.diff(blocks)) + 1):
            shared = by_item[block[0] : block[-1] + 1] @ by_window
            others = ItemLists(shared.indptr.astype(np.int64), shared.indices)
            owners = block[others.owners]
            cosines = (shared.data / norms[owners] / norms[others.items]).astype(np.float32)
            cosines[others.items == owners] = -np.inf
            chosen, counts = largest_per_list(others, cosines, options.neighbours)
            neighbours.append(others.items[chosen].astype(np.int32))
            similarities.append(cosines[chosen])
            lengths.append(counts)
        return {
            "offsets": offsets_of(np.concatenate(lengths)),
            "neighbours": np.concatenate(neighbours),
            "similarities": np.concatenate(similarities),
        }

    def scores(self, histories: ItemLists) -> scipy.sparse.csr_array:
        return histories.matrix(len(self.catalogue)) @ self._similar

    @cached_property
    def _similar(self) -> scipy.sparse.csr_array:
        parts = self.arrays["similarities"], self.arrays["neighbours"], self.arrays["offsets"]
        matrix = scipy.sparse.csr_array(parts, (len(self.catalogue), len(self.catalogue)))
        matrix.check_format()  # SciPy's product would read past the end of arrays that do not fit
        return matrix
