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


class Settled(NamedTuple):
    """The same on every rank."""

    config: RunConfig  # resolved
    encoders: bytes  # their stored form
    inputs: Inputs
    parent_rows: "SeenRows | None" = None  # those that a warm start's parent has trained on


class CommonGround(NamedTuple):
    examples: "Selection"
    unseen: bool = True  # whether the served model is known not to have trained on them
    like_its_own: bool = True  # whether they are as hard as those on which it measured its skill


@dataclass(frozen=True)
class ExportOptions:
    data: Data  # rows to check the bundle on, in place of the run's
    onnx: bool
    tolerance: float


class Workload(ABC):
    """Importing one imports no torch, so that mistakes in the input are refused at once."""

    purpose: ClassVar[str]  # what its models do and how they are used, for someone who asks something else of one
    encoder: ClassVar[type[Encoder]]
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
    def settle(self, job: Job) -> Settled:
        """Reads the data, and resolves the config. All ranks call it."""

    def prepared(self, job: Job, requested: RunConfig, settled: Settled) -> "Prepared":
        """The job, ready to train. `requested` is the config as the user gave it, which its checkpoints record."""
        from jagline.trainer.training.prepared import Prepared

        config, stored, inputs, parent_rows = settled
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
        """What is wrong with a job's data, before it trains. It refuses what cannot be scored. All ranks call it."""
        return Findings()

    def search(self, given: RunConfig, prepared: "Prepared") -> "Search | None":
        """The search among candidate configs, if the job is to have one."""
        return None

    def check_can_plan(self, from_run: bool) -> None:  # noqa: B027 (most jobs can)
        """Refuses `jagline plan`, if the tables cannot be known. `from_run` is whether a run has fitted them."""

    def check_can_tune(self, config: RunConfig) -> None:  # noqa: B027 (most models can)
        """Refuses the default space of `jagline tune`, if its keys do nothing for this model."""

    # Building and training

    def train(
        self, prepared: "Prepared", run: RunFolder, world: "World", callbacks: Sequence["Callback"]
    ) -> dict[str, Any]:
        """Returns the content of `metrics.json`."""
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
        """A warm start's head, from its parent's `stored` weights. Raises `MisfitError` if there can be none."""

    def final_rows(self, prepared: "Prepared") -> "Selection | None":
        """The held-out examples as training reads them, if the best model is to learn from them in a final pass."""
        return None

    def most_final_epochs(self, config: RunConfig) -> int:
        """More passes over the newest examples alone would make the model forget the others."""
        return 2

    def final_statistics(self, prepared: "Prepared", rows: "Selection") -> Statistics:
        """On rank 0: the encoders for the final pass, whose vocabularies may have grown by the IDs in `rows`."""
        return prepared.encoder.statistics

    # Comparing with an earlier model

    def seen_rows(self, prepared: "Prepared", rows: "Selection", world: "World") -> "SeenRows | None":
        """The record of these training examples, which is whole on rank 0. All ranks call it."""
        return None

    def common_ground(self, prepared: "Prepared", served: Bundle, validation: "Selection") -> CommonGround:
        """On rank 0: the validation examples on which to compare with the model whose base is `served`."""
        return CommonGround(validation)

    def impersonal_scorer(self, encoder: Encoder, examples: "Source") -> "Scorer | None":
        """Scores in this process with the plain model that broken data would still teach, if there is one."""
        return None

    # Evaluating

    @abstractmethod
    def engine_scorer(self, engine: "Engine", reader: "WindowReader") -> "Scorer":
        """Scores the reader's examples with the Engine's model as it is now."""

    @abstractmethod
    def served_scorer(self, model: "LoadedModel", examples: "Source", config: RunConfig) -> "Scorer":
        """Scores, in this process alone, examples that a job with `config` has held out."""

    @abstractmethod
    def file_scorer(self, model: "StoredModel", data: Data) -> AbstractContextManager[tuple[str, "Scorer"]]:
        """For `jagline evaluate`: the name of `data`, and a scorer of the examples in it."""

    @abstractmethod
    def scored_class(self) -> type["Scored"]:
        """What reads the scores that a run has stored."""

    def baselines(
        self, prepared: "Prepared", readers: Mapping[str, "WindowReader"], world: "World"
    ) -> dict[str, dict[str, Any]]:
        """By split and name, the metrics of simple models on the same examples."""
        return {}

    @abstractmethod
    def verdicts(
        self, config: RunConfig, split: str, result: "Evaluation", baselines: Mapping[str, Any]
    ) -> Iterable[str]:
        """The warnings that follow from the figures of a split."""

    # Storing and loading

    @abstractmethod
    def model_class(self) -> type["LoadedModel"]: ...

    @abstractmethod
    def export(self, run: "StoredRun", writer: BundleWriter, options: ExportOptions) -> dict[str, Any]:
        """Writes the bundle's files, and returns the result of checking them against the run."""
