"""The shortcuts of a step and of a job's start, against the plain PyTorch and NumPy that they stand in for."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from jagline.configs.tables import OptimizerSpec, TableSpec
from jagline.embeddings.checkpoint.shard import Shard, initialize, table_seed
from jagline.embeddings.optimizers import update_rows
from jagline.trainer.network import onednn
from jagline.trainer.network.adam import AdamStep


def small_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(200, 96), nn.ReLU(inplace=True), nn.Linear(96, 96, bias=False), nn.Linear(96, 1))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("rows", "through_onednn"), [(1024, 2), (1023, 2), (700, 0)])
def test_linear_layers_give_the_same_gradients_through_onednn(monkeypatch, rows, through_onednn):
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    plain = small_mlp()
    fast = small_mlp()
    onednn.speed_up_linear_layers(fast, 1024)
    features = torch.randn(200, rows).T.requires_grad_()  # not contiguous, as a head's inputs may be
    with torch.profiler.profile() as profile:
        outputs = fast(features)
    assert sum(event.name == "aten::mkldnn_linear" for event in profile.events()) == through_onednn
    found = torch.autograd.grad(outputs.square().mean(), [features, *fast.parameters()])
    expected = torch.autograd.grad(plain(features).square().mean(), [features, *plain.parameters()])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_adam_step_equals_the_optimizers(kind):
    models = [small_mlp(), small_mlp()]
    plain, direct = (kind(model.parameters(), lr=0.1, weight_decay=0.1, fused=True) for model in models)
    assert AdamStep.of(direct) is None
    step = None
    for lr in (0.1, 0.05, 0.2):
        gradients = [torch.randn_like(weight) for weight in models[0].parameters()]
        for model, optimizer in zip(models, (plain, direct), strict=True):
            optimizer.param_groups[0]["lr"] = lr
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.grad = gradient.clone()
        plain.step()
        if step:
            step(gradients)
        else:
            direct.step()
            step = AdamStep.of(direct)
    assert step is not None
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(direct.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)


def test_many_rows_are_updated_by_adagrads_formula():
    torch.manual_seed(0)
    tensors = {"weight": torch.randn(9000, 12), "squares": torch.rand(9000, 12)}
    expected = copy.deepcopy(tensors)
    rows = torch.randperm(9000)[:3000]
    gradient = torch.randn(3000, 12)
    expected["squares"][rows] += gradient**2
    expected["weight"][rows] -= 0.1 * gradient / (expected["squares"][rows].sqrt() + 0.01)
    update_rows(OptimizerSpec("adagrad", eps=0.01), 0.1, 5, tensors, rows, gradient)
    torch.testing.assert_close(tensors, expected)


def test_fresh_weights_are_the_draws_of_numpys_generator_in_any_rectangle():
    table = TableSpec("a", 40_000, 7, init_range=(-0.3, 0.7))
    block = 1 << 14
    draws = [np.random.default_rng([table_seed(3, table), n]).random((block, 8), np.float32) for n in range(3)]
    expected = torch.from_numpy(np.concatenate(draws)).mul_(0.7 + 0.3).add_(-0.3)
    expected[:, 7:] = 0
    shard = Shard("a", 10_000, 4, {"weight": torch.empty(30_000, 4)})
    initialize(shard, table, 3)
    assert torch.equal(shard.tensors["weight"], expected[10_000:40_000, 4:])
