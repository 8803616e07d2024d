"""Under a listwise loss, every request reaches one batch whole, and every row one batch."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline.batches.features.encoder import Encoder
from jagline.batches.loading.loader import assignment_for, load_steps
from jagline.batches.loading.windows import WindowReader
from jagline.batches.planning.plan import Leasing
from jagline.batches.planning.splits import split
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs.common.errors import UserError
from jagline.configs.loading import load_config
from jagline.trainer.training.planning import training_plan


def planned(path, requests, keys=(), row_group_size=70):
    rng = np.random.default_rng(0)
    table = pa.table({"request": requests, "x": rng.normal(size=len(requests)), "y": np.arange(len(requests)) % 2})
    pq.write_table(table, path, row_group_size=row_group_size)
    ours = ["data.label=y", "data.request=request", "train.loss=softmax", "data.window_rows=64", "train.batch_size=25"]
    fitted = fit(source := open_source(path), load_config(None, [*ours, *keys]))
    encoder = Encoder(fitted.config, fitted.statistics)
    training, validation = split(source, encoder.config.data)
    return training_plan(training, encoder.config), encoder, validation


@pytest.mark.parametrize("seed", range(12))
def test_requests_stay_whole(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ranks = 1 + seed % 3
    scattered = seed >= 10
    requests = np.repeat(np.arange(90), rng.integers(1, 40 if seed % 4 == 0 else 9, 90))
    requests = rng.permutation(requests) if scattered else requests
    keys = [f"data.shuffle={seed % 5 != 1}", f"data.valid_ratio={0.2 * (seed % 2)}"]
    plan, encoder, validation = planned(tmp_path / "a.parquet", [f"r{r}" for r in requests], keys, 5 + 13 * seed)
    assert "request" not in encoder.config.features and encoder.config.data.group == "request"
    assert Leasing.from_dict(plan.to_dict()).leases(1) == plan.leases(1)
    assert (len(plan.leases(1)) == 1) == scattered
    readers = [WindowReader(plan, encoder, True, True) for _ in range(ranks)]
    sizes = Counter(requests.tolist())
    held_out = np.zeros(len(requests), bool)
    if validation:
        held_out = validation.mask(0, pa.record_batch({"request": [f"r{r}" for r in requests]}))
    orders = []
    for epoch, pieces in enumerate(
        [[[(0, plan.rows)]], [[(7, 30), (61, 62), (99, plan.rows)], [(0, 7), (30, 61), (62, 99)]]]
    ):
        rows = []
        for remaining in pieces:  # as after a resume at another world size
            assignment = assignment_for(plan, remaining, 25, ranks)
            for steps in zip(
                *(load_steps(readers[rank], epoch, assignment, rank) for rank in range(ranks)), strict=True
            ):
                assert len({len(step.block) for step in steps}) == 1
                for step in steps:
                    own, groups = (step.block.columns[name][: step.rows] for name in ("row_ids", "groups"))
                    counts = Counter(requests[own].tolist())
                    assert all(count == sizes[request] for request, count in counts.items())
                    assert np.count_nonzero(np.diff(groups)) == max(len(counts) - 1, 0)
                    rows += own.tolist()
        assert sorted(rows) == np.flatnonzero(~held_out).tolist()
        orders.append(rows)
    assert not encoder.config.data.shuffle or sorted(orders[0]) != orders[0] != orders[1]


@pytest.mark.parametrize(
    ("requests", "keys", "message"),
    [
        ([1, 1, None, 2] * 30, [], "column 'request', row 3: the row has no request"),
        (list(range(120)), [], "Every request .* has one row"),
        ([1] * 5000, ["data.valid_ratio=0"], "One request .* has 5,000 rows"),
        ([1, 1, 2, 2] * 30, ["data.request=null"], "data.request"),
        ([1, 1, 2, 2] * 30, ["tasks.y.type=regression"], "set tasks.y.loss=softmax"),
    ],
)
def test_useless_requests_are_refused(tmp_path, requests, keys, message):
    with pytest.raises(UserError, match=message):
        planned(tmp_path / "a.parquet", requests, keys)


@pytest.mark.parametrize("column", [0, 1])
def test_skipping_a_damaged_row_group_keeps_the_other_rows(tmp_path, column):
    requests = np.repeat(np.arange(60), 6)
    path = tmp_path / "a.parquet"
    _, encoder, _ = planned(path, requests, ["data.on_error=skip", "data.valid_ratio=0"])
    chunk = pq.read_metadata(path).row_group(2).column(column)
    content = bytearray(path.read_bytes())
    content[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 30] = b"\xff" * 30
    path.write_bytes(content)
    plan = training_plan(split(open_source(path), encoder.config.data)[0], encoder.config)
    steps = load_steps(WindowReader(plan, encoder, True, True), 0, assignment_for(plan, [(0, plan.rows)], 25, 1), 0)
    batches = [step.block.columns["row_ids"][: step.rows] for step in steps]
    assert sorted(np.concatenate(batches)) == [*range(140), *range(210, 360)]
    assert sum(len(set(requests[rows])) for rows in batches) == len({*requests[:140], *requests[210:]})
