"""The contexts that look up embeddings, and their checkpoints."""

import io
import logging
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from jagline.configs.common.errors import UserError
from jagline.trainer.persia import env, session, utils
from jagline.trainer.persia.base_ctx import BaseCtx, PreprocessMode, trainer_ctx
from jagline.trainer.persia.contents import Contents
from jagline.trainer.persia.embedding import EmbeddingConfig
from jagline.trainer.persia.embedding.data import PersiaBatch, contents_of
from jagline.trainer.persia.ranks import Collective
from jagline.trainer.persia.training_batch import Features, PersiaTrainingBatch, device_of
from jagline.trainer.runs.files import write_file
from jagline.trainer.runtime.environment import import_torchrec

if TYPE_CHECKING:
    from jagline.trainer.persia.tables import Rules

log = logging.getLogger("jagline")

Stateful = nn.Module | torch.optim.Optimizer


class EmbeddingCtx(BaseCtx):
    """A context that looks up embeddings and runs a model on them.

    Outside training, any rank may call any method at any time, without the others. Methods that take `blocking` ignore
    it, and always block.

    Args:
        preprocess_mode: Whether to train, evaluate or infer.
        model: The dense model. It is called with a list of the non-ID features and a list of the embeddings.
        embedding_config: How training treats rows.
        *args: Passed to `BaseCtx`.
        **kwargs: Passed to `BaseCtx`, such as `device_id`.
    """

    def __init__(
        self,
        preprocess_mode: PreprocessMode,
        model: nn.Module | None = None,
        embedding_config: EmbeddingConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.preprocess_mode = PreprocessMode(preprocess_mode)
        self.model = model
        self.embedding_config = embedding_config or EmbeddingConfig()
        self.current_batch: PersiaTrainingBatch | None = None
        self._session: session.Session | None = None

    @property
    def session(self) -> "session.Session":
        self._session = self._session or session.current()
        return self._session

    def forward(self, batch: PersiaTrainingBatch) -> tuple[Any, list[Tensor] | None]:
        """Runs the model on a batch, and returns its output and the labels."""
        model = self._model()
        arrays, embeddings, labels = self.prepare_features(batch)
        return model(arrays, embeddings), labels

    def prepare_features(self, persia_training_batch: PersiaTrainingBatch) -> Features:
        """Returns a batch's non-ID features, its embeddings and its labels, each as a list of tensors."""
        batch = persia_training_batch
        if not isinstance(batch, PersiaTrainingBatch):
            raise TypeError(
                f"Expected a PersiaTrainingBatch, not a {type(batch).__name__}. Take it from a DataLoader or from "
                "get_embedding_from_data."
            )
        self._look_up(batch)
        self.current_batch = batch
        return batch.features(self.preprocess_mode, self._device(batch))

    def get_embedding_from_data(self, persia_batch: PersiaBatch, device_id: int | None = None) -> PersiaTrainingBatch:
        """Looks up a batch's embeddings, and returns a batch for `forward`. `device_id` is the GPU for its tensors."""
        batch = PersiaTrainingBatch(contents_of(persia_batch), self.session, device_id)
        self._look_up(batch)
        batch.lookup = batch.lookup or self.session.read(batch.pooling.keys)
        return batch

    def get_embedding_from_bytes(self, data: bytes, device_id: int | None = None) -> PersiaTrainingBatch:
        """Works like `get_embedding_from_data`, for the result of `PersiaBatch.to_bytes`."""
        contents: Any = Contents.from_bytes(data)
        return self.get_embedding_from_data(contents, device_id)

    def configure_embedding_parameter_servers(self, embedding_config: EmbeddingConfig) -> None:
        """Sets how training treats rows from now on. All ranks must call it; outside training it has no effect."""
        self.embedding_config = embedding_config
        if self.preprocess_mode != PreprocessMode.TRAIN:
            return
        self._session = self._session or session.current(self._rules())
        ranks = self.session.ranks
        tables = self.session.tables
        rules = self._rules()
        if rules != tables.rules:
            with ranks.turn:
                self._await(Collective.MEET)
                with ranks.tables:
                    tables.configure(rules)
                    ranks.everywhere(True)

    def get_embedding_size(self) -> list[int]:
        """Returns the number of rows that each rank holds."""
        return self.session.sizes()

    def clear_embeddings(self) -> None:
        """Removes all rows from the tables, on every rank."""
        self.session.clear()

    def embedding_chunks(
        self, slot: str, rows: int = 65536, drain: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yields this rank's uint64 IDs and their vectors, least recently used first.

        Args:
            slot: The slot whose table to read.
            rows: The most rows in one chunk.
            drain: Whether to remove the rows that are yielded.
        """
        store = self.session.tables.sharded.stores[self.session.slots.table(slot)]
        with self.session.ranks.tables:
            chunks = store.drain(rows) if drain else store.chunks(rows)
        while True:
            with self.session.ranks.tables:
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk["ids"].numpy().view(np.uint64), chunk["weight"][:, : store.spec.dim]

    def dump_checkpoint(
        self,
        dst_dir: str | Path,
        dense_filename: str = "dense.pt",
        jit_dense_filename: str = "jit_dense.pt",
        blocking: bool = True,
        with_jit_model: bool = False,
    ) -> None:
        """Saves the tables and the dense model.

        Args:
            dst_dir: A local folder that all ranks share.
            dense_filename: The file for the model's state dict.
            jit_dense_filename: The file for the TorchScript model.
            blocking: Ignored.
            with_jit_model: Whether to save the model as TorchScript too.
        """
        self._dump(dst_dir, {dense_filename: self._model()}, jit_dense_filename if with_jit_model else None)

    def load_checkpoint(
        self,
        src_dir: str | Path,
        map_location: str | None = None,
        dense_filename: str = "dense.pt",
        blocking: bool = True,
    ) -> None:
        """Loads the tables and the dense model, which any number of ranks may have saved.

        Args:
            src_dir: The folder that `dump_checkpoint` wrote.
            map_location: Passed to `torch.load`.
            dense_filename: The file of the model's state dict. If it is absent, the model is kept, with a warning.
            blocking: Ignored.

        Raises:
            UserError: If the checkpoint is damaged, or does not fit the slots or the model.
        """
        self._load(src_dir, {dense_filename: self._model()}, map_location)

    def dump_embedding(self, dst_dir: str | Path, blocking: bool = True) -> None:
        """Saves only the tables, in a local folder that all ranks share."""
        self.session.dump(dst_dir)

    def load_embedding(self, src_dir: str | Path, blocking: bool = True) -> None:
        """Replaces all rows by those in a folder that `dump_embedding` or `dump_checkpoint` wrote."""
        self.session.load(src_dir)

    def wait_for_dump_embedding(self) -> None:
        """Returns at once: every dump blocks."""

    def wait_for_load_embedding(self) -> None:
        """Returns at once: every load blocks."""

    def dump_torch_state_dict(
        self, torch_instance: Stateful, dst_dir: str | Path, file_name: str, is_jit: bool = False
    ) -> None:
        """Saves a module's or an optimizer's state dict as `dst_dir/file_name`. `is_jit` saves TorchScript instead."""
        write_file(session.local_path(dst_dir) / file_name, _serialize(torch_instance, is_jit))

    def load_torch_state_dict(
        self, torch_instance: Stateful, src_dir: str | Path, map_location: str | None = None
    ) -> None:
        """Loads a module's or an optimizer's state dict. Despite its name, `src_dir` is the file."""
        _restore(torch_instance, _read_state(session.local_path(src_dir), map_location), src_dir)

    def _enter(self) -> None:
        if env.get_world_size() > 1 and self.preprocess_mode != PreprocessMode.TRAIN:
            # All ranks must create the session together. They are all here now, but later only one may use it.
            self._session = self.session
        self.configure_embedding_parameter_servers(self.embedding_config)

    def _model(self) -> nn.Module:
        if self.model is None:
            raise UserError(f"This {type(self).__name__} has no model. Create it with model=.")
        return self.model

    def _device(self, batch: PersiaTrainingBatch) -> torch.device:
        """Returns the batch's device, else this context's, else the model's.

        Scripts often give `eval_ctx` only a model.
        """
        for device_id in (batch.device_id, self.device_id):
            if device_id is not None:
                return device_of(device_id)
        tensors = chain(self.model.parameters(), self.model.buffers()) if isinstance(self.model, nn.Module) else ()
        outer = trainer_ctx()
        return next((tensor.device for tensor in tensors), device_of(outer.device_id if outer else None))

    def _rules(self) -> "Rules":
        import_torchrec()
        from jagline.trainer.persia.tables import Rules

        config = self.embedding_config
        low, high = config.emb_initialization
        return replace(
            self._session.tables.rules if self._session else Rules(),
            init_range=(low, high),
            admit_probability=config.admit_probability,
            weight_bound=config.weight_bound if config.weight_bound > 0 else None,
            seed=utils.table_seed,
        )

    def _look_up(self, batch: PersiaTrainingBatch) -> None:
        """Makes the joint training lookup for a batch that trains.

        Any other batch reads the tables later, when it needs them.
        """
        if self.preprocess_mode == PreprocessMode.TRAIN and batch.contents.requires_grad and torch.is_grad_enabled():
            ranks = self.session.ranks
            tables = self.session.tables
            if batch.lookup is None or batch.lookup is not tables.pending:
                with ranks.turn:
                    self._await(Collective.LOOK_UP)
                    with ranks.tables:
                        batch.lookup = tables.look_up(batch.pooling.keys, training=True)
        elif self.preprocess_mode == PreprocessMode.INFERENCE:
            self.session.warn_if_untrained()

    def _await(self, collective: Collective) -> list[Collective]:
        """Joins in the other ranks' steps until a vote chooses `collective`, and returns what each rank voted for."""
        ranks = self.session.ranks
        while True:
            collectives = self._vote(collective)
            chosen = min(collectives)
            if chosen == collective:
                return collectives
            with ranks.tables:
                if chosen == Collective.LOOK_UP:
                    self.session.tables.look_up({}, training=True)
                else:
                    self._accompany(collectives)

    def _vote(self, collective: Collective) -> list[Collective]:
        return self.session.ranks.vote(collective).collectives

    def _accompany(self, collectives: Sequence[Collective]) -> None:
        raise UserError("Another rank is training, but this one is not in a TrainCtx. Enter it on every rank.")

    def _dump(self, folder: str | Path, dense: dict[str, Stateful], jit_name: str | None) -> None:
        # The model is serialised first, so that a failure there cannot harm an older checkpoint.
        files = {name: _serialize(instance, scripted=False) for name, instance in dense.items()}
        if jit_name:
            files[jit_name] = _serialize(self._model(), scripted=True)
        self.dump_embedding(folder)
        for name, content in files.items():
            write_file(Path(folder) / name, content)

    def _load(self, folder: str | Path, dense: dict[str, Stateful], map_location: str | None) -> None:
        folder = session.local_path(folder)
        states = {name: _read_state(folder / name, map_location) for name in dense if (folder / name).exists()}
        self.load_embedding(folder)
        for name, instance in dense.items():
            if name in states:
                _restore(instance, states[name], folder / name)
            else:
                log.warning(
                    "%s has no %s, so the %s stays as it is.", folder, name, type(_unwrapped(instance)).__name__
                )


class InferCtx(EmbeddingCtx):
    """A context for inference, which reads this process's tables.

    These are the tables that it has trained or loaded, or else those of the global config's `embedding_checkpoint`.

    Args:
        embedding_worker_address_list: Ignored, since there are no servers.
        *args: Passed to `EmbeddingCtx`, after the mode.
        **kwargs: Passed to `EmbeddingCtx`, such as `model`.
    """

    def __init__(self, embedding_worker_address_list: Sequence[str] | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(PreprocessMode.INFERENCE, *args, **kwargs)

    def wait_for_serving(self) -> None:
        """Sets up the tables now, instead of at the first lookup."""
        self._session = self.session


def eval_ctx(*args: Any, **kwargs: Any) -> EmbeddingCtx:
    """Returns an `EmbeddingCtx` that only reads the tables. It takes that class's arguments after the mode."""
    return EmbeddingCtx(PreprocessMode.EVAL, *args, **kwargs)


def _unwrapped(instance: Any) -> Any:
    return instance.module if isinstance(instance, DistributedDataParallel) else instance


def _serialize(instance: Stateful, scripted: bool) -> bytes:
    buffer = io.BytesIO()
    if scripted:
        torch.jit.save(torch.jit.script(_unwrapped(instance)), buffer)
    else:
        torch.save(_unwrapped(instance).state_dict(), buffer)
    return buffer.getvalue()


def _read_state(path: Path, map_location: str | None) -> Any:
    try:
        return torch.load(path, map_location or "cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a file that dump_checkpoint wrote.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        raise UserError(f"{path} is damaged, or holds more than tensors. Give a saved state_dict.") from None


def _restore(instance: Stateful, state: Any, origin: str | Path) -> None:
    target = _unwrapped(instance)
    try:
        if isinstance(target, nn.Module) and {f"module.{name}" for name in target.state_dict()} == set(state):
            # The state was saved from a model wrapped in DDP.
            state = {name.removeprefix("module."): value for name, value in state.items()}
        target.load_state_dict(state)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        problem = " ".join(str(error).split()[:60])
        raise UserError(f"{origin} does not fit the {type(target).__name__} as it is now: {problem}") from None
