"""`jagline tune`."""

from typing import Annotated

import typer

from jagline.trainer.cli import options
from jagline.trainer.cli.options import show
from jagline.trainer.storage.locations import address_of, location


def tune(
    out: Annotated[str, typer.Option("--out", metavar="FOLDER", help="The search's folder. FOLDER/best is a run.")],
    arguments: options.Job = None,
    data: options.Train = None,
    valid: options.Valid = None,
    label: options.Labels = None,
    events: options.Events = None,
    user: options.User = None,
    item: options.Item = None,
    time: options.Time = None,
    type: options.Type = None,
    target: options.Target = None,
    weight: options.Weight = None,
    items: options.Items = None,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Trials in all, with the default as the first.")] = 20,
    space: Annotated[
        str | None, typer.Option(metavar="F", help="A YAML file of the keys to vary, with their choices or ranges.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Search for better settings on the validation rows, or resume the search in --out."""
    from jagline.trainer.tuning import api, results

    config, overrides = options.split_arguments(arguments)
    try:
        result = api.tune(
            config,
            overrides,
            out=out,
            trials=trials,
            space=space,
            data=data or None,
            valid=valid or None,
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
    except KeyboardInterrupt as interrupt:
        raise typer.Exit(getattr(interrupt, "exit_code", 130)) from None
    if json:
        return show(result)
    show(results.describe(result))
    best = address_of(location(out) / "best", out)
    show(f"Best: trial {result['best']}, the run {best}. Beside it are {results.TABLE} and {results.PLOT}.")
