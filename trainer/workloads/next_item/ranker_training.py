"""Trains a pipeline's ranker on the sources' own candidates, for events that those sources have not seen."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.events.encoder import LARGEST_WEIGHT, EventEncoder
from jagline.batches.loading.windows import WindowReader
from jagline.configs.loading import load_config
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.writing import write_bundle
from jagline.trainer.evaluation.reading import scoring_steps
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.item_to_item import counted_events
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM, ItemLists, Queries
from jagline.trainer.retrieval.ranked import Blend, RankedSources
from jagline.trainer.retrieval.ranker import FEATURES, as_column
from jagline.trainer.retrieval.top_k import values_at
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import IN_MEMORY
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.search import quiet
from jagline.trainer.training.trainer import Trainer
from jagline.trainer.workloads.base import Job
from jagline.trainer.workloads.rows.workload import LabelledRows

FEWEST_REQUESTS = 100  # with a target among their candidates
_MOST_REQUESTS = 12_000
MOST_HISTORY_EVENTS = 2_000_000  # of all requests, whose candidates take time in proportion
_VOTING_REQUESTS = 2000
_VOTING_RANKS = 20
_SMALLEST_SAY = 0.05  # beside the best source's
_REQUESTS_AT_ONCE = 1024
_REQUESTS_PER_STEP = 32
_EPOCHS = 5
_FEWEST_STEPS = 100


def untrained_blend(
    sources: Mapping[str, CandidateSource], known_items: np.ndarray, reader: WindowReader, world: World
) -> Blend:
    """Gives each source a say by how many targets it finds alone."""
    everyone = Blend(dict.fromkeys(sources, 1.0), list(sources))
    pipeline = RankedSources(sources, everyone, _encoder(reader), world.device, known_items)
    found = torch.zeros(len(sources), dtype=torch.float64)
    for number, (queries, asked, targets, _) in enumerate(requests_of(reader, world), 1):
        for place, source in enumerate(sources.values()):
            proposed = source.top_k(queries, _VOTING_RANKS, pipeline.usual_rule(queries))
            found[place] += (targets.holds(asked[:, None], proposed.items[asked]).sum(1) / targets.lengths[asked]).sum()
        if number * _REQUESTS_AT_ONCE * world.size >= _VOTING_REQUESTS:
            break
    found = world.sum(found)
    says = (found / found.max().clamp(min=1e-9)).clamp(min=_SMALLEST_SAY)
    return replace(everyone, votes=dict(zip(sources, says.tolist(), strict=True)))


def ranker_rows(pipeline: RankedSources, reader: WindowReader, world: World) -> tuple[pa.Table, Blend]:
    """On every rank: a row for each candidate of each request that has a target among them, and their layout."""
    parts: list[pa.Table] = []
    widths: dict[str, int] = {}
    requests = 0
    events = 0
    for queries, asked, targets, weights in requests_of(reader, world):
        if not widths:
            groups = pipeline.feature_groups(queries, None)
            widths = {name: len(groups[name]) for name in pipeline.blend.votes}
        candidates = pipeline.usual(queries).candidates
        gains = _gains(targets, weights, candidates)
        useful = asked[gains[asked].any(1) & (queries.histories.lengths[asked] > 0)]
        is_real = candidates[useful] != NO_ITEM
        features = pipeline.feature_matrix(queries)[useful][is_real]
        numbers = (sum(map(len, parts)) + np.nonzero(is_real)[0]) * world.size + world.rank
        parts.append(pa.table({"request": numbers, "gain": gains[useful][is_real], FEATURES: as_column(features)}))
        requests += sum(world.all_gather(len(useful)))
        events += sum(world.all_gather(len(counted_events(queries.histories).items)))
        if requests >= _MOST_REQUESTS or events >= MOST_HISTORY_EVENTS:
            break
    rows = on_every_rank(pa.concat_tables(parts), world)
    chunks = [chunk.values.to_numpy().reshape(len(chunk), -1) for chunk in rows[FEATURES].chunks if len(chunk)]
    means = sum(chunk.sum(0, dtype=np.float64) for chunk in chunks) / max(len(rows), 1)
    return rows, replace(pipeline.blend, widths=widths, means=np.atleast_1d(means).tolist())


def count_requests(rows: pa.Table) -> int:
    return len(rows["request"].unique())


def train_ranker(rows: pa.Table, config: RunConfig, run: RunFolder, world: World) -> dict[str, np.ndarray]:
    """An ordinary run on labelled rows, in an empty folder. On rank 0 it returns the files of its bundle."""
    workload = LabelledRows()
    job = Job(_ranker_config(config, rows), {"train": rows}, run, world, None, None, None)
    with quiet():
        prepared = workload.prepared(job, job.given, workload.settle(job))
        Trainer(prepared, run, world).run()
    if not world.is_rank_zero:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        write_bundle(run.best(), prepared.encoder, Path(scratch, "bundle"))
        return {path.name: np.fromfile(path, np.uint8) for path in sorted(Path(scratch, "bundle").iterdir())}


def _ranker_config(pipeline: RunConfig, rows: pa.Table) -> RunConfig:
    steps_per_epoch = math.ceil(count_requests(rows) / _REQUESTS_PER_STEP)
    values: dict[str, Any] = {
        "data": {"train": [IN_MEMORY], "valid_ratio": 0, "request": "request", "infer": False},
        "tasks": {"gain": {"soft": True, "loss": "softmax"}},
        "features": {FEATURES: {"type": "vector", "scale": "standard"}},
        "model": {"name": "mlp", "hidden": [64, 32]},
        "train": {
            "epochs": max(_EPOCHS, _FEWEST_STEPS // steps_per_epoch),
            "batch_size": _REQUESTS_PER_STEP * CANDIDATES,
            "optimizer": {"lr": 0.003},
            "decay": "cosine",
            "decay_to": 0.05,
            "calibrate": False,
            "average_steps": 0,
            "search": False,
            "tensorboard": False,
            **pipeline.train.model_dump(include={"seed", "device", "threads", "timeout_seconds"}),
        },
        "checkpoint": {"keep": 1},
    }
    return load_config(values)


def requests_of(reader: WindowReader, world: World) -> Iterator[tuple[Queries, np.ndarray, ItemLists, np.ndarray]]:
    """Some requests at a time, equally often on every rank: which of them have targets, those, and their weights."""
    for step in scoring_steps(reader, world, _REQUESTS_AT_ONCE):
        held_out = step.block.sequences[1]
        targets = ItemLists.of(held_out)
        yield Queries(step.block), np.flatnonzero(targets.lengths[: step.rows]), targets, held_out.arrays["weights"]


def _gains(targets: ItemLists, weights: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """A target's weight over the number of its request's targets, so that a large basket counts as one request."""
    shares = weights / targets.lengths[targets.owners] / LARGEST_WEIGHT
    known = targets.items != NO_ITEM
    size = max(candidates.max(initial=0), targets.items.max(initial=0)) + 1
    gains = values_at(targets.filtered(known).weighted(shares[known], size), candidates)
    return np.where(candidates == NO_ITEM, 0, gains).astype(np.float32)


def on_every_rank(rows: pa.Table, world: World) -> pa.Table:
    if world.size == 1:
        return rows
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    parts = world.gather_bytes(sink.getvalue().to_pybytes()) or [b""] * world.size
    return pa.concat_tables(pa.ipc.open_stream(world.broadcast_bytes(part)).read_all() for part in parts)


def _encoder(reader: WindowReader) -> EventEncoder:
    assert isinstance(reader.encoder, EventEncoder)
    return reader.encoder
