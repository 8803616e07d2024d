"""`jagline prepare`."""

import shlex
from typing import Annotated

import typer

from jagline.trainer.cli import options
from jagline.trainer.storage.locations import address_of, location, shown


def prepare(
    out: Annotated[str, typer.Option("--out", metavar="FOLDER", help="Where the rows and their config go.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, and keys to set.")
    ] = None,
    events: Annotated[list[str] | None, typer.Option(metavar="P", help="The log: a file, folder, glob or URI.")] = None,
    user: Annotated[str | None, typer.Option(metavar="COL", help="Its user column.")] = None,
    item: Annotated[str | None, typer.Option(metavar="COL", help="Its item column.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COL", help="Its times, or numbers that give the order.")] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COL", help="The outcome of each impression. Without it, negatives are drawn.")
    ] = None,
    items: Annotated[list[str] | None, typer.Option(metavar="P", help="A table of item attributes.")] = None,
    nproc: options.Nproc = 1,
) -> None:
    """Turn a raw log into ranking rows, with histories and counts from strictly earlier events."""
    from jagline.trainer.retrieval import prepare as preparing

    config, overrides = options.split_arguments(arguments)
    options.start_ranks(nproc)
    counts = preparing.prepare(
        config,
        overrides,
        out=out,
        events=events or None,
        user=user,
        item=item,
        time=time,
        label=label,
        items=items or None,
    )
    rows = ", ".join(f"{count:,} {split}" for split, count in counts["rows"].items())
    options.show(f"Rows: {shown(out)} ({rows}), from {counts['events']:,} events of {counts['users']:,} users")
    written = address_of(location(out) / preparing.CONFIG, out)
    options.show(f"Next: jagline train {shlex.quote(written)} --out RUN")
