"""A model on its ranks: it trains on batches or scores them, and gives and takes its state."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.training_batch import BatchMaker
from jagline.configs.common.errors import UserError
from jagline.configs.common.hashing import salted
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.embeddings.planner.cluster import Cluster
from jagline.embeddings.planner.plan import plan_tables
from jagline.embeddings.sharded import ShardedTables
from jagline.trainer.network.network import Network
from jagline.trainer.network.pipeline import Pipeline
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.machine import free_memory
from jagline.trainer.runtime.timing import Timers

_OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


class Engine:
    """Every rank calls every method, in the same order."""

    def __init__(self, encoder: Encoder, world: World) -> None:
        self.encoder, self.world, self.config = encoder, world, encoder.config
        config, device, train = self.config, world.device, encoder.config.train
        self.timers = Timers()
        self.maker = BatchMaker(encoder.layout, device)
        torch.default_generator.manual_seed(train.seed)
        network = Network(config, encoder.layout, world.size, device, self.timers)
        self.dense = network.scorer.dense
        plan = plan_tables(network.tables, self._cluster())
        self.tables = ShardedTables(network, network.tables, plan, device, train.seed, config.embedding.all_to_all)
        self._parameters = {
            name: parameter for name, parameter in self.dense.named_parameters() if parameter.requires_grad
        }
        if not self._parameters:
            raise UserError(f"model.name: {config.model.name} has no parameter to train.")
        fused = {"fused": True} if train.optimizer.name in ("adam", "adamw") else {}
        self._optimizer = _OPTIMIZERS[train.optimizer.name](
            self._parameters.values(), lr=train.optimizer.lr, weight_decay=train.optimizer.weight_decay, **fused
        )
        self._pipeline = Pipeline(self.tables.model, self, device, self.timers, self._agree)
        self.loss = float("nan")  # of the last step, over all ranks
        self.votes: list[bool] = []
        self._vote: Callable[[], list[bool]] = list

    def _cluster(self) -> Cluster:
        world = self.world
        on_device = torch.cuda.mem_get_info(world.device)[0] if world.device.type == "cuda" else 0
        device_bytes, host_bytes = map(min, zip(*world.all_gather([on_device, free_memory()]), strict=True))
        batch_size = -(-(self.config.train.batch_size or 1) // world.size)
        return Cluster(world.size, world.local_size, world.device.type, device_bytes, host_bytes, batch_size)

    def prepare_step(self, step: int, rate: float) -> None:
        """Sets up the next training step: its number, counted from 1, and the factor on all learning rates."""
        self.tables.clock.step, self.tables.clock.lr_multiplier = step, rate
        self._optimizer.param_groups[0]["lr"] = self.config.train.optimizer.lr * rate
        # Dropout is a pure function of seed, step and rank, so these three are all the random state there is to save.
        seed = int(salted(np.array([step * self.world.size + self.world.rank]), self.config.train.seed)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def train(self, batches: Iterable[Any], vote: Callable[[], list[bool]] = list) -> Iterator[Any]:
        """Yields each batch once it is trained. By then `votes` says, per item of `vote()`, whether any rank set it."""
        self._vote = vote
        self.tables.model.train()
        for batch, _ in self._pipeline.run(batches):
            yield batch

    def score(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Tensor]]:
        """Each batch, with the logits of its real rows."""
        self.tables.model.eval()
        results = self._pipeline.run(batches)
        while True:
            with torch.no_grad():
                result = next(results, None)
            if result is None:
                return
            yield result

    def _agree(self, loss: Tensor) -> None:
        """The one wait for the device in a step: the NaN check, which also carries the votes."""
        figures = torch.cat(
            [loss[None], torch.tensor(self._vote(), dtype=loss.dtype).to(loss.device, non_blocking=True)]
        )
        if self.world.size > 1:
            dist.all_reduce(figures)
        total, *votes = figures.tolist()
        self.loss, self.votes = total / self.world.size, [count > 0 for count in votes]
        if not np.isfinite(total):
            raise UserError(
                f"The loss is {total} at step {self.tables.clock.step:,}, so training stopped before the "
                f"step's update. Lower "
                "train.optimizer.lr or embedding.optimizer.lr, set train.clip_norm, or scale the inputs."
            )

    # The pipeline sees this object as its optimizer.
    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def step(self) -> None:
        if self.config.train.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), self.config.train.clip_norm)
        self._optimizer.step()
        self.tables.update_data_parallel()

    def dense_state(self) -> dict[str, Tensor]:
        """The dense model and its optimizer, which are the same on every rank."""
        tensors = {f"model/{name}": tensor for name, tensor in self.dense.state_dict().items()}
        for name, parameter in self._parameters.items():
            tensors |= {
                f"optimizer/{name}/{key}": value
                for key, value in self._optimizer.state.get(parameter, {}).items()
                if value is not None
            }
        return tensors

    def load(self, stored: StoredTables, dense_optimizer: bool = True) -> None:
        tensors = stored.others()
        self.dense.load(tensors)
        if dense_optimizer:
            places = {name: place for place, name in enumerate(self._parameters)}
            state: dict[int, dict[str, Tensor]] = {}
            for name, key in (
                path.removeprefix("optimizer/").rsplit("/", 1) for path in tensors if path.startswith("optimizer/")
            ):
                state.setdefault(places[name], {})[key] = tensors[f"optimizer/{name}/{key}"]
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        self.tables.load(stored)
