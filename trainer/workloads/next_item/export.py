"""Export's check of a retrieval bundle: its vectors against the run's, and its index against exact search."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.examples import HISTORY
from jagline.batches.sources.opening import open_source
from jagline.trainer.bundles.bundle import INDEX, BundleWriter
from jagline.trainer.runs.folder import Checkpoint
from jagline.trainer.serving.scoring.recommender import Recommender
from jagline.trainer.workloads.next_item.inputs import EVENTS_FOLDER, stored_summary
from jagline.trainer.workloads.rows.samples import leading_rows
from jagline.trainer.workloads.stored import StoredRun

_USERS, _ITEMS, _MADE_UP_EVENTS = 256, 4096, 5
_WANTED_RECALL, _LONGEST_SHORTLIST = 0.97, 1280


def check_retrieval(writer: BundleWriter, recommender: Recommender, run: StoredRun) -> dict[str, Any]:
    """Also adds the item index, with the shortest shortlist that finds nearly all of the exact top ten."""
    histories, made_up = _histories(recommender, run.latest)
    users, engine = recommender.encoder.encode(histories), run.load().engine
    items = np.unique(np.linspace(0, len(recommender.catalogue) - 1, _ITEMS).astype(np.int64))
    maker: Any = engine.maker
    trained = [vectors.cpu() for _, vectors in engine.score([maker.of_users(users), maker.of_items(items)])]
    queries, index = recommender.user_vectors(users), recommender.index
    expected = trained[0] @ trained[1].T
    gap = ((queries @ index.vectors[items].T - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
    result = {"rows": len(users), "made_up_rows": made_up, "largest_gap": gap, "index": "exact", "index_recall": 1.0}
    if not index.is_exact:
        # The first half of the users chooses the shortlist, and the second measures it.
        choosing, measuring = torch.tensor_split(queries[queries.any(1)], 2)
        while index.recall(choosing) < _WANTED_RECALL and index.shortlist < _LONGEST_SHORTLIST:
            index.shortlist *= 2
        writer.write(INDEX, index.to_arrays())
        result |= {"index": "faiss", "index_recall": index.recall(measuring if len(measuring) else choosing)}
    return result


def _histories(recommender: Recommender, checkpoint: Checkpoint) -> tuple[dict[str, pa.Array], bool]:
    """The run's own where they are at hand, and whether they had to be made up."""
    folder, columns = checkpoint.path.parent.parent / EVENTS_FOLDER, recommender.encoder.columns()
    if stored_summary(folder):
        rows = leading_rows(open_source(folder / "train"), columns, 2 * _USERS)
        return {name: rows[name].combine_chunks() for name in columns}, False
    catalogue = recommender.catalogue
    items = np.random.default_rng(0).choice(
        len(catalogue), _USERS * _MADE_UP_EVENTS, p=catalogue.events / catalogue.events.sum()
    )
    keys = canonical_keys(catalogue.items.take(items))[0].view(np.int64)
    lists = pa.LargeListArray.from_arrays(offsets_of(np.full(_USERS, _MADE_UP_EVENTS)), keys)
    return dict.fromkeys(columns, pa.nulls(_USERS)) | {HISTORY: lists}, True
