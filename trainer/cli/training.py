"""`jagline train`, `init` and `demo`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from jagline.trainer.cli import options
from jagline.trainer.cli.options import show
from jagline.trainer.storage.locations import shown

_DEMO_DATA = Path(__file__).parent.parent / "demo_data"


def train(
    out: Annotated[str, typer.Option("--out", metavar="RUN", help="The run's folder or URI.")],
    arguments: options.Job = None,
    data: options.Train = None,
    valid: options.Valid = None,
    test: Annotated[list[str] | None, typer.Option(metavar="P", help="Test rows, scored with the best model.")] = None,
    label: options.Labels = None,
    events: options.Events = None,
    user: options.User = None,
    item: options.Item = None,
    time: options.Time = None,
    type: options.Type = None,
    target: options.Target = None,
    weight: options.Weight = None,
    items: options.Items = None,
    nproc: options.Nproc = 1,
) -> None:
    """Train a model, or resume the run in --out. Without a config, one is inferred."""
    from jagline.trainer.runs.config_file import read_config

    config = read_config(*options.split_arguments(arguments))
    options.start_ranks(nproc)
    _train(
        config,
        out=out,
        data=data or None,
        valid=valid or None,
        test=test or None,
        label=label,
        events=events or None,
        user=user,
        item=item,
        time=time,
        type=type,
        target=target or None,
        weight=weight,
        items=items or None,
    )


def _train(config: Any, out: str, **inputs: Any) -> None:
    """Trains, and prints the run's figures."""
    from jagline.trainer import api
    from jagline.trainer.insight.pipeline import as_text
    from jagline.trainer.summary import SPLIT_TITLES

    try:
        metrics = api.train(config, out=out, **inputs)
    except KeyboardInterrupt as interrupt:
        raise typer.Exit(getattr(interrupt, "exit_code", 130)) from None
    show(f"Run: {shown(out)} ({metrics.effort()})")
    for split in SPLIT_TITLES:
        for row in metrics.summary_rows(split):
            show(row.as_text())
        if split in metrics.get("pipeline", {}):
            show(as_text(metrics["pipeline"], split))


def init(
    data: Annotated[
        list[str], typer.Argument(metavar="P [KEY=VALUE]...", help="Training rows, and config keys to set.")
    ],
    label: options.Labels = None,
) -> None:
    """Print the config that `train` would infer, with comments."""
    from jagline.batches.schema.explain import commented_config
    from jagline.batches.schema.fit import fit
    from jagline.batches.sources.opening import scoped
    from jagline.trainer.runs.inputs import job_config, open_rows, without_credentials

    locations, overrides = options.split_data_arguments(data)
    config, _ = job_config(None, overrides, label, train=locations)
    fitted = fit(open_rows(scoped(config.data.train, config.data), config), config)
    fitted.config = without_credentials(fitted.config)
    show(commented_config(fitted).rstrip())


def demo(
    out: Annotated[str, typer.Option("--out", metavar="RUN", help="The run's folder or URI.")] = "runs/demo",
    nproc: options.Nproc = 1,
) -> None:
    """Train on the UCI Adult census data that comes with jagline."""
    options.start_ranks(nproc)
    rows = _DEMO_DATA / "train.parquet"
    test = _DEMO_DATA / "test.parquet"
    show("UCI Adult (Becker and Kohavi 1996, doi:10.24432/C5XW20, CC BY 4.0): who earns more than $50,000 a year?")
    _train(None, out=out, data=rows, test=test, label="label")
    run = shlex.quote(shown(out))
    show(
        "\nTry next:\n"
        f"  jagline report {run}\n"
        f"  jagline export {run} --out bundle && jagline serve bundle\n"
        "  jagline train --data YOUR.parquet --label YOUR_LABEL --out runs/mine"
    )
