"""A pipeline's job, which goes on where the training of its head ends.

1. The head and the counted sources have seen only the first fold. Their candidates for the second train the ranker.
2. The counted sources are fitted again with that fold. Validation drops those that add nothing, and measures the rest.
3. In the final pass, the head and the counted sources learn from everything.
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
from jagline.trainer.workloads.next_item.fitting import fitted_arrays, shared, training_events
from jagline.trainer.workloads.next_item.inputs import inputs_of
from jagline.trainer.workloads.next_item.new_item_training import new_item_rows

log = logging.getLogger("jagline")

_RANKER_RUN = "ranker"
_NEW_ITEM_RUN = "new_item_ranker"
_PARENT = "parent_pipeline.safetensors"
_BLENDS = "blend"  # a folder, whose one file is named after the head's checkpoint that it was made for


class PipelineTrainer(Trainer):
    def __init__(self, prepared: Prepared, run: RunFolder, world: World, callbacks: Sequence[Callback] = ()) -> None:
        self._pipeline: RankedSources | None = None  # until there is one, the head is measured alone
        self._figures: dict[str, Any] = {}
        self._inputs = inputs_of(prepared)
        self._encoder = cast(EventEncoder, prepared.encoder)
        super().__init__(prepared, run, world, callbacks)
        self._counted = self._config.events.sources or []
        if self._publishing:
            self._publishing.offers_steps = False

    def _scorer_of(self, reader: WindowReader) -> Scorer:
        return ListScorer.over(self._pipeline, reader, self._world) if self._pipeline else super()._scorer_of(reader)

    def _complete(self, best: Evaluation | None) -> Evaluation | None:
        world = self._world
        chosen = chosen_checkpoint(self._progress, self._run, world)
        path = self._run.path / _BLENDS / f"{chosen.path.name}.safetensors"
        is_kept = world.is_rank_zero and path.is_file()
        kept = self._from_rank_zero(stored_blend(Statistics.from_bytes(path.read_bytes())) if is_kept else None)
        head = engine_source(self._engine)
        blend = kept or self._trained_blend(head)
        if "valid" in self._readers:
            log.info("Fitting the counted sources on all training events.")
            sources = self._sources(self._events(self._encoder, RANKER_FOLD), head)
            # Users whom a parent remembers would favour the sources that carry its memory over.
            if not kept and (self._prepared.new_to_parent or not blend.ranker):
                whole = replace(blend, served=list(blend.votes), ranks=True)
                blend = chosen_blend(self._ranked(sources, whole), self._readers["valid"], world)
            self._pipeline = self._ranked(sources, blend)
        if not kept and world.is_rank_zero:
            remove(path.parent)
            remove(self._run.final_pass.path)  # it may hold another blend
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
        """Only a final pass stores a pipeline, so one that has held nothing back goes over its windows once more."""
        if self._parent_seems_broken():
            return None
        return self._inputs.rows(FINAL) or Selection.everything(self._inputs.train)

    def _final_statistics(self, rows: Selection) -> Statistics:
        statistics = super()._final_statistics(rows)
        encoder = EventEncoder(self._config, statistics)
        names = [name for name in self._counted if name in (ALWAYS_FITTED, *self._blend.served)]
        events = self._events(encoder, self._inputs.summary["final_fold"])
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

    def _trained_blend(self, head: CandidateSource) -> Blend:
        """With all sources. Where the log gives a ranker too little to learn from, it has its parent's or none."""
        names = [*self._counted, self._config.model.name]
        inherited = self._from_rank_zero(stored_blend(self._parent) if self._parent else None)
        if inherited and not (inherited.ranker and list(inherited.votes) == names):
            inherited = None
        requests = self._inputs.rows(REQUESTS)
        # With nothing to go by, the head has the largest say.
        blend = Blend(dict.fromkeys(names, 0.5) | {names[-1]: 1.0}, names)
        if requests and (not inherited or self._is_new_to_parent()):
            blend = self._blend_of_requests(requests, head)
        if inherited and not blend.ranker:
            log.info("Keeping the parent's ranker, as too few events are known to be new to the parent.")
            return inherited
        if not blend.ranker and "valid" not in self._readers:
            return replace(blend, served=[max(names, key=blend.votes.__getitem__)], ranks=False)
        return blend

    def _blend_of_requests(self, requests: Selection, head: CandidateSource) -> Blend:
        world = self._world
        log.info("Fitting %s, without the events that the ranker learns from.", ", ".join(self._counted))
        events = self._events(self._encoder, SOURCE_FOLD)
        known = world.broadcast_bytes(np.unique(events.histories.items).tobytes() if events else b"")
        known_items = np.frombuffer(known, np.int64).copy()
        sources = self._sources(events, head)
        del events
        reader = scoring_reader(requests, self._encoder, world, True)
        blend = ranker_training.untrained_blend(sources, known_items, reader, world)
        rows, blend = ranker_training.ranker_rows(self._ranked(sources, blend, known_items), reader, world)
        if (count := ranker_training.count_requests(rows)) < ranker_training.FEWEST_REQUESTS:
            log.info("Only %d requests have a target among their candidates, which is too few for a ranker.", count)
        else:
            log.info("Training the ranker on %s candidates of %s requests.", f"{len(rows):,}", f"{count:,}")
            blend = replace(blend, ranker=self._trained_ranker(rows, _RANKER_RUN))
        del rows
        best_first = replace(blend, served=sorted(blend.served, key=lambda name: -blend.votes[name]))
        new = new_item_rows(self._ranked(sources, best_first, known_items), known_items, reader, world)
        if new is None or new.hits < ranker_training.FEWEST_REQUESTS:
            return blend
        log.info("Training the ranker of new items on %s requests, with known items seen as new.", f"{new.requests:,}")
        return replace(
            blend, placement=new.placement_with(self._trained_ranker(new.table, _NEW_ITEM_RUN), world.device)
        )

    def _trained_ranker(self, rows: pa.Table, name: str) -> dict[str, np.ndarray]:
        """On every rank, the files of its bundle."""
        world = self._world
        run = RunFolder(self._run.path / name)
        world.broadcast(lambda: remove(run.path))  # it takes seconds, so one that was killed begins anew
        files = ranker_training.train_ranker(rows, self._config, run, world)
        return safetensors.numpy.load(world.broadcast_bytes(safetensors.numpy.save(files)))

    def _from_rank_zero(self, blend: Blend | None) -> Blend | None:
        content = self._world.broadcast_bytes(with_sources(Statistics(), {}, blend).to_bytes())
        return stored_blend(Statistics.from_bytes(content))

    def _is_new_to_parent(self) -> bool:
        """Whether the ranker's fold is known to come after all that the parent has trained on."""
        record = self._prepared.parent_rows
        seconds = self._inputs.summary["seconds"]
        if not (record and seconds and record.newest is not None):
            return False
        return bool(record.newest <= seconds[SOURCE_FOLD] < seconds[RANKER_FOLD])

    def _write_folder(self) -> bool:
        lost_best = super()._write_folder()
        warm = self._prepared.warm
        if warm and stored_blend(warm.statistics):  # the parent may be gone when the job resumes
            write_file(self._run.path / _PARENT, warm.statistics.for_scoring().to_bytes())
        return lost_best

    @cached_property
    def _parent(self) -> Statistics | None:
        """On rank 0, the encoders of a warm start's parent, which hold its counted sources and its ranker."""
        path = self._run.path / _PARENT
        return Statistics.from_bytes(path.read_bytes()) if self._world.is_rank_zero and path.is_file() else None

    def _events(self, encoder: EventEncoder, last_fold: int) -> TrainingEvents | None:
        """Only rank 0 reads them."""
        return training_events(self._inputs.folder, encoder, last_fold) if self._world.is_rank_zero else None

    def _sources(self, events: TrainingEvents | None, head: CandidateSource) -> Mapping[str, CandidateSource]:
        arrays = fitted_arrays(self._counted, self._encoder, events, self._parent) if events else {}
        return {**shared(arrays, self._encoder, self._world), self._config.model.name: head}

    def _ranked(
        self, sources: Mapping[str, CandidateSource], blend: Blend, known_items: np.ndarray | None = None
    ) -> RankedSources:
        return RankedSources(sources, blend, self._encoder, self._world.device, known_items)
