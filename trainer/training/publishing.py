"""The callback behind `publish.to`, which decides when a model is published and when it is held back."""

import logging
from collections.abc import Callable
from typing import Any

from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.splits import Selection
from jagline.trainer.bundles.publisher import Notes, PublicationError, Publisher
from jagline.trainer.evaluation.skill import Skills
from jagline.trainer.runs.inputs import open_rows
from jagline.trainer.runs.state import Progress
from jagline.trainer.runtime.distributed import World
from jagline.trainer.storage.locations import location, shown
from jagline.trainer.training.callbacks import Callback, SaveAndStop, TrainingState
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.quality_gate import QualityGate, ScorerOf
from jagline.trainer.training.reserve import FEWEST_ROWS, Reserve
from jagline.trainer.training.served import OVERRULE, check_may_go_unjudged, guarded_base

log = logging.getLogger("jagline")


class Publishing(Callback):
    on_all_ranks = True

    def __init__(
        self,
        prepared: Prepared,
        world: World,
        publisher: Publisher,
        validation: WindowReader | None,
        scorer_of: ScorerOf,
        seen_rows: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        """All ranks call `seen_rows`, which gives the record of the model's training rows."""
        config = prepared.encoder.config
        self._prepared = prepared
        self._world = world
        self._publisher: Publisher | None = publisher
        self._seen_rows = seen_rows
        self._first_step = prepared.progress.step
        self._gate: QualityGate | None = None
        self._skills: Skills = {}
        self._reserve: Reserve | None = None
        self._judged_rows = 0  # the stream's rows on which the last model was judged
        if validation and config.publish.hold_back:
            self._gate = QualityGate(prepared, world, scorer_of)
            self._gate.take_examples(validation.plan.selection)
        elif prepared.stream and config.publish.hold_back:
            self._gate = QualityGate(prepared, world, scorer_of)
            self._reserve = prepared.stream.reserve = Reserve(prepared.stream.reader)
        else:
            world.broadcast(lambda: check_may_go_unjudged(prepared))
        self._reason: str | None = None  # why the model that was judged last must not be published
        self._offered: int | None = None  # the step of the last model that was offered
        self._chosen_step = 0  # the step of the model from which a final pass begins
        self._failed = False
        self.offers_steps = True  # False for a model that is whole only at the end
        self.final_pass_follows = False  # the chosen model is then judged, and its successor published
        self.summary: dict[str, Any] = {"published": 0, "held_back": 0, "final_held_back": None}
        self.summary["to"] = str(location(str(config.publish.to)).resolve())

    def pauses_at(self, state: TrainingState, step: int) -> bool:
        return self.offers_steps and self._gate is not None and step % state.config.publish.every_steps == 0

    def after_step(self, state: TrainingState) -> None:
        if self.offers_steps and self._gate is None and state.progress.step % state.config.publish.every_steps == 0:
            self._offer(state, state.progress.step)

    def in_pause(self, state: TrainingState) -> None:
        step = state.progress.step
        if self.pauses_at(state, step) and step not in (self._first_step, self._offered):
            self._offer(state, step)
        if self._reserve and self._world.all_gather(self._reserve.due)[0]:
            self._judge_on_stream()
            self._reserve.clear()

    def after_last_step(self, state: TrainingState) -> None:
        best = state.progress.best
        step = state.progress.step
        best_is_restored_next = self._gate and best and best["step"] != step
        if step != self._offered and not (self.final_pass_follows or best_is_restored_next):
            self._offer(state, step)

    def after_restore(self, state: TrainingState) -> None:
        if not self.final_pass_follows:
            self._offer(state, (state.progress.best or {})["step"], base=True)

    def before_final_pass(self, state: TrainingState) -> None:
        """Judges the chosen model while the held-out rows are still new to it, and then lets go of it."""
        self._chosen_step = state.progress.best["step"] if state.progress.best else state.progress.step
        self._judge(self._chosen_step)
        self._gate = self._publisher = None

    def after_final_pass(self, publisher: Publisher, progress: Progress, seen_rows: bytes | None) -> None:
        self._publisher = publisher
        self._seen_rows = lambda: seen_rows
        if not self.summary["final_held_back"]:
            self._publish(progress, self._chosen_step + progress.step, base=True)

    def after_training(self, state: TrainingState, metrics: dict[str, Any]) -> None:
        if (reason := self.summary["final_held_back"]) and self._world.is_rank_zero:
            target = shown(str(state.config.publish.to))
            log.warning("This run's model was held back from %s: %s. %s", target, reason, OVERRULE)

    def _offer(self, state: TrainingState, step: int, base: bool = False) -> None:
        """Publishes the model as it is now, unless the quality gate rejects it."""
        if not self._failed:
            self._offered = step
            if self._judge(step):
                self._publish(state.progress, step, base)

    def _judge(self, step: int) -> bool:
        """Returns whether the model may be published."""
        if self._reserve:
            self._judge_on_stream()
        elif self._gate:
            self._ask(self._gate)
        reason = self._reason
        self.summary["final_held_back"] = reason
        if reason:
            self.summary["held_back"] += 1
            log.info("Held back the model of step %s: %s.", f"{step:,}", reason)
        return reason is None

    def _ask(self, gate: QualityGate) -> None:
        self._reason = gate.rejection_reason()
        self._skills = gate.skills

    def _judge_on_stream(self) -> None:
        """Judges on the rows that are next in line. Once those have been trained, that judgement stands."""
        prepared = self._prepared
        config = prepared.encoder.config
        assert prepared.stream is not None and self._gate is not None and self._reserve is not None
        batches = self._reserve.next_in_line()
        rows = sum(self._world.all_gather(sum(map(len, batches))))
        if not rows and not self._judged_rows:
            is_served = self._world.broadcast(lambda: guarded_base(config) is not None)
            self._reason = "the stream had no rows to compare it on" if is_served else None
        elif rows >= min(FEWEST_ROWS, self._judged_rows):
            table = prepared.stream.gathered(batches)
            examples = None if table is None else Selection.everything(open_rows(table, config, prepared.inputs.train))
            self._gate.take_examples(examples, arriving=True)
            self._judged_rows = rows
            self._ask(self._gate)

    def _publish(self, progress: Progress, step: int, base: bool) -> None:
        assert self._publisher is not None
        # Without a gate, the validation's skills are stored, so that a later job can still detect broken labels.
        skills = self._skills or (progress.best or {}).get("skills", {})
        notes = Notes(skills, list(self._prepared.findings.leaks), self._seen_rows())
        self.summary["published"] += 1
        try:
            self._publisher.publish(progress, step, base, notes)
        except PublicationError as error:
            self._failed = True
            raise SaveAndStop(f"{error} The run is saved: once that is mended, run the same command again.") from None
