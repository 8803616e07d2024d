"""`publish.to` as a callback: when a model is published, and when it is held back."""

import logging
from typing import Any

from jagline.batches.loading.windows import WindowReader
from jagline.trainer.bundles.publisher import PublicationError, Publisher
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.callbacks import Callback, SaveAndStop, TrainingState
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.training.quality_gate import QualityGate, ScorerOf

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
    ) -> None:
        self._world = world
        self._publisher = publisher
        self._first_step = prepared.progress.step
        self._gate: QualityGate | None = None
        if validation and prepared.encoder.config.publish.hold_back:
            self._gate = QualityGate(prepared, world, validation.plan.selection, scorer_of)
        self._offered: int | None = None  # the last step
        self._failed = False
        self.summary: dict[str, Any] = {"published": 0, "held_back": 0, "final_held_back": None}

    def pauses_at(self, state: TrainingState, step: int) -> bool:
        return self._gate is not None and step % state.config.publish.every_steps == 0

    def after_step(self, state: TrainingState) -> None:
        if self._gate is None and state.progress.step % state.config.publish.every_steps == 0:
            self._offer(state, state.progress.step)

    def in_pause(self, state: TrainingState) -> None:
        if self.pauses_at(state, step := state.progress.step) and step not in (self._first_step, self._offered):
            self._offer(state, step)

    def after_last_step(self, state: TrainingState) -> None:
        best, step = state.progress.best, state.progress.step
        if step != self._offered and not (self._gate and best and best["step"] != step):
            self._offer(state, step)

    def after_restore(self, state: TrainingState) -> None:
        self._offer(state, (state.progress.best or {})["step"], base=True)

    def after_training(self, state: TrainingState, metrics: dict[str, Any]) -> None:
        if (reason := self.summary["final_held_back"]) and self._world.is_rank_zero:
            log.warning(
                "This run's model was held back from %s: %s. To publish it anyway, run the command again with "
                "publish.hold_back=false.",
                state.config.publish.to,
                reason,
            )

    def _offer(self, state: TrainingState, step: int, base: bool = False) -> None:
        if self._failed:
            return
        self._offered = step
        reason = self._gate.rejection_reason() if self._gate else None
        self.summary["final_held_back"] = reason
        self.summary["held_back" if reason else "published"] += 1
        if reason:
            return log.info("Held back the model of step %s: %s.", f"{step:,}", reason)
        try:
            self._publisher.publish(state.progress, step, base, self._gate.skills if self._gate else {})
        except PublicationError as error:
            self._failed = True
            raise SaveAndStop(f"{error} The run is saved: once that is mended, run the same command again.") from None
