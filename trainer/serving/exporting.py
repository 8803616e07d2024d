"""Exports a run as a bundle, which is checked against the trained model before it appears."""

import os
from collections.abc import Iterable
from pathlib import Path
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
# The part of the bundle that a file counts towards, by the start of its name.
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
    """Writes a run's best model as a bundle, which scores without TorchRec.

    The bundle is loaded and compared with the trained model first. It appears at `out` only if the two agree.

    Args:
        run: The folder or URI of a run.
        out: The folder or URI to write. It must be new, empty or an earlier bundle, which is then replaced.
        dtype: How the embedding tables are stored: `fp32`, `fp16` or `int8`.
        data: The rows to compare the two on, by default the run's training rows. A recommender takes none.
        onnx: Whether to write the head as `model.onnx` too. This is only for a model that scores rows.
        tolerance: The largest difference in a score to accept, as a probability or as a share of a regression's unit.
            By default it is 1e-5 for `fp32`, 5e-3 for `fp16` and 5e-2 for `int8`.
        overrides: Config keys to set, such as `data.where`.

    Returns:
        The `dtype`, the training `step`, the comparison's `largest_gap` and `tolerance`, and under `bytes` the size of
        each part of the bundle.

    Raises:
        UserError: If `run` has no model, if `out` holds something else, or if the scores differ by more than
            `tolerance`. Nothing is written then.

    Example:
        ```python
        from jagline.trainer import export, train

        rows = [{"age": age % 60, "city": "AB"[age % 2], "bought": age % 60 > 40} for age in range(600)]
        train(data=rows, label="bought", out="runs/exported")
        print(export("runs/exported", "bundle", dtype="fp16", data=rows)["bytes"])
        ```
    """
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
        writer = BundleWriter(temporary, kind=MODEL, step=checkpoint.progress.model_step, dtype=dtype)
        result = stored.workload.export(stored, writer, ExportOptions(data, onnx, tolerance))
        gap = result["largest_gap"]
        if not gap <= tolerance:  # written so that NaN fails too
            raise UserError(
                f"The {dtype} bundle's scores differ from the run's by up to {gap:.2g}, beyond the tolerance of "
                f"{tolerance:g}, so nothing was written. Choose a finer --dtype, or raise --tolerance."
            )
        writer.seal()
        sizes = _bytes_by_part(temporary.path, temporary.checksums)
        return {
            "dtype": dtype,
            "step": checkpoint.progress.model_step,
            **result,
            "tolerance": tolerance,
            "bytes": sizes,
        }


def _bytes_by_part(folder: Path, file_names: Iterable[str]) -> dict[str, int]:
    sizes = dict.fromkeys(_PARTS.values(), 0)
    for name in file_names:
        part = next((part for prefix, part in _PARTS.items() if name.startswith(prefix)), "index")
        sizes[part] = sizes.get(part, 0) + os.path.getsize(folder / name)
    return sizes
