"""What differs between the kinds of job. One is chosen from the config, and no other code asks which it is."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.encoder import Encoder
from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values, dump_config
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import Bundle, BundleWriter
from jagline.trainer.runs.folder import PARENT_ROWS, Checkpoint, RunFolder
from jagline.trainer.runs.inputs import Data, Inputs, without_credentials
from jagline.trainer.runs.state import Progress
from jagline.trainer.training.findings import Findings

if TYPE_CHECKING:
    from torch import Tensor

    from jagline.batches.loading.windows import WindowReader
    from jagline.batches.planning.seen import SeenRows
    from jagline.batches.planning.splits import Selection
    from jagline.batches.sources.base import Source
    from jagline.trainer.bundles.model import LoadedModel
    from jagline.trainer.engine import Engine
    from jagline.trainer.evaluation.evaluator import Evaluation
    from jagline.trainer.evaluation.scored import Scored
    from jagline.trainer.evaluation.scorer import Scorer
    from jagline.trainer.runtime.distributed import World
    from jagline.trainer.training.callbacks import Callback
    from jagline.trainer.training.prepared import Prepared
    from jagline.trainer.training.search import Search
    from jagline.trainer.training.streams.base import Stream
    from jagline.trainer.workloads.stored import StoredModel, StoredRun


@dataclass
class Job:
    """A training job as it was asked for: fresh, `resumed`, or started `warm` from another run."""

    given: RunConfig
    in_memory: Mapping[str, Any]
    run: RunFolder
    world: "World"
    stream: "Stream | None"
    resumed: Checkpoint | None
    warm: Checkpoint | None


class ResolvedJob(NamedTuple):
    """What rank 0 has worked out about a job, and has sent to every rank."""

    config: RunConfig  # with every key filled in
    encoders: bytes  # the encoders' statistics, as they are stored
    inputs: Inputs
    parent_rows: "SeenRows | None" = None  # the rows that a warm start's parent has trained on


class CommonGround(NamedTuple):
    """The examples on which a new model is compared with the served one."""

    examples: "Selection"
    unseen: bool = True  # whether the served model is known not to have trained on them
    equally_hard: bool = True  # whether they are as hard as those on which it measured its skill


@dataclass(frozen=True)
class ExportOptions:
    data: Data  # rows to check the bundle on, in place of the run's
    onnx: bool
    tolerance: float


class Workload(ABC):
    """A kind of job. Importing one imports no torch, so that mistakes in the input are refused at once."""

    purpose: ClassVar[str]  # what its models do and how they are used, for someone who asks something else of one
    encoder: ClassVar[type[Encoder]]
    examples_name: ClassVar[str] = "rows"  # what the log calls its training examples
    gate_examples: ClassVar[int]  # the most that the publishing gate compares models on
    shares_profile: ClassVar[bool]  # whether the trials of `tune` can take over the first trial's encoders and inputs

    @staticmethod
    @abstractmethod
    def describes(config: RunConfig) -> bool:
        """Whether a job or a model with this config is of this workload."""

    def require(self, kind: type["Workload"], model: object) -> None:
        """Refuses `model`, which is a path, for a command that needs another kind of workload."""
        if not isinstance(self, kind):
            raise UserError(f"{model} {self.purpose}")

    # Preparing

    @abstractmethod
    def resolve(self, job: Job) -> ResolvedJob:
        """Reads the data, and resolves the config. All ranks call it."""

    def prepared(self, job: Job, requested: RunConfig, resolved: ResolvedJob) -> "Prepared":
        """Returns the job, ready to train. `requested` is the config as the user gave it, which checkpoints record."""
        from jagline.trainer.training.prepared import Prepared

        config, stored, inputs, parent_rows = resolved
        encoder = self.encoder(config, Statistics.from_bytes(stored))
        if job.stream:
            job.stream.reader.start(encoder, getattr(inputs.train, "side_tables", []))
        if job.resumed:
            progress = job.resumed.progress
            record = job.resumed.job
        else:
            parent = job.warm.progress if job.warm else Progress()
            progress = Progress(earlier_steps=parent.earlier_steps + parent.step)
            record = {"requested": config_values(without_credentials(requested)), "inputs": inputs.files()}
            record["columns"] = inputs.train.schema.names
        constants = {
            "config.yaml": dump_config(without_credentials(config)).encode(),
            "job.json": json.dumps(record).encode(),
            "encoders.safetensors": stored,
        }
        if parent_rows:
            constants[PARENT_ROWS] = parent_rows.to_bytes()
        return Prepared(self, encoder, inputs, job.stream, progress, job.resumed, job.warm, constants, parent_rows)

    def examine(self, prepared: "Prepared", world: "World") -> Findings:
        """Returns what is doubtful in the job's data, and refuses what cannot be scored. All ranks call it."""
        return Findings()

    def search(self, given: RunConfig, prepared: "Prepared") -> "Search | None":
        """Returns the search among candidate configs, if the job is to have one."""
        return None

    def check_can_plan(self, from_run: bool) -> None:  # noqa: B027 (most jobs can)
        """Refuses `jagline plan`, if the tables cannot be known. `from_run` is whether a run has fitted them."""

    def check_can_tune(self, config: RunConfig) -> None:  # noqa: B027 (most models can)
        """Refuses the default space of `jagline tune`, if its keys do nothing for this model."""

    # Building and training

    def train(
        self, prepared: "Prepared", run: RunFolder, world: "World", callbacks: Sequence["Callback"]
    ) -> dict[str, Any]:
        """Trains the job to its end, and returns the content of `metrics.json`."""
        from jagline.trainer.runtime.environment import import_torchrec

        import_torchrec()
        from jagline.trainer.training.trainer import Trainer

        return Trainer(prepared, run, world, callbacks).run()

    @abstractmethod
    def engine(self, encoder: Encoder, world: "World") -> "Engine": ...

    def steps_are_small(self, encoder: Encoder, world: "World") -> bool:
        """Whether more threads than one would only wait for each other in a step."""
        return False

    @abstractmethod
    def carried_head(self, stored: dict[str, "Tensor"], parent: Encoder, child: Encoder) -> dict[str, "Tensor"]:
        """Returns a warm start's head from its parent's `stored` weights, or raises `MisfitError`."""

    def final_rows(self, prepared: "Prepared") -> "Selection | None":
        """Returns the held-out examples as training reads them, if there is to be a final pass."""
        return None

    def most_final_epochs(self, config: RunConfig) -> int:
        """Returns the most epochs of a final pass. More would make the model forget the other examples."""
        return 2

    def final_statistics(self, prepared: "Prepared", rows: "Selection") -> Statistics:
        """Returns on rank 0 the encoders' statistics for the final pass, which may have learned from `rows`."""
        return prepared.encoder.statistics

    # Comparing with an earlier model

    def seen_rows(self, prepared: "Prepared", rows: "Selection", world: "World") -> "SeenRows | None":
        """Returns the record of these training examples, which is whole on rank 0. All ranks call it."""
        return None

    def common_ground(self, prepared: "Prepared", served: Bundle, validation: "Selection") -> CommonGround:
        """Returns on rank 0 the validation examples on which to compare with the `served` model."""
        return CommonGround(validation)

    def impersonal_scorer(self, encoder: Encoder, examples: "Source") -> "Scorer | None":
        """Returns a scorer for the simple model that even broken data would teach, if there is one."""
        return None

    # Evaluating

    @abstractmethod
    def engine_scorer(self, engine: "Engine", reader: "WindowReader") -> "Scorer":
        """Returns a scorer of the reader's examples, with the Engine's model as it is now."""

    @abstractmethod
    def served_scorer(self, model: "LoadedModel", examples: "Source", config: RunConfig) -> "Scorer":
        """Returns a scorer, in this process alone, of examples that a job with `config` has held out."""

    @abstractmethod
    def file_scorer(self, model: "StoredModel", data: Data) -> AbstractContextManager[tuple[str, "Scorer"]]:
        """Gives `jagline evaluate` the name of `data`, and a scorer of the examples in it."""

    @abstractmethod
    def scored_class(self) -> type["Scored"]:
        """Returns the class that reads a run's stored scores."""

    def baselines(
        self, prepared: "Prepared", readers: Mapping[str, "WindowReader"], world: "World"
    ) -> dict[str, dict[str, Any]]:
        """Returns the metrics of simple models on the same examples, by split and then by name."""
        return {}

    @abstractmethod
    def verdicts(
        self, config: RunConfig, split: str, result: "Evaluation", baselines: Mapping[str, Any]
    ) -> Iterable[str]:
        """Returns the warnings that follow from the figures of a split."""

    # Storing and loading

    @abstractmethod
    def model_class(self) -> type["LoadedModel"]: ...

    @abstractmethod
    def export(self, run: "StoredRun", writer: BundleWriter, options: ExportOptions) -> dict[str, Any]:
        """Writes the bundle's files, and returns the result of checking them against the run."""
