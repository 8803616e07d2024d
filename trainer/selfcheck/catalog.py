"""Lists the checks, and where each applies. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One small job, and how closely it must match the reference."""

    name: str
    keys: tuple[str, ...] = ()  # overrides of the job's config
    optimizer: str = "adagrad"
    then: Literal["resume", "publish", "export"] | None = None  # what to test besides training
    tolerance: float = 2e-5
    ids: int = 37  # per table
    events: int = 5  # in the longest history
    kernel: str | None = None  # a compute kernel that the plan must choose


def checks_for(device: str, ranks: int) -> list[Check]:
    checks = [
        Check(f"{optimizer} {sharding}", (f"embedding.sharding={sharding}",), optimizer)
        for optimizer in ("sgd", "adagrad", "rowwise_adagrad", "adam")
        for sharding in ("table_wise", "row_wise", "column_wise", "data_parallel")
        if (optimizer, sharding) != ("rowwise_adagrad", "column_wise")
    ]
    checks += [
        Check("long sequences", ("embedding.sharding=row_wise",), ids=30_000, events=1000),
        Check("dynamic tables", ("embedding.encoding=dynamic", "embedding.size=1000")),
        Check("fp16 tables", ("embedding.dtype=fp16",), tolerance=3e-3),
        Check("bf16", ("train.precision=bf16",), "sgd", tolerance=3e-3),
        Check("compile", ("train.compile=true",), tolerance=1e-4),
        Check("resume", optimizer="adam", then="resume"),
        Check("publish", then="publish"),
    ]
    if device == "cuda":
        # This is 128 MB of rows and state per rank, and the planner may use only 96.
        too_large = (f"embedding.tables.user.size={2_000_000 * ranks}", "embedding.gpu_memory=96MB")
        checks.append(Check("UVM caching", too_large, kernel="fused_uvm_caching"))
    if ranks == 1:
        checks.append(Check("export", then="export"))
    return checks
