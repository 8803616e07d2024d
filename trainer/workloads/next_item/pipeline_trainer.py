"""Trains a whole pipeline. It takes over where the training of the head ends.

The log's events fall into three folds: the sources', the ranker's and the held-out one.

1. The head and the counted sources have seen only the first fold. Their candidates for the second train the ranker.
2. The counted sources are fitted again with both. Validation drops those that add nothing, and measures the rest.
3. In the final pass, the head and the counted sources learn from all three.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import safetensors.numpy

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import FINAL, RANKER_FOLD, REQUESTS, SOURCE_FOLD
from jagline.batches.events.fit import ALWAYS_FITTED
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.splits import Selection
from jagline.trainer.evaluation.engine_scoring import engine_source
from jagline.trainer.evaluation.evaluator import Evaluation, evaluate
from jagline.trainer.evaluation.list_scoring import ListScorer
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.evaluation.scorer import Scorer
from jagline.trainer.retrieval.candidates.base import CandidateSource, TrainingEvents
from jagline.trainer.retrieval.ranked import Blend, RankedSources
from jagline.trainer.retrieval.stored import stored_blend, stored_sources, with_sources
from jagline.trainer.runs.files import remove, write_file, write_json
from jagline.trainer.runs.folder import EXAMPLES, RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.callbacks import Callback, TrainingState
from jagline.trainer.training.final_pass import chosen_checkpoint
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.trainer import Trainer
from jagline.trainer.workloads.next_item import ranker_training
from jagline.trainer.workloads.next_item.breakdown import Breakdown
from jagline.trainer.workloads.next_item.choosing import chosen_blend
from jagline.trainer.workloads.next_item.fitting import broadcast_sources, fitted_arrays, training_events
from jagline.trainer.workloads.next_item.inputs import inputs_of
from jagline.trainer.workloads.next_item.new_item_training import new_item_rows

log = logging.getLogger("jagline")

# Files and folders inside the run.
_RANKER_RUN = "ranker"
_NEW_ITEM_RUN = "new_item_ranker"
_PARENT = "parent_pipeline.safetensors"
_BLENDS = "blend"  # holds one file, named after the head's checkpoint that the blend was made for


class PipelineTrainer(Trainer):
    """Trains the head as `Trainer` does, and then builds the rest of the pipeline around it."""

    def __init__(self, prepared: Prepared, run: RunFolder, world: World, callbacks: Sequence[Callback] = ()) -> None:
        self._pipeline: RankedSources | None = None  # until there is one, the head is measured alone
        self._figures: dict[str, Any] = {}
        self._inputs = inputs_of(prepared)
        self._encoder = cast(EventEncoder, prepared.encoder)
        super().__init__(prepared, run, world, callbacks)
        self._counted_names = self._config.events.sources or []
        if self._publishing:
            self._publishing.offers_steps = False

    def _scorer_of(self, reader: WindowReader) -> Scorer:
        return ListScorer.over(self._pipeline, reader, self._world) if self._pipeline else super()._scorer_of(reader)

    def _complete(self, best: Evaluation | None) -> Evaluation | None:
        """Builds the pipeline around the chosen head, and returns its validation. A resumed job reuses its blend."""
        world = self._world
        chosen = chosen_checkpoint(self._progress, self._run, world)
        path = self._run.path / _BLENDS / f"{chosen.path.name}.safetensors"
        has_stored_blend = world.is_rank_zero and path.is_file()
        stored = stored_blend(Statistics.from_bytes(path.read_bytes())) if has_stored_blend else None
        stored = self._broadcast_blend(stored)
        head = engine_source(self._engine)
        blend = stored or self._train_blend(head)
        if "valid" in self._readers:
            log.info("Fitting the counted sources on all training events.")
            sources = self._fit_sources(self._read_events(self._encoder, RANKER_FOLD), head)
            # If the parent has trained on the validation events, choosing on them would favour the sources that carry
            # over what it learned. A blend with a ranker then stays as it is.
            if not stored and (self._prepared.new_to_parent or not blend.ranker):
                all_served = replace(blend, served=list(blend.votes), ranks=True)
                blend = chosen_blend(self._ranked(sources, all_served), self._readers["valid"], world)
            self._pipeline = self._ranked(sources, blend)
        if not stored and world.is_rank_zero:
            remove(path.parent)
            remove(self._run.final_pass.path)  # an earlier final pass may have stored another blend
            write_file(path, with_sources(Statistics(), {}, blend).to_bytes())
        self._blend = blend
        self._figures |= {"sources": list(blend.votes), "served": blend.served, "ranker": blend.ranks}
        dropped = [name for name in blend.votes if name not in blend.served]
        if not blend.ranks:
            log.info("Serving %s alone, as no ranker does better.", blend.served[0])
        elif dropped:
            log.info("Dropped %s, for adding nothing on the validation users.", ", ".join(dropped))
        return self._measure("valid") if "valid" in self._readers else None

    def _measure(self, split: str) -> Evaluation:
        """Measures the pipeline on a split, and keeps the breakdown of its metrics."""
        assert self._pipeline is not None
        reader = self._readers[split]
        scorer = ListScorer.over(self._pipeline, reader, self._world)
        breakdown = Breakdown(self._pipeline, cast(EventEncoder, reader.encoder))
        scorer.observers.append(breakdown)
        result = evaluate(scorer)
        self._figures[split] = breakdown.figures(self._world)
        if self._world.is_rank_zero and (split == "valid" or "valid" not in self._readers):
            write_json(self._run.path / EXAMPLES, breakdown.examples)
        return result

    def _more_figures(self) -> dict[str, Any]:
        return {"pipeline": self._figures}

    def _final_rows(self) -> Selection | None:
        """Returns the rows of the final pass.

        Only a final pass stores the pipeline, so a job that has held nothing out goes over its training rows once more.
        """
        if self._parent_seems_broken():
            return None
        return self._inputs.rows(FINAL) or Selection.everything(self._inputs.train)

    def _final_statistics(self, rows: Selection) -> Statistics:
        """Returns the final pass's encoders, with the blend and the served sources fitted for the last time."""
        statistics = super()._final_statistics(rows)
        encoder = EventEncoder(self._config, statistics)
        names = [name for name in self._counted_names if name in (ALWAYS_FITTED, *self._blend.served)]
        events = self._read_events(encoder, self._inputs.summary["final_fold"])
        assert events is not None
        return with_sources(statistics, fitted_arrays(names, encoder, events, self._parent), self._blend)

    def _release_model(self, state: TrainingState) -> None:
        self._pipeline = None
        super()._release_model(state)

    def _final_pass(self, state: TrainingState, rows: Selection) -> dict[str, Any]:
        figures = super()._final_pass(state, rows)
        if "test" in self._readers:
            encoder = cast(EventEncoder, self._engine.encoder)
            counted = stored_sources(encoder.catalogue, encoder.config, encoder.statistics)
            sources = {**counted, self._config.model.name: engine_source(self._engine)}
            self._pipeline = RankedSources(sources, self._blend, encoder, self._world.device)
        return figures

    def _train_blend(self, head: CandidateSource) -> Blend:
        """Returns a blend of all sources.

        If the log has too little to train a ranker on, it has the parent's ranker, or none.
        """
        names = [*self._counted_names, self._config.model.name]
        inherited = self._broadcast_blend(stored_blend(self._parent) if self._parent else None)
        if inherited and not (inherited.ranker and list(inherited.votes) == names):
            inherited = None
        requests = self._inputs.rows(REQUESTS)
        # Until the sources have been measured, the head's vote weighs most.
        blend = Blend(dict.fromkeys(names, 0.5) | {names[-1]: 1.0}, names)
        if requests and (not inherited or self._is_new_to_parent()):
            blend = self._train_rankers(requests, head)
        if inherited and not blend.ranker:
            log.info("Keeping the parent's ranker, as too few events are known to be new to the parent.")
            return inherited
        if not blend.ranker and "valid" not in self._readers:
            return replace(blend, served=[max(names, key=lambda name: blend.votes[name])], ranks=False)
        return blend

    def _train_rankers(self, requests: Selection, head: CandidateSource) -> Blend:
        """Weighs the sources on the ranker's fold, and trains the ranker and the new-item ranker on it."""
        world = self._world
        log.info("Fitting %s, without the events that the ranker learns from.", ", ".join(self._counted_names))
        events = self._read_events(self._encoder, SOURCE_FOLD)
        known_bytes = world.broadcast_bytes(np.unique(events.histories.items).tobytes() if events else b"")
        known_items = np.frombuffer(known_bytes, np.int64).copy()
        sources = self._fit_sources(events, head)
        del events
        reader = scoring_reader(requests, self._encoder, world, True)
        blend = ranker_training.untrained_blend(sources, known_items, reader, world)
        rows, blend = ranker_training.ranker_rows(self._ranked(sources, blend, known_items), reader, world)
        if (count := ranker_training.count_requests(rows)) < ranker_training.FEWEST_REQUESTS:
            log.info("Only %d requests have a target among their candidates, which is too few for a ranker.", count)
        else:
            log.info("Training the ranker on %s candidates of %s requests.", f"{len(rows):,}", f"{count:,}")
            blend = replace(blend, ranker=self._train_ranker(rows, _RANKER_RUN))
        del rows
        # `RankedSources` weighs the content views by its first item-to-item source, which should be the best.
        best_first = replace(blend, served=sorted(blend.served, key=lambda name: -blend.votes[name]))
        new_rows = new_item_rows(self._ranked(sources, best_first, known_items), known_items, reader, world)
        if new_rows is None or new_rows.hits < ranker_training.FEWEST_REQUESTS:
            return blend
        log.info(
            "Training the ranker of new items on %s requests, with known items seen as new.", f"{new_rows.requests:,}"
        )
        return replace(
            blend, placement=new_rows.placement_with(self._train_ranker(new_rows.table, _NEW_ITEM_RUN), world.device)
        )

    def _train_ranker(self, rows: pa.Table, name: str) -> dict[str, np.ndarray]:
        """Trains a ranker in the run's sub-folder `name`, and returns its bundle's files on every rank."""
        world = self._world
        run = RunFolder(self._run.path / name)
        world.broadcast(lambda: remove(run.path))  # it trains in seconds, so a killed one is not resumed
        files = ranker_training.train_ranker(rows, self._config, run, world)
        return safetensors.numpy.load(world.broadcast_bytes(safetensors.numpy.save(files)))

    def _broadcast_blend(self, blend: Blend | None) -> Blend | None:
        content = self._world.broadcast_bytes(with_sources(Statistics(), {}, blend).to_bytes())
        return stored_blend(Statistics.from_bytes(content))

    def _is_new_to_parent(self) -> bool:
        """Returns whether the ranker's fold is known to come after all that the parent has trained on."""
        record = self._prepared.parent_rows
        seconds = self._inputs.summary["seconds"]
        if not (record and seconds and record.newest is not None):
            return False
        return bool(record.newest <= seconds[SOURCE_FOLD] < seconds[RANKER_FOLD])

    def _write_folder(self) -> bool:
        lost_best = super()._write_folder()
        warm = self._prepared.warm
        if warm and stored_blend(warm.statistics):  # a copy is kept, as the parent may be gone when the job resumes
            write_file(self._run.path / _PARENT, warm.statistics.for_scoring().to_bytes())
        return lost_best

    @cached_property
    def _parent(self) -> Statistics | None:
        """The encoders of a warm start's parent, which hold its counted sources and ranker. Only rank 0 has them."""
        path = self._run.path / _PARENT
        return Statistics.from_bytes(path.read_bytes()) if self._world.is_rank_zero and path.is_file() else None

    def _read_events(self, encoder: EventEncoder, last_fold: int) -> TrainingEvents | None:
        """Returns the events up to `last_fold` on rank 0, and None on the others."""
        return training_events(self._inputs.folder, encoder, last_fold) if self._world.is_rank_zero else None

    def _fit_sources(self, events: TrainingEvents | None, head: CandidateSource) -> Mapping[str, CandidateSource]:
        """Fits the counted sources on rank 0's `events`, and returns them with the head on every rank."""
        arrays = fitted_arrays(self._counted_names, self._encoder, events, self._parent) if events else {}
        return {**broadcast_sources(arrays, self._encoder, self._world), self._config.model.name: head}

    def _ranked(
        self, sources: Mapping[str, CandidateSource], blend: Blend, known_items: np.ndarray | None = None
    ) -> RankedSources:
        return RankedSources(sources, blend, self._encoder, self._world.device, known_items)
