"""`publish.to` as a callback."""

from jagline.batches.sources.base import Source
from jagline.trainer.serving.publisher import Publisher
from jagline.trainer.training.callbacks import Callback, TrainingState


class Publishing(Callback):
    on_all_ranks = True

    def __init__(self, source: Source) -> None:
        self._source = source

    def before_training(self, state: TrainingState) -> None:
        self._publisher = Publisher(state.engine, state.progress, self._source)

    def after_step(self, state: TrainingState) -> None:
        self._publisher.after_step(state.progress)

    def after_last_step(self, state: TrainingState) -> None:
        self._publisher.finish(state.progress)

    def after_restore(self, state: TrainingState) -> None:
        self._publisher.republish(state.progress)
