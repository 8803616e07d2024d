"""Every optimizer under every sharding, through real torchrun, against plain PyTorch fed the same rows."""

import pyarrow.parquet as pq
import pytest

from support import parity
from support.worker import run_calls

# 49 rows end on a batch of one, which leaves a rank nothing but padding; 51 end on unequal halves.
ROWS = {False: 49, True: 51}
CASES = {
    f"{optimizer}-{sharding}-{update}": {"optimizer": optimizer, "sharding": sharding, "cpu_update": update}
    for optimizer in parity.OPTIMIZERS
    for sharding in parity.SHARDINGS
    for update in ("vectorized", "fbgemm")
    if (optimizer, sharding) != ("rowwise_adagrad", "column_wise")
    and not (update == "fbgemm" and (optimizer == "adam" or sharding == "data_parallel"))
} | {
    "batch-norm": {"optimizer": "adagrad", "batch_norm": True},
    "l2-on-rows-in-use": {"optimizer": "adagrad", "l2": 0.1},
    "l2-on-whole-tables": {"optimizer": "adam", "l2": 0.1, "l2_scope": "table"},
}
TASK_CASES = {task: [task] for task in parity.TASKS if task != "label"} | {"mixed": ["label", "multiclass", "tweedie"]}


@pytest.fixture(scope="module", params=[1, 2])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    calls = []
    for name, case in {
        "start": {"optimizer": "sgd", "frozen": True},
        "fp16": {"optimizer": "sgd", "all_to_all": "fp16"},
        **CASES,
    }.items():
        data = folder / f"{name}.parquet"
        pq.write_table(parity.rows(ROWS[case.get("batch_norm", False)]), data, row_group_size=20)
        calls.append(["train", [parity.config(**case)], {"data": data, "out": folder / name}])
    for name, tasks in TASK_CASES.items():
        pq.write_table(parity.rows(49, tasks), data := folder / f"{name}.parquet")
        for suffix, frozen in (("-start", True), ("", False))[name not in ("multiclass", "mixed") :]:
            config = parity.config("adagrad", frozen=frozen, tasks=tasks)
            calls.append(["train", [config], {"data": data, "out": folder / f"{name}{suffix}"}])
    run_calls(request.param, folder, calls, through_torchrun=request.param > 1)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_training_matches_plain_pytorch(runs, name):
    case = CASES[name]
    start = parity.stored_weights(runs / "start")
    batch_norm = case.get("batch_norm", False)
    expected = parity.reference(
        parity.rows(ROWS[batch_norm]), start, case["optimizer"], batch_norm, case.get("l2", 0), "l2_scope" in case
    )
    parity.assert_matches(runs / name, expected, start)


@pytest.mark.parametrize("name", TASK_CASES)
def test_each_task_matches_plain_pytorch(runs, name):
    start = parity.stored_weights(runs / (f"{name}-start" if name in ("multiclass", "mixed") else "start"))
    expected = parity.reference(parity.rows(49, TASK_CASES[name]), start, "adagrad", tasks=TASK_CASES[name])
    parity.assert_matches(runs / name, expected, start)


def test_quantized_all_to_all_stays_close(runs):
    start = parity.stored_weights(runs / "start")
    parity.assert_matches(runs / "fp16", parity.reference(parity.rows(49), start, "sgd"), start, tolerance=2e-3)
