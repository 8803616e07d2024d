"""Writes a recommender's bundle. A head's vectors are checked against the run's, and its index against exact search."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.encode.arrays import offsets_of
from jagline.batches.encode.keys import canonical_keys
from jagline.batches.events.examples import HISTORY
from jagline.batches.planning.samples import first_rows
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.bundle import INDEX, Bundle, BundleWriter
from jagline.trainer.bundles.model import Loading
from jagline.trainer.bundles.writing import write_inputs, write_weights
from jagline.trainer.retrieval.item_index import ItemIndex
from jagline.trainer.retrieval.lists import Queries
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.runs.folder import SEEN_ROWS
from jagline.trainer.storage.working import working_folder
from jagline.trainer.workloads.base import ExportOptions
from jagline.trainer.workloads.next_item.inputs import EVENTS_FOLDER, stored_summary

if TYPE_CHECKING:
    from jagline.trainer.workloads.stored import StoredRun

# The checks use about this many users and items.
_USERS = 256
_ITEMS = 4096
_MADE_UP_EVENTS = 5  # the length of each history, if the run's own are not at hand
_WANTED_RECALL = 0.97  # the share of the exact top 10 that the index should find
_LONGEST_SHORTLIST = 1280


def write_checked(run: "StoredRun", writer: BundleWriter, options: ExportOptions) -> dict[str, Any]:
    """Writes the run's model with `writer`, loads it again, and returns the results of checking it."""
    if options.onnx or options.data is not None:
        option = "--onnx" if options.onnx else "--data"
        raise UserError(f"{option} is for models that score rows, and {run.path} retrieves items.")
    write_inputs(writer, run.encoder, [], None)
    write_weights(writer, run.encoder, run.checkpoint)
    if record := run.seen_rows():
        writer.write(SEEN_ROWS, record.to_bytes())
    writer.seal()
    model = ItemModel(Bundle(writer.folder.path), Loading(allow_custom_head=True))
    histories, made_up = _histories(model, run)
    queries = Queries(model.encoder.encode(histories))
    result = {"rows": len(queries), "made_up_rows": made_up, "largest_gap": 0.0, "index": "exact", "index_recall": 1.0}
    # Counted sources' arrays are copied unchanged, so it is enough to check that they can answer.
    model.pipeline.recommend(queries, 10)
    if model.index is None:
        return result
    vectors = model.pipeline.source.user_vectors(queries)
    result["largest_gap"] = _largest_gap(run, queries, vectors, model.index)
    if not model.index.is_exact:
        result |= {"index": "faiss", "index_recall": _write_index(writer, model.index, vectors[vectors.any(1)])}
    return result


def _largest_gap(run: "StoredRun", queries: Queries, vectors: torch.Tensor, index: ItemIndex) -> float:
    """Returns the largest difference between the bundle's scores and the Engine's, relative to the largest score."""
    engine = run.engine(as_a_bundle=True)
    maker: Any = engine.maker
    items = np.unique(np.linspace(0, len(index.vectors) - 1, _ITEMS).astype(np.int64))
    batches = [maker.of_users(queries.encoded), maker.of_items(items)]
    user_vectors, item_vectors = (output.cpu() for _, output in engine.score(batches))
    expected = user_vectors @ item_vectors.T
    return ((vectors @ index.vectors[items].T - expected).abs().max() / expected.abs().max().clamp(min=1)).item()


def _write_index(writer: BundleWriter, index: ItemIndex, users: torch.Tensor) -> float:
    """Lengthens the index's shortlist until it finds enough of the exact top 10, and writes the index.

    Half of the users choose the length. Returns the recall on the other half.
    """
    choosing, measuring = torch.tensor_split(users, 2)
    while index.recall(choosing) < _WANTED_RECALL and index.shortlist < _LONGEST_SHORTLIST:
        index.shortlist *= 2
    writer.write(INDEX, index.to_arrays())
    return index.recall(measuring if len(measuring) else choosing)


def _histories(model: ItemModel, run: "StoredRun") -> tuple[dict[str, pa.Array], bool]:
    """Returns users to check with, and whether they are made up. The run's own are used if it still has them."""
    columns = model.encoder.columns()
    folder = working_folder(run.path) / EVENTS_FOLDER
    if stored_summary(folder):
        rows = first_rows(open_source(folder / "train"), columns, 2 * _USERS)
        return {name: rows[name].combine_chunks() for name in columns}, False
    catalogue = model.catalogue
    shares = catalogue.events / catalogue.total_events
    items = np.random.default_rng(0).choice(len(catalogue), _USERS * _MADE_UP_EVENTS, p=shares)
    keys = canonical_keys(catalogue.items.take(items))[0].view(np.int64)
    lists = pa.LargeListArray.from_arrays(offsets_of(np.full(_USERS, _MADE_UP_EVENTS)), keys)
    return dict.fromkeys(model.encoder.user_columns, pa.nulls(_USERS)) | {HISTORY: lists}, True
