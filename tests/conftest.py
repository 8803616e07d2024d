import gc
import os
import sys

import pytest

# Tests run side by side, and results must not depend on the machine's thread count.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# ONNX Runtime and MLflow read these when they are imported, and otherwise send telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

# Tests of several ranks would each ask for a GPU. Only test_cuda.py hands the machine's GPUs to its processes.
if "JAGLINE_TEST_GPUS" not in os.environ:
    os.environ["JAGLINE_TEST_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(64))))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # full collections need not walk all of torch again


@pytest.fixture(autouse=True)
def _freeze_late_imports():
    """Every Engine collects garbage, which would otherwise walk the libraries that tests import as they run."""
    modules = len(sys.modules)
    yield
    if len(sys.modules) > modules:
        gc.collect()
        gc.freeze()
