"""A model on its ranks: it trains on batches or scores them, and gives and takes its state."""

import gc
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from jagline.batches.features.encoder import Encoder
from jagline.batches.keys.hashing import salted_number
from jagline.batches.loading.training_batch import BatchMaker, TrainingBatch
from jagline.embeddings.checkpoint.state import StoredTables
from jagline.embeddings.planner.cluster import Cluster
from jagline.embeddings.planner.plan import plan_tables
from jagline.embeddings.sharded import ShardedTables
from jagline.trainer.network.averaging import WeightAverage
from jagline.trainer.network.network import Network, Scorer
from jagline.trainer.network.optimizer import DenseOptimizer
from jagline.trainer.network.pipeline import Pipeline
from jagline.trainer.network.step_guard import StepGuard, Votes
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.machine import free_memory
from jagline.trainer.runtime.timing import Timers

# Steps by which the host may lead a GPU. More would only hold more batches on the device.
_GPU_RUN_AHEAD = 2
_NO_VOTES = Votes()


class Engine:
    """The sharded model, with its optimizers and its pipeline. Every rank calls every method, in the same order."""

    _is_first = True  # whether this process has built no Engine yet

    def __init__(
        self, encoder: Encoder, world: World, maker: BatchMaker | None = None, scorer: type[Scorer] = Scorer
    ) -> None:
        """`maker` builds the batches, and `scorer` runs the head and the loss. The defaults serve labelled rows."""
        if not Engine._is_first:
            gc.collect()  # An earlier job's tables and cached rows are in reference cycles, which only this frees.
        Engine._is_first = False
        self.encoder = encoder
        self.world = world
        self.config = encoder.config
        config = self.config
        device = world.device
        train = encoder.config.train
        self.timers = Timers()
        self.maker = maker or BatchMaker(encoder.layout, device)
        usual_run_ahead = _GPU_RUN_AHEAD if device.type == "cuda" else 0
        self.run_ahead = usual_run_ahead if train.run_ahead is None else train.run_ahead
        self.guard = StepGuard(world.size, device, self.run_ahead)
        if device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = train.precision == "tf32"
            # cuDNN builds a plan for each new shape, and jagged groups have new ones in almost every step.
            torch.backends.cuda.enable_cudnn_sdp(False)
        torch.default_generator.manual_seed(train.seed)
        network = Network(encoder, scorer, world.size, device, self.timers, self.guard)
        self.dense = network.scorer.dense
        plan = plan_tables(network.tables, self._cluster())
        self.tables = ShardedTables(
            network, network.tables, plan, device, train.seed, config.embedding.all_to_all, barrier=world.barrier
        )
        self._optimizer = DenseOptimizer(self.dense, self.tables, config)
        self._average = WeightAverage(self.dense, train.average_steps or 0)
        self._pipeline = Pipeline(self.tables.model, self._optimizer, device, self.timers)

    def train_step(
        self, batches: Iterator[TrainingBatch], step: int, lr_multiplier: float = 1.0, votes: Votes = _NO_VOTES
    ) -> TrainingBatch | None:
        """Trains the next batch as step `step`, counted from 1, and returns it; or None once `batches` is spent.

        Pass the same iterator until then, as the pipeline reads two batches ahead. The loss is in `guard.results`.
        """
        if not self.tables.model.training:
            self.tables.model.train()
        self.tables.clock.step = step
        self.tables.clock.lr_multiplier = lr_multiplier
        self._optimizer.set_lr_multiplier(lr_multiplier)
        self._seed_dropout(step)
        self.guard.begin(step, votes)
        try:
            # Copies batch n+2 to the device and starts the input_dist of n+1. Then, for batch n:
            #   Network.forward      lookups, output_dist, head and loss; `guard` all-reduces the loss and the votes
            #   backward             updates the sharded tables in their fused kernels, and all-reduces dense gradients
            #   DenseOptimizer.step  updates the head and the data-parallel tables
            batch, _ = self._pipeline.progress(batches)
        except StopIteration:
            return None
        self._average.update(step)
        return batch

    def score(self, batches: Iterable[TrainingBatch]) -> Iterator[tuple[TrainingBatch, Tensor]]:
        """Yields each batch with the head's outputs for its real rows, which are those that are not padding."""
        self.tables.model.eval()
        source = self.timed(iter(batches))
        with self._average.applied():
            while True:
                try:
                    with torch.no_grad():
                        result = self._pipeline.progress(source)
                except StopIteration:
                    return
                yield result

    def timed(self, batches: Iterator[TrainingBatch]) -> Iterator[TrainingBatch]:
        """Yields the batches, and counts the wait for each as time spent on data."""
        while True:
            with self.timers.measure("data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def dense_state(self) -> dict[str, Tensor]:
        """Returns the state of the dense model and its optimizer, which is the same on every rank.

        It raises if a step so far had a loss or a gradient that was not finite.
        """
        self.guard.check()
        tensors = {f"model/{name}": tensor for name, tensor in self.dense.state_dict().items()}
        return tensors | self._average.state_dict() | self._optimizer.state_dict()

    def load(self, stored: StoredTables, dense_optimizer: bool = True, calibration: bool = True) -> None:
        """Loads a checkpoint's tables and dense model. Without `dense_optimizer`, that optimizer starts afresh."""
        tensors = stored.others()
        self.dense.load(tensors, calibration)
        self._average.load_state_dict(tensors if dense_optimizer else {})
        if dense_optimizer:
            self._optimizer.load_state_dict(tensors)
        self.tables.load(stored)

    def _seed_dropout(self, step: int) -> None:
        """Seeds dropout from the seed, the step and the rank, so that a checkpoint needs no random state."""
        seed = salted_number(step * self.world.size + self.world.rank, self.config.train.seed)
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.default_generators[self.world.device.index].manual_seed(seed)

    def _cluster(self) -> Cluster:
        """Describes the ranks to the planner, by the free memory of the rank that has least."""
        world = self.world
        on_device = 0
        if world.device.type == "cuda":
            torch.cuda.empty_cache()  # the driver counts the blocks that torch has cached as used
            on_device = torch.cuda.mem_get_info(world.device)[0]
        on_device = min(on_device, self.config.embedding.gpu_memory or on_device)
        device_bytes, host_bytes = map(min, zip(*world.all_gather([on_device, free_memory()]), strict=True))
        batch_size = -(-self.config.train.batch_size // world.size)
        return Cluster(world.size, world.local_size, world.device.type, device_bytes, host_bytes, batch_size)
