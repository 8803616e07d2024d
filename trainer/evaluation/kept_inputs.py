"""Keeps a sample of a run's held-out rows beside their scores, if the rows were passed in memory.

A report scores held-out rows again, and a frame has no file to read them from. The sample stays in the run's
`scores/` folder, which no bundle or publication copies.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagline.batches.features.encoder import Encoder
from jagline.batches.keys.hashing import uniform
from jagline.batches.planning.splits import readable_chunks
from jagline.batches.sources.base import Source
from jagline.trainer.runs.inputs import IN_MEMORY

# The column of `scores/SPLIT.parquet` that holds them: a struct, which is null for a row outside the sample.
COLUMN = "inputs"

_MOST_ROWS = 1 << 14
_MOST_BYTES = 16 << 20
_SALT = 29


@dataclass(frozen=True)
class KeptInputs:
    """The columns of `source` that a report needs: those that the model reads, the join keys and the labels."""

    source: Source
    encoder: Encoder

    @staticmethod
    def if_needed(source: Source, encoder: Encoder) -> "KeptInputs | None":
        """Returns None for a job whose held-out rows can be read again from files."""
        data = encoder.config.data
        return KeptInputs(source, encoder) if IN_MEMORY in [*(data.valid or data.train), *data.test] else None

    def sample(self, row_ids: np.ndarray) -> pa.StructArray:
        """Returns one struct for each of these rows of the source, which is null for all but a random sample."""
        source = self.source.as_given()
        wanted = [*self.encoder.columns(labelled=True), *(join.key for join in self.encoder.config.data.joins)]
        columns = list(dict.fromkeys(filter(None, map(source.find, wanted))))
        count = min(_MOST_ROWS, max(int(_MOST_BYTES / source.row_bytes(columns)), 1))
        sampled_ids = np.sort(row_ids[np.argsort(uniform(row_ids, _SALT))[:count]])

        schema = pa.schema(source.schema.field(column).with_nullable(True) for column in columns)
        parts = [schema.empty_table()]
        for first, chunk in readable_chunks(source, columns, skip_unreadable=False):
            start, stop = np.searchsorted(sampled_ids, [first, first + len(chunk)])
            parts.append(pa.table(chunk.take(sampled_ids[start:stop] - first)).cast(schema))
        structs = pa.concat_tables(parts).to_struct_array().combine_chunks()
        positions = pa.array(np.searchsorted(sampled_ids, row_ids), mask=~np.isin(row_ids, sampled_ids))
        return structs.take(positions)


def kept_rows(stored_scores: pa.Table) -> pa.Table | None:
    """Returns the sampled rows in a file of stored scores, or None if it has none."""
    if COLUMN not in stored_scores.column_names:
        return None
    rows = pa.Table.from_struct_array(stored_scores[COLUMN].drop_null())
    return rows if len(rows) else None
