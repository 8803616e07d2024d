"""The workload of labelled rows, whose model gives a score for each row and task."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import Bundle, BundleWriter
from jagline.trainer.runs.inputs import Data
from jagline.trainer.tasks.registry import Tasks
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
    from jagline.trainer.training.prepared import Prepared
    from jagline.trainer.training.search import Search
    from jagline.trainer.workloads.stored import StoredModel, StoredRun


class LabelledRows(Workload):
    purpose = "scores rows, and retrieves no items. Use `jagline predict` or POST /predict, or train with --events."
    encoder = Encoder
    gate_examples = 50_000
    shares_profile = True

    @staticmethod
    def describes(config: RunConfig) -> bool:
        return not config.events.enabled

    def resolve(self, job: Job) -> ResolvedJob:
        from jagline.trainer.workloads.rows.setup import resolve_rows

        return resolve_rows(job)

    def examine(self, prepared: "Prepared", world: "World") -> Findings:
        from jagline.trainer.diagnosis.data_warnings import examine
        from jagline.trainer.workloads.rows.checks import check_held_out_rows

        check_held_out_rows(prepared, world)
        if prepared.stream:
            return Findings()
        return Findings.from_dict(world.broadcast(lambda: asdict(examine(prepared.encoder, prepared.inputs))))

    def search(self, given: RunConfig, prepared: "Prepared") -> "Search | None":
        from jagline.trainer.training.search import Search

        return Search.of(given, prepared)

    def engine(self, encoder: Encoder, world: "World") -> "Engine":
        from jagline.trainer.engine import Engine

        return Engine(encoder, world)

    def carried_head(self, stored: dict[str, "Tensor"], parent: Encoder, child: Encoder) -> dict[str, "Tensor"]:
        from jagline.trainer.workloads.rows.carried_head import carried_head

        return carried_head(stored, parent, child)

    def final_rows(self, prepared: "Prepared") -> Selection | None:
        config = prepared.encoder.config
        return prepared.inputs.selections(config.data)[1] if config.train.final_pass and not prepared.stream else None

    def final_statistics(self, prepared: "Prepared", rows: Selection) -> Statistics:
        from jagline.batches.schema.fit import extended

        return extended(prepared.encoder.config, prepared.encoder.statistics, rows)

    def seen_rows(self, prepared: "Prepared", rows: Selection, world: "World") -> "SeenRows":
        from jagline.trainer.workloads.rows.history import record_rows

        return record_rows(prepared.encoder, rows, world)

    def common_ground(self, prepared: "Prepared", served: Bundle, validation: Selection) -> CommonGround:
        from jagline.trainer.workloads.rows.history import common_ground

        return common_ground(prepared.encoder, served, validation)

    def engine_scorer(self, engine: "Engine", reader: "WindowReader") -> "Scorer":
        from jagline.trainer.evaluation.engine_scoring import EngineScorer

        return EngineScorer(engine, reader)

    def served_scorer(self, model: "LoadedModel", examples: Source, config: RunConfig) -> "Scorer":
        from jagline.trainer.bundles.row_model import RowModel
        from jagline.trainer.evaluation.bundle_scoring import BundleScorer

        assert isinstance(model, RowModel)
        return BundleScorer(model, examples, labelled=False)

    @contextmanager
    def file_scorer(self, model: "StoredModel", data: Data) -> Iterator[tuple[str, "Scorer"]]:
        source = model.open_rows(data, labelled=True)
        yield source.name, model.row_scorer(source, labelled=True)

    def scored_class(self) -> type["Scored"]:
        from jagline.trainer.evaluation.scored import Scored

        return Scored

    def verdicts(
        self, config: RunConfig, split: str, result: "Evaluation", baselines: Mapping[str, Any]
    ) -> Iterable[str]:
        from jagline.trainer.evaluation.verdicts import verdicts

        return verdicts(Tasks(config), split, result.metrics, result.scored)

    def model_class(self) -> type["LoadedModel"]:
        from jagline.trainer.bundles.row_model import RowModel

        return RowModel

    def export(self, run: "StoredRun", writer: BundleWriter, options: ExportOptions) -> dict[str, Any]:
        from jagline.trainer.workloads.rows.export import write_checked

        return write_checked(run, writer, options)
