"""A log of users, items and times in, each user's next items out."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from jagline.batches.events.encoder import EventEncoder
from jagline.batches.features.encoder import Encoder
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import BundleWriter
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import Data
from jagline.trainer.workloads.base import ExportOptions, Job, Settled, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.batches.loading.windows import WindowReader
    from jagline.trainer.bundles.model import LoadedModel
    from jagline.trainer.engine import Engine
    from jagline.trainer.evaluation.evaluator import Evaluation
    from jagline.trainer.evaluation.scored import Scored
    from jagline.trainer.evaluation.scorer import Scorer
    from jagline.trainer.runtime.distributed import World
    from jagline.trainer.training.callbacks import Callback
    from jagline.trainer.training.prepared import Prepared
    from jagline.trainer.workloads.stored import StoredModel, StoredRun

_SMALL_STEP_VALUES = 1 << 17  # of a step's queries


class NextItem(Workload):
    purpose = "retrieves items, and scores no rows. Use `jagline recommend`, or POST /recommend."
    encoder = EventEncoder
    gate_examples = 10_000
    shares_profile = False

    @staticmethod
    def describes(config: RunConfig) -> bool:
        return config.events.enabled

    def settle(self, job: Job) -> Settled:
        from jagline.trainer.workloads.next_item.setup import settle_events

        return settle_events(job)

    def check_can_plan(self, from_run: bool) -> None:
        if not from_run:
            raise UserError(
                "A log's tables depend on its items. Train one step (train.max_steps=1), and plan from that run."
            )

    def check_can_tune(self, config: RunConfig) -> None:
        from jagline.trainer.retrieval.candidates.stored import counted_class

        if counted_class(config):
            raise UserError(f"{config.model.name} has no learning rate to tune. Name its model.options in --space.")

    def train(
        self, prepared: "Prepared", run: RunFolder, world: "World", callbacks: Sequence["Callback"]
    ) -> dict[str, Any]:
        from jagline.trainer.retrieval.candidates.stored import counted_class
        from jagline.trainer.workloads.next_item.counting import count_source

        if source := counted_class(prepared.encoder.config):
            return count_source(source, prepared, run, world, callbacks)
        return super().train(prepared, run, world, callbacks)

    def engine(self, encoder: Encoder, world: "World") -> "Engine":
        from jagline.batches.events.training_batch import EventBatchMaker
        from jagline.trainer.engine import Engine
        from jagline.trainer.network.network import RetrievalScorer

        assert isinstance(encoder, EventEncoder)
        return Engine(encoder, world, EventBatchMaker(encoder, world.device), RetrievalScorer)

    def steps_are_small(self, encoder: Encoder, world: "World") -> bool:
        assert isinstance(encoder, EventEncoder)
        events = encoder.config.train.batch_size * encoder.targets_per_row / world.size
        return world.device.type == "cpu" and events * encoder.config.embedding.dim < _SMALL_STEP_VALUES

    def carried_head(self, stored: dict[str, "Tensor"], parent: Encoder, child: Encoder) -> dict[str, "Tensor"]:
        from jagline.trainer.training.warm_start import MisfitError

        if len({(model.layout.fields, *model.layout.dense.items()) for model in (parent, child)}) > 1:
            raise MisfitError(True)
        return stored

    def engine_scorer(self, engine: "Engine", reader: "WindowReader") -> "Scorer":
        from jagline.trainer.evaluation.engine_scoring import engine_source
        from jagline.trainer.evaluation.list_scoring import ListScorer

        return ListScorer.over(engine_source(engine), reader, engine.world)

    def served_scorer(self, model: "LoadedModel", examples: Source, config: RunConfig) -> "Scorer":
        from jagline.trainer.workloads.next_item.scoring import served_scorer

        return served_scorer(model, examples, config)

    def file_scorer(self, model: "StoredModel", data: Data) -> AbstractContextManager[tuple[str, "Scorer"]]:
        from jagline.trainer.workloads.next_item.scoring import log_scorer

        return log_scorer(model, data)

    def scored_class(self) -> type["Scored"]:
        from jagline.trainer.evaluation.scored import ScoredLists

        return ScoredLists

    def baselines(
        self, prepared: "Prepared", readers: Mapping[str, "WindowReader"], world: "World"
    ) -> dict[str, dict[str, Any]]:
        from jagline.trainer.workloads.next_item.counting import baseline_metrics

        return baseline_metrics(prepared, readers, world)

    def verdicts(
        self, config: RunConfig, split: str, result: "Evaluation", baselines: Mapping[str, Any]
    ) -> Iterable[str]:
        from jagline.trainer.evaluation.verdicts import retrieval_verdicts

        return retrieval_verdicts(split, result.metrics, baselines)

    def model_class(self) -> type["LoadedModel"]:
        from jagline.trainer.retrieval.model import ItemModel

        return ItemModel

    def export(self, run: "StoredRun", writer: BundleWriter, options: ExportOptions) -> dict[str, Any]:
        from jagline.trainer.workloads.next_item.export import write_checked

        return write_checked(run, writer, options)
