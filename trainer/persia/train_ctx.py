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
    """Every rank creates and enters it. They may then train on different numbers of batches."""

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
        self.rank_id, self.world_size = (
            (dist.get_rank(), dist.get_world_size())
            if dist.is_initialized()
            else (env.get_rank(), env.get_world_size())
        )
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
        """Updates the tables and the dense model, unless a loss or a gradient on some rank is not finite."""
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
        """Takes part in the other ranks' steps until they too have run out of batches. DataLoader calls it."""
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
        self.steps_asked += collective in (Collective.LOOK_UP, Collective.BACKWARD)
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
        """`loss` is None on a rank with no batch, which still steps, so that its optimizer's state stays the same."""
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
            if self.skipped_steps.bit_count() == 1 and self.rank_id == 0:  # ever more rarely
                log.warning(
                    "Skipped a step with a loss or gradient that is not finite (%d so far).", self.skipped_steps
                )
        optimizer.zero_grad()


def _finite(tensors: Sequence[Tensor | None]) -> bool:
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor is not None]
    return bool(torch.stack([total.to(sums[0].device) for total in sums]).isfinite().all())
