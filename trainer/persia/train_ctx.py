"""The context that trains."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagline.configs.common.errors import UserError
from jagline.trainer.persia import env
from jagline.trainer.persia.base_ctx import PreprocessMode
from jagline.trainer.persia.distributed import DistributedBaseOption, get_default_distributed_option
from jagline.trainer.persia.embedding.optim import Optimizer
from jagline.trainer.persia.embedding_ctx import EmbeddingCtx, Stateful
from jagline.trainer.persia.ranks import Collective
from jagline.trainer.persia.replica import Replica

if TYPE_CHECKING:
    from jagline.trainer.persia.tables import Rules

log = logging.getLogger("jagline")


class TrainCtx(EmbeddingCtx):
    """The context that trains the tables and a dense model.

    Every rank must create and enter it. They may then train on different numbers of batches.

    Args:
        embedding_optimizer: An `SGD`, `Adagrad` or `Adam` from `persia.embedding.optim`.
        dense_optimizer: The PyTorch optimizer of the model.
        grad_scalar_update_factor: The loss scale is divided by this after a step that is not finite.
        backward_buffer_size: Ignored.
        backward_workers_size: Ignored.
        grad_update_buffer_size: Ignored.
        lookup_emb_directly: Ignored.
        mixed_precision: Whether to scale the loss. It has no effect on a CPU.
        distributed_option: How several ranks keep their dense models in step. The default is DDP.
        *args: Passed to `EmbeddingCtx`, after the mode.
        **kwargs: Passed to `EmbeddingCtx`. `model` is required.

    Example:
        ```python
        import numpy as np
        import torch

        from jagline.trainer.persia.ctx import TrainCtx
        from jagline.trainer.persia.embedding.data import IDTypeFeatureWithSingleID, Label, PersiaBatch
        from jagline.trainer.persia.embedding.optim import Adagrad
        from jagline.trainer.persia.helper import ensure_persia_service


        class Model(torch.nn.Linear):
            def forward(self, arrays, embeddings):
                return super().forward(embeddings[0]).squeeze(1)


        model = Model(4, 1)
        users = IDTypeFeatureWithSingleID("user", np.array([7, 9], np.uint64))
        batch = PersiaBatch([users], labels=[Label(np.array([1, 0], np.float32))])
        with ensure_persia_service(embedding_config={"slots_config": {"user": {"dim": 4}}}):
            with TrainCtx(Adagrad(), torch.optim.SGD(model.parameters(), 0.1), model=model) as ctx:
                logits, labels = ctx.forward(ctx.get_embedding_from_data(batch))
                ctx.backward(torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[0]))
                assert ctx.get_embedding_size() == [2]
        ```
    """

    def __init__(
        self,
        embedding_optimizer: Optimizer,
        dense_optimizer: torch.optim.Optimizer,
        grad_scalar_update_factor: float = 4,
        backward_buffer_size: int = 10,
        backward_workers_size: int = 8,
        grad_update_buffer_size: int = 60,
        lookup_emb_directly: bool = True,
        mixed_precision: bool = True,
        distributed_option: DistributedBaseOption | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(PreprocessMode.TRAIN, *args, **kwargs)
        if not isinstance(embedding_optimizer, Optimizer):
            raise UserError("embedding_optimizer must be an SGD, Adagrad or Adam from persia.embedding.optim.")
        if not grad_scalar_update_factor > 0:
            raise UserError(f"grad_scalar_update_factor is {grad_scalar_update_factor}. Give a number above 0.")
        model = self._model()
        self.embedding_optimizer = embedding_optimizer
        self.dense_optimizer = dense_optimizer
        self.grad_scalar_update_factor = grad_scalar_update_factor
        self.mixed_precision = mixed_precision and any(parameter.is_cuda for parameter in model.parameters())
        self.grad_scaler = torch.amp.GradScaler("cuda", enabled=self.mixed_precision)
        self.skipped_steps = 0
        self.steps_asked = 0  # training lookups and backward passes that this rank's script has called for
        self._dense_loads = 0
        self.rank_id = dist.get_rank() if dist.is_initialized() else env.get_rank()
        self.world_size = dist.get_world_size() if dist.is_initialized() else env.get_world_size()
        if self.world_size > 1:
            option = distributed_option or get_default_distributed_option(self.device_id)
            self.model, self.dense_optimizer = option.convert2distributed_model(
                model,
                self.world_size,
                self.rank_id,
                self.device_id,
                master_addr=option.master_addr,
                optimizer=dense_optimizer,
            )
        self.configure_embedding_parameter_servers(self.embedding_config)

    def backward(self, loss: Tensor, embedding_gradient_check_frequency: int = 20) -> Tensor:
        """Updates the tables and the dense model for the latest batch.

        If a loss or a gradient on any rank is not finite, all ranks skip the step, and count it in `skipped_steps`.

        Args:
            loss: The loss of the batch from the last `forward` or `prepare_features`.
            embedding_gradient_check_frequency: Ignored, since every step is checked.

        Returns:
            The loss, unscaled.
        """
        ranks = self.session.ranks
        batch = self.current_batch
        if batch is None:
            raise UserError("backward came before any batch. Call forward or prepare_features first.")
        with ranks.turn:
            collectives = self._await(Collective.BACKWARD)
            with ranks.tables:
                pending = batch.lookup is not None and batch.lookup is self.session.tables.pending
                self._step(loss, batch.rows if pending else {}, collectives)
        return loss

    def end_pass(self) -> None:
        """Joins in the other ranks' steps until they too have run out of batches.

        A `DataLoader` calls it at its end. After a `break` or a loop of your own, call it before any collective of
        yours.
        """
        with self.session.ranks.turn:
            self._await(Collective.END_PASS)
            self._average_parameters()

    def wait_servers_ready(self) -> None:
        """Returns at once: there are no servers."""

    def dump_checkpoint(  # type: ignore[override]
        self,
        dst_dir: str | Path,
        dense_model_filename: str = "dense.pt",
        jit_dense_model_filename: str = "jit_dense.pt",
        opt_filename: str = "opt.pt",
        blocking: bool = True,
        with_jit_model: bool = False,
    ) -> None:
        """Works like `EmbeddingCtx.dump_checkpoint`, and also saves the dense optimizer's state as `opt_filename`."""
        dense: dict[str, Stateful] = {dense_model_filename: self._model(), opt_filename: self.dense_optimizer}
        self._dump(dst_dir, dense, jit_dense_model_filename if with_jit_model else None)

    def load_checkpoint(  # type: ignore[override]
        self,
        src_dir: str | Path,
        map_location: str | None = None,
        dense_model_filename: str = "dense.pt",
        opt_filename: str = "opt.pt",
        blocking: bool = True,
    ) -> None:
        """Works like `EmbeddingCtx.load_checkpoint`, and also loads the dense optimizer's state.

        Every rank must call it.
        """
        self._load(src_dir, {dense_model_filename: self._model(), opt_filename: self.dense_optimizer}, map_location)
        self._dense_loads += 1

    def _exit(self, error: BaseException | None) -> None:
        ranks = self.session.ranks
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            ranks.give_up()
        elif not ranks.failed and dist.is_initialized():
            with ranks.turn:
                self._await(Collective.MEET)
                self._average_parameters()

    def _enter(self) -> None:
        self.session.ranks.failed = False
        super()._enter()

    def _rules(self) -> "Rules":
        optimizer = self.embedding_optimizer
        return replace(super()._rules(), optimizer=optimizer.spec(), weight_decay=optimizer.weight_decay)

    def _vote(self, collective: Collective) -> list[Collective]:
        if collective in (Collective.LOOK_UP, Collective.BACKWARD):
            self.steps_asked += 1
        collectives, loads = self.session.ranks.vote(collective, self._dense_loads)
        if min(collectives) == Collective.BACKWARD and len(set(loads)) > 1:
            self.session.ranks.failed = True
            raise UserError("Only some ranks called load_checkpoint, so their models differ. Call it on every rank.")
        return collectives

    def _accompany(self, collectives: Sequence[Collective]) -> None:
        if min(collectives) == Collective.BACKWARD:
            with torch.inference_mode(False), torch.enable_grad():
                self._step(None, {}, collectives)
        else:
            self._average_parameters()

    def _average_parameters(self) -> None:
        if isinstance(self.model, Replica):
            self.model.average_parameters()

    def _step(self, loss: Tensor | None, rows: dict[str, Tensor], collectives: Sequence[Collective]) -> None:
        """Runs backward and both optimizers.

        A rank with no batch passes None, and steps so that its state matches the others'.
        """
        scaler = self.grad_scaler
        optimizer = self.dense_optimizer
        tables = self.session.tables
        active = [rank for rank, collective in enumerate(collectives) if collective == Collective.BACKWARD]
        if isinstance(self.model, Replica):
            loss = self.model.synchronized(loss)
        elif loss is None or len(active) < len(collectives):
            raise UserError("A custom distributed_option needs the same number of batches on every rank.")
        scaler.scale(loss).backward()
        scale = scaler.get_scale()
        scaler.unscale_(optimizer)
        gradients = {table: leaf.grad.div_(scale) for table, leaf in rows.items() if leaf.grad is not None}
        dense = [tensor.grad for group in optimizer.param_groups for tensor in group["params"]]
        if self.session.ranks.everywhere(_finite([loss.detach(), *gradients.values(), *dense])):
            tables.update(gradients)
            scaler.step(optimizer)
            scaler.update()
            if isinstance(self.model, Replica):
                self.model.stepped(active)
        else:
            tables.pending = None
            scaler.update(scale / self.grad_scalar_update_factor)
            self.skipped_steps += 1
            # This warns at 1, 2, 4, 8 skipped steps and so on.
            if self.skipped_steps.bit_count() == 1 and self.rank_id == 0:
                log.warning(
                    "Skipped a step with a loss or gradient that is not finite (%d so far).", self.skipped_steps
                )
        optimizer.zero_grad()


def _finite(tensors: Sequence[Tensor | None]) -> bool:
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor is not None]
    return bool(torch.stack([total.to(sums[0].device) for total in sums]).isfinite().all())
