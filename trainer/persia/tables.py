"""The slots' dynamic tables, sharded over the ranks' host memory. All ranks call every method together."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from jagline.batches.keys.hashing import mix
from jagline.configs.layout import Collection
from jagline.configs.tables import OptimizerSpec, TableSpec
from jagline.embeddings.planner.cluster import Cluster
from jagline.embeddings.planner.plan import plan_tables
from jagline.embeddings.sharded import ShardedTables
from jagline.embeddings.tables import Tables, collect
from jagline.trainer.persia.slots import Slot, Slots
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.machine import free_memory

Keys = Mapping[str, np.ndarray]  # the distinct uint64 IDs for each table
_FROZEN = OptimizerSpec("sgd", lr=0.0)
_NO_KEYS = np.empty(0, np.uint64)

# TorchRec calls a function of torch.fx that warns of its own ambiguity.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Rules:
    """How training treats rows."""

    optimizer: OptimizerSpec = _FROZEN
    weight_decay: float = 0.0
    init_range: tuple[float, float] = (-0.01, 0.01)
    admit_probability: float = 1.0
    weight_bound: float | None = None
    seed: int = 0


@dataclass
class Lookup:
    keys: Keys
    rows: dict[str, Tensor]  # by table, detached from autograd
    outputs: list[Tensor]  # by collection; backward through these updates the tables


class SlotTables:
    def __init__(self, slots: Slots, world: World, rules: Rules) -> None:
        self.slots = slots
        self.world = world
        self.rules = rules
        self.lookups = 0  # This counts training lookups. It is the rows' recency, and the salt of admission.
        self.updates = 0  # Adam's step
        self.pending: Lookup | None = None  # the training lookup that `update` applies to
        self.version = 0  # grows whenever training changes the rows
        self._build()

    def configure(self, rules: Rules) -> None:
        """Rebuilds the tables under new rules.

        It keeps the rows, and whatever of their state the new optimizer can use.
        """
        old = self.sharded.stores
        if rules.optimizer.name != self.rules.optimizer.name:
            self.updates = 0
        self.rules = rules
        self._build()
        for name, store in old.items():
            for chunk in store.chunks():
                self.sharded.stores[name].load(chunk)
            store.clear()
        self.pending = None
        self.version += 1

    def clear(self) -> None:
        self.sharded.reset(self.sharded.specs)
        self.pending = None
        self.updates = 0

    def size(self) -> int:
        return sum(map(len, self.sharded.stores.values()))

    def look_up(self, keys: Keys, training: bool) -> Lookup:
        if training:
            self.lookups += 1
        self.sharded.clock.step = max(self.lookups, 1)
        per_collection = [
            [keys.get(table.name, _NO_KEYS) for table in collection.tables] for collection in self._collections
        ]
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            batch = {
                collection.name: KeyedJaggedTensor(
                    [table.name for table in collection.tables],
                    torch.from_numpy(mix(np.concatenate(parts)).view(np.int64)),
                    lengths=torch.tensor([len(part) for part in parts]),
                    stride=1,
                )
                for collection, parts in zip(self._collections, per_collection, strict=True)
            }
            outputs, _ = collect(self._collections, self.sharded.model(SimpleNamespace(**batch)))
        lookup = Lookup(keys, {}, outputs)
        for collection, parts, output in zip(self._collections, per_collection, outputs, strict=True):
            for table, rows in zip(
                collection.tables, output.detach().split([len(part) for part in parts]), strict=True
            ):
                lookup.rows[table.name] = rows
        if training:
            self.pending = lookup
            self.version += 1
        return lookup

    def update(self, gradients: Mapping[str, Tensor]) -> None:
        """Applies the mean over the ranks of the gradients for the pending lookup's rows. Absent ones are zero."""
        lookup = self.pending
        if lookup is None:
            return
        self.pending = None
        self.version += 1
        self.updates += 1
        self.sharded.clock.step = self.updates
        if self.rules.weight_decay:
            self._decay(lookup.keys)
        for collection, output in zip(self._collections, lookup.outputs, strict=True):
            parts = [
                gradients[table.name].cpu() if table.name in gradients else torch.zeros_like(lookup.rows[table.name])
                for table in collection.tables
            ]
            output.backward(torch.cat(parts))

    def _decay(self, keys: Keys) -> None:
        """Applies weight decay on the rank that owns each row, so that it shrinks once however many ranks used it."""
        for name in self.sharded.specs:
            parts = self.world.gather(torch.from_numpy(keys.get(name, _NO_KEYS).view(np.int64)))
            used = self.world.broadcast_bytes(torch.cat(parts).unique().numpy().tobytes() if parts else b"")
            store = self.sharded.stores[name]
            slots = store.slots(np.frombuffer(used, np.uint64), self.lookups, training=False)
            store.tensors["weight"][slots[slots >= 0]] *= 1 - self.rules.optimizer.lr * self.rules.weight_decay

    def _build(self) -> None:
        by_dim: dict[int, list[TableSpec]] = {}
        for name, slot in self.slots.tables.items():
            by_dim.setdefault(slot.dim, []).append(self._spec(name, slot))
        self._collections = [Collection(f"dynamic_{dim}", "dynamic", tuple(specs)) for dim, specs in by_dim.items()]
        size = self.world.size
        with torch.inference_mode(False), torch.random.fork_rng([]):
            tables = Tables(self._collections, size, "cpu", "vectorized")
            plan = plan_tables(
                tables, Cluster(size, size, "cpu", device_bytes=0, host_bytes=free_memory(), batch_size=1)
            )
            self.sharded = ShardedTables(
                nn.Sequential(tables), tables, plan, torch.device("cpu"), self.rules.seed, group=self.world.control
            )

    def _spec(self, name: str, slot: Slot) -> TableSpec:
        # A hash stack never evicts. Every rank has room for all of its rows, but only those in use take memory.
        stacked = slot.rounds * slot.hash_stack_config.embedding_size * self.world.size
        return TableSpec(
            name,
            stacked or self.slots.capacity,
            slot.dim,
            self.rules.optimizer.for_dim(slot.dim),
            init_range=self.rules.init_range,
            dynamic=True,
            admit_probability=self.rules.admit_probability,
            weight_bound=self.rules.weight_bound,
        )
