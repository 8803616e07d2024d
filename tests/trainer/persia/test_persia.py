"""The PERSIA contexts in one process, held to plain PyTorch. test_persia_ranks.py reuses the reference."""

import copy
import json
import os
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from jagline.batches.encode.ids import hashed_rows
from jagline.batches.keys.hashing import unmix
from jagline.configs.common.errors import UserError
from jagline.trainer.persia.ctx import DataCtx, InferCtx, TrainCtx, eval_ctx
from jagline.trainer.persia.data import DataLoader, IterableDataset, IterableDatasetBase, StreamingDataset
from jagline.trainer.persia.embedding import EmbeddingConfig
from jagline.trainer.persia.embedding.data import IDTypeFeature, IDTypeFeatureWithSingleID, Label, PersiaBatch
from jagline.trainer.persia.embedding.optim import SGD, Adagrad, Adam
from jagline.trainer.persia.helper import ensure_persia_service

pytestmark = pytest.mark.timeout(240)

STACK = {"hash_stack_rounds": 2, "embedding_size": 5}
SLOTS = {
    "user": {"dim": 3},
    "tags": {"dim": 4, "sqrt_scaling": True},
    "item": {"dim": 4},
    "history": {"dim": 4, "embedding_summation": False, "sample_fixed_size": 2},
    "words": {"dim": 4, "hash_stack_config": STACK, "sqrt_scaling": True},
    "title": {"dim": 4, "hash_stack_config": STACK, "embedding_summation": False, "sample_fixed_size": 3},
}
CONFIG = {"slots_config": SLOTS, "feature_groups": {"items": ["item", "history"], "text": ["words", "title"]}}
TABLES = {"user": "user", "tags": "tags", "item": "item", "history": "item", "words": "words", "title": "words"}
WIDTH = 3 + 4 + 4 + 2 * 5 + 4 + 3 * 5
EDGES = np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
POOL = np.concatenate([EDGES, unmix(EDGES[1:])])  # the edges of the IDs, and of the keys that they are mixed into
WIDE = EmbeddingConfig((-0.3, 0.3), weight_bound=0.35)
OPTIMIZERS = {
    "sgd": SGD(0.5),
    "decay": SGD(0.5, weight_decay=0.02),
    "adagrad": Adagrad(0.1),
    "rowwise": Adagrad(0.1, vectorwise_shared=True),
    "adam": Adam(0.05, (0.8, 0.9), eps=1e-4),
}


class Linear(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(width, 1)
        self.unused = nn.Linear(1, 1)

    def forward(self, arrays: list[torch.Tensor], embeddings: list[torch.Tensor]):
        return self.layer(torch.cat([tensor.flatten(1) for tensor in embeddings], 1)).squeeze(1)


def samples(seed):
    """A batch as lists, of a size that depends on the seed. Now and then a whole slot is empty."""
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 6)
    ids = {name: [rng.choice(POOL, rng.integers(0, 5) * (rng.random() < 0.8)) for _ in range(size)] for name in SLOTS}
    if seed % 3 == 0:
        ids[list(SLOTS)[seed // 3 % len(SLOTS)]] = [POOL[:0]] * size
    return ids, rng.normal(size=size).astype(np.float32)


def batch_of(seed, requires_grad=True):
    ids, labels = samples(seed)
    features = [IDTypeFeature(name, lists) for name, lists in ids.items()]
    return PersiaBatch(features, labels=[Label(labels)], requires_grad=requires_grad, meta=str(seed).encode())


def single(ids, name="user", requires_grad=True):
    feature = IDTypeFeatureWithSingleID(name, np.array(ids, np.uint64))
    return PersiaBatch([feature], labels=[Label(np.ones(len(ids), np.float32))], requires_grad=requires_grad)


class Listed(IterableDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def train_ctx(optimizer=OPTIMIZERS["adagrad"], model=None, config=WIDE, **options):
    model = model or Linear()
    dense = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    return TrainCtx(optimizer, dense, model=model, embedding_config=config, **options)


def step(ctx, batch, factor=1.0):
    output, (labels,) = ctx.forward(ctx.get_embedding_from_data(batch) if isinstance(batch, PersiaBatch) else batch)
    return ctx.backward((output - labels).square().mean() * factor)


def held_rows(ctx):
    """This rank's rows, by table and key."""
    return {
        (table, key): vector
        for table in set(TABLES.values())
        for ids, vectors in ctx.embedding_chunks(table)
        for key, vector in zip(ids.tolist(), vectors.tolist(), strict=True)
    }


def admit_all(ctx):
    features = [IDTypeFeature(name, list(POOL[:, None])) for name in SLOTS]
    ctx.get_embedding_from_data(PersiaBatch(features, labels=[Label(np.zeros(len(POOL)))]))


class Reference:
    """One parameter per row, one Python loop per ID, and torch's own optimizers where it has them."""

    def __init__(self, rows, name):
        self.rows = {key: torch.tensor(vector, requires_grad=True) for key, vector in rows.items()}
        self.name = name
        self.model = Linear()
        self.squares = dict.fromkeys(rows, 0.01)
        self.dense = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)
        parameters = list(self.rows.values())
        self.optimizer = {
            "sgd": torch.optim.SGD(parameters, 0.5),
            "decay": torch.optim.SGD(parameters, 0.5, weight_decay=0.02),
            "adagrad": torch.optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.01),
            "adam": torch.optim.SparseAdam(parameters, 0.05, (0.8, 0.9), 1e-4),
        }.get(name)
        self.steps = self.clamped = 0

    def vector(self, name, key):
        keys = [key]
        if "hash_stack_config" in SLOTS[name]:
            keys = [hashed_rows(np.array([key]), 5, stack)[0] for stack in range(2)]
        return sum(self.rows[TABLES[name], int(key)] for key in keys)

    def embed(self, name, ids):
        slot = SLOTS[name]
        if size := slot.get("sample_fixed_size"):
            rows = [torch.cat([self.vector(name, key), torch.ones(1)]) for key in ids[:size]]
            return torch.stack(rows + [torch.zeros(slot["dim"] + 1)] * (size - len(rows)))
        total = sum((self.vector(name, key) for key in ids), torch.zeros(slot["dim"]))
        count = len(ids) * (2 if "hash_stack_config" in slot else 1)
        return total / max(count, 1) ** 0.5 if slot.get("sqrt_scaling") else total

    def embeddings(self, seed):
        return [torch.stack([self.embed(name, ids) for ids in lists]) for name, lists in samples(seed)[0].items()]

    def step(self, seeds, ranks=1):
        for seed in seeds:
            output = self.model([], self.embeddings(seed))
            ((output - torch.from_numpy(samples(seed)[1])).square().mean() / ranks).backward()
        touched = {key: row for key, row in self.rows.items() if row.grad is not None}
        with torch.no_grad():
            for key, row in touched.items():
                if self.name == "rowwise":
                    self.squares[key] += row.grad.square().mean()
                    row -= 0.1 * row.grad / self.squares[key].sqrt()
                if self.name == "adam":  # the bias correction counts the table's steps, not the row's
                    row.grad = torch.sparse_coo_tensor([list(range(len(row)))], row.grad, check_invariants=True)
                    state = self.optimizer.state[row]
                    state.update({name: state.get(name, torch.zeros_like(row)) for name in ("exp_avg", "exp_avg_sq")})
                    state["step"] = self.steps
            if self.optimizer:
                self.optimizer.step()
            for row in touched.values():
                self.clamped += int(row.abs().max() > 0.35)
                row.clamp_(-0.35, 0.35).grad = None
        self.steps += 1
        self.dense.step()
        self.dense.zero_grad()

    def check(self, rows, model):
        assert rows.keys() == self.rows.keys()
        for key, vector in rows.items():
            np.testing.assert_allclose(vector, self.rows[key].detach(), atol=2e-5, err_msg=f"{self.name} {key}")
        torch.testing.assert_close(model.state_dict(), self.model.state_dict())


@contextmanager
def service(config=CONFIG, capacity=None, **options):
    settings = {"embedding_parameter_server_config": {"capacity": capacity}} if capacity else None
    with ensure_persia_service(embedding_config=config, global_config=settings, **options) as running:
        yield running


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_the_reference(name):
    with service(), train_ctx(OPTIMIZERS[name]) as ctx:
        admit_all(ctx)
        reference = Reference(held_rows(ctx), name)
        for seed, batch in enumerate(DataLoader(Listed([batch_of(seed) for seed in range(18)]))):
            torch.testing.assert_close(ctx.prepare_features(batch)[1], reference.embeddings(seed))
            step(ctx, batch)
            reference.step([seed])
        reference.check(held_rows(ctx), ctx.model)
        assert reference.clamped


def test_evaluation_neither_inserts_nor_refreshes():
    with service(capacity=3), train_ctx(model=Linear(3)) as ctx:
        for key in (1, 2, 3):
            step(ctx, single([key]))
        with eval_ctx() as reading:
            (vectors,) = reading.prepare_features(reading.get_embedding_from_data(single([1, 9])))[1]
        assert vectors[0].all() and not vectors[1].any() and not vectors.requires_grad
        step(ctx, single([1, 8], requires_grad=False))
        with torch.no_grad():
            ctx.get_embedding_from_data(single([1, 7]))
        step(ctx, single([4]))
        assert [ids.tolist() for ids, _ in ctx.embedding_chunks("user", rows=2)] == [[2, 3], [4]]
        next(ctx.embedding_chunks("user", rows=2, drain=True))
        assert ctx.get_embedding_size() == [1]


def test_an_unseen_id_has_a_new_chance_at_each_lookup():
    with service(), train_ctx(model=Linear(3), config=EmbeddingConfig((0.1, 0.2), 0.25)) as ctx:
        for lookups in (1, 2, 3):
            (vectors,) = ctx.prepare_features(ctx.get_embedding_from_data(single(range(4000))))[1]
            admitted = vectors[vectors.any(1)]
            assert [len(admitted)] == ctx.get_embedding_size() and 0.1 <= admitted.min() < admitted.max() <= 0.2
            assert len(admitted) / 4000 == pytest.approx(1 - 0.75**lookups, abs=0.03)


def test_a_step_that_is_not_finite_changes_nothing():
    with service(), train_ctx(OPTIMIZERS["adam"], mixed_precision=True) as ctx:
        admit_all(ctx)
        reference = Reference(held_rows(ctx), "adam")
        assert step(ctx, batch_of(1), float("nan")).isnan()
        ctx.grad_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        assert step(ctx, batch_of(1), 1e3).isfinite()
        assert (ctx.skipped_steps, ctx.grad_scaler.get_scale()) == (2, 2.0**125)
        ctx.grad_scaler = torch.amp.GradScaler("cpu")
        for seed in (1, 2):
            step(ctx, batch_of(seed))
            reference.step([seed])
        reference.check(held_rows(ctx), ctx.model)


def test_batches_may_be_looked_up_ahead_of_their_turn():
    with service(), train_ctx() as ctx:
        admit_all(ctx)
        reference = Reference(held_rows(ctx), "adagrad")
        for seed, batch in enumerate([ctx.get_embedding_from_data(batch_of(seed)) for seed in range(3)]):
            step(ctx, batch)
            reference.step([seed])
        reference.check(held_rows(ctx), ctx.model)


def test_rows_outlive_a_context():
    with service():
        with train_ctx() as ctx:
            step(ctx, batch_of(1))
            rows = held_rows(ctx)
        with train_ctx(OPTIMIZERS["adam"]) as ctx:
            assert rows and held_rows(ctx) == rows
            ctx.clear_embeddings()
            assert ctx.get_embedding_size() == [0]


def test_a_checkpoint_resumes_exactly_and_serves(tmp_path):
    with service(), train_ctx(OPTIMIZERS["adam"]) as ctx:
        ctx.dump_embedding(tmp_path / "empty")
        for seed in range(4):
            step(ctx, batch_of(seed))
            ctx.dump_checkpoint(tmp_path, with_jit_model=True)
        with eval_ctx(model=ctx.model) as reading:
            scores = reading.forward(reading.get_embedding_from_data(batch_of(9)))[0]
        step(ctx, batch_of(4))
        rows = held_rows(ctx)
        dense = copy.deepcopy(ctx.model.state_dict())
        ctx.load_embedding(tmp_path / "empty")
        assert ctx.get_embedding_size() == [0]
    assert len(list(tmp_path.glob("embedding-*"))) == 1
    with service(), train_ctx(OPTIMIZERS["adam"]) as ctx:
        ctx.load_checkpoint(tmp_path)
        step(ctx, batch_of(4))
        assert held_rows(ctx) == rows
        torch.testing.assert_close(ctx.model.state_dict(), dense, rtol=0, atol=0)
    settings = {"common_config": {"job_type": "Infer", "infer_config": {"embedding_checkpoint": str(tmp_path)}}}
    with ensure_persia_service(embedding_config=CONFIG, global_config=settings), torch.inference_mode():
        ctx = InferCtx(["unused"], model=torch.jit.load(tmp_path / "jit_dense.pt"))
        served, labels = ctx.forward(ctx.get_embedding_from_bytes(batch_of(9).to_bytes()))
        assert labels is None and served.equal(scores)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_checkpoints_are_refused_and_leave_the_tables(tmp_path):
    with service(), train_ctx() as ctx:
        step(ctx, batch_of(1))
        for name in ("dense", "rows", "newer", "good"):
            ctx.dump_checkpoint(tmp_path / name)
        step(ctx, batch_of(2))
        rows = held_rows(ctx)
        (tmp_path / "dense" / "dense.pt").write_bytes(pickle.dumps(Trap(str(tmp_path / "ran")), 2))
        next((tmp_path / "rows").rglob("*.distcp")).write_bytes(b"")
        (tmp_path / "newer" / "embedding.json").write_text(json.dumps({"format": 2}))
        cases = {"dense": "more than tensors", "rows": "damaged", "newer": "Upgrade", "absent": "Cannot read"}
        for name, message in cases.items():
            with pytest.raises(UserError, match=message):
                ctx.load_checkpoint(tmp_path / name)
        with pytest.raises(UserError, match="Cannot write"):
            ctx.dump_checkpoint(tmp_path / "good" / "dense.pt")
        assert held_rows(ctx) == rows and not (tmp_path / "ran").exists()
    other = CONFIG | {"slots_config": SLOTS | {"user": {"dim": 4}}}
    with service(other), pytest.raises(UserError, match="'user'"):
        eval_ctx().load_embedding(tmp_path / "good")


def test_datasets_of_ones_own():
    class ByHand(IterableDatasetBase):
        def __iter__(self):
            return map(batch_of, range(3))

        def consume_dataset(self):
            for number, batch in enumerate(self):
                self.sender.send(batch.data)
                yield number

    with pytest.raises(UserError, match="outside any context"):
        list(DataLoader(ByHand()))
    with service(), eval_ctx():
        assert [batch.consume_all_meta_data() for batch in DataLoader(ByHand())] == [b"0", b"1", b"2"]
        with pytest.raises(ZeroDivisionError):
            list(DataLoader(Listed(batch_of(1 // number) for number in (1, 0))))
        with pytest.raises(UserError, match=r"'users'.*Did you mean 'user'"):
            list(DataLoader(Listed([single([1], "users")])))
        assert list(DataLoader(StreamingDataset(), timeout_ms=50)) == []


def sender(count):
    """A closure, and one that leaves this module, and with it torch, out of the producer."""

    def send():
        from jagline.trainer.persia.env import get_replica_index

        def batch(name, meta):
            return PersiaBatch([IDTypeFeatureWithSingleID(name, POOL)], labels=[Label(np.ones(len(POOL)))], meta=meta)

        for epoch in range(2):
            with DataCtx() as ctx:
                for number in range(count):
                    ctx.send_data(batch("user", f"{get_replica_index()} {epoch} {number}".encode()))
                try:
                    ctx.send_data(batch("users", None))
                except UserError as error:
                    ctx.send_data(batch("user", str(error).encode()))

    return send


def test_a_stream_ends_with_its_producers():
    with service(data_loader_func=sender(3), data_loader_replica_num=2), eval_ctx():
        notes = sorted(batch.consume_all_meta_data().decode() for batch in DataLoader(StreamingDataset(2)))
    assert notes[:12] == [f"{index} {epoch} {number}" for index in (0, 1) for epoch in (0, 1) for number in range(3)]
    assert len(notes) == 16 and all("'users'" in note for note in notes[12:])


@pytest.mark.parametrize("steps", [0, 3])
def test_producers_exit_cleanly_when_training_stops_early(steps, capfd):
    before = dict(os.environ)
    with service(data_loader_func=sender(10**9)) as running, train_ctx(model=Linear(3)) as ctx:
        for _, batch in zip(range(steps), DataLoader(StreamingDataset()), strict=False):
            step(ctx, batch)
    assert [process.returncode for process in running.producers] == [0]
    assert "Traceback" not in capfd.readouterr().err
    assert {name for name in os.environ.keys() - before.keys() if name.startswith(("PERSIA", "JAGLINE"))} == set()


def test_a_failed_producer_stops_the_trainer():
    with pytest.raises(RuntimeError, match="data_loader_func 0"), service(data_loader_func=lambda: 1 / 0), eval_ctx():
        list(DataLoader(StreamingDataset()))
