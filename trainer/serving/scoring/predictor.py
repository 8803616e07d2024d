"""Scores raw rows with a bundle. Imports neither torchrec nor FBGEMM."""

import copy
import os
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.block import Block
from jagline.batches.encode.collate import Collator
from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.encoder import encoder_of
from jagline.configs.common.errors import UserError
from jagline.configs.extensions import own_classes
from jagline.configs.loading import load_config
from jagline.trainer.bundles.bundle import DELTA, DENSE, ENCODERS, MODEL, Bundle
from jagline.trainer.bundles.columns import Columns, InputColumn, joined, side_columns
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.bundles.onnx_inputs import graph_inputs
from jagline.trainer.bundles.rows import RowReader
from jagline.trainer.bundles.side_arrays import restore_side_table
from jagline.trainer.bundles.tables import BundleTables, TableRows
from jagline.trainer.network.embedder import scoring_rows
from jagline.trainer.network.retrieval import dense_model
from jagline.trainer.runs.files import scratch
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import open_side_tables
from jagline.trainer.runs.resume import as_stored


class Predictor:
    """A bundle in memory. Thread-safe, and every call sees the model wholly before a delta or wholly after it."""

    def __init__(self, bundle: Bundle, allow_custom_head: bool = False) -> None:
        manifest = bundle.manifest
        if bundle.kind != MODEL:
            raise UserError(f"{bundle.path} is a {bundle.kind}, not a whole model. Name the folder that holds it.")
        config = load_config(manifest["config"])
        if not allow_custom_head and (own := own_classes(config, scoring=True)):
            raise UserError(
                f"{bundle.path} would import and run {', '.join(sorted(set(own.values())))}. If you trust that, pass "
                "--allow-custom-head (in Python, allow_custom_head=True)."
            )
        self.encoder = encoder_of(config, Statistics.from_bytes(bundle.read(ENCODERS)))
        model = self.encoder.layout
        self.tasks, self.dtype = model.tasks, manifest["dtype"]
        self.columns = [InputColumn(**column) for column in manifest["columns"]]
        self.id, self.step = manifest["id"], manifest["step"]
        # What the model met in validation, where that is known.
        self.skills, self.shares = manifest.get("skills", {}), manifest.get("shares")
        self._side_tables = [restore_side_table(side, bundle.arrays(side["file"])) for side in manifest["side_tables"]]
        self.contract = as_stored(config).data.contract.under(config.data.text)
        self.reader = RowReader(self.columns, self.contract, side_columns(config, self._side_tables))
        self._encoded_columns = self.encoder.columns()
        self._chunk_rows = scoring_rows(model)
        if config.sequences:
            self._chunk_rows = max(self.encoder.config.train.batch_size, self._chunk_rows)
        collections = model.collections(sharded=False)
        self._collator, self.tables = Collator(model, collections), BundleTables(collections, self.dtype)
        for name in model.tables:
            self.tables.apply(name, self._table_rows(bundle, name))
        with torch.random.fork_rng([]):
            self.dense = dense_model(self.encoder, collections).eval().requires_grad_(False)
        self.dense.load(safetensors.torch.load(bundle.read(DENSE)))
        self._lock = threading.Lock()

    @staticmethod
    def load(path: str | os.PathLike[str], allow_custom_head: bool = False) -> "Predictor":
        """An exported bundle, the newest model in a folder that training publishes to, or a run's best model."""
        if (run := RunFolder(path)).exists:
            from jagline.trainer.bundles.writing import write_bundle

            best = run.best()
            run.check_head_is_outside(best.config)
            with scratch(Path(tempfile.gettempdir(), "model"), folder=True) as folder:
                return Predictor(write_bundle(best, folder / "bundle", open_side_tables(as_stored(best.config))), True)
        return follow(path, allow_custom_head).predictor

    def predict(self, data: Any) -> np.ndarray:
        """Scores for an Arrow table, a DataFrame or a list of dicts: [rows], or [rows, scores] with several."""
        scores = self.score(self.read(data))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @property
    def score_names(self) -> list[str]:
        """What the columns of the scores are: each task's in turn, and one per class of a multi-class task."""
        return self.dense.tasks.score_names()

    def check_scores_rows(self) -> None:
        if self.encoder.config.events.enabled:
            raise UserError(
                "This model retrieves items, and scores no rows. Use `jagline recommend`, or POST /recommend."
            )

    def read(self, data: Any) -> Columns:
        """The model's `columns` out of `data`, as plain arrays."""
        self.check_scores_rows()
        return self.reader.read(data)

    def score(self, columns: Columns, counts: dict[str, IdCounts] | None = None) -> np.ndarray:
        """[rows, scores] for what `read` gave. `counts` gains the tallies of IDs, by table."""
        return self.scores_of(self.outputs(columns, counts))

    def scores_of(self, outputs: torch.Tensor) -> np.ndarray:
        scores = self.dense.tasks.scores(outputs)
        if np.isnan(scores.sum()):
            raise UserError(f"Row {np.isnan(scores).any(1).argmax()} has no score: a number in it is far too large.")
        return scores

    def outputs(
        self, columns: Columns, counts: dict[str, IdCounts] | None = None, by_column: dict[str, IdCounts] | None = None
    ) -> torch.Tensor:
        """As `score`, before the link function. `by_column` gains the encoder's own tallies."""
        rows = len(next(iter(columns.values())))
        parts = [torch.zeros(0, self.dense.tasks.width)]
        with self._lock, torch.inference_mode():
            for start in range(0, rows, size := self._chunk_rows):
                chunk = columns if rows <= size else {name: array.slice(start, size) for name, array in columns.items()}
                try:
                    parts.append(self._block_outputs(block := self.encode(chunk), counts))
                except BadValueError as error:
                    error.row = None if error.row is None else error.row + start
                    raise
                if by_column is not None:
                    add_counts(by_column, block.counts)
        return parts[1] if len(parts) == 2 else torch.cat(parts)

    def encode(self, columns: Columns) -> Block:
        if self._side_tables:
            columns = joined(columns, self._side_tables, self._encoded_columns, self.contract)
        return self.encoder.encode(columns)

    def onnx_inputs(self, data: Any) -> dict[str, np.ndarray]:
        """The inputs of the bundle's `model.onnx` for these rows."""
        return graph_inputs(self.encoder.layout, self.tables, self.encode(self.read(data)))

    def apply(self, path: str | os.PathLike[str]) -> None:
        """Takes the next delta. All of it is read and checked first, so a refused one changes nothing."""
        delta = Bundle(path)
        if delta.kind != DELTA or delta.manifest["parent"] != self.id:
            raise UserError(
                f"{delta.path} does not follow the model of step {self.step:,}: "
                "it is from another run, or a delta before it is missing."
            )
        changes = {name: self._table_rows(delta, name) for name in delta.manifest.get("tables", {})}
        with self._lock:
            dense = copy.deepcopy(self.dense)
        dense.load(safetensors.torch.load(delta.read(DENSE)))
        with self._lock:
            for name, change in changes.items():
                self.tables.apply(name, change)
            self.dense, self.id, self.step = dense, delta.manifest["id"], delta.manifest["step"]
            self.skills, self.shares = delta.manifest.get("skills", {}), delta.manifest.get("shares")
            self._after_delta()

    def _after_delta(self) -> None:
        """Under the lock, for what a subclass derives from the weights."""

    def _table_rows(self, bundle: Bundle, name: str) -> TableRows:
        rows = TableRows.from_arrays(bundle.arrays(bundle.manifest["tables"][name]))
        if not self.tables.fits(name, rows):
            raise bundle.damaged(f"the rows of table {name!r} do not fit the model")
        return rows

    def _block_outputs(self, block: Block, counts: dict[str, IdCounts] | None) -> torch.Tensor:
        batch: dict[str, Any] = self._collator.collate(block)
        lookups, unknown = self.tables.look_up(batch)
        tensors = {name: torch.from_numpy(array) for name, array in batch.items() if isinstance(array, np.ndarray)}
        lengths = [batch[f"sequence_{number}_lengths"] for number in range(len(block.sequences))]
        logits = self.dense.head(self.dense.embedder(list(map(torch.from_numpy, lookups)), tensors, (), lengths))
        if counts is not None:
            self._count(counts, block, batch, unknown)
        return self.dense.calibration(logits.reshape(len(block), -1))

    def _count(
        self, counts: dict[str, IdCounts], block: Block, batch: Mapping[str, Any], unknown: Mapping[str, np.ndarray]
    ) -> None:
        tables = self.encoder.layout.id_columns
        for column in filter(tables.__contains__, block.counts):
            tally, total = block.counts[column], counts.setdefault(tables[column], IdCounts())
            total.ids += tally.ids
            total.unseen += tally.unseen + tally.out_of_range
        if unknown:
            uses = np.bincount(np.concatenate([batch[name].ravel() for name in batch if name.endswith("_inverse")]))
            for table, places in unknown.items():
                counts[table].unseen += int(uses[places].sum())


def follow(path: str | os.PathLike[str], allow_custom_head: bool = False) -> Follower[Predictor]:
    return Follower(path, lambda bundle: Predictor(bundle, allow_custom_head))
