"""From a run to a bundle, which is checked against the trained model before it appears."""

import os
from typing import Any

from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.loading import Overrides
from jagline.trainer.bundles.bundle import DENSE, ENCODERS, MODEL, BundleWriter, check_writable
from jagline.trainer.runs.inputs import Data, PathLike
from jagline.trainer.runs.sealed_folder import appearing
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.storage.locations import location
from jagline.trainer.workloads.base import ExportOptions
from jagline.trainer.workloads.stored import StoredRun

# The largest gap that an export accepts: in probability, or as a share of a regression's unit.
TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3, "int8": 5e-2}
_PARTS = {"table-": "tables", "side-": "side_tables", ENCODERS: "encoders", DENSE: "head", "model.onnx": "onnx"}


def export(
    run: PathLike,
    out: PathLike,
    dtype: str = "fp32",
    *,
    data: Data = None,
    onnx: bool = False,
    tolerance: float | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Writes the run's best model to the folder `out`. Returns the result of the check, and the sizes in bytes."""
    configure_logging()
    if dtype not in TOLERANCES:
        raise UserError(f"Tables cannot be stored as {dtype!r}. {suggestion(dtype, TOLERANCES)}")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("Export runs in one process. Start it without torchrun.")
    tolerance = TOLERANCES[dtype] if tolerance is None else tolerance
    path = location(out).resolve()
    replaced = check_writable(path, MODEL, "--out")
    if onnx:
        from jagline.trainer.bundles import onnx_model

        onnx_model.require_packages()
    stored = StoredRun(run, overrides)
    checkpoint = stored.checkpoint
    with appearing(path, replaced) as temporary:
        writer = BundleWriter(temporary, kind=MODEL, step=checkpoint.progress.step, dtype=dtype)
        result = stored.workload.export(stored, writer, ExportOptions(data, onnx, tolerance))
        if not (gap := result["largest_gap"]) <= tolerance:
            raise UserError(
                f"The {dtype} bundle's scores differ from the run's by up to {gap:.2g}, beyond the tolerance of "
                f"{tolerance:g}, so nothing was written. Choose a finer --dtype, or raise --tolerance."
            )
        writer.seal()
        sizes = dict.fromkeys(_PARTS.values(), 0)
        for name in temporary.checksums:
            part = next((part for start, part in _PARTS.items() if name.startswith(start)), "index")
            sizes[part] = sizes.get(part, 0) + os.path.getsize(temporary.path / name)
        return {"dtype": dtype, "step": checkpoint.progress.step, **result, "tolerance": tolerance, "bytes": sizes}
