"""Writes a finished job's `metrics.json` and its stored scores."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pyarrow.parquet as pq

from jagline.batches.encode.counts import IdCounts
from jagline.batches.loading.windows import WindowReader
from jagline.trainer.evaluation.evaluator import Evaluation
from jagline.trainer.evaluation.shift import report_out_of_range
from jagline.trainer.runs.files import replacing, write_json
from jagline.trainer.runs.folder import FORMAT, RunFolder
from jagline.trainer.runtime.distributed import World
from jagline.trainer.runtime.timing import TRAINING
from jagline.trainer.training.prepared import Prepared

log = logging.getLogger("jagline")


def run_metrics(
    prepared: Prepared,
    world: World,
    first_step: int,
    readers: Mapping[str, WindowReader],
    results: Mapping[str, Evaluation],
) -> dict[str, Any]:
    """Returns what every job's `metrics.json` holds. `readers` and `results` are by split. All ranks call it."""
    progress = prepared.progress
    metrics: dict[str, Any] = {"format": FORMAT, "train": _training_figures(prepared, world, first_step)}
    metrics |= {name: result.metrics for name, result in results.items()}
    metrics |= {"tables": {}, "ids": _id_counts(prepared, results), "inputs": prepared.inputs.digest()}
    if "valid" in progress.parent:
        metrics["parent"] = {"valid": progress.parent["valid"], "kept": progress.keeps_parent}
    caveats = {name: [caveat.clause for caveat in prepared.findings.caveats.get(name, ())] for name in results}
    if progress.parent.get("remembers"):
        caveats["valid"].append("the parent may have trained on these rows")
    if any(caveats.values()):
        metrics["caveats"] = {name: clauses for name, clauses in caveats.items() if clauses}
    if baselines := prepared.workload.baselines(prepared, readers, world):
        metrics["baselines"] = baselines
    for name, tallies in metrics["ids"].items():
        report_out_of_range({column: IdCounts(**tally) for column, tally in tallies.items()}, f"data.{name}")
    return metrics


def write_results(
    prepared: Prepared, run: RunFolder, world: World, metrics: dict[str, Any], results: Mapping[str, Evaluation]
) -> dict[str, Any]:
    """Warns of what the figures show, and writes the scores and then the metrics, which all ranks get back."""

    def write() -> dict[str, Any]:
        for name, result in results.items():
            title = "validation" if name == "valid" else name
            baselines = metrics.get("baselines", {}).get(name, {})
            for verdict in prepared.workload.verdicts(prepared.encoder.config, title, result, baselines):
                log.warning("%s", verdict)
        for name in ("valid", "test"):
            path = run.path / "scores" / f"{name}.parquet"
            path.unlink(missing_ok=True)
            if name in results and (scored := results[name].scored) is not None:
                with replacing(path) as temporary:
                    pq.write_table(scored.to_table(), temporary)
        write_json(run.path / "metrics.json", metrics)
        return metrics

    return dict(world.broadcast(write))


def _training_figures(prepared: Prepared, world: World, first_step: int) -> dict[str, Any]:
    progress = prepared.progress
    seconds = progress.seconds
    return {
        "steps": progress.step,
        "rows": progress.rows,
        "rows_per_second": progress.rows / max(seconds.get(TRAINING, 0) + seconds.get("checkpoint", 0), 1e-9),
        "resumed_from_step": first_step,
        "epochs": progress.epoch,
        "best_step": progress.best["step"] if progress.best else progress.step,
        "world_size": world.size,
        "device": world.device.type,
        "seconds": seconds,
        **({"stream": progress.stream} if progress.stream else {}),
    }


def _id_counts(prepared: Prepared, results: Mapping[str, Evaluation]) -> dict[str, dict[str, Any]]:
    id_columns = prepared.encoder.layout.id_columns
    counts = {"train": prepared.progress.id_counts}
    for name, result in results.items():
        tallies = result.counts.items()
        counts[name] = {
            column: asdict(tally) for column, tally in tallies if column in id_columns or tally.ids or tally.future
        }
    return counts
