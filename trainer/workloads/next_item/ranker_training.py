"""Trains a pipeline's ranker on the sources' own candidates, for events that those sources have not seen.

A request here is one user's history with the events that came next, whose items are its targets.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from jagline.batches.events.encoder import LARGEST_WEIGHT
from jagline.batches.loading.windows import WindowReader
from jagline.configs.loading import load_config
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.writing import write_bundle
from jagline.trainer.evaluation.reading import scoring_steps
from jagline.trainer.retrieval.candidates.base import CandidateSource
from jagline.trainer.retrieval.candidates.item_to_item import newest_events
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
from jagline.trainer.workloads.next_item.inputs import event_encoder
from jagline.trainer.workloads.rows.workload import LabelledRows

FEWEST_REQUESTS = 100  # a ranker is trained only if this many requests have a target among their candidates
_MOST_REQUESTS = 12_000
MOST_HISTORY_EVENTS = 2_000_000  # over all requests, since finding candidates takes time in proportion to the events
# The sources' weights in the vote are measured on this many requests, in lists of this length.
_VOTING_REQUESTS = 2000
_VOTING_RANKS = 20
_SMALLEST_VOTE_WEIGHT = 0.05  # relative to the best source's
_REQUESTS_AT_ONCE = 1024
_REQUESTS_PER_STEP = 32
_EPOCHS = 5
_FEWEST_STEPS = 100  # with few requests, the ranker trains for more epochs, to reach about this many steps


class Requests(NamedTuple):
    """A batch of requests."""

    queries: Queries
    asked: np.ndarray  # the indices of the requests that have targets and are not padding
    targets: ItemLists
    weights: np.ndarray  # for each target, the weight of its event


def untrained_blend(
    sources: Mapping[str, CandidateSource], known_items: np.ndarray, reader: WindowReader, world: World
) -> Blend:
    """Returns a blend with no ranker yet, in which each source's vote is weighted by its recall when alone."""
    equal_votes = Blend(dict.fromkeys(sources, 1.0), list(sources))
    pipeline = RankedSources(sources, equal_votes, event_encoder(reader.encoder), world.device, known_items)
    recalls = torch.zeros(len(sources), dtype=torch.float64)
    for number, (queries, asked, targets, _) in enumerate(requests_of(reader, world), 1):
        for index, source in enumerate(sources.values()):
            proposed = source.top_k(queries, _VOTING_RANKS, pipeline.default_allowed(queries))
            recalls[index] += (
                targets.holds(asked[:, None], proposed.items[asked]).sum(1) / targets.lengths[asked]
            ).sum()
        if number * _REQUESTS_AT_ONCE * world.size >= _VOTING_REQUESTS:
            break
    recalls = world.sum(recalls)
    vote_weights = (recalls / recalls.max().clamp(min=1e-9)).clamp(min=_SMALLEST_VOTE_WEIGHT)
    return replace(equal_votes, votes=dict(zip(sources, vote_weights.tolist(), strict=True)))


def ranker_rows(pipeline: RankedSources, reader: WindowReader, world: World) -> tuple[pa.Table, Blend]:
    """Returns the ranker's training rows, and the blend with their features' widths and means, on every rank.

    There is a row for each candidate of each request that has a target among its candidates.
    """
    parts: list[pa.Table] = []
    widths: dict[str, int] = {}
    requests = 0
    events = 0
    for queries, asked, targets, weights in requests_of(reader, world):
        if not widths:
            groups = pipeline.feature_groups(queries, None)
            widths = {name: len(groups[name]) for name in pipeline.blend.votes}
        candidates = pipeline.default_proposals(queries).candidates
        gains = _gains(targets, weights, candidates)
        useful = asked[gains[asked].any(1) & (queries.histories.lengths[asked] > 0)]
        is_real = candidates[useful] != NO_ITEM
        features = pipeline.feature_matrix(queries)[useful][is_real]
        request_ids = (sum(map(len, parts)) + np.nonzero(is_real)[0]) * world.size + world.rank
        parts.append(pa.table({"request": request_ids, "gain": gains[useful][is_real], FEATURES: as_column(features)}))
        requests += sum(world.all_gather(len(useful)))
        events += sum(world.all_gather(len(newest_events(queries.histories).items)))
        if requests >= _MOST_REQUESTS or events >= MOST_HISTORY_EVENTS:
            break
    rows = all_gather_table(pa.concat_tables(parts), world)
    chunks = [chunk.values.to_numpy().reshape(len(chunk), -1) for chunk in rows[FEATURES].chunks if len(chunk)]
    means = sum(chunk.sum(0, dtype=np.float64) for chunk in chunks) / max(len(rows), 1)
    return rows, replace(pipeline.blend, widths=widths, means=np.atleast_1d(means).tolist())


def count_requests(rows: pa.Table) -> int:
    return len(rows["request"].unique())


def train_ranker(rows: pa.Table, config: RunConfig, run: RunFolder, world: World) -> dict[str, np.ndarray]:
    """Trains the ranker as an ordinary run on labelled rows, in the empty folder `run`.

    Returns its bundle's files on rank 0, and nothing on the others.
    """
    workload = LabelledRows()
    job = Job(_ranker_config(config, rows), {"train": rows}, run, world, None, None, None)
    with quiet():
        prepared = workload.prepared(job, job.given, workload.resolve(job))
        Trainer(prepared, run, world).run()
    if not world.is_rank_zero:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        write_bundle(run.best(), prepared.encoder, Path(scratch, "bundle"))
        return {path.name: np.fromfile(path, np.uint8) for path in sorted(Path(scratch, "bundle").iterdir())}


def _ranker_config(pipeline: RunConfig, rows: pa.Table) -> RunConfig:
    """Returns the config of the ranker: a small MLP with a softmax loss over each request's candidates."""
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


def requests_of(reader: WindowReader, world: World) -> Iterator[Requests]:
    """Yields batches of requests. Every rank gets the same number of batches, so callers may run collectives."""
    for step in scoring_steps(reader, world, _REQUESTS_AT_ONCE):
        held_out = step.block.sequences[1]
        targets = ItemLists.of(held_out)
        asked = np.flatnonzero(targets.lengths[: step.rows])
        yield Requests(Queries(step.block), asked, targets, held_out.arrays["weights"])


def _gains(targets: ItemLists, weights: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns each candidate's label, which is 0 unless it is a target.

    A target's label is its weight divided by the number of its request's targets, so that a large basket counts as one
    request.
    """
    shares = weights / targets.lengths[targets.owners] / LARGEST_WEIGHT
    known = targets.items != NO_ITEM
    size = max(candidates.max(initial=0), targets.items.max(initial=0)) + 1
    gains = values_at(targets.filtered(known).weighted(shares[known], size), candidates)
    return np.where(candidates == NO_ITEM, 0, gains).astype(np.float32)


def all_gather_table(rows: pa.Table, world: World) -> pa.Table:
    """Returns all ranks' rows, in the order of the ranks, on every rank."""
    if world.size == 1:
        return rows
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    parts = world.gather_bytes(sink.getvalue().to_pybytes()) or [b""] * world.size
    return pa.concat_tables(pa.ipc.open_stream(world.broadcast_bytes(part)).read_all() for part in parts)
