"""`jagline inspect`, `plan`, `report` and `compare`."""

from collections.abc import Callable
from typing import Annotated

import typer

from jagline.trainer.cli import options
from jagline.trainer.cli.options import show


def inspect(
    data: Annotated[list[str], typer.Argument(metavar="P [KEY=VALUE]...", help="The rows, and config keys to set.")],
    label: options.Labels = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="P", help="Other rows, to measure drift and unseen IDs in.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Profile each column. With --label, flag likely leakage; with --against, show drift."""
    from jagline.trainer.insight import inspection

    locations, overrides = options.split_data_arguments(data)
    result = inspection.inspect(locations, label, against or None, overrides)
    show(result if json else inspection.describe(result))


def plan(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="CONFIG [KEY=VALUE]...", help="A YAML file, a recipe's name or a run, and keys to set."),
    ] = None,
    world_size: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="Ranks over all hosts.")] = 1,
    device: Annotated[str, typer.Option(metavar="cuda|cpu", help="What the ranks compute on.")] = "cuda",
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of one GPU (80GB if not given); with cpu, of one host.")
    ] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of one host. 512GB if not given.")] = None,
    ranks_per_host: Annotated[int | None, typer.Option(min=1, metavar="N", help="Up to 8 if not given.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="P", help="Training rows, for the sizes that the config leaves open.")
    ] = None,
    label: options.Labels = None,
    json: options.Json = False,
) -> None:
    """Show how the tables would be sharded over a cluster, and each rank's memory. Needs no GPU."""
    from jagline.trainer.insight import planning

    result = planning.plan(
        *options.split_arguments(arguments),
        world_size=world_size,
        device=device,
        memory=memory,
        host_memory=host_memory,
        ranks_per_host=ranks_per_host,
        data=data,
        label=label,
    )
    show(result if json else planning.describe(result))


def report(
    run: options.Run,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="Labelled rows, or a log, to report on. The run's held-out rows if not given."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="F", help="The page. RUN/report.html if not given.")] = None,
) -> None:
    """Write one HTML page about a run: curves, importance, explained rows, slices, table health and time."""
    from jagline.trainer.insight.page import write_report

    show(f"Wrote {write_report(run, data or None, out)}")


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Runs; the first is the baseline.")],
    data: Annotated[list[str] | None, typer.Option(metavar="P", help="Labelled rows to score every run on.")] = None,
    json: options.Json = False,
) -> None:
    """Show the config keys that differ, the metrics, and a paired interval on each AUC difference."""
    from jagline.trainer.insight import comparison

    result = comparison.compare(runs, data or None)
    show(result if json else comparison.describe(result))


COMMANDS: list[Callable[..., None]] = [inspect, plan, report, compare]
