"""Opens a stored model, whether a run or a bundle. Heavy imports wait until the caller's input has been checked."""

import tempfile
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from jagline.batches.planning.seen import SeenRows
from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source
from jagline.batches.sources.contract import with_contract
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.loading import Overrides
from jagline.configs.run import RunConfig
from jagline.trainer.bundles.bundle import MANIFEST, Bundle
from jagline.trainer.bundles.follower import Follower, Unchanging, newest_base
from jagline.trainer.evaluation.shift import Shares
from jagline.trainer.runs.files import scratch
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import Data, open_rows
from jagline.trainer.runs.outputs import Input
from jagline.trainer.runs.resume import scoring_config, unscoped
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.runtime.environment import import_torchrec
from jagline.trainer.storage.locations import LocationLike, location
from jagline.trainer.workloads.choice import workload_of
from jagline.trainer.workloads.records import record_of_bundle, record_of_run
from jagline.trainer.workloads.rows.workload import LabelledRows

if TYPE_CHECKING:
    import torch

    from jagline.trainer.bundles.model import LoadedModel
    from jagline.trainer.bundles.row_model import RowModel
    from jagline.trainer.engine import Engine
    from jagline.trainer.evaluation.scorer import Scorer
    from jagline.trainer.runtime.distributed import World

Model = TypeVar("Model", bound="LoadedModel")


def open_model(path: LocationLike, overrides: Overrides = (), allow_custom_head: bool = False) -> "StoredModel":
    """Opens a run's best model, an exported bundle, or the newest model in a folder that training publishes to.

    A bundle imports the user's own classes only with `allow_custom_head`.
    """
    path = location(path)
    if is_bundle(path):
        return StoredBundle(path, overrides, allow_custom_head)
    if not (path / "run.json").is_file():
        reason = f"it has neither run.json nor {MANIFEST}" if path.exists() else "it does not exist"
        raise UserError(f"{path} is not a jagline run, and is not a bundle: {reason}.")
    return StoredRun(path, overrides)


def is_bundle(path: LocationLike) -> bool:
    return (location(path) / MANIFEST).is_file()


def follow(path: LocationLike, allow_custom_head: bool = False, device: str = "cpu") -> "Follower[LoadedModel]":
    """Loads a run, a bundle or a publication for the server. Each new base may be of either workload."""
    from jagline.trainer.bundles.model import Loading
    from jagline.trainer.runtime.single_process import device_named

    loading = Loading(allow_custom_head, device_named(device))
    if not is_bundle(path):
        run = open_model(path)
        return Unchanging(run.path, run.load(run.workload.model_class(), loading.device))
    return Follower(path, lambda bundle: workload_of(bundle.config).model_class()(bundle, loading))


class StoredModel(ABC):
    """A run or a bundle. `trained_config` is its stored config; `config` is that for this machine, with overrides."""

    def __init__(self, path: LocationLike, trained_config: RunConfig, overrides: Overrides) -> None:
        configure_logging()
        self.path = location(path)
        self.trained_config = unscoped(trained_config)
        self.config = scoring_config(self.trained_config, overrides)
        self.workload = workload_of(trained_config)

    @property
    @abstractmethod
    def inputs(self) -> list[Input]:
        """The files that the model has read, which no output may replace."""

    @property
    @abstractmethod
    def shares(self) -> Shares | None:
        """The shares of unseen and missing values that it met in validation. A bundle knows them once it has scored."""

    @abstractmethod
    def seen_rows(self) -> SeenRows | None:
        """Returns the record of the rows that it has trained on, if one was stored."""

    @abstractmethod
    def load(self, kind: type[Model], device: "torch.device") -> Model:
        """Loads the whole model into this process, without torchrec."""

    @abstractmethod
    def row_scorer(self, source: Source, labelled: bool) -> "Scorer":
        """Returns a scorer of the rows that `open_rows` gave."""

    @abstractmethod
    def _open_rows(self, data: Data, labelled: bool) -> Source: ...

    def open_rows(self, data: Data, labelled: bool) -> Source:
        """Opens rows under the model's input contract, and checks that they have its columns."""
        self.workload.require(LabelledRows, self.path)
        return self._open_rows(data, labelled)

    @cached_property
    def row_model(self) -> "RowModel":
        """The whole model in this process, on the CPU, if it scores rows."""
        import torch

        from jagline.trainer.bundles.row_model import RowModel

        return self.load(RowModel, torch.device("cpu"))

    def world(self) -> "World":
        """Joins the ranks that torchrun has started, or else returns this process alone."""
        from jagline.trainer.runtime.single_process import join_if_launched

        return join_if_launched(self.config.train)


class StoredRun(StoredModel):
    """A run. It scores rows through the Engine, at any world size, since its tables need not fit one machine."""

    def __init__(self, path: LocationLike, overrides: Overrides = (), final: bool = True) -> None:
        """Without `final`, the model is that from before the run's final pass."""
        self._folder = RunFolder(path)
        self._final = final and self._folder.final_pass.exists
        self._latest = self._folder.latest(tensors=False)
        super().__init__(path, self._latest.config, overrides)
        self._folder.check_head_is_outside(self.config)
        # The final pass has larger vocabularies. All other checkpoints share theirs, so the best need not be read yet.
        self._statistics = (self.checkpoint if self._final else self._latest).statistics
        self.encoder = self.workload.encoder(self.config, self._statistics)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The best checkpoint, which is held against pruning from now on."""
        return self._folder.best() if self._final else self._folder.chosen()

    @property
    def inputs(self) -> list[Input]:
        return [self._latest, *(join.path for join in self.config.data.joins)]

    @property
    def shares(self) -> Shares | None:
        return (self._latest.progress.best or {}).get("shares")

    def seen_rows(self) -> SeenRows | None:
        return record_of_run(self.checkpoint)

    def load(self, kind: type[Model], device: "torch.device") -> Model:
        from jagline.trainer.bundles.model import Loading
        from jagline.trainer.bundles.writing import write_bundle

        # The caller may have named other side tables, as it must if they have moved.
        data = self.trained_config.data.replace(joins=self.config.data.joins)
        encoder = self.workload.encoder(self.trained_config.replace(data=data), self._statistics)
        with scratch(Path(tempfile.gettempdir(), "model"), folder=True) as folder:
            bundle = write_bundle(self.checkpoint, encoder, folder / "bundle")
            return kind(bundle, Loading(allow_custom_head=True, device=device, exact=True))

    def engine(self, as_a_bundle: bool = False) -> "Engine":
        """Loads the model on all ranks. With `as_a_bundle` it computes in fp32, whatever it was trained in."""
        import_torchrec()
        from jagline.embeddings.checkpoint.state import StoredTables
        from jagline.trainer.runtime.distributed import join

        encoder = self.encoder
        if as_a_bundle:
            config = self.config.replace(train=self.config.train.replace(precision="fp32"))
            encoder = self.workload.encoder(config, encoder.statistics)
        world = join(self.config.train)
        # Rank 0 chooses the checkpoint, and holds it while the others read it.
        checkpoint = self._folder.checkpoint_named(world.broadcast(lambda: self._folder.name_of(self.checkpoint)))
        engine = self.workload.engine(encoder, world)
        engine.load(StoredTables(checkpoint.rank_folders), dense_optimizer=False)
        return engine

    def row_scorer(self, source: Source, labelled: bool) -> "Scorer":
        from jagline.trainer.evaluation.reading import scoring_reader

        engine = self._engine
        reader = scoring_reader(Selection.everything(source), self.encoder, engine.world, labelled)
        return self.workload.engine_scorer(engine, reader)

    @cached_property
    def _engine(self) -> "Engine":
        return self.engine()

    def _open_rows(self, data: Data, labelled: bool) -> Source:
        source = open_rows(data, self.encoder.config, every_row=not labelled)
        for column in self.encoder.columns(labelled):
            source.require(column)
        return source


class StoredBundle(StoredModel):
    """A bundle, which scores rows in one process."""

    def __init__(self, path: LocationLike, overrides: Overrides, allow_custom_head: bool) -> None:
        super().__init__(path, newest_base(path).config, overrides)
        self._has_overrides = bool(overrides) and unscoped(self.config) != scoring_config(self.trained_config, ())
        self._shares: Shares | None = None
        self._allow_custom_head = allow_custom_head

    @property
    def inputs(self) -> list[Input]:
        return []

    @property
    def shares(self) -> Shares | None:
        return self._shares

    def seen_rows(self) -> SeenRows | None:
        return record_of_bundle(newest_base(self.path))

    def load(self, kind: type[Model], device: "torch.device") -> Model:
        from jagline.trainer.bundles.model import Loading

        def load(bundle: Bundle) -> Model:
            workload_of(bundle.config).require(type(self.workload), bundle.path)
            return kind(bundle, Loading(self._allow_custom_head, device))

        model = Follower(self.path, load).model
        self._shares = model.shares
        return model

    def row_scorer(self, source: Source, labelled: bool) -> "Scorer":
        from jagline.trainer.evaluation.bundle_scoring import BundleScorer

        return BundleScorer(self.row_model, source, labelled)

    def _open_rows(self, data: Data, labelled: bool) -> Source:
        if self._has_overrides:
            raise UserError(f"{self.path} is a bundle, which has no config keys to set but data.where.")
        model = self.row_model
        texts = [column.name for column in model.columns if column.text]
        source = open_source(data, model.config.data.text, texts, model.contract, every_row=not labelled)
        source = with_contract(source, model.contract)
        if labelled and not source.rows:
            raise UserError(f"{source.name} has no rows.")
        for column in model.columns:
            source.require(column.name)
        return source
