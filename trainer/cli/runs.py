"""`jagline evaluate`, `predict`, `explain` and `audit`."""

from typing import Annotated, Any

import typer

from jagline.trainer.cli import options
from jagline.trainer.cli.options import show
from jagline.trainer.storage.locations import shown

_Model = Annotated[str, typer.Argument(metavar="RUN_OR_BUNDLE", help="A run's folder, or an exported bundle.")]


def evaluate(
    run: _Model,
    data: options.Data,
    overrides: options.Overrides = None,
    nproc: options.Nproc = 1,
    json: options.Json = False,
    allow_custom_head: options.AllowCustomHead = False,
) -> None:
    """Measure a run's best model, or a bundle, on labelled rows."""
    from jagline.trainer import api
    from jagline.trainer.workloads.stored import is_bundle

    options.start_ranks(1 if is_bundle(run) else nproc)
    metrics = api.evaluate(run, data, overrides or (), allow_custom_head)
    if json:
        return show(metrics)
    for task, figures in metrics.get("tasks", {"": metrics}).items():
        for name, value in figures.items():
            show(f"{task} {name:<19} {_spelled_metric(value)}".lstrip())


def _spelled_metric(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def predict(
    run: _Model,
    data: options.Data,
    out: Annotated[
        str,
        typer.Option("--out", metavar="F", help="In the format that its name says. A .json is the PCVR competition's."),
    ],
    overrides: options.Overrides = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="Input columns to copy beside the scores.")
    ] = None,
    nproc: options.Nproc = 1,
    allow_custom_head: options.AllowCustomHead = False,
) -> None:
    """Write one score per input row, in input order."""
    from jagline.trainer import api
    from jagline.trainer.workloads.stored import is_bundle

    options.start_ranks(1 if is_bundle(run) else nproc)
    api.predict(run, data, out, keep or (), overrides or (), allow_custom_head)
    show(f"Wrote {shown(out)}")


def explain(
    model: _Model,
    data: options.Data,
    out: Annotated[
        str, typer.Option("--out", metavar="F", help="The file to write, in the format that its name says.")
    ],
    overrides: options.Overrides = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="Input columns to copy beside the results.")
    ] = None,
    allow_custom_head: options.AllowCustomHead = False,
) -> None:
    """Write each row's score, with each input column's contribution to it.

    The column `base` plus a row's contributions is the logit of its score, or a regression's value.
    """
    from jagline.trainer.serving.scoring.explain import explain as write_explanations

    write_explanations(model, data, out, keep or (), overrides or (), allow_custom_head)
    show(f"Wrote {shown(out)}")


def audit(run: options.Run, json: options.Json = False) -> None:
    """Check from the receipts that each epoch trained every row once. Exits 1 if not."""
    from jagline.trainer.runs.audit import audit as check
    from jagline.trainer.runs.folder import RunFolder

    result = check(RunFolder(run))
    show(result if json else _describe_audit(result))
    raise typer.Exit(0 if result["ok"] else 1)


def _describe_audit(result: dict[str, Any]) -> str:
    lines = []
    for title, epochs in (("Epoch", result["epochs"]), ("Final pass, epoch", result.get("final_pass", []))):
        for epoch in epochs:
            counts = [f"{epoch['rows']:,} rows trained"]
            counts += [f"{epoch[key]:,} {key}" for key in ("missing", "repeated", "skipped", "untrained") if epoch[key]]
            lines.append(f"{title} {epoch['epoch']}: {epoch['status']}, {', '.join(counts)}")
    return "\n".join([*lines, *result["problems"], "The audit passed." if result["ok"] else "The audit failed."])
