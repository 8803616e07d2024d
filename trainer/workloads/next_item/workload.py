"""The workload for a log of users, items and times, whose models predict each user's next items.

Methods import their modules when they are called, so that serving does not load what only training needs.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.encoder import EventEncoder
from jagline.batches.events.examples import SOURCE_FOLD
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import Bundle, BundleWriter
from jagline.trainer.runs.folder import RunFolder
from jagline.trainer.runs.inputs import Data
from jagline.trainer.runtime.environment import import_torchrec
from jagline.trainer.training.findings import Findings
from jagline.trainer.workloads.base import CommonGround, ExportOptions, Job, ResolvedJob, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.batches.loading.windows import WindowReader
    from jagline.batches.planning.seen import SeenRows
    from jagline.trainer.bundles.model import LoadedModel
    from jagline.trainer.engine import Engine
    from jagline.trainer.evaluation.evaluator import Evaluation
    from jagline.trainer.evaluation.scored import Scored
    from jagline.trainer.evaluation.scorer import Scorer
    from jagline.trainer.runtime.distributed import World
    from jagline.trainer.training.callbacks import Callback
    from jagline.trainer.training.prepared import Prepared
    from jagline.trainer.workloads.stored import StoredModel, StoredRun

_SMALL_STEP_VALUES = 1 << 17  # a step is small if its targets' query vectors hold fewer values than this


class NextItem(Workload):
    purpose = "retrieves items, and scores no rows. Use `jagline recommend`, or POST /recommend."
    encoder = EventEncoder
    examples_name = "windows of histories"
    gate_examples = 10_000
    shares_profile = False

    @staticmethod
    def describes(config: RunConfig) -> bool:
        return config.events.enabled

    def resolve(self, job: Job) -> ResolvedJob:
        from jagline.trainer.workloads.next_item.setup import resolve_events

        return resolve_events(job)

    def examine(self, prepared: "Prepared", world: "World") -> Findings:
        from jagline.trainer.workloads.next_item.inputs import inputs_of

        summary = inputs_of(prepared).summary
        return Findings.from_dict({"leaks": {}, "caveats": summary["caveats"]})

    def check_can_plan(self, from_run: bool) -> None:
        if not from_run:
            raise UserError(
                "A log's tables depend on its items. Train one step (train.max_steps=1), and plan from that run."
            )

    def check_can_tune(self, config: RunConfig) -> None:
        from jagline.trainer.retrieval.stored import counted_class

        if counted_class(config):
            raise UserError(f"{config.model.name} has no learning rate to tune. Name its model.options in --space.")

    def train(
        self, prepared: "Prepared", run: RunFolder, world: "World", callbacks: Sequence["Callback"]
    ) -> dict[str, Any]:
        from jagline.trainer.retrieval.stored import counted_class
        from jagline.trainer.workloads.next_item.counting import count_source

        if counted_class(prepared.encoder.config):
            return count_source(prepared, run, world, callbacks)
        if not prepared.encoder.config.events.sources:
            return super().train(prepared, run, world, callbacks)
        import_torchrec()
        from jagline.trainer.workloads.next_item.pipeline_trainer import PipelineTrainer

        return PipelineTrainer(prepared, run, world, callbacks).run()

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

        same_fields = parent.layout.fields == child.layout.fields
        if not same_fields or list(parent.layout.dense.items()) != list(child.layout.dense.items()):
            raise MisfitError(True)
        return stored

    def final_rows(self, prepared: "Prepared") -> Selection | None:
        from jagline.trainer.workloads.next_item.inputs import inputs_of

        return inputs_of(prepared).final_rows()

    def most_final_epochs(self, config: RunConfig) -> int:
        """Returns more epochs after a cut by time, where the newest windows also bring new items.

        They hold older events too, so training on them for longer forgets little.
        """
        return 5 if config.data.split == "time" else 2

    def final_statistics(self, prepared: "Prepared", rows: Selection) -> Statistics:
        from jagline.trainer.workloads.next_item.inputs import inputs_of
        from jagline.trainer.workloads.next_item.setup import final_statistics

        return final_statistics(prepared.encoder, inputs_of(prepared))

    def seen_rows(self, prepared: "Prepared", rows: Selection, world: "World") -> "SeenRows":
        from jagline.trainer.workloads.next_item.history import record_events
        from jagline.trainer.workloads.next_item.inputs import inputs_of

        inputs = inputs_of(prepared)
        return record_events(inputs, SOURCE_FOLD if rows.source is inputs.train else inputs.summary["final_fold"])

    def common_ground(self, prepared: "Prepared", served: Bundle, validation: Selection) -> CommonGround:
        from jagline.trainer.workloads.next_item.history import events_of_served

        record = events_of_served(served)
        examples, unseen = record.enough_unseen(validation)
        # A served model with no record of its times was measured on each user's last event. That gives higher figures
        # than a cut by time, so its stored figures cannot be compared with such a job's.
        return CommonGround(examples, unseen, record.newest is not None or prepared.encoder.config.data.split != "time")

    def impersonal_scorer(self, encoder: Encoder, examples: Source) -> "Scorer":
        from jagline.trainer.workloads.next_item.scoring import popularity_scorer

        return popularity_scorer(encoder, examples)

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
