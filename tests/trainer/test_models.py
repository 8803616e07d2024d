import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from jagline.configs.common.errors import UserError
from jagline.configs.model import ModelConfig
from jagline.trainer.models import Events, Inputs, Pooled, SequenceShape, Shapes
from jagline.trainer.models.attention import CrossAttention, TransformerLayer
from jagline.trainer.models.dcnv2 import CrossNetwork
from jagline.trainer.models.deepfm import pairwise_products
from jagline.trainer.models.din import Interest
from jagline.trainer.models.esmm import logit_of_product
from jagline.trainer.models.finalmlp import BilinearFusion
from jagline.trainer.models.groups import Groups
from jagline.trainer.models.hyformer import RankMixer
from jagline.trainer.models.registry import RANKERS, build_head, check_head_name

DIM = 4
TASKS = ("click", "buy")
HISTORY = SequenceShape("history", ("kind", "item", "shop"), (None, 2, 0), 2, 200, timed=True, ordered=True)
UNORDERED = SequenceShape("tags", ("tag",), (None,), 0, 200, timed=False, ordered=False)
NUMBERS = SequenceShape("prices", (), (), 1, 200, timed=False, ordered=True)
TIMES = SequenceShape("visits", (), (), 0, 200, timed=True, ordered=True)
SHAPES = {
    "everything": Shapes(("shop", "user", "item"), DIM, 3, (HISTORY, UNORDERED), TASKS),
    "one_field": Shapes(("user",), DIM, 0, (), TASKS),
    "dense_only": Shapes((), DIM, 1, (), TASKS),
    "sequences_only": Shapes((), DIM, 0, (UNORDERED, NUMBERS, TIMES), TASKS),
    "no_embeddings": Shapes((), DIM, 0, (NUMBERS,), TASKS),
}
SMALL = ModelConfig(hidden=[12, 8], width=8, attention_heads=2, tower=[4], bottom=[6])
CONFIGS = {name: SMALL.replace(name=name) for name in RANKERS} | {
    "hyformer_swiglu": SMALL.replace(name="hyformer", encoder="swiglu"),
    "dcnv2_low_rank": SMALL.replace(name="dcnv2", cross_rank=2, hidden=[]),
}
LENGTHS = [3, 0, 120, 1, 17, 90, 2, 118, 0]
every_head = pytest.mark.parametrize("head", CONFIGS)
every_shape = pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def jagged(embeddings, numbers, time_buckets, lengths):
    lengths = np.asarray(lengths, dtype=np.int64)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
    return Events(embeddings, numbers, time_buckets, *map(torch.from_numpy, (lengths, rows, positions)), lengths)


def random_events(sequence, lengths):
    total = sum(lengths)
    buckets = torch.randint(64 if sequence.timed else 1, (total,))
    return jagged(
        torch.randn(total, len(sequence.columns), DIM), torch.randn(total, sequence.numbers), buckets, lengths
    )


def random_inputs(shapes, lengths):
    sequences = [random_events(one, np.roll(lengths, turn).tolist()) for turn, one in enumerate(shapes.sequences)]
    return Inputs(
        torch.randn(len(lengths), len(shapes.fields), DIM), torch.randn(len(lengths), shapes.dense), sequences
    )


def watched(inputs):
    """The input tensors that have columns, set to record their gradients."""
    tensors = [inputs.fields, inputs.dense]
    for events in inputs.sequences:
        tensors += [events.embeddings, events.numbers]
    return [tensor.requires_grad_() for tensor in tensors if tensor.shape[1]]


def one_row(inputs, row):
    sequences = []
    for events in inputs.sequences:
        own = events.rows == row
        sequences.append(
            jagged(events.embeddings[own], events.numbers[own], events.time_buckets[own], [int(own.sum())])
        )
    return Inputs(inputs.fields[row : row + 1], inputs.dense[row : row + 1], sequences)


@every_head
@every_shape
def test_a_score_does_not_depend_on_batch_mates_or_on_the_export_layout(head, shapes):
    model = build_head(shapes, CONFIGS[head].replace(batch_norm=True, dropout=0.2))
    inputs = random_inputs(shapes, LENGTHS)
    model(inputs)  # moves the batch-norm statistics
    with torch.no_grad():
        together = model.eval()(inputs)
        alone = torch.cat([model(one_row(inputs, row)) for row in range(len(LENGTHS))])
        exported = model(replace(inputs, sequences=[replace(one, host_lengths=None) for one in inputs.sequences]))
    assert together.shape == (len(LENGTHS), len(TASKS))
    assert together.std(0).min() > 0
    torch.testing.assert_close(alone, together, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(exported, together, atol=1e-5, rtol=1e-5)


@every_head
@every_shape
def test_every_parameter_gets_a_finite_gradient_on_any_batch(head, shapes):
    model = build_head(shapes, CONFIGS[head])
    for lengths, mixed in [(LENGTHS, False), ([0, 0], False), ([0], False), ([], False), ([5, 0, 2], True)]:
        model.zero_grad()
        inputs = random_inputs(shapes, lengths)
        leaves = watched(inputs)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits = model(inputs)
        logits.float().sum().backward()
        assert logits.shape == (len(lengths), len(TASKS))
        assert logits.isfinite().all()
        bad = [
            name for name, value in model.named_parameters() if value.grad is None or not value.grad.isfinite().all()
        ]
        assert not bad, lengths
        # The tables' backward is a collective: no rank may skip it.
        assert all(leaf.grad is not None for leaf in leaves)


@every_head
def test_every_input_reaches_the_score(head):
    shapes = SHAPES["everything"]
    inputs = random_inputs(shapes, LENGTHS)
    leaves = watched(inputs)
    gradients = torch.autograd.grad(build_head(shapes, CONFIGS[head])(inputs).sum(), leaves)
    assert all((gradient.abs().sum(0) > 0).all() for gradient in gradients)


@every_head
def test_the_order_of_an_untimed_history_matters(head):
    shapes = Shapes(("user",), DIM, 0, (replace(UNORDERED, ordered=True),), TASKS)
    model = build_head(shapes, CONFIGS[head]).eval()
    inputs = random_inputs(shapes, [6])
    events = inputs.sequences[0]
    backwards = replace(inputs, sequences=[replace(events, embeddings=events.embeddings.flip(0))])
    assert (model(inputs) - model(backwards)).abs().max() > 1e-6


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("windows", [[1, 4, 16], [5, 2, 2, 500], []])
def test_pooled_equals_a_loop_over_rows(ordered, windows):
    shapes = Shapes(("user",), DIM, 2, (replace(HISTORY, ordered=ordered),), TASKS)
    inputs = random_inputs(shapes, list(range(36)))
    pooled = Pooled(shapes, ModelConfig(windows=windows))
    fields, dense = pooled(inputs)
    assert (fields.shape[1], dense.shape[1]) == (pooled.fields, pooled.dense)
    sizes = sorted({size for size in windows if size < HISTORY.max_length})
    spans = [slice(size) for size in sizes] + [slice(None)] + [slice(-size, None) for size in sizes if not ordered]
    for row in range(36):
        events = one_row(inputs, row).sequences[0]
        embeddings = [events.embeddings[span].mean(0).nan_to_num() for span in spans]
        values = torch.cat([events.numbers, (events.time_buckets[:, None] + 1).log() - 2], 1)
        numbers = [values[span].mean(0).nan_to_num() for span in spans]
        torch.testing.assert_close(fields[row], torch.cat([inputs.fields[row], *embeddings]))
        torch.testing.assert_close(
            dense[row], torch.cat([inputs.dense[row], *numbers, torch.tensor([row]).log1p() / 4])
        )


def test_groups_pad_little():
    lengths = np.minimum(np.random.default_rng(0).gamma(1.5, 100, 64), 512).astype(int)
    groups = Groups(random_events(TIMES, lengths.tolist()), self_attention=True)
    assert sum(rows * longest**2 for rows, longest in groups.shapes) < 1.1 * (lengths**2).sum()
    assert len(Groups(random_events(TIMES, [1, 5, 3, 0] * 16), self_attention=True).shapes) == 1


def test_transformer_layer_equals_pytorchs_row_by_row():
    ours = TransformerLayer(SMALL)
    reference = nn.TransformerEncoderLayer(8, 2, 32, dropout=0, norm_first=True)
    reference.norm1, projection = ours.project
    reference.self_attn.in_proj_weight = projection.weight
    reference.self_attn.in_proj_bias = projection.bias
    reference.self_attn.out_proj = ours.merge
    reference.norm2, reference.linear1, _, reference.linear2 = ours.feed_forward
    groups = Groups(random_events(TIMES, LENGTHS), self_attention=True)
    assert len(groups.shapes) > 1
    tokens = torch.randn(sum(LENGTHS), 8, requires_grad=True)
    direction = torch.randn(sum(LENGTHS), 8)
    got = ours(tokens, groups)
    expected = torch.cat([reference(row) for row in tokens.split(LENGTHS) if len(row)])
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, tokens, direction) for result in (got, expected)))


def test_cross_attention_equals_pytorchs_row_by_row():
    ours = CrossAttention(SMALL)
    reference = nn.MultiheadAttention(8, 2)
    norm, query = ours.query
    reference.in_proj_weight.data = torch.cat([query.weight, ours.key.flatten(0, 1), ours.value.mT.flatten(0, 1)])
    reference.in_proj_bias.data = torch.cat([query.bias, torch.zeros(16)])
    reference.out_proj = ours.merge
    queries = torch.randn(len(LENGTHS), 3, 8)
    tokens = torch.randn(sum(LENGTHS), 8)
    got = ours(queries, tokens, Groups(random_events(TIMES, LENGTHS), self_attention=True))
    for row, keys in enumerate(ours.norm(tokens).split(LENGTHS)):
        read = reference(norm(queries[row]), keys, keys)[0] if len(keys) else ours.merge.bias
        torch.testing.assert_close(got[row], queries[row] + read)


def test_din_compares_each_column_with_its_own_candidate():
    shapes = SHAPES["everything"]
    interest = Interest(HISTORY, shapes, SMALL)
    inputs = random_inputs(shapes, LENGTHS)
    known = torch.randn(9, 17)
    events = inputs.sequences[0]
    got = interest(events, inputs.fields, known)
    tokens = interest.event(events)
    for row, length in enumerate(LENGTHS):
        own = events.rows == row
        query = torch.cat([interest.learned(known[row]), inputs.fields[row, 2], inputs.fields[row, 0]])
        keys = events.embeddings[own].flatten(1)
        weights = 1 + interest.weight(tokens[own] + interest.query(query) + interest.product(keys * query))
        expected = (weights * torch.cat([keys, events.numbers[own]], 1)).sum(0) / max(length, 1) ** 0.5
        torch.testing.assert_close(got[row], expected)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_rank_mixer_lets_every_token_see_every_other(count):
    jacobian = torch.autograd.functional.jacobian(RankMixer(count, SMALL), torch.randn(1, count, 8))
    assert (jacobian.abs().sum((0, 2, 3, 5)) > 1e-3).all()


def test_factorization_machine_equals_the_sum_over_pairs():
    fields = torch.randn(5, 6, DIM)
    expected = sum((left * right).sum(1, keepdim=True) for left, right in itertools.combinations(fields.unbind(1), 2))
    torch.testing.assert_close(pairwise_products(fields), expected)


def test_dlrm_reads_each_pair_once():
    shapes = Shapes(("a", "b", "c"), DIM, 2, (), TASKS)
    model = build_head(shapes, CONFIGS["dlrm"])
    inputs = random_inputs(shapes, LENGTHS)
    vectors = [model.bottom(inputs.dense), *inputs.fields.unbind(1)]
    products = [(left * right).sum(1, keepdim=True) for left, right in itertools.combinations(vectors, 2)]
    torch.testing.assert_close(model(inputs), model.top(torch.cat([vectors[0], *products], 1)))


def test_cross_layers_follow_the_formula():
    network = CrossNetwork(5, 2, None)
    first = torch.randn(5)
    one, two = network.layers
    second = first * (one.weight @ first + one.bias) + first
    torch.testing.assert_close(network(first[None])[0], first * (two.weight @ second + two.bias) + second)


def test_dcnv3_crosses_with_the_first_layer_and_with_the_last():
    head = build_head(Shapes((), DIM, 5, (), TASKS), SMALL.replace(name="dcnv3", cross_layers=2))
    first = linear = exponential = torch.randn(7, 5)

    def cross(layer, values):
        half = values @ layer.project.weight.T
        return torch.cat([half, half * nn.functional.layer_norm(half, [3]).relu()], 1)[:, :5]

    for raising, doubling in zip(head.linear, head.exponential, strict=True):
        linear = first * cross(raising, linear) + linear
        exponential = exponential * cross(doubling, exponential) + exponential
    expected = (head.outputs[0](linear) + head.outputs[1](exponential)) / 2
    torch.testing.assert_close(head(Inputs(torch.zeros(7, 0, DIM), first, [])), expected)


def test_a_rankmixer_block_equals_a_loop_over_tokens():
    block = build_head(SHAPES["one_field"], SMALL.replace(name="rankmixer", field_tokens=4)).blocks[0]
    tokens = torch.randn(4, 7, 8)
    (up, _, _, down) = block.feed_forward
    for place, found in enumerate(block(tokens)):
        mixed = block.norms[0](torch.cat([token.chunk(4, 1)[place] for token in tokens], 1) + tokens[place])
        hidden = nn.functional.gelu(mixed @ up.weight[place] + up.bias[place])
        torch.testing.assert_close(found, block.norms[1](hidden @ down.weight[place] + down.bias[place] + mixed))


def test_bilinear_fusion_equals_a_block_diagonal_form():
    fusion = BilinearFusion(6, 4, 2, 3)
    first = torch.randn(5, 6)
    second = torch.randn(5, 4)
    weight = torch.stack([torch.block_diag(*fusion.weight[:, :, task]) for task in range(3)])
    expected = nn.functional.bilinear(first, second, weight) + fusion.linear(torch.cat([first, second], 1))
    torch.testing.assert_close(fusion(first, second), expected)


def test_a_finalmlp_gate_reads_only_its_context():
    model = build_head(SHAPES["everything"], CONFIGS["finalmlp"].replace(first_context=["user"]))
    fields = torch.randn(5, 3, DIM, requires_grad=True)
    model.first_gate(fields).sum().backward()
    assert (fields.grad.abs().sum((0, 2)) > 0).tolist() == [False, True, False]


def test_esmm_multiplies_the_probabilities_down_the_funnel():
    shapes = Shapes((), DIM, 3, (), ("click", "cart", "buy"))
    model = build_head(shapes, CONFIGS["esmm"])
    inputs = random_inputs(shapes, LENGTHS)
    steps = torch.cat([step(inputs.dense) for step in model.towers], 1).sigmoid()
    torch.testing.assert_close(model(inputs).sigmoid(), steps.cumprod(1))


def test_esmm_is_exact_where_probabilities_round():
    first = torch.tensor([200.0, -200.0, 200.0], requires_grad=True)
    logits = logit_of_product(first, torch.tensor([200.0, -200.0, -3.0]))
    torch.testing.assert_close(logits, torch.tensor([200 - float(np.log(2)), -400, -3]))
    torch.testing.assert_close(torch.autograd.grad(logits.sum(), first)[0], torch.tensor([0.5, 1, 0]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "esmm"}, "two or more tasks"),
        ({"name": "hyformer", "attention_heads": 3}, "model.attention_heads: 3 must divide"),
        ({"name": "rankmixer", "field_tokens": 3}, "model.field_tokens .3. must divide"),
        ({"name": "finalmlp", "fusion_heads": 3}, "model.fusion_heads: 3 must divide"),
        ({"name": "finalmlp", "second_context": ["itme"]}, "model.second_context.*Did you mean 'item'"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        build_head(replace(SHAPES["everything"], tasks=("click",), widths=(), binary=()), SMALL.replace(**changes))


@pytest.mark.parametrize(
    ("name", "message"),
    [("DeepFM", "Did you mean 'deepfm'"), ("heads/mine.py:Net", "module:Class"), ("mine.py:Net", "module:Class")],
)
def test_a_wrong_name_gets_the_remedy(name, message):
    with pytest.raises(UserError, match=message):
        check_head_name(name)


OWN_HEADS = """
from torch import nn
from jagline.trainer.models import Pooled, mlp

class Net(nn.Module):
    def __init__(self, shapes, config):
        super().__init__()
        self.pooled = Pooled(shapes, config)
        self.deep = mlp(self.pooled.dense, config, [config.options["width"]])

    def forward(self, inputs):
        return self.deep(self.pooled(inputs)[1])

class NoArguments(nn.Module):
    def __init__(self):
        super().__init__()

class Plain:
    pass
"""


@pytest.fixture
def own_heads(tmp_path, monkeypatch):
    (tmp_path / "own_heads.py").write_text(OWN_HEADS)
    (tmp_path / "broken_heads.py").write_text("import a_library_that_is_absent")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("own_heads", None)


def test_a_users_head_comes_from_the_current_folder(own_heads, tmp_path):
    shapes = SHAPES["everything"]
    model = build_head(shapes, ModelConfig(name="own_heads:Net", options={"width": 2}))
    assert model(random_inputs(shapes, LENGTHS)).shape == (len(LENGTHS), 2)
    assert sys.path[-1] == str(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent_heads.deep:Net", "there is no module 'absent_heads.deep'"),
        ("broken_heads:Net", "importing 'broken_heads' failed.*a_library_that_is_absent"),
        ("own_heads:Nett", "has no class 'Nett'. Did you mean 'Net'"),
        ("own_heads:Plain", "subclass of torch.nn.Module"),
        ("own_heads:NoArguments", "shapes, config"),
    ],
)
def test_a_users_faulty_head_is_explained(own_heads, name, message):
    with pytest.raises(UserError, match=message):
        build_head(SHAPES["one_field"], ModelConfig(name=name))


def test_the_registry_imports_no_torch():
    code = "import sys, jagline.trainer.models.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
